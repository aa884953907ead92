//! Writing a row where the local table may disagree, and resolving that by the table's policy. The
//! kinds of conflict have the names that PostgreSQL 18 gives them.

use std::borrow::Cow;
use std::slice;

use pgrx::pg_sys::Oid;

use super::Authors;
use super::handler::{self, Answer};
use super::policy::{Author, Policy};
use super::two_way::TwoWay;
use crate::catalog::conflicts::{self, Conflict};
use crate::catalog::options::OnConflict;
use crate::catalog::tables::Table;
use crate::catalog::tombstones;
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::pg::modify::Authorship;
use crate::protocol::pgoutput::SourceXact;
use crate::relmap::{self, AttrMap};
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

/// How a conflict ends.
enum Verdict<'r> {
    Write(Cow<'r, ReplicatedRow>),
    KeepLocal,
    /// The remote row is written as if nothing were in its way, so that an index raises its error.
    Fail,
}

/// Resolves the conflicts of one local transaction.
pub struct Resolver<'a> {
    authors: &'a mut Authors,
    /// That of the table which is being written.
    policy: Policy,
    /// `None` in a copy, whose rows have no commit time.
    source: Option<SourceXact>,
    conflicts: u64,
    /// The tables in which a row met another row, and not just its own earlier version.
    contested: Vec<Oid>,
    two_way: TwoWay,
    /// The other server cannot be relied on to settle the present change's conflicts alike.
    may_diverge: bool,
    /// Earlier writes may be waiting, which a handler would not see.
    is_hasty: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(authors: &'a mut Authors) -> Self {
        Resolver {
            policy: Policy::of(&authors.subscription, None),
            authors,
            source: None,
            conflicts: 0,
            contested: Vec::new(),
            two_way: TwoWay::default(),
            may_diverge: false,
            is_hasty: false,
        }
    }

    pub fn for_copy(authors: &'a mut Authors, table: &Table) -> Self {
        let mut resolver = Resolver::new(authors);
        resolver.policy = resolver.policy_for(table);
        resolver.policy.spares_local_writes = resolver.policy.is_two_way && table.is_heal;
        resolver
    }

    pub(super) fn policy_for(&self, table: &Table) -> Policy {
        Policy::of(&self.authors.subscription, Some(table))
    }

    pub(super) fn set_hasty(&mut self, is_hasty: bool) {
        self.is_hasty = is_hasty;
    }

    /// Call this before each change that may meet a conflict.
    #[inline]
    pub(super) fn begin_change(&mut self, policy: Policy, changes_key: bool) {
        (self.policy, self.may_diverge) = (policy, policy.is_two_way && changes_key);
    }

    #[inline]
    pub fn set_source(&mut self, source: SourceXact) {
        self.source = Some(source);
    }

    /// How many it has logged.
    pub fn conflicts(&self) -> u64 {
        self.conflicts
    }

    #[inline]
    pub fn is_plainly_ours(&self, row: &Authorship) -> bool {
        self.authors.is_plainly_ours(row)
    }

    pub fn contested_tables(&self) -> &[Oid] {
        &self.contested
    }

    fn note_contest(&mut self, writer: &RelationWriter) {
        self.may_diverge |= self.policy.is_two_way;
        let table = writer.descriptor().oid();
        if !self.contested.contains(&table) {
            self.contested.push(table);
        }
    }

    fn author_of(&mut self, writer: &mut RelationWriter, row: &FoundRow) -> Result<Author> {
        let authorship = row.authorship();
        let Some(time) = authorship
            .commit_time
            .filter(|_| !self.is_plainly_ours(authorship))
        else {
            return Ok(Author::Provider);
        };
        if !self
            .authors
            .is_own_transaction(authorship.xmin, !self.policy.is_two_way)?
        {
            return Ok(Author::Other(time.into()));
        }
        // It may be a rewrite, which hides when the row was written.
        let earlier = match self.key_hash(writer, &row.to_row())? {
            Some(hash) => tombstones::written_at(writer.descriptor().oid(), hash)?,
            None => None,
        };
        Ok(earlier.map_or(Author::Provider, Author::Other))
    }

    fn key_hash(
        &mut self,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
    ) -> Result<Option<i64>> {
        match self.policy.is_two_way {
            true => self
                .two_way
                .key_hash(&self.authors.subscription, writer, row),
            false => Ok(None),
        }
    }

    /// Whether the row is missing because a local session has deleted it since. That is then logged.
    pub fn is_deleted_later(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        row: &ReplicatedRow,
    ) -> Result<bool> {
        let Some(hash) = self.key_hash(writer, row)? else {
            return Ok(false);
        };
        let remote_time = self.source.map(|source| source.time);
        let is_later = match tombstones::written_at(writer.descriptor().oid(), hash)? {
            Some(time) => !self.policy.remote_wins(Author::Other(time), remote_time),
            None => false,
        };
        if is_later {
            self.record(writer, kind, "keep_local", None, row)?;
        }
        Ok(is_later)
    }

    /// `writer` must have the key of `map`.
    pub fn insert(
        &mut self,
        writer: &mut RelationWriter,
        map: &AttrMap,
        row: &ReplicatedRow,
    ) -> Result<()> {
        let conflicting = self.conflicting_rows(writer, row, None)?;
        // The same row is updated, and so keeps its local-only columns. The others only hold a
        // unique value. With no key on either side, such a value is all that can name a row.
        let found = match map.identifies_rows() && !conflicting.is_empty() {
            true => writer.find(row)?,
            false => None,
        };
        if found.is_none() && self.is_deleted_later(writer, "insert_deleted", row)? {
            return Ok(());
        }
        let Some(first) = conflicting.first() else {
            return writer.insert(row);
        };
        let same = found.as_ref().or((!map.identifies_rows()).then_some(first));
        let is_other = |other: &&FoundRow| same.is_none_or(|same| !same.is_same_row(other));
        if found.is_none() || conflicting.iter().any(|other| is_other(&other)) {
            self.note_contest(writer);
        }
        let row = match self.resolve(writer, "insert_exists", &conflicting, row)? {
            Verdict::Write(row) => row,
            Verdict::KeepLocal => return Ok(()),
            Verdict::Fail => return writer.insert(row),
        };
        for other in conflicting.iter().filter(is_other) {
            writer.delete_found(other)?;
        }
        match same {
            Some(same) => writer.update_found(same, &*row).map(|_| ()),
            None => writer.insert(&*row),
        }
    }

    /// `is_whole` says that the row has a value for each of the provider's columns.
    pub fn update(
        &mut self,
        writer: &mut RelationWriter,
        local: &FoundRow,
        row: &ReplicatedRow,
        is_whole: bool,
    ) -> Result<()> {
        let mut row = Cow::Borrowed(row);
        if let Author::Other(_) = self.author_of(writer, local)? {
            const KIND: &str = "update_origin_differs";
            // The other server refuses our write if its own wins, and so has its own large values.
            let lacks_values = self.policy.is_two_way && !is_whole;
            let has_handler = self.authors.subscription.options.conflict_handler.is_some();
            if lacks_values && has_handler {
                self.complete(writer, &mut row)?;
            }
            let chosen = match self.resolve(writer, KIND, slice::from_ref(local), &row)? {
                Verdict::KeepLocal => return Ok(()),
                Verdict::Write(Cow::Owned(chosen)) => Some(chosen),
                _ => None,
            };
            if let Some(chosen) = chosen {
                row = Cow::Owned(chosen);
            } else if lacks_values && !has_handler && !self.complete(writer, &mut row)? {
                self.record(writer, KIND, "apply_remote", Some(local), &row)?;
            }
        }
        let conflicting = self.conflicting_rows(writer, &row, Some(local))?;
        if conflicting.is_empty() {
            return writer.update_found(local, &*row).map(drop);
        }
        self.note_contest(writer);
        match self.resolve(writer, "update_exists", &conflicting, &row)? {
            Verdict::Write(row) => {
                for other in &conflicting {
                    writer.delete_found(other)?;
                }
                writer.update_found(local, &*row).map(drop)
            }
            Verdict::KeepLocal => Ok(()),
            Verdict::Fail => writer.update_found(local, &*row).map(drop),
        }
    }

    /// Fills in the large values that were not sent. False if the provider no longer has the row, which
    /// may live on there under another key.
    fn complete(
        &mut self,
        writer: &mut RelationWriter,
        row: &mut Cow<ReplicatedRow>,
    ) -> Result<bool> {
        let Some(whole) = self
            .two_way
            .complete(&self.authors.subscription, writer, row)?
        else {
            self.may_diverge = true;
            return Ok(false);
        };
        *row = Cow::Owned(whole);
        Ok(true)
    }

    /// For an update whose row is missing here.
    pub fn update_missing(
        &mut self,
        writer: &mut RelationWriter,
        map: &AttrMap,
        row: &ReplicatedRow,
        is_whole: bool,
    ) -> Result<()> {
        const KIND: &str = "update_missing";
        if self.is_deleted_later(writer, "update_deleted", row)? {
            return Ok(());
        }
        let subscription = &self.authors.subscription;
        // A handler that inserts the row must be shown its large values too.
        let completed = match subscription.options.conflict_handler {
            Some(_) if !is_whole => self.two_way.complete(subscription, writer, row)?,
            _ => None,
        };
        let shown = completed.as_ref().or(is_whole.then_some(row));
        if shown.is_some()
            && let Answer::Write(chosen) = self.ask_handler(writer, KIND, None, shown)?
        {
            self.record(writer, KIND, "handler", None, row)?;
            return writer.insert(&chosen);
        }
        let is_forgotten = self
            .source
            .is_some_and(|it| it.time < tombstones::horizon());
        self.may_diverge |= self.policy.is_two_way && is_forgotten;
        let whole = match (self.policy.inserts_missing_rows(), is_whole) {
            (true, true) => Some(Cow::Borrowed(row)),
            (true, false) if self.policy.is_two_way => self
                .two_way
                .complete(&self.authors.subscription, writer, row)?
                .map(Cow::Owned),
            _ => None,
        };
        let Some(whole) = whole else {
            return self.record(writer, KIND, "skip", None, row);
        };
        self.record(writer, KIND, "apply_remote", None, row)?;
        self.insert(writer, map, &whole)
    }

    pub fn delete(&mut self, writer: &mut RelationWriter, key: &ReplicatedRow) -> Result<()> {
        const KIND: &str = "delete_origin_differs";
        let Some(local) = writer.find(key)? else {
            return self.record(writer, "delete_missing", "skip", None, key);
        };
        if let Author::Other(_) = self.author_of(writer, &local)? {
            match self.resolve(writer, KIND, slice::from_ref(&local), key)? {
                Verdict::KeepLocal => return Ok(()),
                Verdict::Write(Cow::Owned(kept)) => {
                    return writer.update_found(&local, &kept).map(drop);
                }
                Verdict::Write(_) | Verdict::Fail => {}
            }
        }
        writer.delete_found(&local).map(drop)
    }

    /// It finds none that is to be an error, so that the index raises its usual one.
    fn conflicting_rows(
        &self,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
        replacing: Option<&FoundRow>,
    ) -> Result<Vec<FoundRow>> {
        let options = &self.authors.subscription.options;
        if self.policy.on_conflict == OnConflict::Error && options.conflict_handler.is_none() {
            return Ok(Vec::new());
        }
        let found = writer.find_conflicts(row, replacing)?;
        if !found.is_empty()
            && let Some(source) = relmap::source_of(options, writer)?
        {
            for other in &found {
                if !writer.is_unchanged_by(other, &source)? {
                    return Ok(Vec::new());
                }
            }
        }
        Ok(found)
    }

    fn ask_handler(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        local: Option<&FoundRow>,
        remote: Option<&ReplicatedRow>,
    ) -> Result<Answer> {
        let subscription = &self.authors.subscription;
        let Some(name) = &subscription.options.conflict_handler else {
            return Ok(Answer::None);
        };
        if self.is_hasty {
            let hint = "The transaction is applied again by itself.";
            return Err(failure!(
                ERRCODE_UNIQUE_VIOLATION,
                hint,
                "a conflict needs the handler"
            ));
        }
        let local = local.map(FoundRow::to_row);
        let mut answer = handler::ask(subscription, name, writer, kind, [local.as_ref(), remote])?;
        // It may have returned only the columns that it has an opinion on.
        if let (Answer::Write(chosen), Some(remote)) = (&mut answer, remote) {
            for position in 0..remote.descriptor().columns().len() {
                if chosen.cells.get(position) == Cell::Unsent {
                    chosen.cells.set(position, remote.cells.get(position));
                }
            }
        }
        Ok(answer)
    }

    /// Logs a conflict with each of `locals`. The remote row must beat them all.
    fn resolve<'r>(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        locals: &[FoundRow],
        remote: &'r ReplicatedRow,
    ) -> Result<Verdict<'r>> {
        let answer = match locals {
            [only] => self.ask_handler(
                writer,
                kind,
                Some(only),
                Some(remote).filter(|_| !kind.starts_with("delete")),
            )?,
            _ => Answer::None,
        };
        let (resolution, verdict) = match answer {
            Answer::KeepLocal => ("handler", Verdict::KeepLocal),
            Answer::Write(chosen) => ("handler", Verdict::Write(Cow::Owned(chosen))),
            Answer::None
                if self.policy.on_conflict == OnConflict::Error && kind.ends_with("exists") =>
            {
                return Ok(Verdict::Fail);
            }
            Answer::None => {
                let (remote_time, mut wins) = (self.source.map(|source| source.time), true);
                for local in locals {
                    let author = self.author_of(writer, local)?;
                    wins &= self.policy.remote_wins(author, remote_time);
                }
                match wins {
                    true => ("apply_remote", Verdict::Write(Cow::Borrowed(remote))),
                    false => ("keep_local", Verdict::KeepLocal),
                }
            }
        };
        let kind = if locals.len() > 1 {
            "multiple_unique_conflicts"
        } else {
            kind
        };
        for local in locals {
            self.record(writer, kind, resolution, Some(local), remote)?;
        }
        Ok(verdict)
    }

    fn record(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        resolution: &str,
        local: Option<&FoundRow>,
        remote: &ReplicatedRow,
    ) -> Result<()> {
        self.conflicts += 1;
        let local_row = local.map(|local| writer.to_json(&local.to_row()));
        let conflict = Conflict {
            relation: writer.descriptor().oid(),
            kind,
            resolution,
            local_row: local_row.transpose()?,
            remote_row: writer.to_json(remote)?,
            source_lsn: self.source.map(|source| source.lsn),
            may_diverge: self.may_diverge,
        };
        conflicts::record(self.authors.subscription.id, &conflict)
    }
}
