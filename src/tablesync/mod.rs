//! Copying a table. Its rows and its new state commit together, so a crash never leaves it half
//! filled, unless it is large enough for `ranges.rs`. `apply/backlog.rs` says how the copy and the stream meet.

mod heal;
mod load;
mod merge;
mod progress;
mod ranges;
mod resume;
mod resync;
mod transfer;

use std::time::Duration;

use rustc_hash::FxHashMap;

use self::load::Load;
pub use self::resync::request_resync;
use crate::apply::{Authors, Resolver, timestamp};
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{Sighting, Table, TableState};
use crate::catalog::{self, conflicts, errors, tables};
use crate::crash_point;
use crate::error::{Error, Result, failure};
use crate::error_class::ErrorClass;
use crate::inbox::log as inbox;
use crate::lsn::Lsn;
use crate::mapping;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::server;
use crate::pg::modify::find_by_name;
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::provider::copy::Selection;
use crate::provider::publications::PublishedTable;
use crate::provider::slot::Snapshot;
use crate::relmap::{self, Pairing, SubscribedTables};
use crate::shmem::SyncSlot;

pub struct Copied {
    pub rows: u64,
    pub conflicts: u64,
}

/// Copies tables under one snapshot.
pub struct TableSync<'a> {
    subscription: &'a Subscription,
    snapshot: &'a Snapshot,
    sync_slot: &'a SyncSlot,
    patience: Option<Duration>,
    /// Idle connections. One that is in the middle of a copy when that fails is dropped.
    spare: Vec<Provider>,
    published: Vec<PublishedTable>,
    /// The ids of the tables that had ranges at the last [`plan`](Self::plan).
    split_tables: Vec<i64>,
}

