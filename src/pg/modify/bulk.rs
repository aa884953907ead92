//! Work on a whole table at once.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::{self, ScanDirection::ForwardScanDirection};

use super::cells::Cells;
use super::deferred_indexes;
use super::entries::ALL;
use super::executor::{ROOT, Step};
use super::hidden_indexes::HiddenIndexes;
use super::result_rel::{Purpose, ResultRel};
use super::tid_cache::Tid;
use super::tuple_search;
use crate::error::Result;
use crate::pg::user::{self};
use crate::pg::{memory, text};

/// Calls `visit` with the TID of each row that a new snapshot sees, until it returns false.
unsafe fn each_row(rel: &mut ResultRel, mut visit: impl FnMut(&mut ResultRel, Tid) -> bool) {
    // SAFETY: the caller's `rel` is live. The scan has a slot of its own.
    unsafe {
        rel.flush_rows();
        pg_sys::CommandCounterIncrement();
        let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
        let scan = pg_sys::table_beginscan(rel.table, snapshot, 0, null_mut());
        let slot = pg_sys::table_slot_create(rel.table, null_mut());
        while pg_sys::table_scan_getnextslot(scan, ForwardScanDirection, slot)
            && visit(rel, tuple_search::tid_of((*slot).tts_tid))
        {}
        pg_sys::ExecDropSingleTupleTableSlot(slot);
        pg_sys::table_endscan(scan);
        pg_sys::UnregisterSnapshot(snapshot);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    All,
    /// Those that this transaction has neither written nor locked.
    #[cfg_attr(not(feature = "extension"), allow(dead_code))]
    Untouched,
}

/// Whether this transaction has written or locked the found row.
unsafe fn is_touched(rel: &ResultRel) -> bool {
    assert!(rel.is_heap, "only a heap shows who has locked a row");
    // SAFETY: the caller has found a row, and a heap's slot holds a heap tuple.
    unsafe {
        let header = &*(*(*rel.found.cast::<pg_sys::HeapTupleTableSlot>()).tuple).t_data;
        let fields = header.t_choice.t_heap;
        let flags = u32::from(header.t_infomask);
        let is_own = |xid| pg_sys::TransactionIdIsCurrentTransactionId(xid);
        let is_locked = if flags & pg_sys::HEAP_XMAX_INVALID != 0 {
            false
        } else if flags & pg_sys::HEAP_XMAX_IS_MULTI != 0 {
            // Its lockers may be several of our subtransactions. Keeping a row is the safe mistake.
            flags & pg_sys::HEAP_XMAX_LOCK_ONLY != 0
                && pg_sys::MultiXactIdIsRunning(fields.t_xmax, true)
        } else {
            is_own(fields.t_xmax)
        };
        is_locked || (flags & pg_sys::HEAP_XMIN_COMMITTED == 0 && is_own(fields.t_xmin))
    }
}

/// Appends the next piece of a copy, and returns false if it is the last.
pub type CopySource<'a> = &'a mut dyn FnMut(&mut Vec<u8>) -> Result<bool>;

struct CopyInput<'a> {
    source: CopySource<'a>,
    buffer: Vec<u8>,
    used: usize,
    ended: bool,
}

