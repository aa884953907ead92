//! A table that a local transaction has open, with a handler for each kind of change. They mirror
//! `apply_handle_insert`, `apply_handle_update` and `apply_handle_delete`.

use std::rc::Rc;

use pgrx::pg_sys::Oid;

use super::coalesce::UpdateCoalescer;
use super::policy::Policy;
use super::user_code::{TableCode, UserCode};
use super::{ApplyError, Resolver};
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::pg::modify::{Authorship, Outcome, Pages};
use crate::protocol::pgoutput::{RowChange, Tuple};
use crate::relmap::{AttrMap, RemoteRelation};
use crate::shmem::RowCounts;
use crate::writer::{RelationWriter, ReplicatedRow};

/// What a local transaction's mode, the subscription's policy and the settings allow.
#[derive(Clone, Copy)]
pub struct Shortcuts {
    /// Rows and index entries may be written later.
    pub queues: bool,
    /// A row is written at once, and a unique index is left to raise any conflict.
    pub assumes_no_conflict: bool,
    /// No policy turns a change into writes of another kind.
    pub has_no_policy: bool,
    /// Commit times are not tracked, so nobody knows who last wrote a row.
    pub ignores_authors: bool,
    /// No logical slot decodes this transaction, so nobody sees in which order it writes.
    pub reorders: bool,
}

fn code_of_changes(writer: &RelationWriter, log_change: Oid, shortcuts: Shortcuts) -> TableCode {
    let traits = writer.traits();
    TableCode::of(traits, log_change).of_changes(
        !shortcuts.assumes_no_conflict,
        !shortcuts.has_no_policy || traits.partitioned,
    )
}

pub struct OpenTable {
    writer: RelationWriter,
    remote: Rc<RemoteRelation>,
    map: Rc<AttrMap>,
    /// By the kind of change.
    code: TableCode,
    /// Some of its writes may be waiting.
    is_unflushed: bool,
    shortcuts: Shortcuts,
    policy: Policy,
    coalescer: Option<UpdateCoalescer>,
    /// The change's new row, and its old key if it has one. Their memory serves row after row.
    row: ReplicatedRow,
    old_key: ReplicatedRow,
    has_old_key: bool,
    pub counts: RowCounts,
}

impl OpenTable {
    pub fn new(
        mut writer: RelationWriter,
        remote: &Rc<RemoteRelation>,
        map: Rc<AttrMap>,
        log_change: Oid,
        mut shortcuts: Shortcuts,
        policy: Policy,
    ) -> Result<Self> {
        // No index would tell that a row has been deleted here since.
        shortcuts.assumes_no_conflict &= !policy.is_two_way;
        map.set_key_of(&mut writer)?;
        let code = code_of_changes(&writer, log_change, shortcuts);
        if shortcuts.queues && code.most() != UserCode::Any {
            writer.batch_index_entries();
        }
        let mut table = OpenTable {
            row: writer.new_replicated_row(),
            old_key: writer.new_replicated_row(),
            has_old_key: false,
            counts: RowCounts::default(),
            remote: remote.clone(),
            coalescer: None,
            writer,
            map,
            code,
            is_unflushed: false,
            shortcuts,
            policy,
        };
        if table.can_coalesce() {
            let local = table.map.local();
            table.coalescer = Some(UpdateCoalescer::new(local.key(), local.columns().len()));
        }
        Ok(table)
    }

    pub fn oid(&self) -> Oid {
        self.map.local().oid()
    }

    #[inline]
    pub fn user_code(&self, change: &RowChange) -> UserCode {
        self.code.of_change(change)
    }

    /// Whether its triggers and expressions are as when it was opened. Our lock keeps other sessions
    /// from changing them, but not the code that we run.
    pub fn has_same_code(&self, log_change: Oid) -> bool {
        self.code == code_of_changes(&self.writer, log_change, self.shortcuts)
    }

    #[inline]
    pub fn is_unflushed(&self) -> bool {
        self.is_unflushed
    }

    pub fn note_unflushed(&mut self) {
        self.is_unflushed = true;
    }

