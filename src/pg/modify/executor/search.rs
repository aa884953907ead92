//! Finding rows, across partitions. `unsafe fn`s need what those of the parent module need.

use pgrx::pg_sys::{self, CmdType};

use super::{Executor, Locator, Step};
use crate::error::Result;
use crate::pg::modify::cells::Cells;
use crate::pg::modify::entries::ALL;
use crate::pg::modify::stored::{Authorship, StoredRow};
use crate::pg::modify::tuple_search::{self, TupleSearch};
use crate::pg::{compat, memory};

impl Step<'_> {
    pub fn find(&mut self, key: &Cells) -> Result<Option<StoredRow>> {
        let this = self.executor();
        // SAFETY: see the module.
        unsafe {
            this.convert_key(key, false)?;
            while let Some(index) = this.locate(Locator::Key(key), None)? {
                if this.leaves[index].lock_found() {
                    return Ok(Some(StoredRow::read(
                        &this.leaves[index],
                        &this.facts.descriptor,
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
        // SAFETY: see the module. The target keeps its indexes open, with an IndexInfo for each.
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
            let index = this.route(false)?;
            this.repurpose(index, None);
            let leaf = &mut this.leaves[index];
            leaf.flush_rows();
            leaf.stage(&this.row);
            leaf.compute_generated(CmdType::CMD_INSERT);
            let mut rows: Vec<StoredRow> = Vec::new();
            for unique in leaf.unique_indexes() {
                while let Some(other) = compat::index_conflict(
                    leaf.target,
                    leaf.new,
                    leaf.estate,
                    memory::oid_list([unique]),
                ) {
                    if tuple_search::fetch(
                        leaf,
                        tuple_search::tid_of(other),
                        &raw mut pg_sys::SnapshotSelfData,
                    ) && leaf.lock_found()
                    {
                        let row = StoredRow::read(leaf, &this.facts.descriptor);
                        if !rows
                            .iter()
                            .chain(replacing)
                            .any(|known| known.is_same_row(&row))
                        {
                            rows.push(row);
                        }
                        break;
                    }
                    pgrx::check_for_interrupts!();
                }
            }
            leaf.reset_row_memory();
            Ok(rows)
        }
    }
}

impl Executor {
    /// Finds a row, for which `key` must be filled, and returns the leaf that holds it in `found`.
    #[inline]
    pub(super) unsafe fn locate(
        &mut self,
        locator: Locator,
        update: Option<&Cells>,
    ) -> Result<Option<usize>> {
        // SAFETY: see the module.
        unsafe {
            match locator {
                Locator::Key(_) if self.key_routes => {
                    let leaf = self.route(true)?;
                    Ok(self.search(leaf, update).then_some(leaf))
                }
                Locator::Key(_) => {
                    for &oid in &self.facts.clone().leaves {
                        let leaf = self.leaf(oid)?;
                        if self.search(leaf, update) {
                            return Ok(Some(leaf));
                        }
                    }
                    Ok(None)
                }
                Locator::Found(row) if self.facts.leaves.contains(&row.leaf) => {
                    let index = self.leaf(row.leaf)?;
                    self.repurpose(index, update);
                    let leaf = &self.leaves[index];
                    let blocks = pg_sys::RelationGetNumberOfBlocksInFork(
                        leaf.table,
                        pg_sys::ForkNumber::MAIN_FORKNUM,
                    );
                    let unchanged = row.place.0 < blocks
                        && tuple_search::fetch(leaf, row.place, &raw mut pg_sys::SnapshotSelfData)
                        && Authorship::of(leaf.found).xmin == row.authorship.xmin;
                    Ok(unchanged.then_some(index))
                }
                Locator::Found(_) => Ok(None),
            }
        }
    }

    #[inline]
    unsafe fn search(&mut self, index: usize, update: Option<&Cells>) -> bool {
        // SAFETY: see the module.
        unsafe {
            if update.is_some() {
                self.repurpose(index, update);
            }
            let leaf = &mut self.leaves[index];
            let mut lookup = leaf
                .lookup
                .take()
                .unwrap_or_else(|| TupleSearch::plan(leaf, &self.key_columns));
            if lookup.reads_other_index() {
                leaf.flush(ALL);
            } else {
                leaf.flush_rows();
            }
            let found = lookup.find(
                leaf,
                &self.key,
                update.is_some(),
                self.options.shortcuts.then_some(&self.facts),
            );
            leaf.lookup = Some(lookup);
            found
        }
    }
}
