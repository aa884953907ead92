//! Finding a row of one physical table by some of its columns, as `RelationFindReplTupleByIndex`
//! and `RelationFindReplTupleSeq` do.
//!
//! A search sees rows that are not committed yet, but never waits. It names the transaction that is
//! in its way, so that the caller can let go of its pages first. Of several equal rows it takes one
//! that nobody is writing: the writer may be a prepared transaction, whose commit only we can
//! apply.
//!
//! Every `unsafe fn` here needs its `ResultRel` to be live, as `result_rel` defines that.

use std::ffi::{CStr, c_int};
use std::hash::Hasher;
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, ItemPointerData, ScanDirection::ForwardScanDirection, Snapshot, TransactionId,
    TupleTableSlot,
};
use rustc_hash::FxHasher;

use super::convert::Value;
use super::index_scan::IndexScan;
use super::next_tid::NextTidGuess;
use super::own_versions;
use super::rel_info::RelInfo;
use super::result_rel::{ResultRel, value_of};
use super::tid_cache::{Tid, TidCache};
use crate::pg::{compat, memory, plain, sys};

/// A guess: below this size a scan is as quick as keeping a `TidCache`.
const LEAST_CACHED_BLOCKS: u32 = 4;

/// What it means if several rows match a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    /// They are alike at the source, and any of them will do.
    FirstMatch,
    /// The source has only one, and we cannot tell which of ours it is.
    Unique,
}

#[derive(Clone, Copy)]
pub struct KeyColumn {
    /// In the descriptor.
    pub position: usize,
    /// In this physical table.
    pub attribute: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// The row is in `ResultRel::found`, with all its attributes extracted.
    Row,
    Missing,
    /// A unique key fits more than one row.
    Ambiguous,
    /// The answer depends on how this transaction ends.
    Blocked(TransactionId),
    /// A row changed during the search, which must be repeated.
    Changed,
}

/// Values that are equal need not be the same, as `1.0` and `1.00` show. The same is preferred.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Match {
    Same,
    Equal,
}

/// How one physical table finds rows by the writer's key columns.
pub struct TupleSearch {
    columns: Vec<KeyColumn>,
    kind: KeyKind,
    index: Option<IndexScan>,
    /// What must still be compared in a row that the table's own key has found.
    unchecked: Vec<KeyColumn>,
    dirty: Snapshot,
    /// One for updates and one for the rest, since a run of each may be under way at once.
    next_tids: [NextTidGuess; 2],
    /// The table has at least this many, and cannot shrink while it is open.
    known_blocks: u32,
}

impl TupleSearch {
    /// Takes the table's search out of `rel`, and plans one if it has none. `key_routes` says that no
    /// other partition can hold the row.
    #[inline]
    pub unsafe fn take(
        rel: &mut ResultRel,
        key: &[usize],
        kind: KeyKind,
        key_routes: bool,
    ) -> TupleSearch {
        // SAFETY: needs only that `rel` is live.
        rel.search
            .take()
            .unwrap_or_else(|| unsafe { TupleSearch::plan(rel, key, kind, key_routes) })
    }

    unsafe fn plan(rel: &ResultRel, key: &[usize], kind: KeyKind, key_routes: bool) -> TupleSearch {
        let column = |&position: &usize| KeyColumn {
            position,
            attribute: rel.attributes[position],
        };
        let columns: Vec<KeyColumn> = key.iter().map(column).collect();
        // SAFETY: the snapshot and the scan go in the context that lasts as long as `rel`.
        let (dirty, index) = unsafe {
            let _lasting = memory::Switched::to((*rel.estate).es_query_cxt);
            let dirty = memory::zeroed::<pg_sys::SnapshotData>();
            (*dirty).snapshot_type = pg_sys::SnapshotType::SNAPSHOT_DIRTY;
            (dirty, IndexScan::best_for(rel, &columns, dirty))
        };
        // Where the source's key is wider than ours, a row that differs in the rest is another row.
        // So it is where a partition's own key says nothing about the other partitions.
        let is_unchecked = |column: &KeyColumn| match &index {
            Some(index) if index.covers(column) => !index.is_exact(),
            _ => kind == KeyKind::Unique || !key_routes,
        };
        TupleSearch {
            unchecked: columns.iter().copied().filter(is_unchecked).collect(),
            columns,
            kind,
            index,
            dirty,
            next_tids: Default::default(),
            known_blocks: 0,
        }
    }