thread_local! {
    /// The server's callback takes no argument of ours.
    static COPY_INPUT: Cell<*mut c_void> = const { Cell::new(null_mut()) };
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn read_copy_input(into: *mut c_void, least: c_int, most: c_int) -> c_int {
    // SAFETY: `copy_from` keeps the feed alive and untouched while the server reads, and `into` has
    // room for `most`.
    unsafe {
        let feed = &mut *COPY_INPUT.get().cast::<CopyInput>();
        let mut filled = 0;
        while filled < least as usize {
            if feed.used == feed.buffer.len() {
                if feed.ended {
                    break;
                }
                feed.buffer.clear();
                feed.used = 0;
                feed.ended = !(feed.source)(&mut feed.buffer).unwrap_or_else(|error| error.raise());
            }
            let count = (feed.buffer.len() - feed.used).min(most as usize - filled);
            into.cast::<u8>()
                .add(filled)
                .copy_from_nonoverlapping(feed.buffer[feed.used..].as_ptr(), count);
            feed.used += count;
            filled += count;
        }
        filled as c_int
    }
}

impl Step<'_> {
    pub fn delete_rows(&mut self, which: Rows, like: Option<&Cells>) -> Result<u64> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current.
        let pattern = unsafe { this.pattern(like) };
        let (mut deleted, direct) = (0, this.options.shortcuts);
        for &oid in &this.rel_info.clone().leaves {
            // SAFETY: a `Step` proves that this level is current. Each TID comes from a scan of the
            // same locked table.
            unsafe {
                let index = this.result_rel_for(oid)?;
                // A row that another transaction changes under us has a new version, which the next
                // round sees.
                let mut again = true;
                while std::mem::take(&mut again) {
                    each_row(&mut this.result_rels[index], |rel, tid| {
                        let present =
                            tuple_search::fetch(rel, tid, &raw mut pg_sys::SnapshotSelfData);
                        let is_spared = present
                            && ((which == Rows::Untouched && is_touched(rel))
                                || !memory::scratch(|| pattern.matches(rel)));
                        let gone = present && !is_spared && memory::scratch(|| rel.delete(direct));
                        rel.release_pins();
                        rel.reset_row_memory();
                        deleted += u64::from(gone);
                        again |= !gone && !is_spared;
                        true
                    });
                }
            }
        }
        Ok(deleted)
    }

    pub fn is_empty(&mut self, like: Option<&Cells>) -> Result<bool> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current.
        let pattern = unsafe { this.pattern(like) };
        let mut empty = true;
        for &oid in &this.rel_info.clone().leaves {
            // SAFETY: a `Step` proves that this level is current.
            unsafe {
                let index = this.result_rel_for(oid)?;
                each_row(&mut this.result_rels[index], |rel, tid| {
                    let is_other = like.is_some()
                        && tuple_search::fetch(rel, tid, &raw mut pg_sys::SnapshotSelfData)
                        && !memory::scratch(|| pattern.matches(rel));
                    rel.release_pins();
                    empty &= is_other;
                    empty
                });
            }
        }
        Ok(empty)
    }

    pub fn defer_indexes(&mut self) -> Result<bool> {
        if self.executor().defers_indexes() {
            return Ok(true);
        }
        let (is_empty, this) = (self.is_empty(None)?, self.executor());
        // SAFETY: a `Step` proves that this level is current. A partitioned root holds no rows, and
        // must stay as the routing state knows it.
        unsafe {
            let owns = pg_sys::has_privs_of_role(
                user::current(),
                (*(*this.result_rels[ROOT].table).rd_rel).relowner,
            );
            if !(owns && this.options.shortcuts && this.rel_info.traits.is_plain() && is_empty) {
                return Ok(false);
            }
            let tables: Vec<_> = this.result_rels.iter().map(|rel| rel.table).collect();
            if !deferred_indexes::reserve(&tables) {
                return Ok(false);
            }
            let oids = tables.iter().map(|&table| (*table).rd_id).collect();
            this.deferred = Some(HiddenIndexes::of(oids));
            for rel in usize::from(this.rel_info.traits.partitioned)..this.result_rels.len() {
                this.reopen(rel, Purpose::Insert);
            }
        }
        Ok(true)
    }

    pub fn copy_from(&mut self, columns: &[usize], source: CopySource) -> Result<u64> {
        let this = self.executor();
        struct Restore(*mut c_void);
        impl Drop for Restore {
            fn drop(&mut self) {
                COPY_INPUT.set(self.0);
            }
        }
        let names = columns
            .iter()
            .map(|&position| text::to_server_c(&this.rel_info.descriptor.column(position)?.name));
        let names = names.collect::<Result<Vec<_>>>()?;
        let mut feed = CopyInput {
            source,
            buffer: Vec::new(),
            used: 0,
            ended: false,
        };
        let _restore = Restore(COPY_INPUT.replace((&raw mut feed).cast()));
        let _unconverted = text::Unconverted::begin();
        // SAFETY: a `Step` proves that this level is current. The names outlive the copy, and the
        // range table holds the one table, as COPY needs.
        unsafe {
            for rel in &mut this.result_rels {
                rel.flush(ALL);
            }
            let (table, parse) = (
                this.result_rels[ROOT].table,
                pg_sys::make_parsestate(null_mut()),
            );
            let lock = pg_sys::RowExclusiveLock as c_int;
            pg_sys::addRangeTableEntryForRelation(parse, table, lock, null_mut(), false, false);
            let names = memory::pointer_list(
                names
                    .iter()
                    .map(|name| pg_sys::makeString(name.as_ptr().cast_mut())),
            );
            let copy = pg_sys::BeginCopyFrom(
                parse,
                table,
                null_mut(),
                null(),
                false,
                Some(read_copy_input),
                names,
                null_mut(),
            );
            let rows = pg_sys::CopyFrom(copy);
            pg_sys::EndCopyFrom(copy);
            Ok(rows)
        }
    }
}
