//! Writing a row's index entries. Every `unsafe fn` here needs its `ResultRel` to be live.
//!
//! Entries that arrive in no order each touch another page of their index, and waiting for memory
//! is most of their cost. So those that nothing checks can be collected, and written in the index's
//! order. That is sound for as long as the transaction is open, because until then nobody else sees
//! the rows, or may remove them.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::IndexUniqueCheck::UNIQUE_CHECK_NO;
use pgrx::pg_sys::{
    self, Datum, EState, IndexInfo, List, Relation, ResultRelInfo, TupleTableSlot, Tuplesortstate,
};

use crate::pg::compat::{self, Reindex};
use crate::pg::memory;

/// A table's entries are collected once it has had this many rows. A guess at where sorting repays
/// setting up a sort.
const LEAST_ROWS: usize = 100;
/// They are written at this many, which fit in `SORT_KILOBYTES` unless their keys are long.
const MOST_ROWS: usize = 32 << 10;
/// The default of `work_mem`. A sort that outgrows it goes to disk.
const SORT_KILOBYTES: usize = 4 << 10;
/// A table's partitions divide those figures among them, but not into batches too small to help.
const MOST_SHARES: usize = 16;
/// Over all tables of a process, so that memory does not grow with their number.
const ALL_SORTS_KILOBYTES: usize = 32 << 10;

/// As a limit on the entries to write.
pub const ALL: usize = usize::MAX;

pub const MOST_COLUMNS: usize = pg_sys::INDEX_MAX_KEYS as usize;

thread_local! {
    static KILOBYTES_GRANTED: Cell<usize> = const { Cell::new(0) };
}

struct Sort {
    state: *mut Tuplesortstate,
    index: Relation,
    info: *mut IndexInfo,
    kilobytes: usize,
}

impl Drop for Sort {
    fn drop(&mut self) {
        KILOBYTES_GRANTED.set(KILOBYTES_GRANTED.get() - self.kilobytes);
    }
}

pub struct Entries {
    /// `None` while entries may not wait.
    shares: Option<usize>,
    target: *mut ResultRelInfo,
    estate: *mut EState,
    sorts: Vec<Sort>,
    /// The same table with only the indexes that have no sort. Null until there is a sort.
    unsorted: *mut ResultRelInfo,
    /// Since entries last were written out.
    rows: usize,
    /// The sorts are being read, and take no more.
    sealed: bool,
}

impl Entries {
    pub fn new(target: *mut ResultRelInfo, estate: *mut EState) -> Self {
        Entries {
            shares: None,
            target,
            estate,
            sorts: Vec::new(),
            unsorted: null_mut(),
            rows: 0,
            sealed: false,
        }
    }

    /// Lets entries wait from now on. `leaves` is how many physical tables the writer's rows are
    /// spread over.
    pub fn batch(&mut self, leaves: usize) {
        self.shares = Some(leaves.clamp(1, MOST_SHARES));
    }

    pub fn are_waiting(&self) -> bool {
        !self.sorts.is_empty()
    }

    /// For the row that was just written from `slot`. Returns the deferred unique indexes that must
    /// be checked again. The unique indexes in `unchecked` are known to have no conflict.
    #[inline]
    pub unsafe fn add(
        &mut self,
        slot: *mut TupleTableSlot,
        update: Option<Reindex>,
        unchecked: &[pg_sys::Oid],
    ) -> *mut List {
        // SAFETY: the slot holds a row of the open table, and a sort copies its values.
        unsafe {
            let Some(shares) = self.shares.filter(|_| update != Some(Reindex::Summarizing)) else {
                return self.insert(self.target, slot, update, unchecked);
            };
            if self.sealed || self.rows == MOST_ROWS / shares {
                self.write(ALL);
            }
            self.rows += 1;
            if self.rows == LEAST_ROWS / shares {
                self.begin_sorts(SORT_KILOBYTES / shares);
            }
            for sort in &self.sorts {
                let (mut values, mut nulls) =
                    ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
                let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
                pg_sys::FormIndexDatum(sort.info, slot, self.estate, values, nulls);
                pg_sys::tuplesort_putindextuplevalues(
                    sort.state,
                    sort.index,
                    &raw mut (*slot).tts_tid,
                    values,
                    nulls,
                );
            }
            let rest = if self.are_waiting() {
                self.unsorted
            } else {
                self.target
            };
            self.insert(rest, slot, update, unchecked)
        }
    }