    /// Whether it reads an index that is not the key's, and so may lack entries that wait.
    pub fn reads_other_index(&self) -> bool {
        self.index.as_ref().is_some_and(|scan| !scan.is_table_key())
    }

    pub unsafe fn close(self) {
        if let Some(index) = self.index {
            // SAFETY: the `ResultRel` is still live, so its index is open.
            unsafe { index.close() };
        }
    }

    /// With `shortcuts`, it tries the TIDs where the row is likely to be first.
    #[inline]
    pub unsafe fn find(
        &mut self,
        rel: &ResultRel,
        key: &[Value],
        to_update: bool,
        shortcuts: Option<&RelInfo>,
    ) -> Finding {
        let shortcuts = shortcuts.filter(|_| rel.is_heap);
        // SAFETY: each of these needs only that `rel` is live.
        unsafe {
            if shortcuts.is_some() && self.by_own_version(rel, key) {
                return Finding::Row;
            }
            match (&self.index, self.kind, shortcuts) {
                (Some(index), _, Some(_)) if index.is_table_key() => {
                    self.by_next_tid(rel, key, usize::from(to_update))
                }
                (Some(index), _, None) if index.is_table_key() => self.by_table_key(rel, key),
                (_, KeyKind::Unique, _) => self.only_match(rel, key),
                (None, KeyKind::FirstMatch, Some(info)) => self.by_tid_cache(rel, key, info),
                (_, KeyKind::FirstMatch, _) => match self.first_match(rel, key, Match::Same) {
                    Finding::Missing => self.first_match(rel, key, Match::Equal),
                    finding => finding,
                },
            }
        }
    }

    /// Where the table's own key says that a row is, with no look at the table itself.
    #[cfg(feature = "extension")]
    pub unsafe fn block_of(&mut self, rel: &ResultRel, key: &[Value]) -> Option<u32> {
        let index = self.index.as_mut().filter(|index| index.is_table_key())?;
        // SAFETY: needs only that `rel` is live.
        unsafe { index.first_tid(rel, key).map(|tid| tid_of(tid).0) }
    }

    /// Whether it reads an index, and may stop at the first row that matches.
    #[inline]
    fn uses_own_versions(&self) -> bool {
        let takes_first =
            |index: &IndexScan| index.is_table_key() || self.kind == KeyKind::FirstMatch;
        self.index.as_ref().is_some_and(takes_first)
    }

    #[inline]
    unsafe fn by_own_version(&mut self, rel: &ResultRel, key: &[Value]) -> bool {
        // SAFETY: the TID is fetched only if its block still exists, which a truncation may have
        // changed since it was noted.
        unsafe {
            let hash = || self.hash(rel.found, |column| key[column.position]);
            let guess = own_versions::guess((*rel.table).rd_id, hash);
            let Some(tid) = guess.filter(|_| self.uses_own_versions()) else {
                return false;
            };
            if tid.0 >= self.known_blocks {
                self.known_blocks = rel.blocks();
            }
            tid.0 < self.known_blocks && self.is_at(rel, key, tid)
        }
    }

