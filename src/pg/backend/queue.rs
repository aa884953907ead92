//! Reads an inbox's indexes directly, all under one snapshot. A claim looks at many events for each
//! that it takes, which is too fine a grain for SQL.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, IndexScanDesc, Oid, Relation, ScanDirection::ForwardScanDirection, TupleTableSlot,
};

use crate::error::{Result, failure};
use crate::pg::modify::value_of;
use crate::pg::{compat, memory, transaction};

const LOCK: c_int = pg_sys::RowShareLock as c_int;

/// The columns that decide whether an event can be claimed.
#[derive(Clone, Copy)]
pub struct QueuedEvent {
    pub id: i64,
    pub row_hash: Option<i64>,
    pub old_row_hash: Option<i64>,
    pub available_at: i64,
    pub hold: Option<u8>,
    place: pg_sys::ItemPointerData,
}

const COLUMNS: [(&CStr, Oid); 5] = [
    (c"id", pg_sys::INT8OID),
    (c"row_hash", pg_sys::INT8OID),
    (c"old_row_hash", pg_sys::INT8OID),
    (c"available_at", pg_sys::TIMESTAMPTZOID),
    (c"hold", pg_sys::CHAROID),
];

/// An inbox's partial indexes, in the order of their first columns in `COLUMNS`.
#[derive(Clone, Copy)]
pub enum Index {
    /// Events that are not on hold, by id.
    Ready,
    HeldByRow,
    HeldByOldRow,
}

pub struct Queue {
    table: Relation,
    snapshot: pg_sys::Snapshot,
    slot: *mut TupleTableSlot,
    attributes: [usize; 5],
    scans: [IndexScanDesc; 3],
}

/// Opens an inbox for `work`. The caller must have checked that the user may read and update it.
pub fn read<T>(inbox: Oid, work: impl FnOnce(&mut Queue) -> T) -> Result<T> {
    transaction::require_writable("claim events")?;
    let damaged = || {
        failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            "Make it again with inflow.create_inbox.",
            "the inbox lacks a column or an index"
        )
    };
    // SAFETY: there is a transaction. The columns' types are checked before any is read. What is
    // opened is closed on each path that returns, and by the rollback otherwise.
    memory::scratch(|| unsafe {
        let table = pg_sys::table_open(inbox, LOCK);
        let numbers = COLUMNS.map(|(name, _)| pg_sys::get_attnum(inbox, name.as_ptr()));
        let typed = numbers.iter().zip(COLUMNS).all(|(&number, (_, wanted))| {
            number > 0 && pg_sys::get_atttype(inbox, number) == wanted
        });
        let indexes: Vec<Relation> = memory::oids(pg_sys::RelationGetIndexList(table))
            .into_iter()
            .map(|index| pg_sys::index_open(index, pg_sys::AccessShareLock as c_int))
            .collect();
        let starting_with = |number: i16| {
            indexes.iter().copied().find(|&index| {
                let form = &*(*index).rd_index;
                let is_btree = (*(*index).rd_rel).relam == pg_sys::BTREE_AM_OID;
                is_btree
                    && form.indisvalid
                    && *form.indkey.values.as_ptr() == number
                    && !pg_sys::RelationGetIndexPredicate(index).is_null()
            })
        };
        let plain = (*(*table).rd_rel).relkind as u8 == pg_sys::RELKIND_RELATION;
        let result = match [0, 1, 2].map(|column| starting_with(numbers[column])) {
            [Some(ready), Some(by_row), Some(by_old_row)] if typed && plain => {
                pg_sys::CommandCounterIncrement();
                let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
                let scans = [ready, by_row, by_old_row]
                    .map(|index| compat::begin_index_scan(table, index, snapshot, 2));
                let slot = pg_sys::table_slot_create(table, null_mut());
                let mut queue = Queue {
                    table,
                    snapshot,
                    slot,
                    attributes: numbers.map(|n| n as usize - 1),
                    scans,
                };
                for index in [Index::Ready, Index::HeldByRow, Index::HeldByOldRow] {
                    queue.seek(index, i64::MIN..=i64::MAX);
                }
                let result = work(&mut queue);
                pg_sys::ExecDropSingleTupleTableSlot(slot);
                scans
                    .into_iter()
                    .for_each(|scan| pg_sys::index_endscan(scan));
                pg_sys::UnregisterSnapshot(snapshot);
                Ok(result)
            }
            _ => Err(damaged()),
        };
        indexes
            .into_iter()
            .for_each(|index| pg_sys::index_close(index, pg_sys::AccessShareLock as c_int));
        pg_sys::table_close(table, pg_sys::NoLock as c_int);
        result
    })
}

impl Queue {
    /// Starts reading an index again, where its first column is in `range`. At first, each is read
    /// whole.
    pub fn seek(&mut self, index: Index, range: std::ops::RangeInclusive<i64>) {
        let bounds = [
            (
                pg_sys::BTGreaterEqualStrategyNumber,
                pg_sys::F_INT8GE,
                *range.start(),
            ),
            (
                pg_sys::BTLessEqualStrategyNumber,
                pg_sys::F_INT8LE,
                *range.end(),
            ),
        ];
        // SAFETY: the scan was begun for two keys, on an index whose first column is a bigint.
        unsafe {
            let mut keys = bounds.map(|(strategy, function, bound)| {
                let mut key = pg_sys::ScanKeyData::default();
                pg_sys::ScanKeyInit(&mut key, 1, strategy as u16, function.into(), bound.into());
                key
            });
            pg_sys::index_rescan(
                self.scans[index as usize],
                keys.as_mut_ptr(),
                2,
                null_mut(),
                0,
            );
        }
    }

    pub fn next(&mut self, index: Index) -> Option<QueuedEvent> {
        // SAFETY: the scan is open, and `read` checked the columns' types.
        unsafe {
            if !pg_sys::index_getnext_slot(
                self.scans[index as usize],
                ForwardScanDirection,
                self.slot,
            ) {
                return None;
            }
            pg_sys::slot_getallattrs(self.slot);
            let [id, row_hash, old_row_hash, available_at, hold] = self
                .attributes
                .map(|at| value_of(self.slot, at).map(|datum| datum.value() as i64));
            let (id, available_at) = (id.unwrap_or_default(), available_at.unwrap_or(i64::MIN));
            Some(QueuedEvent {
                id,
                row_hash,
                old_row_hash,
                available_at,
                hold: hold.map(|hold| hold as u8),
                place: (*self.slot).tts_tid,
            })
        }
    }

    /// Locks an event as `FOR UPDATE SKIP LOCKED` would. False if it is locked, or has changed
    /// since the snapshot.
    pub fn try_lock(&mut self, entry: &QueuedEvent) -> bool {
        let (mode, skip) = (
            pg_sys::LockTupleMode::LockTupleExclusive,
            pg_sys::LockWaitPolicy::LockWaitSkip,
        );
        let (mut place, mut failure) = (entry.place, pg_sys::TM_FailureData::default());
        // SAFETY: the snapshot sees the row at this place, so it is still there.
        unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            pg_sys::table_tuple_lock(
                self.table,
                &mut place,
                self.snapshot,
                self.slot,
                command,
                mode,
                skip,
                0,
                &mut failure,
            ) == pg_sys::TM_Result::TM_Ok
        }
    }
}
