//! Writing a row where the local table may disagree, and resolving that by the subscription's
//! policy. The kinds of conflict have the names that PostgreSQL 18 gives them.

use std::slice;

use pgrx::pg_sys::{Oid, RepOriginId, TransactionId};

use super::policy::{Author, Policy};
use crate::catalog::conflicts::{self, Conflict};
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::error::Result;
use crate::pg::modify::Authorship;
use crate::protocol::pgoutput::SourceXact;
use crate::relmap::AttrMap;
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

/// Tells the rows that a subscription wrote from those that others did.
pub struct Authors {
    subscription: i64,
    origin: RepOriginId,
    policy: Policy,
    /// The last transaction found to be a copy, a replay or a repair of ours. Those commit without
    /// the origin, and the next row is likely to be of the same one.
    last_own: Option<TransactionId>,
    /// Rows that were committed before this time count as ours.
    took_over_at: i64,
}

impl Authors {
    pub fn load(subscription: &Subscription, origin: RepOriginId) -> Result<Self> {
        Ok(Authors {
            subscription: subscription.id,
            origin,
            policy: Policy {
                on_conflict: subscription.options.on_conflict,
                provider_wins_ties: subscription.provider_wins_ties,
            },
            last_own: None,
            took_over_at: conflicts::took_over_at(subscription.id)?.unwrap_or(i64::MIN),
        })
    }

    /// True without asking the catalog. A row with no commit time on record counts as ours.
    #[inline]
    fn is_plainly_ours(&self, row: &Authorship) -> bool {
        row.commit_time
            .is_none_or(|time| i64::from(time) < self.took_over_at)
            || row.commit_origin == Some(self.origin)
            || self.last_own == Some(row.xmin)
    }

    fn of(&mut self, row: &FoundRow) -> Result<Author> {
        let row = row.authorship();
        let Some(time) = row.commit_time.filter(|_| !self.is_plainly_ours(row)) else {
            return Ok(Author::Provider);
        };
        if conflicts::is_own_transaction(self.subscription, row.xmin)? {
            self.last_own = Some(row.xmin);
            return Ok(Author::Provider);
        }
        Ok(Author::Other(time.into()))
    }
}

/// Resolves the conflicts of one local transaction.
pub struct Resolver<'a> {
    authors: &'a mut Authors,
    /// `None` in a copy, whose rows have no commit time.
    source: Option<SourceXact>,
    conflicts: u64,
    /// The tables in which a row met another row, and not just its own earlier version.
    contested: Vec<Oid>,
}

impl<'a> Resolver<'a> {
    pub fn new(authors: &'a mut Authors) -> Self {
        Resolver {
            authors,
            source: None,
            conflicts: 0,
            contested: Vec::new(),
        }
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
        let table = writer.descriptor().oid();
        if !self.contested.contains(&table) {
            self.contested.push(table);
        }
    }

    /// `writer` must have the key of `map`.
    pub fn insert(
        &mut self,
        writer: &mut RelationWriter,
        map: &AttrMap,
        row: &ReplicatedRow,
    ) -> Result<()> {
        let conflicting = self.conflicting_rows(writer, row, None)?;
        let Some(first) = conflicting.first() else {
            return writer.insert(row);
        };
        // The same row is updated, and so keeps its local-only columns. The others only hold a
        // unique value. With no key on either side, such a value is all that can name a row.
        let found = if map.identifies_rows() {
            writer.find(row)?
        } else {
            None
        };
        let same = found.as_ref().or((!map.identifies_rows()).then_some(first));
        let is_other = |other: &&FoundRow| same.is_none_or(|same| !same.is_same_row(other));
        if found.is_none() || conflicting.iter().any(|other| is_other(&other)) {
            self.note_contest(writer);
        }
        if !self.resolve(writer, "insert_exists", &conflicting, row)? {
            return Ok(());
        }
        for other in conflicting.iter().filter(is_other) {
            writer.delete_found(other)?;
        }
        match same {
            Some(same) => writer.update_found(same, row).map(|_| ()),
            None => writer.insert(row),
        }
    }

    pub fn update(
        &mut self,
        writer: &mut RelationWriter,
        local: &FoundRow,
        row: &ReplicatedRow,
    ) -> Result<()> {
        if !self.may_overwrite(writer, "update_origin_differs", local, row)? {
            return Ok(());
        }
        let conflicting = self.conflicting_rows(writer, row, Some(local))?;
        if !conflicting.is_empty() {
            self.note_contest(writer);
        }
        if self.resolve(writer, "update_exists", &conflicting, row)? {
            for other in &conflicting {
                writer.delete_found(other)?;
            }
            writer.update_found(local, row)?;
        }
        Ok(())
    }

    /// For an update whose row is missing here, and that has a value for every column.
    pub fn update_missing(
        &mut self,
        writer: &mut RelationWriter,
        map: &AttrMap,
        row: &ReplicatedRow,
    ) -> Result<()> {
        if !self.authors.policy.inserts_missing_rows() {
            return self.skip_update(writer, row);
        }
        self.record(writer, "update_missing", "apply_remote", None, row)?;
        self.insert(writer, map, row)
    }

    pub fn skip_update(&mut self, writer: &mut RelationWriter, row: &ReplicatedRow) -> Result<()> {
        self.record(writer, "update_missing", "skip", None, row)
    }

    pub fn delete(&mut self, writer: &mut RelationWriter, key: &ReplicatedRow) -> Result<()> {
        let Some(local) = writer.find(key)? else {
            return self.record(writer, "delete_missing", "skip", None, key);
        };
        if self.may_overwrite(writer, "delete_origin_differs", &local, key)? {
            writer.delete_found(&local)?;
        }
        Ok(())
    }

    /// A row that somebody else wrote last is a conflict of this kind.
    fn may_overwrite(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        local: &FoundRow,
        remote: &ReplicatedRow,
    ) -> Result<bool> {
        match self.authors.of(local)? {
            Author::Provider => Ok(true),
            Author::Other(_) => self.resolve(writer, kind, slice::from_ref(local), remote),
        }
    }

    /// With the policy `error` it finds none, so that the index raises its usual error.
    fn conflicting_rows(
        &self,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
        replacing: Option<&FoundRow>,
    ) -> Result<Vec<FoundRow>> {
        if self.authors.policy.on_conflict == OnConflict::Error {
            return Ok(Vec::new());
        }
        writer.find_conflicts(row, replacing)
    }

    /// Logs a conflict with each of `locals`, and returns whether the remote row beats them all.
    fn resolve(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        locals: &[FoundRow],
        remote: &ReplicatedRow,
    ) -> Result<bool> {
        let remote_time = self.source.map(|source| source.time);
        let mut wins = true;
        for local in locals {
            let author = self.authors.of(local)?;
            wins &= self.authors.policy.remote_wins(author, remote_time);
        }
        let kind = if locals.len() > 1 {
            "multiple_unique_conflicts"
        } else {
            kind
        };
        let resolution = if wins { "apply_remote" } else { "keep_local" };
        for local in locals {
            self.record(writer, kind, resolution, Some(local), remote)?;
        }
        Ok(wins)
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
        };
        conflicts::record(self.authors.subscription, &conflict)
    }
}