    /// Notes where the row in `rel.new` has just replaced a version that this transaction wrote.
    pub unsafe fn note_own_version(&self, rel: &ResultRel) {
        // SAFETY: as in `note_written`.
        unsafe {
            if self.uses_own_versions() && (*rel.new).tts_tid.ip_posid != 0 {
                pg_sys::slot_getallattrs(rel.new);
                let hash = self.hash(rel.new, |column| value_of(rel.new, column.attribute));
                own_versions::note((*rel.table).rd_id, hash, tid_of((*rel.new).tts_tid));
            }
        }
    }

    /// The key is unique, so a row that has it and that nobody is writing is the one that the index
    /// would find.
    #[inline]
    unsafe fn by_next_tid(&mut self, rel: &ResultRel, key: &[Value], run: usize) -> Finding {
        // SAFETY: a guess is in a block that held a row, and our lock keeps the table from
        // shrinking.
        unsafe {
            let finding = match self.next_tids[run].guess() {
                Some(tid) if self.is_at(rel, key, tid) => Finding::Row,
                _ => self.by_table_key(rel, key),
            };
            if finding == Finding::Row {
                self.next_tids[run].note_found(tid_of((*rel.found).tts_tid));
            }
            finding
        }
    }

    #[inline]
    unsafe fn by_table_key(&mut self, rel: &ResultRel, key: &[Value]) -> Finding {
        let index = self.index.as_mut().expect("the caller saw an index");
        let mut finding = Finding::Missing;
        // SAFETY: the scan has just put a row in `rel.found` each time that it asks.
        unsafe {
            index.until(rel, key, || {
                // A row that is being written may yet come to match in the unchecked columns, but
                // then the scan meets its new version too.
                if matches(&self.unchecked, rel.found, key, Match::Equal) {
                    finding = writer(self.dirty).map_or(Finding::Row, Finding::Blocked);
                }
                finding != Finding::Missing
            });
        }
        finding
    }

    unsafe fn first_match(&mut self, rel: &ResultRel, key: &[Value], how: Match) -> Finding {
        let mut finding = Finding::Missing;
        // SAFETY: needs only that `rel` is live.
        unsafe {
            self.each_match(rel, key, how, |writer| {
                finding = writer.map_or(Finding::Row, Finding::Blocked);
                finding == Finding::Row
            });
        }
        finding
    }

    /// No index of ours vouches for the key, so only seeing every match proves that there is one.
    unsafe fn only_match(&mut self, rel: &ResultRel, key: &[Value]) -> Finding {
        let (mut finding, mut first) = (Finding::Missing, None);
        // SAFETY: a match is in `rel.found` during each call, and its TID is one of this table.
        unsafe {
            self.each_match(rel, key, Match::Equal, |writer| {
                finding = match (writer, first) {
                    (Some(writer), _) => Finding::Blocked(writer),
                    (None, Some(_)) => Finding::Ambiguous,
                    (None, None) => Finding::Row,
                };
                first.get_or_insert(tid_of((*rel.found).tts_tid));
                finding != Finding::Row
            });
            // If the first has been updated meanwhile, the second may be its new version.
            match (finding, first) {
                (Finding::Row | Finding::Ambiguous, Some(tid)) if !self.is_settled(rel, tid) => {
                    Finding::Changed
                }
                _ => finding,
            }
        }
    }

    /// The second search of a table builds the cache, which later ones use.
    unsafe fn by_tid_cache(&mut self, rel: &ResultRel, key: &[Value], info: &RelInfo) -> Finding {
        // SAFETY: a cached TID is fetched only if its block still exists.
        unsafe {
            let blocks = rel.blocks();
            let mut caches = info.tid_caches.borrow_mut();
            let mut cache = (blocks >= LEAST_CACHED_BLOCKS)
                .then(|| caches.entry((*rel.table).rd_id).or_default());
            if let Some(cache) = &mut cache {
                cache.use_attributes(self.columns.iter().map(|column| column.attribute));
                if cache.needs_build() {
                    cache.begin_build();
                    scan_until(rel, self.dirty, || !self.add_to(cache, rel.found));
                }
                let hash = self.hash(rel.found, |column| key[column.position]);
                while let Some(tid) = cache.take(hash) {
                    if tid.0 < blocks && self.is_at(rel, key, tid) {
                        return Finding::Row;
                    }
                }
            }
            match (self.first_match(rel, key, Match::Same), cache) {
                (Finding::Missing, _) => self.first_match(rel, key, Match::Equal),
                (Finding::Row, Some(cache)) => {
                    cache.note_miss();
                    Finding::Row
                }
                (finding, _) => finding,
            }
        }
    }

