//! The rows of one change, from a trigger or from a scan.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::ScanDirection::ForwardScanDirection;
use pgrx::pg_sys::{self, Oid, Relation, TupleTableSlot};

use super::trigger::Operation;
use super::{process, server};
use crate::error::Result;
use crate::pg::{compat, memory, transaction};

/// The old row and the new one.
pub(super) type Rows = [Option<*mut TupleTableSlot>; 2];

pub struct RowChange<'a> {
    pub(super) table: Relation,
    operation: Operation,
    rows: Rows,
    _call: PhantomData<&'a ()>,
}

impl RowChange<'_> {
    /// # Safety
    /// While the result lives, `table` must stay open, and each slot hold a row of its type.
    pub(super) unsafe fn new(table: Relation, operation: Operation, rows: Rows) -> Self {
        RowChange {
            table,
            operation,
            rows,
            _call: PhantomData,
        }
    }

    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The table, and then the partitioned tables above it.
    pub fn lineage(&self) -> Vec<Oid> {
        // SAFETY: see `new`.
        let table = unsafe { (*self.table).rd_id };
        [vec![table], server::partition_ancestors(table)].concat()
    }

    pub(super) fn attribute_types(&self) -> impl Iterator<Item = Oid> {
        // SAFETY: see `new`.
        unsafe {
            let row_type = (*self.table).rd_att;
            (0..(*row_type).natts as usize)
                .map(move |index| compat::attribute(row_type, index).atttypid)
        }
    }

    /// The rows with all their attributes extracted.
    pub(super) fn extracted(&self, needs_virtual_columns: bool) -> Rows {
        // SAFETY: see `new`.
        self.rows.map(|row| unsafe {
            pg_sys::slot_getallattrs(row?);
            if needs_virtual_columns {
                Some(with_virtual_columns(self.table, row?))
            } else {
                row
            }
        })
    }
}

/// Hands `each` every row that an ordinary table has now, whatever the isolation level. Writers wait
/// from then until the transaction ends. The caller must have checked the user's rights. For a delete
/// it is the change's old row, and otherwise the new one.
pub fn scan(
    table: Oid,
    operation: Operation,
    mut each: impl FnMut(&RowChange) -> Result<()>,
) -> Result<()> {
    transaction::require("scanning a table")?;
    // SAFETY: there is a transaction, and the table's kind is checked before it is scanned. What is
    // opened is closed on each path that returns, and by the rollback otherwise.
    memory::scratch(|| unsafe {
        let table = pg_sys::table_open(table, pg_sys::ShareLock as c_int);
        assert_eq!((*(*table).rd_rel).relkind as u8, pg_sys::RELKIND_RELATION);
        pg_sys::CheckTableNotInUse(table, c"backfill".as_ptr());
        pg_sys::CommandCounterIncrement();
        let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
        let slot = pg_sys::table_slot_create(table, null_mut());
        let scan = pg_sys::table_beginscan(table, snapshot, 0, null_mut());
        let mut outcome = Ok(());
        while outcome.is_ok() && pg_sys::table_scan_getnextslot(scan, ForwardScanDirection, slot) {
            process::check_interrupts();
            let rows = match operation {
                Operation::Delete => [Some(slot), None],
                _ => [None, Some(slot)],
            };
            let row = RowChange::new(table, operation, rows);
            outcome = memory::scratch(|| each(&row));
        }
        pg_sys::table_endscan(scan);
        pg_sys::ExecDropSingleTupleTableSlot(slot);
        pg_sys::UnregisterSnapshot(snapshot);
        pg_sys::table_close(table, pg_sys::NoLock as c_int);
        outcome
    })
}

/// Takes the lock of a TRUNCATE ahead of it.
pub fn lock_for_truncate(table: Oid) {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and any OID can be locked.
    unsafe { pg_sys::LockRelationOid(table, pg_sys::AccessExclusiveLock as c_int) }
}

/// Hands `work` the change that a TRUNCATE of the table would be.
pub fn truncation(table: Oid, work: impl FnOnce(&RowChange) -> Result<()>) -> Result<()> {
    transaction::require("opening a table")?;
    // SAFETY: there is a transaction, and the table is open while the change lives.
    memory::scratch(|| unsafe {
        let table = pg_sys::table_open(table, pg_sys::AccessShareLock as c_int);
        let outcome = work(&RowChange::new(table, Operation::Truncate, [None, None]));
        pg_sys::table_close(table, pg_sys::NoLock as c_int);
        outcome
    })
}

/// Triggers see virtual generated columns as NULL, while `to_jsonb` of a row shows their values.
unsafe fn with_virtual_columns(table: Relation, row: *mut TupleTableSlot) -> *mut TupleTableSlot {
    // SAFETY: the caller passes a row of the open table. The copy and all that fills it live in the
    // current context.
    unsafe {
        let row_type = pg_sys::CreateTupleDescCopy((*table).rd_att);
        let (copy, context) = (
            pg_sys::MakeTupleTableSlot(row_type, &pg_sys::TTSOpsVirtual),
            pg_sys::CreateStandaloneExprContext(),
        );
        (*context).ecxt_scantuple = row;
        for index in 0..(*row_type).natts as usize {
            let (expression, is_null) = (
                compat::virtual_column(table, index),
                (*copy).tts_isnull.add(index),
            );
            *is_null = *(*row).tts_isnull.add(index);
            *(*copy).tts_values.add(index) = if expression.is_null() {
                *(*row).tts_values.add(index)
            } else {
                let state =
                    pg_sys::ExecInitExpr(pg_sys::expression_planner(expression.cast()), null_mut());
                pg_sys::ExecEvalExpr(state, context, is_null)
            };
        }
        pg_sys::ExecStoreVirtualTuple(copy)
    }
}
