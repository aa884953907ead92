//! Work on a whole table at once.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::{self, Oid, ScanDirection::ForwardScanDirection};

use super::cells::Cells;
use super::deferred_indexes;
use super::entries::ALL;
use super::executor::{self, ROOT, Step};
use super::hidden_indexes::HiddenIndexes;
use super::rel_info;
use super::result_rel::{Purpose, ResultRel};
use super::tid_cache::Tid;
use super::tuple_search;
use crate::error::{Error, Result};
use crate::pg::user::{self, Impersonation};
use crate::pg::{compat, memory, sys, text, transaction};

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

/// Truncates `tables` and their partitions together, and nothing else.
pub fn truncate(tables: &[Oid], restart_identity: bool, as_table_owner: bool) -> Result<()> {
    const LOCK: c_int = pg_sys::AccessExclusiveLock as c_int;
    const NO_LOCK: c_int = pg_sys::NoLock as c_int;
    transaction::require_writable("truncate a table")?;
    // SAFETY: there is a transaction that may write. Each table is open and locked while it is
    // used, and is closed on every path that returns.
    memory::scratch(|| unsafe {
        let mut opened = Vec::<pg_sys::Relation>::new();
        let outcome = tables.iter().try_for_each(|&oid| {
            // Privileges are checked under a weak lock first, so that nobody can lock a table that
            // they may not truncate. It must go again: two who held it would wait for each other's.
            let mut partitioned = false;
            for lock in [pg_sys::AccessShareLock as c_int, LOCK] {
                let table = pg_sys::try_relation_open(oid, lock);
                if table.is_null() {
                    return Err(Error::UndefinedTable {
                        table: oid.to_u32().to_string(),
                    });
                }
                partitioned = rel_info::is_partitioned(table);
                let allowed = rel_info::check_writable(table).and_then(|()| {
                    let _user = if as_table_owner {
                        Impersonation::table_owner((*(*table).rd_rel).relowner)?
                    } else {
                        None
                    };
                    executor::check_access(table, pg_sys::ACL_TRUNCATE)
                });
                let keeps_lock = lock == LOCK;
                pg_sys::relation_close(table, if keeps_lock { NO_LOCK } else { lock });
                allowed?;
            }
            let members = if partitioned {
                memory::oids(sys::find_all_inheritors(oid, LOCK, null_mut()))
            } else {
                vec![oid]
            };
            members.into_iter().try_for_each(|member| {
                if opened.iter().all(|&table| (*table).rd_id != member) {
                    opened.push(pg_sys::relation_open(member, LOCK));
                }
                let table = opened[opened.len() - 1];
                pg_sys::CheckTableNotInUse(table, c"TRUNCATE".as_ptr());
                rel_info::check_writable(table)
            })
        });
        let outcome = outcome.and_then(|()| {
            let oids = |wanted: &dyn Fn(pg_sys::Relation) -> bool| {
                memory::oid_list(
                    opened
                        .iter()
                        .filter(|&&table| wanted(table))
                        .map(|&table| (*table).rd_id),
                )
            };
            let decoded = pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as c_int;
            let logged = oids(&|table| {
                decoded
                    && (*(*table).rd_rel).relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT
            });
            let all = oids(&|_| true);
            let _user = if as_table_owner && compat::MAJOR < 16 {
                owner_for_triggers(&opened)?
            } else {
                None
            };
            if !opened.is_empty() {
                let list = memory::pointer_list(opened.iter().copied());
                transaction::with_snapshot(|| {
                    compat::truncate(list, all, logged, restart_identity, as_table_owner)
                });
                pg_sys::CommandCounterIncrement();
            }
            Ok(())
        });
        opened
            .into_iter()
            .for_each(|table| pg_sys::relation_close(table, pg_sys::NoLock as c_int));
        outcome
    })
}

/// Before 16 the server runs all TRUNCATE triggers as one user. That can be their tables' owner
/// only if they share one.
unsafe fn owner_for_triggers(tables: &[pg_sys::Relation]) -> Result<Option<Impersonation>> {
    // SAFETY: the caller has the tables open.
    unsafe {
        let is_truncate = |trigger: &pg_sys::Trigger| {
            u32::from(trigger.tgtype as u16) & pg_sys::TRIGGER_TYPE_TRUNCATE != 0
        };
        let mut triggered = tables
            .iter()
            .filter(|&&table| rel_info::firing_triggers(table).any(is_truncate));
        let Some(&first) = triggered.next() else {
            return Ok(None);
        };
        let owner = (*(*first).rd_rel).relowner;
        if let Some(&other) = triggered.find(|&&table| (*(*table).rd_rel).relowner != owner) {
            let (first, other) = (rel_info::name_of(first), rel_info::name_of(other));
            let message = format!(
                "tables \"{first}\" and \"{other}\" have TRUNCATE triggers and different owners"
            );
            let report =
                crate::Report::new(pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED, message);
            return Err(report
                .hint("Before PostgreSQL 16, tables that are truncated together need one owner.")
                .into());
        }
        Impersonation::table_owner(owner)
    }
}
