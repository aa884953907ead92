//! Finding rows, across partitions. Every `unsafe fn` here needs the executor's level to be
//! current.

use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::{ERRCODE_CARDINALITY_VIOLATION, ERRCODE_CHECK_VIOLATION};
use pgrx::pg_sys::{self, CmdType};

use super::{Columns, Executor, Key, Locator, ROOT, Step};
use crate::error::{Error, Report, Result};
use crate::pg::modify::cells::Cells;
use crate::pg::modify::duplicates::UniqueIndex;
use crate::pg::modify::entries::ALL;
use crate::pg::modify::hidden_indexes::check_searchable;
use crate::pg::modify::stored::{StoredRow, Version};
use crate::pg::modify::tid_cache::Tid;
use crate::pg::modify::tuple_search::{self, Finding, KeyKind, TupleSearch};
use crate::pg::report;

impl Step<'_> {
    pub fn find(&mut self, key: &Cells) -> Result<Option<StoredRow>> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current, and `found` is read only after a
        // search has filled it.
        unsafe {
            this.convert_key(key, false)?;
            while let Some(index) = this.locate(Locator::Key(key), None)? {
                if this.result_rels[index].lock_found() {
                    return Ok(Some(StoredRow::read(
                        &this.result_rels[index],
                        &this.rel_info.descriptor,
                    )));
                }
            }
            Ok(None)
        }
    }

    /// The rows, locked, that unique indexes would not let stand beside `cells`, the one with the
    /// same key first.
    pub fn conflicts(
        &mut self,
        cells: &Cells,
        replacing: Option<&StoredRow>,
    ) -> Result<Vec<StoredRow>> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current. The target keeps its indexes open,
        // with an IndexInfo for each.
        unsafe {
            this.convert_row(cells);
            match replacing {
                None => this.fill_defaults(cells),
                Some(old) => match this.locate(Locator::Found(old), None)? {
                    Some(index) => {
                        this.merge_found(index, cells);
                        this.copy_row();
                    }
                    None => return Ok(Vec::new()),
                },
            }
            this.release_pins();
            let index = this.route(false)?;
            this.repurpose(index, None);
            this.read_from.push(index);
            let rel = &mut this.result_rels[index];
            check_searchable(rel.table)?;
            rel.flush_rows();
            rel.stage(&this.row);
            rel.compute_generated(CmdType::CMD_INSERT);
            let mut rows: Vec<StoredRow> = Vec::new();
            let mut indexes = UniqueIndex::all_of(rel);
            if let Some(old) = replacing.filter(|old| old.table == (*rel.table).rd_id)
                && this.options.shortcuts
                && tuple_search::fetch(rel, old.tid, &raw mut pg_sys::SnapshotSelfData)
            {
                let unchanged = rel.unchanged_unique_indexes();
                indexes.retain(|index| !unchanged.contains(&index.oid));
                rel.release_pins();
            }
            for unique in indexes {
                if unique.lock_duplicate(rel) {
                    let row = StoredRow::read(rel, &this.rel_info.descriptor);
                    if !rows
                        .iter()
                        .chain(replacing)
                        .any(|known| known.place() == row.place())
                    {
                        rows.push(row);
                    }
                }
                rel.release_pins();
            }
            rel.reset_row_memory();
            Ok(rows)
        }
    }
}

impl Executor {
    /// Finds a row, and returns the member of `result_rels` that holds it in `found`. For a key,
    /// `self.key` must be filled.
    #[inline]
    pub(super) unsafe fn locate(
        &mut self,
        locator: Locator,
        update: Option<&Cells>,
    ) -> Result<Option<usize>> {
        // SAFETY: this level is current, which is all that these calls need.
        unsafe {
            let key = match locator {
                Locator::Key(key) => key,
                Locator::Found(row) => return self.locate_again(row, update),
            };
            loop {
                let (finding, index) = if self.key_routes {
                    let Some(index) = self.route_key()? else {
                        return Ok(None);
                    };
                    (self.search(index, update)?, index)
                } else {
                    self.search_partitions(update)?
                };
                match finding {
                    Finding::Row => return Ok(Some(index)),
                    Finding::Missing => return Ok(None),
                    Finding::Ambiguous if self.options.key.is_none() => {
                        return self.locate_among_twins(key, update).map(Some);
                    }
                    Finding::Ambiguous => return Err(self.ambiguous_key()),
                    Finding::Changed => {
                        pgrx::check_for_interrupts!();
                    }
                    Finding::Blocked(writer) => {
                        self.release_pins();
                        let purpose = pg_sys::XLTW_Oper::XLTW_None;
                        pg_sys::XactLockTableWait(writer, null_mut(), null_mut(), purpose);
                    }
                }
            }
        }
    }