    /// Whether leaving out a version of a row can change no outcome, as far as this table goes.
    fn can_coalesce(&self) -> bool {
        let Shortcuts {
            queues,
            assumes_no_conflict,
            reorders,
            ..
        } = self.shortcuts;
        let traits = self.writer.traits();
        let key = self.map.local().key();
        let has_same_key = key.len() == self.map.key_positions().count()
            && self.map.key_positions().all(|at| key.contains(&at));
        queues
            && assumes_no_conflict
            && reorders
            && has_same_key
            && self.code.most() == UserCode::None
            && !traits.has_checks
            && !traits.has_other_unique_index
    }

    #[inline]
    pub fn handle_insert(&mut self, new: Tuple, resolver: &mut Resolver) -> Result<(), ApplyError> {
        self.has_old_key = false;
        if !self.map.fill_row(new, &mut self.row)? {
            // A row filter turns an update into an insert when the row comes into view.
            return Err(failure!(
                ERRCODE_NULL_VALUE_NOT_ALLOWED,
                "Set REPLICA IDENTITY FULL on the provider's table, and call inflow.resync_table.",
                "the provider left a large value out of a new row of \"{}\"",
                self.remote.label()
            )
            .into());
        }
        if !self.shortcuts.assumes_no_conflict {
            resolver.begin_change(self.policy, false);
            resolver.insert(&mut self.writer, &self.map, &self.row)?;
        } else if self.may_queue() {
            self.writer.queue_insert(&self.row)?;
        } else {
            self.writer.insert(&self.row)?;
        }
        Ok(())
    }

    /// Each partition has a queue of its own, so their rows would be written in another order.
    #[inline]
    fn may_queue(&self) -> bool {
        self.shortcuts.queues
            && self.code.insert != UserCode::Any
            && (self.shortcuts.reorders || !self.writer.traits().partitioned)
    }

    #[inline]
    pub fn handle_update(
        &mut self,
        old: Option<Tuple>,
        new: Tuple,
        resolver: &mut Resolver,
    ) -> Result<(), ApplyError> {
        self.set_old_key(old)?;
        self.map.fill_row(new, &mut self.row)?;
        let coalescer = self.coalescer.as_mut().filter(|_| old.is_none());
        let hash = coalescer.as_ref().map(|it| it.hash(&self.row.cells));
        if let (Some(coalescer), Some(hash)) = (coalescer, hash)
            && coalescer.absorb(hash, &self.row.cells)
        {
            return Ok(());
        }
        if self.try_plain_update(resolver)? {
            if let (Some(coalescer), Some(hash)) = (&mut self.coalescer, hash) {
                coalescer.note_written(hash);
            }
            return Ok(());
        }
        self.write_coalesced()?;
        let is_whole = self.policy.is_two_way && self.complete_row();
        let has_changed = |&at: &usize| {
            ![Cell::Unsent, self.row.cells.get(at)].contains(&self.old_key.cells.get(at))
        };
        resolver.begin_change(
            self.policy,
            self.has_old_key && self.map.local().key().iter().any(has_changed),
        );
        let key = if self.has_old_key {
            &self.old_key
        } else {
            &self.row
        };
        match self.writer.find(key)? {
            Some(local) => resolver.update(&mut self.writer, &local, &self.row, is_whole)?,
            None => {
                let is_whole = self.complete_row();
                resolver.update_missing(&mut self.writer, &self.map, &self.row, is_whole)?
            }
        }
        Ok(())
    }

    /// False if the row is missing, or the update may be in conflict.
    #[inline]
    fn try_plain_update(&mut self, resolver: &Resolver) -> Result<bool> {
        let key = if self.has_old_key {
            &self.old_key
        } else {
            &self.row
        };
        if !self.shortcuts.assumes_no_conflict {
            Ok(false)
        } else if self.shortcuts.ignores_authors {
            self.writer.update(key, &self.row)
        } else {
            let is_ours = |author: &_| resolver.is_plainly_ours(author);
            Ok(self.writer.update_if(key, &self.row, is_ours)? == Outcome::Written)
        }
    }

