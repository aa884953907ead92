//! Writing a row where the local table may disagree, and settling that by the subscription's
//! policy.

use pgrx::pg_sys::{RepOriginId, TransactionId};

use crate::catalog::conflicts::{self, Conflict};
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::cell::Cell;
use crate::error::Result;
use crate::pg::modify::Authorship;
use crate::protocol::pgoutput::SourceXact;
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

pub struct Resolver {
    subscription: i64,
    origin: RepOriginId,
    pub policy: OnConflict,
    provider_wins_ties: bool,
    /// `None` in a copy, whose rows have no commit time.
    pub source: Option<SourceXact>,
    pub conflicts: u64,
    /// The last transaction found to be a copy, a replay or a repair of ours.
    own: Option<TransactionId>,
}

impl Resolver {
    pub fn new(subscription: &Subscription, origin: RepOriginId) -> Self {
        let Subscription {
            id,
            provider_wins_ties,
            ..
        } = *subscription;
        let policy = subscription.options.on_conflict;
        Resolver {
            subscription: id,
            origin,
            policy,
            provider_wins_ties,
            source: None,
            conflicts: 0,
            own: None,
        }
    }

    /// True without asking the catalog. A row with no commit time on record counts as ours.
    #[inline]
    pub fn plainly_wrote(&self, row: &Authorship) -> bool {
        row.commit_time.is_none()
            || row.commit_origin == Some(self.origin)
            || self.own == Some(row.xmin)
    }

    fn wrote(&mut self, row: &Authorship) -> Result<bool> {
        if !self.plainly_wrote(row) && conflicts::is_own_transaction(self.subscription, row.xmin)? {
            self.own = Some(row.xmin);
        }
        Ok(self.plainly_wrote(row))
    }

    fn remote_wins(&mut self, local: &FoundRow) -> Result<bool> {
        Ok(match self.policy {
            OnConflict::Error | OnConflict::ApplyRemote => true,
            OnConflict::KeepLocal => false,
            OnConflict::NewestWins => match (self.source, local.commit_time().map(i64::from)) {
                _ if self.wrote(local.authorship())? => true,
                (Some(source), Some(time)) if source.time != time => source.time > time,
                _ => self.provider_wins_ties,
            },
        })
    }

    fn record(
        &mut self,
        writer: &mut RelationWriter,
        (kind, resolution): (&str, &str),
        local: Option<&FoundRow>,
        remote: &ReplicatedRow,
    ) -> Result<()> {
        self.conflicts += 1;
        let conflict = Conflict {
            relation: writer.descriptor().oid(),
            kind,
            resolution,
            local_row: local
                .map(|local| writer.to_json(&local.to_row()))
                .transpose()?,
            remote_row: writer.to_json(remote)?,
            source_lsn: self.source.map(|source| source.lsn),
        };
        conflicts::record(self.subscription, &conflict)
    }

    /// Settles a conflict with `locals` as a whole, and returns whether the remote row won.
    fn resolve(
        &mut self,
        writer: &mut RelationWriter,
        kind: &str,
        locals: &[FoundRow],
        remote: &ReplicatedRow,
    ) -> Result<bool> {
        let mut wins = true;
        for local in locals {
            wins &= self.remote_wins(local)?;
        }
        let kind = if locals.len() > 1 {
            "multiple_unique_conflicts"
        } else {
            kind
        };
        for local in locals {
            self.record(
                writer,
                (kind, if wins { "apply_remote" } else { "keep_local" }),
                Some(local),
                remote,
            )?;
        }
        Ok(wins)
    }

    /// With the policy `error`, a duplicate is left for the index to raise.
    fn conflicting_rows(
        &self,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
        old: Option<&FoundRow>,
    ) -> Result<Vec<FoundRow>> {
        if self.policy == OnConflict::Error {
            Ok(Vec::new())
        } else {
            writer.find_conflicts(row, old)
        }
    }

    pub fn insert(&mut self, writer: &mut RelationWriter, row: &ReplicatedRow) -> Result<()> {
        let conflicting_rows = self.conflicting_rows(writer, row, None)?;
        if !self.resolve(writer, "insert_exists", &conflicting_rows, row)? {
            return Ok(());
        }
        // The row with the same key is updated, and so keeps its local-only columns. Other
        // conflicting_rows are other rows.
        let key = writer.descriptor().key().to_vec();
        let has_key = !key.is_empty()
            && key
                .iter()
                .all(|&position| row.cells.get(position) != Cell::Unsent);
        let same = if has_key && !conflicting_rows.is_empty() {
            writer.find(row)?
        } else {
            None
        };
        for rival in conflicting_rows
            .iter()
            .filter(|rival| same.as_ref().is_none_or(|same| !same.is_same_row(rival)))
        {
            writer.delete_found(rival)?;
        }
        match same {
            Some(same) => writer.update_found(&same, row).map(drop),
            None => writer.insert(row),
        }
    }

    /// `whole` says that `row` has a value for each of the provider's columns.
    pub fn update(
        &mut self,
        writer: &mut RelationWriter,
        key: &ReplicatedRow,
        row: &ReplicatedRow,
        whole: bool,
    ) -> Result<()> {
        let Some(local) = writer.find(key)? else {
            let inserts = whole
                && matches!(
                    self.policy,
                    OnConflict::ApplyRemote | OnConflict::NewestWins
                );
            self.record(
                writer,
                (
                    "update_missing",
                    if inserts { "apply_remote" } else { "skip" },
                ),
                None,
                row,
            )?;
            return if inserts {
                self.insert(writer, row)
            } else {
                Ok(())
            };
        };
        if !self.wrote(local.authorship())?
            && !self.resolve(
                writer,
                "update_origin_differs",
                std::slice::from_ref(&local),
                row,
            )?
        {
            return Ok(());
        }
        let conflicting_rows = self.conflicting_rows(writer, row, Some(&local))?;
        if self.resolve(writer, "update_exists", &conflicting_rows, row)? {
            conflicting_rows
                .iter()
                .try_for_each(|rival| writer.delete_found(rival).map(drop))?;
            writer.update_found(&local, row)?;
        }
        Ok(())
    }

    pub fn delete(&mut self, writer: &mut RelationWriter, key: &ReplicatedRow) -> Result<()> {
        let Some(local) = writer.find(key)? else {
            return self.record(writer, ("delete_missing", "skip"), None, key);
        };
        if self.wrote(local.authorship())?
            || self.resolve(
                writer,
                "delete_origin_differs",
                std::slice::from_ref(&local),
                key,
            )?
        {
            writer.delete_found(&local)?;
        }
        Ok(())
    }
}
