//! Inserting, updating and deleting. Every `unsafe fn` here needs the executor's level to be
//! current.

use pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;
use pgrx::pg_sys;

use super::{Executor, Locator, Modification, Outcome, ROOT, Step};
use crate::error::{Report, Result};
use crate::pg::modify::cells::Cells;
use crate::pg::modify::relcache;
use crate::pg::modify::result_rel::ResultRel;
use crate::pg::modify::stored::Authorship;
use crate::pg::modify::tuple_search::{self, TupleSearch};

impl Step<'_> {
    pub fn insert(&mut self, cells: &Cells, may_queue: bool) -> Result<()> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current, and the row is filled before it is
        // written.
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
        // SAFETY: a `Step` proves that this level is current, and `found` is read only after a
        // search has filled it.
        unsafe {
            if let Some(cells) = update {
                this.convert_row(cells);
            }
            if let Locator::Key(key) = locator {
                this.convert_key(key, update.is_some_and(|cells| std::ptr::eq(cells, key)))?;
            }
            // Each round that fails has seen the end of another transaction that had the row.
            loop {
                let Some(index) = this.locate(locator, update)? else {
                    return Ok(Outcome::Missing);
                };
                if condition
                    .as_mut()
                    .is_some_and(|accepts| !accepts(&Authorship::of(this.result_rels[index].found)))
                {
                    return Ok(Outcome::Declined);
                }
                let written = match update {
                    Some(cells) => this.update_found(index, cells, locator)?,
                    None => this.result_rels[index].delete(this.options.shortcuts),
                };
                this.result_rels[index].reset_row_memory();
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
        // SAFETY: this level is current, and the caller has filled `row`, which is staged first.
        unsafe {
            let index = self.route(false)?;
            self.repurpose(index, None);
            let rel = &mut self.result_rels[index];
            rel.stage(&self.row);
            let unseen = self.options.shortcuts
                && !self.rel_info.traits.calls_user_code
                && rel.triggers().is_none();
            // A `TidCache` needs each row's TID, which a queued row does not have yet.
            let cached = !self.rel_info.tid_caches.borrow().is_empty();
            match queue_size.filter(|_| unseen && !cached) {
                Some(size) => {
                    self.queued_by = Some(self.granted.0);
                    rel.enqueue(size, index != ROOT);
                }
                None => {
                    rel.insert();
                    if cached {
                        let search = TupleSearch::take(
                            rel,
                            &self.key_columns,
                            self.key_kind,
                            self.key_routes,
                        );
                        search.note_written(rel, &self.rel_info);
                        rel.search = Some(search);
                    }
                }
            }
            rel.reset_row_memory();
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
        // SAFETY: this level is current, and the caller has found a row in this table.
        unsafe {
            self.merge_found(index, cells);
            let rel = &mut self.result_rels[index];
            rel.stage(&self.row);
            let routed_alike =
                matches!(locator, Locator::Key(key) if std::ptr::eq(key, cells)) && self.key_routes;
            if index == ROOT
                || routed_alike
                || pg_sys::ExecPartitionCheck(rel.target, rel.new, rel.estate, false)
            {
                let is_hot = self.options.shortcuts && rel.found_is_own();
                let written = rel.update(self.options.shortcuts, index != ROOT);
                if written && is_hot {
                    let search =
                        TupleSearch::take(rel, &self.key_columns, self.key_kind, self.key_routes);
                    search.note_own_version(rel);
                    rel.search = Some(search);
                }
                if rel.entries.are_waiting() {
                    self.queued_by = Some(self.granted.0);
                }
                if let Some(search) = rel.search.as_ref().filter(|_| written) {
                    search.note_written(rel, &self.rel_info);
                }
                return Ok(written);
            }
            // The row moves to another partition. That must exist before anything is deleted.
            refuse_to_cascade(rel)?;
            self.copy_row();
            // Routing may wait for a lock, and a copy of the found row needs no pin.
            pg_sys::ExecMaterializeSlot(self.result_rels[index].found);
            self.route(false)?;
            let rel = &mut self.result_rels[index];
            let tid = tuple_search::tid_of((*rel.found).tts_tid);
            if !rel.delete(self.options.shortcuts) {
                return Ok(false);
            }
            // A BEFORE trigger may have kept the old row, and then there must be no second one.
            if rel.triggers().is_none()
                || !tuple_search::fetch(rel, tid, &raw mut pg_sys::SnapshotSelfData)
            {
                rel.release_pins();
                self.insert_row(None)?;
            }
            Ok(true)
        }
    }
}

/// A row moves between partitions by a delete and an insert. A foreign key's ON DELETE action would
/// take that for a real delete, and remove or change the rows that refer to it.
unsafe fn refuse_to_cascade(rel: &ResultRel) -> Result<()> {
    const ACTIONS: [u32; 3] = [
        pg_sys::F_RI_FKEY_CASCADE_DEL,
        pg_sys::F_RI_FKEY_SETNULL_DEL,
        pg_sys::F_RI_FKEY_SETDEFAULT_DEL,
    ];
    // SAFETY: the caller's table is open, and no invalidation is read while its triggers are.
    let table = unsafe {
        if !relcache::firing_triggers(rel.table)
            .any(|trigger| ACTIONS.contains(&trigger.tgfoid.to_u32()))
        {
            return Ok(());
        }
        relcache::name_of(rel.table)
    };
    let message = format!(
        "cannot move a row out of partition \"{table}\", because a foreign key has an ON DELETE action for it"
    );
    let hint =
        "Move the row with SQL's UPDATE, or write where the foreign key's triggers do not fire.";
    Err(Report::new(ERRCODE_FEATURE_NOT_SUPPORTED, message)
        .hint(hint)
        .into())
}
