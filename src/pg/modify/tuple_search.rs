//! Finding a row of one physical table by some of its columns. `unsafe fn`s need what those of
//! `leaf` need.
//!
//! Searches see rows that are not committed yet, wait for whoever is writing the one they find, and
//! search again.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, ItemPointerData, Relation, ScanDirection::ForwardScanDirection, Snapshot, TupleTableSlot,
};

use super::convert::Value;
use super::entries::open_indexes;
use super::next_tid::NextTidGuess;
use super::rel_info::{self, RelInfo};
use super::result_rel::{ResultRel, value_of};
use super::tid_cache::{Tid, TidCache};
use crate::pg::{compat, memory, sys};

/// Below this size a scan is as quick as keeping hints.
const HINTED_BLOCKS: u32 = 4;

/// How a leaf finds rows by the writer's key columns. An index scan stays open from row to row.
pub struct TupleSearch {
    /// Each key column's position in the descriptor, and its attribute in this table.
    columns: Vec<(usize, usize)>,
    index: Option<IndexScan>,
    dirty: Snapshot,
    /// One for updates and one for the rest, since a run of each may be under way at once.
    trails: [NextTidGuess; 2],
}

struct IndexScan {
    scan: pg_sys::IndexScanDesc,
    keys: Vec<pg_sys::ScanKeyData>,
    /// The descriptor's position for each of `keys`.
    positions: Vec<usize>,
    /// It is the table's key, so a row that it finds needs no further comparison.
    decisive: bool,
}

/// Values that are equal need not be the same, as `1.0` and `1.00` show. The same is preferred.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Match {
    Same,
    Equal,
}

impl TupleSearch {
    pub unsafe fn plan(leaf: &ResultRel, key: &[usize]) -> TupleSearch {
        let columns: Vec<(usize, usize)> = key
            .iter()
            .map(|&position| (position, leaf.attributes[position]))
            .collect();
        let position_of = |index: Option<usize>| {
            columns
                .iter()
                .find(|column| Some(column.1) == index)
                .map(|c| c.0)
        };
        // SAFETY: see the module. The target keeps its indexes open until the leaf closes, after
        // this lookup.
        unsafe {
            let _lasting = memory::Switched::to((*leaf.estate).es_query_cxt);
            let dirty = memory::zeroed::<pg_sys::SnapshotData>();
            (*dirty).snapshot_type = pg_sys::SnapshotType::SNAPSHOT_DIRTY;
            let keys = [
                pg_sys::RelationGetReplicaIndex(leaf.table),
                compat::primary_key(leaf.table),
            ];
            let usable = open_indexes(leaf.target).filter_map(|(index, _)| {
                let form = &*(*index).rd_index;
                let positions: Vec<usize> = rel_info::key_attributes(index)
                    .map_while(position_of)
                    .collect();
                let whole = positions.len() == form.indnkeyatts as usize;
                let rank = keys
                    .iter()
                    .rev()
                    .position(|&key| key == (*index).rd_id)
                    .filter(|_| whole);
                let fits = (*(*index).rd_rel).relam == pg_sys::BTREE_AM_OID
                    && form.indisvalid
                    && !positions.is_empty()
                    && pg_sys::RelationGetIndexPredicate(index).is_null();
                fits.then_some((
                    (rank, whole && form.indisunique, positions.len()),
                    index,
                    positions,
                ))
            });
            let index =
                usable
                    .max_by_key(|(merit, ..)| *merit)
                    .map(|((rank, ..), index, positions)| IndexScan {
                        scan: compat::begin_index_scan(
                            leaf.table,
                            index,
                            dirty,
                            positions.len() as c_int,
                        ),
                        keys: (0..positions.len())
                            .map(|column| equality_key(index, column))
                            .collect(),
                        positions,
                        decisive: rank.is_some(),
                    });
            TupleSearch {
                columns,
                index,
                dirty,
                trails: Default::default(),
            }
        }
    }

    /// Whether it reads an index that is not the key's, and so may lack entries that wait.
    pub fn reads_other_index(&self) -> bool {
        self.index.as_ref().is_some_and(|index| !index.decisive)
    }