    #[inline]
    unsafe fn insert(
        &self,
        target: *mut ResultRelInfo,
        slot: *mut TupleTableSlot,
        update: Option<Reindex>,
        unchecked: &[pg_sys::Oid],
    ) -> *mut List {
        // SAFETY: the slot holds a row of the open table. The copy of `target` and its arrays
        // outlive the one call that reads them.
        unsafe {
            let is_copy = target != self.target || !unchecked.is_empty();
            let update = update.filter(|_| !is_copy || compat::copy_knows_updated_columns(target));
            if unchecked.is_empty() {
                return compat::insert_index_entries(target, slot, self.estate, update);
            }
            let (mut indexes, mut infos) = (Vec::new(), Vec::new());
            for (index, info) in open_indexes(target) {
                if !unchecked.contains(&(*index).rd_id) {
                    indexes.push(index);
                    infos.push(info);
                    continue;
                }
                let (mut values, mut nulls) =
                    ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
                let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
                let (tid, table) = (&raw mut (*slot).tts_tid, (*target).ri_RelationDesc);
                pg_sys::FormIndexDatum(info, slot, self.estate, values, nulls);
                pg_sys::index_insert(
                    index,
                    values,
                    nulls,
                    tid,
                    table,
                    UNIQUE_CHECK_NO,
                    true,
                    info,
                );
            }
            let mut rest = ResultRelInfo {
                ri_NumIndices: indexes.len() as c_int,
                ri_IndexRelationDescs: indexes.as_mut_ptr(),
                ri_IndexRelationInfo: infos.as_mut_ptr(),
                ..*target
            };
            compat::insert_index_entries(&raw mut rest, slot, self.estate, update)
        }
    }

    #[cold]
    unsafe fn begin_sorts(&mut self, kilobytes: usize) {
        // SAFETY: the indexes stay open for as long as the executor state, which owns the sorts and
        // `unsorted`. That has room for all of them.
        unsafe {
            let _lasting = memory::Switched::to((*self.estate).es_query_cxt);
            if self.unsorted.is_null() {
                let size = (*self.target).ri_NumIndices as usize * size_of::<Relation>();
                self.unsorted = memory::node(pg_sys::NodeTag::T_ResultRelInfo);
                pg_sys::InitResultRelInfo(
                    self.unsorted,
                    (*self.target).ri_RelationDesc,
                    1,
                    null_mut(),
                    0,
                );
                (*self.unsorted).ri_IndexRelationDescs = pg_sys::palloc(size).cast();
                (*self.unsorted).ri_IndexRelationInfo = pg_sys::palloc(size).cast();
            }
            let unsorted = &mut *self.unsorted;
            unsorted.ri_NumIndices = 0;
            for (index, info) in open_indexes(self.target) {
                let checks = (*info).ii_Unique || !(*info).ii_ExclusionOps.is_null();
                let computes = !(*info).ii_Expressions.is_null() || !(*info).ii_Predicate.is_null();
                let fits = (*info).ii_Am == pg_sys::BTREE_AM_OID
                    && (*info).ii_ReadyForInserts
                    && !checks
                    && !computes;
                if fits && KILOBYTES_GRANTED.get() + kilobytes <= ALL_SORTS_KILOBYTES {
                    let state = compat::begin_index_sort(
                        (*self.target).ri_RelationDesc,
                        index,
                        kilobytes as c_int,
                    );
                    KILOBYTES_GRANTED.set(KILOBYTES_GRANTED.get() + kilobytes);
                    self.sorts.push(Sort {
                        state,
                        index,
                        info,
                        kilobytes,
                    });
                } else {
                    let at = unsorted.ri_NumIndices as usize;
                    unsorted.ri_IndexRelationDescs.add(at).write(index);
                    unsorted.ri_IndexRelationInfo.add(at).write(info);
                    unsorted.ri_NumIndices += 1;
                }
            }
        }
    }

    /// Writes at most `limit` of those that wait, and returns what is left of the limit.
    pub unsafe fn write(&mut self, mut limit: usize) -> usize {
        if limit == 0 {
            return 0;
        }
        // SAFETY: an entry has its index's row type, and lasts until its sort is next read.
        unsafe {
            if !std::mem::replace(&mut self.sealed, true) {
                self.sorts
                    .iter()
                    .for_each(|sort| pg_sys::tuplesort_performsort(sort.state));
            }
            let table = (*self.target).ri_RelationDesc;
            let (mut values, mut nulls) = ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
            let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
            while let Some(&Sort {
                state, index, info, ..
            }) = self.sorts.last().filter(|_| limit > 0)
            {
                limit -= 1;
                let entry = pg_sys::tuplesort_getindextuple(state, true);
                if entry.is_null() {
                    pg_sys::tuplesort_end(state);
                    self.sorts.pop();
                } else {
                    let tid = &raw mut (*entry).t_tid;
                    pg_sys::index_deform_tuple(entry, (*index).rd_att, values, nulls);
                    pg_sys::index_insert(
                        index,
                        values,
                        nulls,
                        tid,
                        table,
                        UNIQUE_CHECK_NO,
                        false,
                        info,
                    );
                }
            }
        }
        self.rows = 0;
        self.sealed = self.are_waiting();
        limit
    }
}

/// # Safety
/// `target` must stay open while the result is used.
pub unsafe fn open_indexes(
    target: *mut ResultRelInfo,
) -> impl Iterator<Item = (Relation, *mut IndexInfo)> {
    // SAFETY: by the caller's promise. A target has an IndexInfo for each of its open indexes.
    unsafe {
        let ResultRelInfo {
            ri_IndexRelationDescs: indexes,
            ri_IndexRelationInfo: infos,
            ri_NumIndices: count,
            ..
        } = *target;
        memory::slice(indexes, count)
            .iter()
            .copied()
            .zip(memory::slice(infos, count).iter().copied())
    }
}
