//! Writing a row's index entries. `unsafe fn`s need what those of `leaf` need.
//!
//! Entries that arrive in no order each touch another page of their index, and waiting for memory is most of their cost.
//! So those that nothing checks can be collected, and written in the index's order. That is sound for as long as the
//! transaction is open, because until then nobody else sees the rows, or may remove them.

use std::cell::Cell;

use pgrx::pg_sys::{self, Datum, EState, IndexInfo, List, Relation, ResultRelInfo, TupleTableSlot, Tuplesortstate};

use crate::pg::compat::{self, Reindex};
use crate::pg::memory;

/// A table's entries are collected once it has had this many rows, and written when there are that many.
const LEAST_ROWS: usize = 100;
const MOST_ROWS: usize = 32 << 10;
/// Over all tables of a process, and for each.
const MOST_SORTS: usize = 8;
const SORT_KILOBYTES: i32 = 4 << 10;

/// As a limit on the entries to write.
pub const ALL: usize = usize::MAX;

const MOST_COLUMNS: usize = pg_sys::INDEX_MAX_KEYS as usize;

thread_local! {
    static SORTS: Cell<usize> = const { Cell::new(0) };
}

struct Sort {
    state: *mut Tuplesortstate,
    index: Relation,
    info: *mut IndexInfo,
}

impl Drop for Sort {
    fn drop(&mut self) {
        SORTS.set(SORTS.get() - 1);
    }
}

pub struct Entries {
    pub may_wait: bool,
    target: *mut ResultRelInfo,
    estate: *mut EState,
    sorts: Vec<Sort>,
    /// Since entries last were written out.
    rows: usize,
    /// The sorts are being read, and take no more.
    sealed: bool,
}

impl Entries {
    pub fn new(target: *mut ResultRelInfo, estate: *mut EState) -> Self {
        Entries { may_wait: false, target, estate, sorts: Vec::new(), rows: 0, sealed: false }
    }

    pub fn are_waiting(&self) -> bool {
        !self.sorts.is_empty()
    }

    /// For the row that was just written from `slot`. Returns the deferred unique indexes that must be checked again.
    #[inline]
    pub unsafe fn add(&mut self, slot: *mut TupleTableSlot, update: Option<Reindex>) -> *mut List {
        // SAFETY: see the module. A sort copies its values. If an error leaves an index marked as not ready, the executor
        // is never used again.
        unsafe {
            if !self.may_wait || update == Some(Reindex::Summarizing) {
                return compat::insert_index_entries(self.target, slot, self.estate, update);
            }
            if self.sealed || self.rows == MOST_ROWS {
                self.write(ALL);
            }
            self.rows += 1;
            if self.rows == LEAST_ROWS {
                self.begin_sorts();
            }
            let (mut values, mut nulls) = ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
            let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
            for sort in &self.sorts {
                pg_sys::FormIndexDatum(sort.info, slot, self.estate, values, nulls);
                pg_sys::tuplesort_putindextuplevalues(sort.state, sort.index, &raw mut (*slot).tts_tid, values, nulls);
                (*sort.info).ii_ReadyForInserts = false;
            }
            let deferred = compat::insert_index_entries(self.target, slot, self.estate, update);
            self.sorts.iter().for_each(|sort| (*sort.info).ii_ReadyForInserts = true);
            deferred
        }
    }

    #[cold]
    unsafe fn begin_sorts(&mut self) {
        // SAFETY: see the module. The target has an IndexInfo for each of its open indexes.
        unsafe {
            let (target, _lasting) = (&*self.target, memory::Switched::to((*self.estate).es_query_cxt));
            let infos = memory::slice(target.ri_IndexRelationInfo, target.ri_NumIndices);
            for (&index, &info) in memory::slice(target.ri_IndexRelationDescs, target.ri_NumIndices).iter().zip(infos) {
                let checks = (*info).ii_Unique || !(*info).ii_ExclusionOps.is_null();
                let computes = !(*info).ii_Expressions.is_null() || !(*info).ii_Predicate.is_null();
                let fits = (*info).ii_Am == pg_sys::BTREE_AM_OID && (*info).ii_ReadyForInserts && !checks && !computes;
                if fits && SORTS.get() < MOST_SORTS {
                    let state = compat::begin_index_sort(target.ri_RelationDesc, index, SORT_KILOBYTES);
                    SORTS.set(SORTS.get() + 1);
                    self.sorts.push(Sort { state, index, info });
                }
            }
        }
    }

    /// Writes at most `limit` of those that wait.
    pub unsafe fn write(&mut self, limit: usize) {
        let (mut values, mut nulls) = ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
        let (values, nulls, unchecked) =
            (values.as_mut_ptr(), nulls.as_mut_ptr(), pg_sys::IndexUniqueCheck::UNIQUE_CHECK_NO);
        // SAFETY: see the module. An entry lasts until its sort is next read, and has at most that many columns.
        unsafe {
            if !std::mem::replace(&mut self.sealed, true) {
                self.sorts.iter().for_each(|sort| pg_sys::tuplesort_performsort(sort.state));
            }
            let table = (*self.target).ri_RelationDesc;
            for _ in 0..limit {
                let Some(&Sort { state, index, info }) = self.sorts.last() else { break };
                let entry = pg_sys::tuplesort_getindextuple(state, true);
                if entry.is_null() {
                    pg_sys::tuplesort_end(state);
                    self.sorts.pop();
                } else {
                    pg_sys::index_deform_tuple(entry, (*index).rd_att, values, nulls);
                    pg_sys::index_insert(index, values, nulls, &raw mut (*entry).t_tid, table, unchecked, false, info);
                }
            }
        }
        (self.rows, self.sealed) = (0, self.are_waiting());
    }
}