    /// Notes where the row in `rel.new` was just written.
    #[inline]
    pub unsafe fn note_written(&self, rel: &ResultRel, info: &RelInfo) {
        // SAFETY: the caller has written the row, so the slot holds it. A BEFORE trigger that
        // skipped it has left the TID invalid.
        unsafe {
            if self.index.is_none()
                && self.kind == KeyKind::FirstMatch
                && let Some(cache) = info.tid_caches.borrow_mut().get_mut(&(*rel.table).rd_id)
                && cache.is_built()
                && (*rel.new).tts_tid.ip_posid != 0
            {
                pg_sys::slot_getallattrs(rel.new);
                self.add_to(cache, rel.new);
            }
        }
    }

    /// Returns false if there is no more room.
    unsafe fn add_to(&self, cache: &mut TidCache, slot: *mut TupleTableSlot) -> bool {
        let most_bytes = plain::maintenance_work_mem() as usize * 1024;
        // SAFETY: the caller passes a row of this table, with its attributes extracted.
        unsafe {
            let hash = self.hash(slot, |column| value_of(slot, column.attribute));
            cache.add(hash, tid_of((*slot).tts_tid), most_bytes)
        }
    }

    /// Puts each row that matches in `rel.found`, and tells `stop` who is writing it, until that
    /// returns true.
    unsafe fn each_match(
        &mut self,
        rel: &ResultRel,
        key: &[Value],
        how: Match,
        mut stop: impl FnMut(Option<TransactionId>) -> bool,
    ) {
        // SAFETY: both scans have just put a row in `rel.found` each time that they ask.
        unsafe {
            let visit = || matches(&self.columns, rel.found, key, how) && stop(writer(self.dirty));
            match self.index.as_mut().filter(|index| index.can_find(key)) {
                Some(index) => index.until(rel, key, visit),
                None => scan_until(rel, self.dirty, visit),
            }
        }
    }

    /// Fetches the row at `tid`, whose block must exist. True if there is one, and nobody is
    /// writing it.
    #[inline]
    pub unsafe fn is_settled(&self, rel: &ResultRel, tid: Tid) -> bool {
        // SAFETY: the caller vouches for the block, and the snapshot lasts as long as `rel`.
        unsafe { fetch(rel, tid, self.dirty) && writer(self.dirty).is_none() }
    }

    #[inline]
    unsafe fn is_at(&self, rel: &ResultRel, key: &[Value], tid: Tid) -> bool {
        // SAFETY: the caller vouches for the block, and the row is compared only once it is
        // fetched.
        unsafe { self.is_settled(rel, tid) && matches(&self.columns, rel.found, key, Match::Same) }
    }

    unsafe fn hash(&self, slot: *mut TupleTableSlot, value: impl Fn(&KeyColumn) -> Value) -> u32 {
        let mut hasher = FxHasher::default();
        for column in &self.columns {
            // SAFETY: the slot is one of this table, and the value is of the attribute's type.
            hasher.write_u64(value(column).map_or(0, |datum| unsafe {
                let attribute = compat::attribute((*slot).tts_tupleDescriptor, column.attribute);
                if attribute.attbyval {
                    by_value_bits(datum, attribute.attlen)
                } else {
                    sys::datum_image_hash(datum, false, attribute.attlen.into()).into()
                }
            }));
        }
        let hash = hasher.finish();
        (hash ^ (hash >> 32)) as u32
    }
}

