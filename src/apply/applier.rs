//! What applying keeps from one local transaction to the next, and how each of those is run.

use std::rc::Rc;

use pgrx::pg_sys::{Oid, RepOriginId};
use rustc_hash::FxHashMap;

use super::{ApplyError, Authors, Counts, Failure, LocalXact, Resolver};
use crate::catalog;
use crate::catalog::options::Options;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::{text, transaction};
use crate::provider::types::RemoteTypes;
use crate::relmap::{RelMap, SubscribedTables};

/// How many shortcuts a local transaction takes. Each failure moves it down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyMode {
    /// Rows are written in batches, on the assumption that none meets a conflict.
    Fast,
    /// Conflicting rows are looked for before each write, because there have been some.
    CheckConflicts,
    /// Each change is finished before the next begins, so an error strikes the one that causes it.
    RowByRow,
}

/// How a local transaction begins and ends.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Transaction,
    /// It ends by being prepared under this name.
    Prepared(&'a str),
    /// It is a part of the caller's transaction.
    Savepoint,
}

/// What a local transaction reads and never changes.
pub(super) struct Config {
    pub(super) options: Options,
    /// The inbox's trigger function.
    pub(super) log_change: Oid,
    /// What we know of the provider's types, if binary was our own choice. A column that does not
    /// fit it is then a reason to ask for text.
    pub(super) binary_by_choice: Option<Rc<RemoteTypes>>,
    /// With `follow_schema`: what we know of the provider's tables explains every transaction that
    /// committed before this.
    pub(super) schema_known_to: Lsn,
    /// Except for these local tables, whose schema could not be followed.
    pub(super) unsettled: Vec<Oid>,
    /// The local tables that keep the rows of a partition that is gone. `None` stands for all.
    pub(super) keep_lost_partitions: Option<Vec<Oid>>,
    /// For a local table, a position that the snapshot of its latest copy is known to be past.
    pub(super) snapshot_floors: FxHashMap<Oid, Lsn>,
}

impl Config {
    pub(super) fn knows_schema(&self, lsn: Lsn, table: Option<Oid>) -> bool {
        lsn < self.schema_known_to && table.is_none_or(|table| !self.unsettled.contains(&table))
    }
}

pub struct Applier {
    config: Config,
    relmap: RelMap,
    authors: Authors,
}

impl Applier {
    /// Needs a transaction. As it is made here, it never asks for text or for a look at the schema.
    pub fn new(
        subscription: &Subscription,
        origin: RepOriginId,
        tables: Vec<Table>,
    ) -> Result<Self> {
        Ok(Applier {
            config: Config {
                options: subscription.options.clone(),
                log_change: catalog::log_change()?,
                binary_by_choice: None,
                schema_known_to: u64::MAX.into(),
                unsettled: Vec::new(),
                keep_lost_partitions: None,
                snapshot_floors: FxHashMap::default(),
            },
            relmap: RelMap::new(tables, subscription.options.follow_schema),
            authors: Authors::load(subscription, origin)?,
        })
    }

    pub fn note_binary_by_choice(&mut self, types: Rc<RemoteTypes>) {
        self.config.binary_by_choice = Some(types);
    }

    #[inline]
    pub fn is_binary_by_choice(&self) -> bool {
        self.config.binary_by_choice.is_some()
    }

    pub fn binary_types(&self) -> Option<&Rc<RemoteTypes>> {
        self.config.binary_by_choice.as_ref()
    }

    pub fn set_schema_known_to(&mut self, lsn: Lsn) {
        self.config.schema_known_to = lsn;
    }

    pub fn set_unsettled(&mut self, tables: Vec<Oid>) {
        self.config.unsettled = tables;
        self.config.keep_lost_partitions.get_or_insert_default();
    }

    pub fn overlook_lost_partitions(&mut self, table: Oid) {
        self.config
            .keep_lost_partitions
            .get_or_insert_default()
            .push(table);
    }

    pub fn tables(&self) -> &SubscribedTables {
        self.relmap.tables()
    }

    pub fn relmap(&self) -> &RelMap {
        &self.relmap
    }

    pub fn relmap_mut(&mut self) -> &mut RelMap {
        &mut self.relmap
    }

    pub fn set_tables(&mut self, tables: Vec<Table>) {
        let config = &mut self.config;
        for table in tables.iter().filter(|it| it.state == TableState::Pending) {
            config
                .snapshot_floors
                .insert(table.local(), config.schema_known_to);
        }
        self.relmap.set_tables(tables);
    }

    /// Runs `work` in a local transaction, and commits it. After an error all is rolled back, here
    /// as in the database, so the same messages can be applied again.
    pub fn run<T>(
        &mut self,
        scope: Scope,
        mode: ApplyMode,
        work: impl FnOnce(&mut LocalXact) -> Result<T, ApplyError>,
    ) -> Result<(T, Counts), Box<Failure>> {
        let resolver = Resolver::new(&mut self.authors);
        // It outlives the rollback, so that its writers do not try to write what they have queued.
        let mut xact = LocalXact::new(&self.config, &mut self.relmap, resolver, mode);
        let whole = || Ok((work(&mut xact)?, xact.finish(scope)?));
        let with_snapshot = |whole| move || transaction::with_snapshot(whole);
        let outcome = match scope {
            Scope::Transaction => transaction::run(with_snapshot(whole), None),
            Scope::Prepared(gid) => match text::to_server_c(gid) {
                Ok(gid) => transaction::run(with_snapshot(whole), Some(gid)),
                Err(error) => Err(error.into()),
            },
            Scope::Savepoint => transaction::run_in_savepoint(whole),
        };
        match outcome {
            Ok(done) => {
                self.relmap.commit();
                Ok(done)
            }
            Err(error) => {
                let failure = xact.into_failure(error);
                self.relmap.roll_back();
                Err(Box::new(failure))
            }
        }
    }
}