    #[inline]
    pub fn handle_delete(&mut self, old: Tuple, resolver: &mut Resolver) -> Result<(), ApplyError> {
        self.set_old_key(Some(old))?;
        let is_deleted = if self.shortcuts.ignores_authors {
            self.writer.delete(&self.old_key)?
        } else {
            let is_ours = |author: &_| resolver.is_plainly_ours(author);
            self.writer.delete_if(&self.old_key, is_ours)? == Outcome::Written
        };
        if !is_deleted {
            resolver.begin_change(self.policy, false);
            resolver.delete(&mut self.writer, &self.old_key)?;
        }
        Ok(())
    }

    /// Gets ready to find a row. A change with an old key may move or remove a row whose update
    /// still waits, so those are written first.
    #[inline]
    fn set_old_key(&mut self, old: Option<Tuple>) -> Result<(), ApplyError> {
        if self.map.key_positions().next().is_none() {
            return Err(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Give the provider's table a primary key or a replica identity, and call \
                 inflow.resync_table.",
                "the provider sent no key for a row of \"{}\"",
                self.remote.label()
            )
            .into());
        }
        if old.is_some()
            || self
                .coalescer
                .as_ref()
                .is_some_and(UpdateCoalescer::is_full)
        {
            self.write_coalesced()?;
        }
        self.has_old_key = old.is_some();
        if let Some(old) = old {
            self.map.fill_key(old, &mut self.old_key)?;
        }
        Ok(())
    }

    /// An update leaves out a large value that it did not change, but its old key may have it.
    /// Returns whether the row now has a value for each of the provider's columns.
    fn complete_row(&mut self) -> bool {
        let cells = &mut self.row.cells;
        for position in self.map.key_positions().filter(|_| self.has_old_key) {
            if cells.get(position) == Cell::Unsent {
                cells.set(position, self.old_key.cells.get(position));
            }
        }
        self.map.positions().all(|at| cells.get(at) != Cell::Unsent)
    }

    #[inline]
    fn write_coalesced(&mut self) -> Result<(), ApplyError> {
        let Some(coalescer) = &mut self.coalescer else {
            return Ok(());
        };
        for cells in coalescer.drain() {
            let descriptor = self.map.local().clone();
            let row = ReplicatedRow { descriptor, cells };
            // We have written the row before, unless two keys share a hash.
            let is_uncommitted = |author: &Authorship| author.commit_time.is_none();
            if self.writer.update_if(&row, &row, is_uncommitted)? != Outcome::Written {
                return Err(ApplyError::ShortcutFailed(
                    "the row of a coalesced update is missing, or is another's",
                ));
            }
        }
        Ok(())
    }

    /// `has_leaves` says that the pages of the indexes have been announced.
    pub fn prefetch(&mut self, change: RowChange, has_leaves: bool) -> Result<(), ApplyError> {
        let (tuple, pages) = match (change, has_leaves) {
            (RowChange::Insert { .. }, true) => return Ok(()),
            (RowChange::Insert { new }, false) => (new, Pages::AllLeaves),
            (RowChange::Update { old, new }, false) => (old.unwrap_or(new), Pages::KeyLeaf),
            (RowChange::Update { old, new }, true) => (old.unwrap_or(new), Pages::Row),
            (RowChange::Delete { old }, false) => (old, Pages::KeyLeaf),
            (RowChange::Delete { old }, true) => (old, Pages::Row),
        };
        self.map.fill_row(tuple, &mut self.row)?;
        Ok(self.writer.prefetch(&self.row, pages)?)
    }

    /// Writes a short part of what waits, and returns whether more is left.
    pub fn flush_some(&mut self) -> Result<bool, ApplyError> {
        self.write_coalesced()?;
        self.is_unflushed = self.writer.flush_some()?;
        Ok(self.is_unflushed)
    }

    pub fn close(mut self) -> Result<(), ApplyError> {
        self.write_coalesced()?;
        Ok(self.writer.finish()?)
    }

    /// The key of the row that was last being changed.
    pub fn last_key(&self) -> ReplicatedRow {
        let source = if self.has_old_key {
            &self.old_key
        } else {
            &self.row
        };
        let mut key = ReplicatedRow::new(self.map.local());
        for position in self.map.key_positions() {
            key.cells.set(position, source.cells.get(position));
        }
        key
    }
}
