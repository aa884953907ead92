//! Inserting, updating and deleting. `unsafe fn`s need what those of the parent module need.

use pgrx::pg_sys;

use super::{Executor, Locator, Modification, Outcome, ROOT, Step};
use crate::error::Result;
use crate::pg::modify::cells::Cells;
use crate::pg::modify::stored::Authorship;
use crate::pg::modify::tuple_search::{self, TupleSearch};

impl Step<'_> {
    pub fn insert(&mut self, cells: &Cells, may_queue: bool) -> Result<()> {
        let this = self.executor();
        // SAFETY: see the module.
        unsafe {
            this.convert_row(cells);
            this.fill_defaults(cells);
            this.insert_row(may_queue.then_some(cells.size()))
        }
    }

    pub fn modify(
        &mut self,
        locator: Locator,
        modification: Modification,
        mut condition: Option<&mut dyn FnMut(&Authorship) -> bool>,
    ) -> Result<Outcome> {
        let this = self.executor();
        let update = match modification {
            Modification::Update(cells) => Some(cells),
            Modification::Delete => None,
        };
        // SAFETY: see the module.
        unsafe {
            if let Some(cells) = update {
                this.convert_row(cells);
            }
            if let Locator::Key(key) = locator {
                this.convert_key(key, update.is_some_and(|cells| std::ptr::eq(cells, key)))?;
            }
            // Each round that fails has seen another transaction commit a change to the row.
            loop {
                let Some(index) = this.locate(locator, update)? else {
                    return Ok(Outcome::Missing);
                };
                if condition
                    .as_mut()
                    .is_some_and(|accepts| !accepts(&Authorship::of(this.leaves[index].found)))
                {
                    return Ok(Outcome::Declined);
                }
                let written = match update {
                    Some(cells) => this.update_found(index, cells, locator)?,
                    None => this.leaves[index].delete(this.options.shortcuts),
                };
                this.leaves[index].reset_row_memory();
                if written {
                    return Ok(Outcome::Written);
                }
                pgrx::check_for_interrupts!();
            }
        }
    }
}

impl Executor {
    #[inline]
    unsafe fn insert_row(&mut self, queue_size: Option<usize>) -> Result<()> {
        // SAFETY: see the module.
        unsafe {
            let index = self.route(false)?;
            self.repurpose(index, None);
            let leaf = &mut self.leaves[index];
            leaf.stage(&self.row);
            let unseen = self.options.shortcuts
                && !self.facts.traits.calls_user_code
                && leaf.triggers().is_none();
            // TidCache need each row's place, which a queued row does not have yet.
            let hinted = !self.facts.hints.borrow().is_empty();
            match queue_size.filter(|_| unseen && !hinted) {
                Some(size) => {
                    self.queued_by = Some(self.granted.0);
                    leaf.enqueue(size, index != ROOT);
                }
                None => {
                    leaf.insert();
                    if hinted {
                        let lookup = leaf
                            .lookup
                            .take()
                            .unwrap_or_else(|| TupleSearch::plan(leaf, &self.key_columns));
                        lookup.note_written(leaf, leaf.new, &self.facts);
                        leaf.lookup = Some(lookup);
                    }
                }
            }
            leaf.reset_row_memory();
        }
        Ok(())
    }

    #[inline]
    unsafe fn update_found(
        &mut self,
        index: usize,
        cells: &Cells,
        locator: Locator,
    ) -> Result<bool> {
        // SAFETY: see the module; the caller found a row.
        unsafe {
            self.merge_found(index, cells);
            let leaf = &mut self.leaves[index];
            leaf.stage(&self.row);
            let routed_alike =
                matches!(locator, Locator::Key(key) if std::ptr::eq(key, cells)) && self.key_routes;
            if index == ROOT
                || routed_alike
                || pg_sys::ExecPartitionCheck(leaf.target, leaf.new, leaf.estate, false)
            {
                let written = leaf.update(self.options.shortcuts, index != ROOT);
                if leaf.entries.are_waiting() {
                    self.queued_by = Some(self.granted.0);
                }
                if let Some(lookup) = leaf.lookup.as_ref().filter(|_| written) {
                    lookup.note_written(leaf, leaf.new, &self.facts);
                }
                return Ok(written);
            }
            // The row moves to another partition. That must exist before anything is deleted.
            self.copy_row();
            self.route(false)?;
            let leaf = &mut self.leaves[index];
            let place = tuple_search::tid_of((*leaf.found).tts_tid);
            if !leaf.delete(self.options.shortcuts) {
                return Ok(false);
            }
            // A BEFORE trigger may have kept the old row, and then there must be no second one.
            if leaf.triggers().is_none()
                || !tuple_search::fetch(leaf, place, &raw mut pg_sys::SnapshotSelfData)
            {
                self.insert_row(None)?;
            }
            Ok(true)
        }
    }
}