impl<'a> TableSync<'a> {
    pub fn new(
        subscription: &'a Subscription,
        snapshot: &'a Snapshot,
        sync_slot: &'a SyncSlot,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let mut sync = TableSync {
            subscription,
            snapshot,
            sync_slot,
            patience,
            spare: Vec::new(),
            published: Vec::new(),
            split_tables: Vec::new(),
        };
        let mut reader = sync.reader()?;
        sync.published = match subscription.options.mapping.is_empty() {
            true => reader.published_tables(&subscription.publications)?,
            false => {
                mapping::restate(
                    subscription,
                    reader.picture_in_snapshot(&subscription.publications)?,
                )?
                .tables
            }
        };
        sync.release(reader)?;
        Ok(sync)
    }

    /// The tables that are due, with what the provider has for each. The largest comes first, so
    /// that the workers finish at about the same time.
    pub fn plan(&mut self) -> Result<Vec<(Table, Result<PublishedTable>)>> {
        self.split_tables = catalog::ranges::split_tables(self.subscription.id)?;
        let tables = SubscribedTables::new(tables::load(self.subscription.id)?);
        let mut remotes = FxHashMap::default();
        let mut ambiguous = FxHashMap::default();
        for remote in &self.published {
            let seen = Sighting::from(remote);
            if self.subscription.options.follow_schema {
                remotes.extend(tables.with_oid(remote.oid).map(|table| (table.id, remote)));
                continue;
            }
            match tables.pair(seen, || find_by_name(seen.schema, seen.name).ok()) {
                // After a rotation, the table that has taken the name is the one that the stream
                // follows.
                Pairing::Known(table) | Pairing::Changed(table)
                    if table.has_name_of(remote) || !remotes.contains_key(&table.id) =>
                {
                    remotes.insert(table.id, remote);
                }
                Pairing::Ambiguous(table) => {
                    ambiguous.insert(table.id, seen);
                }
                _ => {}
            }
        }
        let source_of = |table: &Table| match (remotes.get(&table.id), ambiguous.get(&table.id)) {
            (Some(&remote), _) => Ok(remote.clone()),
            (None, Some(&seen)) => Err(relmap::ambiguity(seen, table)),
            (None, None) if self.subscription.options.follow_schema => Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                "The subscription follows that by itself.",
                "table \"{}\" is no longer published",
                table.label()
            )),
            (None, None) => Err(failure!(
                ERRCODE_UNDEFINED_TABLE,
                "Call inflow.refresh_subscription.",
                "table \"{}\" is no longer published",
                table.label()
            )),
        };
        let mut plan: Vec<_> = tables
            .in_state(TableState::Copying)
            .map(|table| (Table::clone(table), source_of(table)))
            .collect();
        plan.sort_by_key(|(_, remote)| std::cmp::Reverse(remote.as_ref().map_or(0, |it| it.pages)));
        Ok(plan)
    }

    pub fn is_split(&self, table: &Table) -> bool {
        self.split_tables.contains(&table.id)
    }

    fn reader(&mut self) -> Result<Provider> {
        let mut reader = match self.spare.pop() {
            Some(reader) => reader,
            None => self
                .subscription
                .connect_with_patience(Purpose::Copy, self.patience)?,
        };
        reader.begin_at(&self.snapshot.name).map_err(|error| {
            failure!(
                ERRCODE_CONNECTION_FAILURE,
                "The copy starts again by itself.",
                "the copy's snapshot is gone: {error}"
            )
        })?;
        Ok(reader)
    }

    /// The provider's transaction must end well before ours does, or the rows could be cut short.
    fn release(&mut self, mut reader: Provider) -> Result<()> {
        reader.run("COMMIT")?;
        self.spare.push(reader);
        Ok(())
    }

    /// Mirrors `LogicalRepSyncTableStart`. `None` if another worker has the table.
    pub fn copy_table(
        &mut self,
        table: &Table,
        remote: Result<PublishedTable>,
    ) -> Result<Option<Copied>> {
        let outcome = self.try_copy(table, remote);
        // The provider writes values by its newest catalog, whatever the snapshot: an enum's label
        // may be one that we have yet to hear of.
        if let Err(error) = &outcome
            && self.subscription.options.follow_schema
            && ErrorClass::of(error.sqlstate()).is_lasting()
            && self.is_altered(table).unwrap_or(false)
        {
            return Err(heal::altered(table));
        }
        outcome
    }

    fn is_altered(&self, table: &Table) -> Result<bool> {
        let mut provider = self.subscription.connect(Purpose::Schema)?;
        let picture = mapping::picture(self.subscription, &mut provider)?;
        let remote = picture.tables.iter().find(|it| it.oid == table.remote_oid);
        Ok(remote.is_none_or(|remote| !table.remote_layout.is_picture_of(remote)))
    }

    fn try_copy(
        &mut self,
        table: &Table,
        remote: Result<PublishedTable>,
    ) -> Result<Option<Copied>> {
        let subscription = self.subscription;
        let label = table.label();
        if let Ok(remote) = &remote {
            if subscription.options.follow_schema {
                heal::require_pictured(table, remote)?;
            }
            if table.is_heal && !heal::catch_up(subscription, table, remote, self.snapshot.lsn)? {
                return Ok(None);
            }
        }
        if self.split_tables.contains(&table.id) {
            let known = transaction(|| catalog::ranges::load(table))?;
            return self.copy_ranges(table, &remote?, known);
        }
        transaction(|| {
            if !Lock::Copy(table.id).try_take() || !table.is_in_state(TableState::Copying)? {
                return Ok(None);
            }
            let remote = &remote?;
            subscription.log(format_args!("has started to copy table \"{label}\""));
            crash_point::reached("before_copy");
            let copied = self.as_copy(table, |sync, resolver| {
                let choose = |writer: &mut _, map: &_| {
                    Load::choose(&subscription.options, table, remote, writer, map)
                };
                let rows = sync.load(table, remote, &Selection::All, resolver, choose)?;
                let conflicts = resolver.conflicts();
                Ok(Copied { rows, conflicts })
            })?;
            errors::clear(subscription.id, table.id)?;
            if !table.mark_copied(self.snapshot.lsn, copied.rows)? {
                return Err(no_longer_wanted(table));
            }
            crash_point::reached("before_copy_commit");
            Ok(Some(copied))
        })
    }

    /// Has what `write` writes in the open transaction count as the provider's rows.
    fn as_copy<T>(
        &mut self,
        table: &Table,
        write: impl FnOnce(&mut Self, &mut Resolver) -> Result<T>,
    ) -> Result<T> {
        let subscription = self.subscription;
        let origin = subscription.home_origin()?;
        let mut authors = Authors::load(subscription, origin.id())?;
        conflicts::mark_transaction_as_own(subscription.id)?;
        let write = || write(self, &mut Resolver::for_copy(&mut authors, table));
        origin.attribute(Lsn::ZERO, timestamp(server::now())?, || {
            if table.is_heal {
                write()
            } else {
                inbox::during_copy(write)
            }
        })
    }
}

fn no_longer_wanted(table: &Table) -> Error {
    failure!(
        ERRCODE_QUERY_CANCELED,
        "The subscription's tables were changed meanwhile.",
        "the copy of \"{}\" is no longer wanted",
        table.label()
    )
}
