//! Reads an inbox's indexes directly, all under one snapshot. A claim looks at many events for each
//! that it takes, which is too fine a grain for SQL.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, IndexScanDesc, Oid, Relation, ScanDirection::ForwardScanDirection, TupleTableSlot,
};

use super::function::ResultSet;
use crate::error::{Result, failure};
use crate::pg::modify::value_of;
use crate::pg::{compat, memory, transaction};

const LOCK: c_int = pg_sys::RowShareLock as c_int;

/// The columns that decide whether an event can be claimed.
#[derive(Clone, Copy)]
pub struct QueuedEvent {
    pub id: i64,
    /// Its row's, the row's before a change of key, and the same two for the values to order by.
    pub hashes: [Option<i64>; 4],
    pub available_at: i64,
    pub hold: Option<u8>,
    pub attempts: i64,
    pub receipt: Option<i64>,
    place: pg_sys::ItemPointerData,
}

const COLUMNS: [(&CStr, Oid); 9] = [
    (c"id", pg_sys::INT8OID),
    (c"row_hash", pg_sys::INT8OID),
    (c"old_row_hash", pg_sys::INT8OID),
    (c"order_hash", pg_sys::INT8OID),
    (c"old_order_hash", pg_sys::INT8OID),
    (c"available_at", pg_sys::TIMESTAMPTZOID),
    (c"hold", pg_sys::CHAROID),
    (c"attempts", pg_sys::INT4OID),
    (c"receipt", pg_sys::INT8OID),
];

/// One of an inbox's partial indexes, by the place of its first column in `COLUMNS`.
#[derive(Clone, Copy)]
pub struct Index(usize);

impl Index {
    /// Events that are not on hold, by id.
    pub const READY: Index = Index(0);
    /// Events that are on hold, by each of their hashes and then by id.
    pub const HELD: [Index; 4] = [Index(1), Index(2), Index(3), Index(4)];
}

const INDEXES: usize = 1 + Index::HELD.len();

pub struct Queue {
    table: Relation,
    snapshot: pg_sys::Snapshot,
    slot: *mut TupleTableSlot,
    attributes: [usize; COLUMNS.len()],
    scans: [IndexScanDesc; INDEXES],
    /// The server has locked the row that the slot holds.
    slot_is_locked: bool,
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
        let partial: Vec<Relation> = numbers[..INDEXES]
            .iter()
            .filter_map(|&number| starting_with(number))
            .collect();
        let result = match <[Relation; INDEXES]>::try_from(partial) {
            Ok(partial) if typed && plain => {
                pg_sys::CommandCounterIncrement();
                let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
                let scans =
                    partial.map(|index| compat::begin_index_scan(table, index, snapshot, 2));
                let slot = pg_sys::table_slot_create(table, null_mut());
                let mut queue = Queue {
                    table,
                    snapshot,
                    slot,
                    attributes: numbers.map(|n| n as usize - 1),
                    scans,
                    slot_is_locked: false,
                };
                (0..INDEXES).for_each(|index| queue.seek(Index(index), i64::MIN..=i64::MAX));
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
            pg_sys::index_rescan(self.scans[index.0], keys.as_mut_ptr(), 2, null_mut(), 0);
        }
    }

    pub fn next(&mut self, index: Index) -> Option<QueuedEvent> {
        self.slot_is_locked = false;
        // SAFETY: the scan is open, and `read` checked the columns' types.
        unsafe {
            if !pg_sys::index_getnext_slot(self.scans[index.0], ForwardScanDirection, self.slot) {
                return None;
            }
            pg_sys::slot_getallattrs(self.slot);
            let values = self
                .attributes
                .map(|at| value_of(self.slot, at).map(|datum| datum.value() as i64));
            let [id, hashes @ .., available_at, hold, attempts, receipt] = values;
            Some(QueuedEvent {
                id: id.unwrap_or_default(),
                hashes,
                available_at: available_at.unwrap_or(i64::MIN),
                hold: hold.map(|hold| hold as u8),
                attempts: attempts.map_or(0, |attempts| (attempts as i32).into()),
                receipt,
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
        self.slot_is_locked = unsafe {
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
        };
        self.slot_is_locked
    }

    /// A way to hand events to `result` as they are stored, which saves a query for them. There is
    /// none if the inbox has other columns than the result, or policies that may hide events.
    pub fn outlet<'a, 'b>(&self, result: &'a mut ResultSet<'b>) -> Option<Outlet<'a, 'b>> {
        // SAFETY: the table is open.
        let is_fit = unsafe {
            !(*(*self.table).rd_rel).relrowsecurity && result.takes((*self.table).rd_att)
        };
        is_fit.then_some(Outlet {
            table: self.table,
            result,
        })
    }
}

pub struct Outlet<'a, 'b> {
    table: Relation,
    result: &'a mut ResultSet<'b>,
}

impl Outlet<'_, '_> {
    /// Returns the event that [`Queue::try_lock`] has just locked.
    pub fn add_locked(&mut self, queue: &Queue) {
        assert!(queue.slot_is_locked && queue.table == self.table);
        // SAFETY: the slot holds a row of the table whose type `outlet` checked.
        unsafe { self.result.add(queue.slot) }
    }
}
