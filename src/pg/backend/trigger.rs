//! A trigger's call.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::ScanDirection::ForwardScanDirection;
use pgrx::pg_sys::{self, CommandId, HeapTupleData, ItemPointerData, Oid, TriggerData};

use super::row_change::RowChange;
use crate::pg::{memory, sys, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
    /// No change, but a row as it is now.
    Snapshot,
}

/// A row version's place in its table.
pub type Version = (Oid, u32, u16);

/// Where a change stands among those of its transaction.
#[derive(Clone, Copy)]
pub struct Succession {
    pub command: CommandId,
    pub replaced: Option<Version>,
    /// Whether this transaction wrote the version that was replaced.
    pub replaces_own: bool,
    /// The command of this transaction that has since updated or deleted the version that was written.
    pub superseded_by: Option<CommandId>,
}

pub struct TriggerCall<'a>(&'a TriggerData);

impl<'a> TriggerCall<'a> {
    /// # Safety
    /// `data` must be what the server passed to the running trigger.
    pub(super) unsafe fn new(data: &'a TriggerData) -> Self {
        TriggerCall(data)
    }

    pub fn operation(&self) -> Operation {
        match self.0.tg_event & pg_sys::TRIGGER_EVENT_OPMASK {
            pg_sys::TRIGGER_EVENT_INSERT => Operation::Insert,
            pg_sys::TRIGGER_EVENT_UPDATE => Operation::Update,
            pg_sys::TRIGGER_EVENT_DELETE => Operation::Delete,
            _ => Operation::Truncate,
        }
    }

    /// It fires AFTER, and for each row unless it is for TRUNCATE.
    pub fn is_after_each_change(&self) -> bool {
        let for_row = self.0.tg_event & pg_sys::TRIGGER_EVENT_ROW != 0;
        self.0.tg_event & pg_sys::TRIGGER_EVENT_TIMINGMASK == pg_sys::TRIGGER_EVENT_AFTER
            && (for_row || self.operation() == Operation::Truncate)
    }

    fn definition(&self) -> &pg_sys::Trigger {
        // SAFETY: see `new`.
        unsafe { &*self.0.tg_trigger }
    }

    pub fn oid(&self) -> Oid {
        self.definition().tgoid
    }

    /// Whether a partition has it from its parent.
    pub fn is_inherited(&self) -> bool {
        self.definition().tgisclone
    }

    pub fn arguments(&self) -> Vec<String> {
        // SAFETY: a trigger has that many strings.
        unsafe {
            let arguments = memory::slice(self.definition().tgargs, self.definition().tgnargs);
            arguments
                .iter()
                .filter_map(|&argument| text::from_server_c(argument))
                .collect()
        }
    }