    pub unsafe fn close(self) {
        if let Some(IndexScan { scan, .. }) = self.index {
            // SAFETY: see the module.
            unsafe { pg_sys::index_endscan(scan) };
        }
    }

    /// Puts the row that matches `key` in the leaf's `found`, with all its attributes extracted.
    /// With `facts`, it may take shortcuts.
    #[inline]
    pub unsafe fn find(
        &mut self,
        leaf: &ResultRel,
        key: &[Value],
        to_update: bool,
        facts: Option<&RelInfo>,
    ) -> bool {
        // SAFETY: see the module.
        unsafe {
            loop {
                let found = match &self.index {
                    Some(index) if index.decisive && facts.is_some() && leaf.is_heap => {
                        self.by_trail(leaf, key, usize::from(to_update))
                    }
                    Some(index) if index.decisive => self.by_index(leaf, key, None),
                    Some(_) => [Match::Same, Match::Equal]
                        .into_iter()
                        .any(|how| self.by_index(leaf, key, Some(how))),
                    None => self.without_index(leaf, key, facts),
                };
                if !found || !wait_for_writer(self.dirty, leaf.found) {
                    return found;
                }
            }
        }
    }

    /// The key is unique, so a live row that has it is the one that the index would find. That does
    /// not hold for a row which another transaction is still inserting.
    #[inline]
    unsafe fn by_trail(&mut self, leaf: &ResultRel, key: &[Value], trail: usize) -> bool {
        // SAFETY: see the module. A guess is in a block that held a row, and our lock keeps the
        // table from shrinking.
        unsafe {
            let holds_it = |place| {
                fetch(leaf, place, self.dirty)
                    && (*self.dirty).xmin == pg_sys::InvalidTransactionId
                    && self.matches(leaf.found, key, Match::Same)
            };
            let found =
                self.trails[trail].guess().is_some_and(holds_it) || self.by_index(leaf, key, None);
            if found {
                self.trails[trail].note_found(tid_of((*leaf.found).tts_tid));
            }
            found
        }
    }

    #[inline]
    unsafe fn by_index(&mut self, leaf: &ResultRel, key: &[Value], how: Option<Match>) -> bool {
        let IndexScan {
            scan,
            keys,
            positions,
            ..
        } = self.index.as_mut().expect("the caller saw an index");
        for (scan_key, &position) in keys.iter_mut().zip(&*positions) {
            scan_key.sk_argument = key[position].unwrap_or(pg_sys::Datum::null());
            scan_key.sk_flags = if key[position].is_some() {
                0
            } else {
                pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL
            } as c_int;
        }
        // SAFETY: see the module. A scan allocates for its own later use, so it runs in the lasting
        // context.
        unsafe {
            let (scan, lasting) = (*scan, (*leaf.estate).es_query_cxt);
            let switched = memory::Switched::to(lasting);
            pg_sys::index_rescan(scan, keys.as_mut_ptr(), keys.len() as c_int, null_mut(), 0);
            drop(switched);
            loop {
                let switched = memory::Switched::to(lasting);
                let more = pg_sys::index_getnext_slot(scan, ForwardScanDirection, leaf.found);
                drop(switched);
                if !more || how.is_none_or(|how| self.matches(leaf.found, key, how)) {
                    return more;
                }
            }
        }
    }

