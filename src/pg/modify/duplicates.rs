//! Finding the row that a unique index would not let stand beside the staged one.
//!
//! `ExecCheckIndexConstraints` does the same, but waits for that row's writer with its page pinned.
//! Every `unsafe fn` here needs its `ResultRel` to be live.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, IndexInfo, Relation, ScanDirection::ForwardScanDirection};

use super::entries::{MOST_COLUMNS, open_indexes};
use super::result_rel::ResultRel;
use super::tuple_search;
use crate::pg::{compat, memory};

/// An open unique index that is checked at once.
pub struct UniqueIndex {
    pub oid: pg_sys::Oid,
    index: Relation,
    info: *mut IndexInfo,
}

impl UniqueIndex {
    /// The key's comes first.
    pub unsafe fn all_of(rel: &ResultRel) -> Vec<UniqueIndex> {
        // SAFETY: the indexes are open, and what is added to an IndexInfo lasts as long as it does.
        unsafe {
            let _lasting = memory::Switched::to((*rel.estate).es_query_cxt);
            let mut unique = Vec::new();
            for (index, info) in open_indexes(rel.target) {
                let checked_at_once =
                    (*info).ii_ReadyForInserts && (*(*index).rd_index).indimmediate;
                if (*info).ii_Unique && (*info).ii_ExclusionOps.is_null() && checked_at_once {
                    if (*info).ii_UniqueOps.is_null() {
                        pg_sys::BuildSpeculativeIndexInfo(index, info);
                    }
                    let oid = (*index).rd_id;
                    unique.push(UniqueIndex { oid, index, info });
                }
            }
            let keys = [
                pg_sys::RelationGetReplicaIndex(rel.table),
                compat::primary_key(rel.table),
            ];
            let place = |oid| keys.iter().position(|&key| key == oid);
            unique.sort_by_key(|it| place(it.oid).unwrap_or(keys.len()));
            unique
        }
    }

    /// Locks the row that has the staged one's entry, and leaves it in `rel.found`. False if there
    /// is none. The staged row must not point into the found one.
    pub unsafe fn lock_duplicate(&self, rel: &ResultRel) -> bool {
        // SAFETY: the index is one of `rel`. The snapshot outlives each scan, and the slot has a
        // pin of its own on the row that a scan leaves in it.
        unsafe {
            let Some(mut keys) = self.scan_keys(rel) else {
                return false;
            };
            let count = keys.len() as c_int;
            let mut dirty = pg_sys::SnapshotData {
                snapshot_type: pg_sys::SnapshotType::SNAPSHOT_DIRTY,
                ..Default::default()
            };
            let dirty = &raw mut dirty;
            loop {
                let scan = compat::begin_index_scan(rel.table, self.index, dirty, count);
                pg_sys::index_rescan(scan, keys.as_mut_ptr(), count, null_mut(), 0);
                // An inexact match proves nothing. Writing the row will check the index anyway.
                let exists = pg_sys::index_getnext_slot(scan, ForwardScanDirection, rel.found)
                    && !(*scan).xs_recheck;
                pg_sys::index_endscan(scan);
                if !exists {
                    return false;
                }
                match tuple_search::writer(dirty) {
                    Some(writer) => rel.wait_unpinned(writer),
                    None if rel.lock_found() => return true,
                    None => rel.release_pins(),
                }
                pgrx::check_for_interrupts!();
            }
        }
    }

    /// `None` if the staged row would have no entry, or one that equals no other.
    unsafe fn scan_keys(&self, rel: &ResultRel) -> Option<Vec<pg_sys::ScanKeyData>> {
        let (mut values, mut nulls) = ([Datum::null(); MOST_COLUMNS], [false; MOST_COLUMNS]);
        // SAFETY: a row is staged, and `all_of` has looked up an operator for each key column. What
        // an expression computes lasts until the row's memory is reset.
        unsafe {
            let (info, estate) = (self.info, rel.estate);
            if (*estate).es_per_tuple_exprcontext.is_null() {
                pg_sys::MakePerTupleExprContext(estate);
            }
            let context = (*estate).es_per_tuple_exprcontext;
            (*context).ecxt_scantuple = rel.new;
            if !(*info).ii_Predicate.is_null() {
                if (*info).ii_PredicateState.is_null() {
                    (*info).ii_PredicateState =
                        pg_sys::ExecPrepareQual((*info).ii_Predicate, estate);
                }
                if !pg_sys::ExecQual((*info).ii_PredicateState, context) {
                    return None;
                }
            }
            pg_sys::FormIndexDatum(
                info,
                rel.new,
                estate,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            let count = (*info).ii_NumIndexKeyAttrs as usize;
            if nulls[..count].contains(&true) && !compat::nulls_are_equal(info) {
                return None;
            }
            let key = |column: usize| {
                let mut key = pg_sys::ScanKeyData::default();
                let flags = if nulls[column] {
                    pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL
                } else {
                    0
                };
                pg_sys::ScanKeyEntryInitialize(
                    &mut key,
                    flags as c_int,
                    column as i16 + 1,
                    *(*info).ii_UniqueStrats.add(column),
                    pg_sys::InvalidOid,
                    *(*self.index).rd_indcollation.add(column),
                    *(*info).ii_UniqueProcs.add(column),
                    values[column],
                );
                key
            };
            Some((0..count).map(key).collect())
        }
    }
}