    pub fn change(&self) -> RowChange<'_> {
        assert!(self.is_after_each_change());
        let (first, second) = (Some(self.0.tg_trigslot), Some(self.0.tg_newslot));
        let rows = match self.operation() {
            Operation::Insert => [None, first],
            Operation::Update => [first, second],
            Operation::Delete => [first, None],
            Operation::Truncate | Operation::Snapshot => [None, None],
        };
        // SAFETY: the trigger's table is open, and a row trigger's slots hold rows of its type.
        unsafe { RowChange::new(self.0.tg_relation, self.operation(), rows) }
    }

    /// Whether another trigger made this change.
    pub fn is_nested(&self) -> bool {
        self.depth() > 1
    }

    /// How many triggers are running, this one included.
    pub fn depth(&self) -> i32 {
        // SAFETY: the function takes no argument, and reads a counter.
        let depth = unsafe {
            pg_sys::OidFunctionCall0Coll(pg_sys::F_PG_TRIGGER_DEPTH.into(), pg_sys::InvalidOid)
        };
        depth.value() as i32
    }

    /// True if a statement around this one has the table open too, and so may have changed rows
    /// whose triggers are still to fire. A scan by this statement can make it true as well.
    pub fn shares_its_table(&self) -> bool {
        // SAFETY: the trigger's table is open.
        unsafe { (*self.0.tg_relation).rd_refcnt > 1 }
    }

    /// For a TRUNCATE, the first command that has written to the table since. Each version that the
    /// table holds is that recent, whether it still lives or not.
    pub fn first_command_since(&self) -> Option<CommandId> {
        const HELD: c_int = pg_sys::NoLock as c_int;
        assert!(self.operation() == Operation::Truncate);
        // SAFETY: the TRUNCATE has locked the table and its partitions. Only heaps are scanned, and
        // a command is read only from a version that this transaction wrote.
        memory::scratch(|| unsafe {
            let top = &*self.0.tg_relation;
            let members = match (*top.rd_rel).relkind as u8 {
                pg_sys::RELKIND_PARTITIONED_TABLE => {
                    memory::oids(sys::find_all_inheritors(top.rd_id, HELD, null_mut()))
                }
                _ => vec![top.rd_id],
            };
            let mut first = None;
            for member in members {
                let table = pg_sys::table_open(member, HELD);
                let form = &*(*table).rd_rel;
                if form.relkind as u8 == pg_sys::RELKIND_RELATION
                    && form.relam == pg_sys::HEAP_TABLE_AM_OID
                {
                    let any = &raw mut pg_sys::SnapshotAnyData;
                    let scan = pg_sys::table_beginscan(table, any, 0, null_mut());
                    while let Some(row) = pg_sys::heap_getnext(scan, ForwardScanDirection).as_ref()
                    {
                        let command =
                            is_own(row).then(|| pg_sys::HeapTupleHeaderGetCmin(row.t_data));
                        first = first.into_iter().chain(command).min();
                    }
                    pg_sys::table_endscan(scan);
                }
                pg_sys::table_close(table, HELD);
            }
            first
        })
    }

    /// `None` for a TRUNCATE, and for a table that is no heap.
    pub fn succession(&self) -> Option<Succession> {
        assert!(self.is_after_each_change());
        // SAFETY: an AFTER trigger of a heap gets the stored versions of its row, with their
        // headers. This transaction has written the new one, and deleted the old.
        unsafe {
            let table = &*self.0.tg_relation;
            let (first, second) = (self.0.tg_trigtuple.as_ref(), self.0.tg_newtuple.as_ref());
            let (old, new) = match self.operation() {
                _ if (*table.rd_rel).relam != pg_sys::HEAP_TABLE_AM_OID => return None,
                Operation::Insert => (None, first),
                Operation::Update => (first, second),
                Operation::Delete => (first, None),
                Operation::Truncate | Operation::Snapshot => return None,
            };
            let version = |place: ItemPointerData| {
                let (block, offset) = pgrx::itemptr::item_pointer_get_both(place);
                (table.rd_id, block, offset)
            };
            Some(Succession {
                command: match new {
                    Some(new) => pg_sys::HeapTupleHeaderGetCmin(new.t_data),
                    None => pg_sys::HeapTupleHeaderGetCmax(old?.t_data),
                },
                replaced: old.map(|row| version(row.t_self)),
                replaces_own: old.is_some_and(|row| is_own(row)),
                superseded_by: new.and_then(|row| superseded_by(row)),
            })
        }
    }
}

/// Whether this transaction wrote a row version.
unsafe fn is_own(row: &HeapTupleData) -> bool {
    // SAFETY: the caller passes a stored version, with its header.
    unsafe { pg_sys::TransactionIdIsCurrentTransactionId((*row.t_data).t_choice.t_heap.t_xmin) }
}

/// The command of this transaction that has updated or deleted a row version, if any has.
unsafe fn superseded_by(row: &HeapTupleData) -> Option<CommandId> {
    // SAFETY: the caller passes a stored version, with its header. The server's functions are called
    // only in the states that they assert.
    unsafe {
        let has = |bits: u32| u32::from((*row.t_data).t_infomask) & bits != 0;
        if has(pg_sys::HEAP_XMAX_INVALID | pg_sys::HEAP_XMAX_LOCK_ONLY) {
            return None;
        }
        let writer = if has(pg_sys::HEAP_XMAX_IS_MULTI) {
            pg_sys::HeapTupleGetUpdateXid(row.t_data)
        } else {
            (*row.t_data).t_choice.t_heap.t_xmax
        };
        pg_sys::TransactionIdIsCurrentTransactionId(writer)
            .then(|| pg_sys::HeapTupleHeaderGetCmax(row.t_data))
    }
}

/// When the client's statement began, around which no other can be.
pub fn statement_start() -> i64 {
    // SAFETY: it reads a variable.
    unsafe { pg_sys::GetCurrentStatementStartTimestamp() }
}