    /// With `facts`, the second search of a table builds hints, which later ones use.
    unsafe fn without_index(
        &self,
        leaf: &ResultRel,
        key: &[Value],
        facts: Option<&RelInfo>,
    ) -> bool {
        // SAFETY: see the module.
        unsafe {
            let scan = |how| self.scan(leaf, |slot| self.matches(slot, key, how));
            let blocks = pg_sys::RelationGetNumberOfBlocksInFork(
                leaf.table,
                pg_sys::ForkNumber::MAIN_FORKNUM,
            );
            let Some(facts) = facts.filter(|_| leaf.is_heap && blocks >= HINTED_BLOCKS) else {
                return scan(Match::Same) || scan(Match::Equal);
            };
            let mut all = facts.hints.borrow_mut();
            let hints = all.entry((*leaf.table).rd_id).or_default();
            if !hints
                .attributes
                .iter()
                .eq(self.columns.iter().map(|column| &column.1))
            {
                *hints = TidCache::for_attributes(
                    &self
                        .columns
                        .iter()
                        .map(|column| column.1)
                        .collect::<Vec<_>>(),
                );
            }
            if hints.is_crowded()
                || (!hints.overflowed && hints.misses >= if hints.is_built() { 4 } else { 1 })
            {
                hints.reset(blocks as usize * 64);
                self.scan(leaf, |slot| {
                    hints.add(
                        self.hash(slot, |column| value_of(slot, column.1)),
                        tid_of((*slot).tts_tid),
                    );
                    hints.overflowed
                });
            }
            if hints.is_built() {
                let hash = self.hash(leaf.found, |column| key[column.0]);
                while let Some(place) = hints.take(hash) {
                    if place.0 < blocks
                        && fetch(leaf, place, self.dirty)
                        && self.matches(leaf.found, key, Match::Same)
                    {
                        return true;
                    }
                }
            }
            let found = scan(Match::Same);
            hints.misses += u32::from(found);
            found || scan(Match::Equal)
        }
    }

    /// Notes where the row in `slot` was just written.
    #[inline]
    pub unsafe fn note_written(
        &self,
        leaf: &ResultRel,
        slot: *mut TupleTableSlot,
        facts: &RelInfo,
    ) {
        // SAFETY: see the module; `slot` holds a row.
        unsafe {
            if self.index.is_none()
                && let Some(hints) = facts
                    .hints
                    .borrow_mut()
                    .get_mut(&(*leaf.table).rd_id)
                    .filter(|h| h.is_built())
                && (*slot).tts_tid.ip_posid != 0
            {
                pg_sys::slot_getallattrs(slot);
                hints.add(
                    self.hash(slot, |column| value_of(slot, column.1)),
                    tid_of((*slot).tts_tid),
                );
            }
        }
    }

    /// Stops at the first row that `wanted` accepts, and leaves it in the leaf's `found`.
    unsafe fn scan(
        &self,
        leaf: &ResultRel,
        mut wanted: impl FnMut(*mut TupleTableSlot) -> bool,
    ) -> bool {
        // SAFETY: see the module. The row is copied before the scan, which owns its header, ends.
        unsafe {
            let scan = pg_sys::table_beginscan(leaf.table, self.dirty, 0, null_mut());
            let row_memory = memory::new_context(pg_sys::CurrentMemoryContext);
            let mut found = false;
            while !found && pg_sys::table_scan_getnextslot(scan, ForwardScanDirection, leaf.found) {
                pg_sys::slot_getallattrs(leaf.found);
                let switched = memory::Switched::to(row_memory);
                found = wanted(leaf.found);
                drop(switched);
                if !(*row_memory).isReset {
                    pg_sys::MemoryContextReset(row_memory);
                }
            }
            if found {
                pg_sys::ExecMaterializeSlot(leaf.found);
            }
            pg_sys::table_endscan(scan);
            found
        }
    }

    unsafe fn hash(
        &self,
        slot: *mut TupleTableSlot,
        value: impl Fn(&(usize, usize)) -> Value,
    ) -> u64 {
        self.columns.iter().fold(0, |hash: u64, column| {
            // SAFETY: the value is of the attribute's type.
            let part = value(column).map_or(0, |datum| unsafe {
                let attribute = compat::attribute((*slot).tts_tupleDescriptor, column.1);
                match attribute.attbyval {
                    true => by_value_bits(datum, attribute.attlen),
                    false => sys::datum_image_hash(datum, false, attribute.attlen.into()).into(),
                }
            });
            let mixed = u128::from(hash ^ part ^ 0x2545_F491_4F6C_DD1D) * 0x9E37_79B9_7F4A_7C15;
            mixed as u64 ^ (mixed >> 64) as u64
        })
    }