/// Puts each row in `rel.found`, with its attributes extracted, until `stop` returns true.
unsafe fn scan_until(rel: &ResultRel, snapshot: Snapshot, mut stop: impl FnMut() -> bool) {
    // SAFETY: the table is open. The last row is copied before the scan, which owns its header,
    // ends.
    unsafe {
        let scan = pg_sys::table_beginscan(rel.table, snapshot, 0, null_mut());
        let row_memory = memory::new_context(pg_sys::CurrentMemoryContext);
        let mut stopped = false;
        while !stopped && pg_sys::table_scan_getnextslot(scan, ForwardScanDirection, rel.found) {
            pg_sys::slot_getallattrs(rel.found);
            let switched = memory::Switched::to(row_memory);
            stopped = stop();
            drop(switched);
            if !(*row_memory).isReset {
                pg_sys::MemoryContextReset(row_memory);
            }
        }
        if stopped {
            pg_sys::ExecMaterializeSlot(rel.found);
            pg_sys::slot_getallattrs(rel.found);
        }
        pg_sys::table_endscan(scan);
        pg_sys::MemoryContextDelete(row_memory);
    }
}

/// Extracts all of the row's attributes on the way.
#[inline]
unsafe fn matches(
    columns: &[KeyColumn],
    slot: *mut TupleTableSlot,
    key: &[Value],
    how: Match,
) -> bool {
    // SAFETY: the caller's slot holds a row, and each pair of values is of its attribute's type.
    unsafe {
        pg_sys::slot_getallattrs(slot);
        columns.iter().all(|column| {
            let (wanted, stored) = match (key[column.position], value_of(slot, column.attribute)) {
                (Some(wanted), Some(stored)) => (wanted, stored),
                (wanted, stored) => return wanted.is_none() && stored.is_none(),
            };
            let attribute = compat::attribute((*slot).tts_tupleDescriptor, column.attribute);
            are_same(attribute, wanted, stored)
                || (how == Match::Equal && are_equal(attribute, wanted, stored))
        })
    }
}

/// Whether two values of the attribute's type have the same bytes.
#[inline]
pub unsafe fn are_same(
    attribute: &pg_sys::FormData_pg_attribute,
    left: pg_sys::Datum,
    right: pg_sys::Datum,
) -> bool {
    if attribute.attbyval {
        by_value_bits(left, attribute.attlen) == by_value_bits(right, attribute.attlen)
    } else {
        // SAFETY: the caller passes two values of the attribute's type.
        unsafe { sys::datum_image_eq(left, right, false, attribute.attlen.into()) }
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

/// The other transaction that is inserting or changing the row which `dirty` saw last.
#[inline]
pub unsafe fn writer(dirty: Snapshot) -> Option<TransactionId> {
    // SAFETY: the caller's snapshot is alive, and the server fills these in at each row it tests.
    let writers = unsafe { [(*dirty).xmin, (*dirty).xmax] };
    writers
        .into_iter()
        .find(|&xid| xid != pg_sys::InvalidTransactionId)
}

pub fn tid_of(pointer: ItemPointerData) -> Tid {
    pgrx::itemptr::item_pointer_get_both(pointer)
}

/// Puts the row at this TID, whose block must exist, in `rel.found`, if `snapshot` sees one
/// there.
pub unsafe fn fetch(rel: &ResultRel, (block, offset): Tid, snapshot: Snapshot) -> bool {
    let mut pointer = ItemPointerData::default();
    pgrx::itemptr::item_pointer_set_all(&mut pointer, block, offset);
    // SAFETY: the table is open, and the caller vouches for the block. The access method checks the
    // offset.
    unsafe {
        let found =
            pg_sys::table_tuple_fetch_row_version(rel.table, &mut pointer, snapshot, rel.found);
        if found {
            pg_sys::slot_getallattrs(rel.found);
        }
        found
    }
}