    /// Rows that share a deferrable primary key are told apart by their other columns.
    #[cold]
    unsafe fn locate_among_twins(&mut self, key: &Cells, update: Option<&Cells>) -> Result<usize> {
        let columns = self.rel_info.descriptor.columns();
        let is_given = |&position: &usize| key.is_sent(position) && !columns[position].generated;
        let whole = Key {
            positions: (0..columns.len()).filter(is_given).collect(),
            kind: KeyKind::FirstMatch,
        };
        if whole.positions.len() < columns.iter().filter(|it| !it.generated).count() {
            return Err(self.ambiguous_key());
        }
        // SAFETY: this level is current. The slot keeps the found row when its scan is ended.
        unsafe {
            self.authorize(
                self.granted.0,
                &[(pg_sys::ACL_SELECT, Columns::At(&whole.positions))],
            )?;
            self.set_key(Some(&whole));
            let found = self
                .convert_key(key, false)
                .and_then(|()| self.locate(Locator::Key(key), update));
            self.set_key(None);
            self.convert_key(key, false)?;
            found?.ok_or_else(|| self.ambiguous_key())
        }
    }

    /// `None` for a key that no partition would take, which the server can only say by an error.
    #[inline]
    pub(super) unsafe fn route_key(&mut self) -> Result<Option<usize>> {
        if !self.rel_info.traits.partitioned {
            return Ok(Some(ROOT));
        }
        // SAFETY: this level is current. Routing holds nothing when it refuses a row.
        unsafe { report::unless_refused(ERRCODE_CHECK_VIOLATION, || self.route(true)) }.transpose()
    }

    /// For a key that does not decide the partition. A unique one must be sought in all of them.
    unsafe fn search_partitions(&mut self, update: Option<&Cells>) -> Result<(Finding, usize)> {
        let mut otherwise = Finding::Missing;
        let mut first: Option<(usize, Tid)> = None;
        // SAFETY: this level is current, and a TID is fetched from the table where it was found.
        unsafe {
            for &oid in &self.rel_info.clone().leaves {
                // Opening a partition may wait for its lock.
                self.release_pins();
                let index = self.result_rel_for(oid)?;
                match (self.search(index, update)?, self.key_kind) {
                    (Finding::Missing, _) => {}
                    (blocked @ Finding::Blocked(_), KeyKind::FirstMatch) => otherwise = blocked,
                    (Finding::Row, KeyKind::Unique) if first.is_some() => {
                        otherwise = Finding::Ambiguous;
                        break;
                    }
                    (Finding::Row, KeyKind::Unique) => {
                        let tid = (*self.result_rels[index].found).tts_tid;
                        first = Some((index, tuple_search::tid_of(tid)));
                    }
                    (finding, _) => return Ok((finding, index)),
                }
            }
            let Some((index, tid)) = first else {
                return Ok((otherwise, ROOT));
            };
            self.release_pins();
            self.read_from.push(index);
            let rel = &self.result_rels[index];
            let search = rel.search.as_ref().expect("it has found the row");
            let finding = match otherwise {
                _ if !search.is_settled(rel, tid) => Finding::Changed,
                Finding::Missing => Finding::Row,
                ambiguous => ambiguous,
            };
            Ok((finding, index))
        }
    }

    unsafe fn locate_again(
        &mut self,
        row: &StoredRow,
        update: Option<&Cells>,
    ) -> Result<Option<usize>> {
        if !self.rel_info.leaves.contains(&row.table) {
            return Ok(None);
        }
        // SAFETY: this level is current, and the TID is fetched only if its block still exists.
        unsafe {
            let index = self.result_rel_for(row.table)?;
            self.repurpose(index, update);
            self.read_from.push(index);
            let rel = &self.result_rels[index];
            let unchanged = row.tid.0 < rel.blocks()
                && tuple_search::fetch(rel, row.tid, &raw mut pg_sys::SnapshotSelfData)
                && Version::of(rel).is(&row.version);
            Ok(unchanged.then_some(index))
        }
    }

    #[inline]
    unsafe fn search(&mut self, index: usize, update: Option<&Cells>) -> Result<Finding> {
        // SAFETY: this level is current, so its result relations are live.
        unsafe {
            if update.is_some() {
                self.repurpose(index, update);
            }
            self.read_from.push(index);
            let rel = &mut self.result_rels[index];
            check_searchable(rel.table)?;
            let mut search =
                TupleSearch::take(rel, &self.key_columns, self.key_kind, self.key_routes);
            if search.reads_other_index() {
                rel.flush(ALL);
            } else {
                rel.flush_rows();
            }
            let shortcuts = self.options.shortcuts.then_some(&*self.rel_info);
            let finding = search.find(rel, &self.key, update.is_some(), shortcuts);
            rel.search = Some(search);
            Ok(finding)
        }
    }

    #[cold]
    fn ambiguous_key(&self) -> Error {
        let descriptor = &self.rel_info.descriptor;
        let name = |&position: &usize| descriptor.columns()[position].name();
        let columns: Vec<&str> = self.key_columns.iter().map(name).collect();
        let message = format!(
            "more than one row of table \"{}\" matches the key ({})",
            descriptor.name(),
            columns.join(", ")
        );
        let hint = if self.options.key.is_some() {
            "The key is unique at the source. Remove the rows that do not come from there, \
            or give the source a key that tells them apart."
        } else {
            "The primary key is deferrable. Set every column of the key row to the values of one of them."
        };
        Report::new(ERRCODE_CARDINALITY_VIOLATION, message)
            .hint(hint)
            .into()
    }
}
