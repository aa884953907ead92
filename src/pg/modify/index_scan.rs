//! An equality scan of the index that suits a key best. It stays open from row to row.
//!
//! Every `unsafe fn` here needs its `ResultRel` to be live, as `result_rel` defines that.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Relation, ScanDirection::ForwardScanDirection, ScanKeyData, Snapshot};

use super::convert::Value;
use super::entries::open_indexes;
use super::relcache;
use super::result_rel::ResultRel;
use super::tuple_search::KeyColumn;
use crate::pg::{compat, memory};

pub struct IndexScan {
    scan: pg_sys::IndexScanDesc,
    keys: Vec<ScanKeyData>,
    /// The descriptor's position for each of `keys`.
    positions: Vec<usize>,
    merit: Merit,
    finds_nulls: bool,
}

/// Compared field by field, so the first matters most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    is_replica_identity: bool,
    is_primary_key: bool,
    is_unique: bool,
    columns: usize,
    is_btree: bool,
}

impl IndexScan {
    /// `None` if no index starts with one of `columns`. `snapshot` must outlast the scan.
    pub unsafe fn best_for(
        rel: &ResultRel,
        columns: &[KeyColumn],
        snapshot: Snapshot,
    ) -> Option<IndexScan> {
        // SAFETY: a live `ResultRel` keeps its indexes open, and ends this scan before it closes
        // them.
        unsafe {
            let identity = pg_sys::RelationGetReplicaIndex(rel.table);
            let primary_key = compat::primary_key(rel.table);
            let usable = open_indexes(rel.target).filter_map(|(index, info)| {
                let form = &*(*index).rd_index;
                let returns_rows = (*(*index).rd_indam).amgettuple.is_some();
                if !form.indisvalid || !(*info).ii_Predicate.is_null() || !returns_rows {
                    return None;
                }
                let (positions, keys): (Vec<usize>, Vec<ScanKeyData>) =
                    relcache::key_attributes(form)
                        .enumerate()
                        .map_while(|(number, attribute)| {
                            let column = columns.iter().find(|c| Some(c.attribute) == attribute)?;
                            Some((column.position, equality_key(index, number)?))
                        })
                        .unzip();
                let whole = keys.len() == form.indnkeyatts as usize;
                let merit = Merit {
                    is_replica_identity: whole && form.indexrelid == identity,
                    is_primary_key: whole && form.indexrelid == primary_key,
                    is_unique: whole && form.indisunique,
                    columns: keys.len(),
                    is_btree: (*info).ii_Am == pg_sys::BTREE_AM_OID,
                };
                (!keys.is_empty()).then_some((merit, index, positions, keys))
            });
            let (merit, index, positions, keys) = usable.max_by_key(|(merit, ..)| *merit)?;
            Some(IndexScan {
                scan: compat::begin_index_scan(rel.table, index, snapshot, keys.len() as c_int),
                keys,
                positions,
                merit,
                finds_nulls: (*(*index).rd_indam).amsearchnulls,
            })
        }
    }

    /// Whether it scans the table's own key, so that at most one live row matches.
    pub fn is_table_key(&self) -> bool {
        self.merit.is_replica_identity || self.merit.is_primary_key
    }

    pub fn covers(&self, column: &KeyColumn) -> bool {
        self.positions.contains(&column.position)
    }

    /// Only a B-tree is sure to return nothing but equal values.
    pub fn is_exact(&self) -> bool {
        self.merit.is_btree
    }

    /// A hash index has no entries for NULL.
    pub fn can_find(&self, key: &[Value]) -> bool {
        self.finds_nulls || self.positions.iter().all(|&at| key[at].is_some())
    }

    /// Starts over for `key`. With `None` it lets go of its pages, which VACUUM would wait for.
    #[inline]
    unsafe fn restart(&mut self, rel: &ResultRel, key: Option<&[Value]>) {
        let mut keys = null_mut();
        if let Some(key) = key {
            for (scan_key, &position) in self.keys.iter_mut().zip(&self.positions) {
                scan_key.sk_argument = key[position].unwrap_or(pg_sys::Datum::null());
                scan_key.sk_flags = match key[position] {
                    Some(_) => 0,
                    None => (pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL) as c_int,
                };
            }
            keys = self.keys.as_mut_ptr();
        }
        // SAFETY: the scan was begun on this table with this many keys. It allocates for its own
        // later use, so it runs in the context that lasts as long as it does.
        unsafe {
            let _lasting = memory::Switched::to((*rel.estate).es_query_cxt);
            pg_sys::index_rescan(self.scan, keys, self.keys.len() as c_int, null_mut(), 0);
        }
    }

    /// Puts each row that the index has for `key` in `rel.found`, until `stop` returns true.
    #[inline]
    pub unsafe fn until(&mut self, rel: &ResultRel, key: &[Value], mut stop: impl FnMut() -> bool) {
        // SAFETY: as in `restart`.
        unsafe {
            self.restart(rel, Some(key));
            let advance = || {
                let _lasting = memory::Switched::to((*rel.estate).es_query_cxt);
                pg_sys::index_getnext_slot(self.scan, ForwardScanDirection, rel.found)
            };
            while advance() && !stop() {}
            self.restart(rel, None);
        }
    }

    #[cfg(feature = "extension")]
    pub unsafe fn first_tid(
        &mut self,
        rel: &ResultRel,
        key: &[Value],
    ) -> Option<pg_sys::ItemPointerData> {
        // SAFETY: as in `restart`. The TID is copied before the scan moves.
        unsafe {
            self.restart(rel, Some(key));
            let _lasting = memory::Switched::to((*rel.estate).es_query_cxt);
            let tid = pg_sys::index_getnext_tid(self.scan, ForwardScanDirection);
            let tid = tid.as_ref().copied();
            self.restart(rel, None);
            tid
        }
    }

    pub unsafe fn close(self) {
        // SAFETY: the index is still open, and the scan is consumed.
        unsafe { pg_sys::index_endscan(self.scan) };
    }
}

/// `None` if the column's operator class has no equality.
unsafe fn equality_key(index: Relation, column: usize) -> Option<ScanKeyData> {
    let mut key = ScanKeyData::default();
    // SAFETY: the caller has the index open, and it has this key column.
    unsafe {
        let family = *(*index).rd_opfamily.add(column);
        let input = *(*index).rd_opcintype.add(column);
        let strategy = compat::equality_strategy((*(*index).rd_rel).relam, family)?;
        let operator = pg_sys::get_opfamily_member(family, input, input, strategy as i16);
        if operator == pg_sys::InvalidOid {
            return None;
        }
        let (number, function) = (column as i16 + 1, pg_sys::get_opcode(operator));
        pg_sys::ScanKeyInit(&mut key, number, strategy, function, pg_sys::Datum::null());
        key.sk_collation = *(*index).rd_indcollation.add(column);
    }
    Some(key)
}