    unsafe fn matches(&self, slot: *mut TupleTableSlot, key: &[Value], how: Match) -> bool {
        // SAFETY: `slot` holds a row, and each pair of values is of its attribute's type.
        unsafe {
            pg_sys::slot_getallattrs(slot);
            self.columns.iter().all(|&(position, index)| {
                match (key[position], value_of(slot, index)) {
                    (Some(wanted), Some(stored)) => {
                        let attribute = compat::attribute((*slot).tts_tupleDescriptor, index);
                        let same = match attribute.attbyval {
                            true => {
                                by_value_bits(wanted, attribute.attlen)
                                    == by_value_bits(stored, attribute.attlen)
                            }
                            false => {
                                sys::datum_image_eq(wanted, stored, false, attribute.attlen.into())
                            }
                        };
                        same || (how == Match::Equal && are_equal(attribute, wanted, stored))
                    }
                    (wanted, stored) => wanted.is_none() && stored.is_none(),
                }
            })
        }
    }
}

/// The bits above a short value's length depend on who made the datum.
fn by_value_bits(datum: pg_sys::Datum, length: i16) -> u64 {
    (datum.value() as u64) << (64 - 8 * length)
}

/// By the type's equality, or where it has none, by the text form.
unsafe fn are_equal(
    attribute: &pg_sys::FormData_pg_attribute,
    left: pg_sys::Datum,
    right: pg_sys::Datum,
) -> bool {
    // SAFETY: the caller passes two values of the attribute's type.
    unsafe {
        let equality = &raw mut (*pg_sys::lookup_type_cache(
            attribute.atttypid,
            pg_sys::TYPECACHE_EQ_OPR_FINFO as c_int,
        ))
        .eq_opr_finfo;
        if (*equality).fn_oid != pg_sys::InvalidOid {
            return pg_sys::FunctionCall2Coll(equality, attribute.attcollation, left, right).value()
                as u8
                != 0;
        }
        let [left, right] =
            [left, right].map(|value| super::stored::text_form(attribute.atttypid, value));
        CStr::from_ptr(left) == CStr::from_ptr(right)
    }
}

unsafe fn equality_key(index: Relation, column: usize) -> pg_sys::ScanKeyData {
    let mut key = pg_sys::ScanKeyData::default();
    let strategy = pg_sys::BTEqualStrategyNumber as u16;
    // SAFETY: the caller has the B-tree open, and it has this key column.
    unsafe {
        let (family, input) = (
            *(*index).rd_opfamily.add(column),
            *(*index).rd_opcintype.add(column),
        );
        let function = pg_sys::get_opcode(pg_sys::get_opfamily_member(
            family,
            input,
            input,
            strategy as i16,
        ));
        pg_sys::ScanKeyInit(
            &mut key,
            column as i16 + 1,
            strategy,
            function,
            pg_sys::Datum::null(),
        );
        key.sk_collation = *(*index).rd_indcollation.add(column);
    }
    key
}

/// If the search met the row in the middle of another transaction's write, waits for that and
/// returns true.
#[inline]
unsafe fn wait_for_writer(dirty: Snapshot, slot: *mut TupleTableSlot) -> bool {
    // SAFETY: see the module; `slot` holds a row.
    unsafe {
        let Some(writer) = [(*dirty).xmin, (*dirty).xmax]
            .into_iter()
            .find(|&xid| xid != pg_sys::InvalidTransactionId)
        else {
            pg_sys::slot_getallattrs(slot);
            return false;
        };
        pg_sys::XactLockTableWait(writer, null_mut(), null_mut(), pg_sys::XLTW_Oper::XLTW_None);
        true
    }
}

pub fn tid_of(pointer: ItemPointerData) -> Tid {
    pgrx::itemptr::item_pointer_get_both(pointer)
}

/// Puts the row at `place`, whose block must exist, in the leaf's `found`, if `snapshot` sees one
/// there.
pub unsafe fn fetch(leaf: &ResultRel, (block, offset): Tid, snapshot: Snapshot) -> bool {
    let mut pointer = ItemPointerData::default();
    pgrx::itemptr::item_pointer_set_all(&mut pointer, block, offset);
    // SAFETY: see the module. The access method checks the offset.
    unsafe {
        let found =
            pg_sys::table_tuple_fetch_row_version(leaf.table, &mut pointer, snapshot, leaf.found);
        if found {
            pg_sys::slot_getallattrs(leaf.found);
        }
        found
    }
}
