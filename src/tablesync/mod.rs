//! Copying a table. Its rows and its new state commit together, so a crash never leaves it half
//! filled, unless it is large enough for `ranges.rs`. `apply/backlog.rs` says how the copy and the stream meet.

mod heal;
mod load;
mod merge;
mod progress;
mod ranges;
mod resume;

use std::time::Duration;

use pgrx::PgLogLevel;
use rustc_hash::FxHashMap;

use self::load::{Confirmation, Load};
use self::merge::Merge;
use self::progress::Progress;
use crate::apply::{Authors, Resolver, timestamp};
use crate::catalog::subscription::{Format, Purpose, Subscription};
use crate::catalog::tables::{Sighting, Table, TableState};
use crate::catalog::{self, conflicts, errors, tables};
use crate::cell::Cell;
use crate::crash_point;
use crate::error::{Error, Result, failure};
use crate::error_class::ErrorClass;
use crate::inbox::log as inbox;
use crate::lsn::Lsn;
use crate::mapping::{self, Projector};
use crate::pg::backend::lock::Lock;
use crate::pg::backend::server;
use crate::pg::modify::Cells;
use crate::pg::modify::find_by_name;
use crate::pg::report;
use crate::pg::transaction::{self, transaction};
use crate::protocol::copy::RowParser;
use crate::provider::Provider;
use crate::provider::copy::Selection;
use crate::provider::publications::PublishedTable;
use crate::provider::slot::Snapshot;
use crate::relmap::{self, AttrMap, ExtraRows, Pairing, SubscribedTables};
use crate::shmem::SyncSlot;
use crate::writer::{RelationWriter, ReplicatedRow};

/// From this size, an empty table's indexes are built after its rows are in. It is a guess at where
/// that begins to be faster.
const LARGE_BYTES: u64 = 1 << 20;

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
        sync.published = mapping::published_tables(subscription, &mut reader)?;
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

    fn load(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        selection: &Selection,
        resolver: &mut Resolver,
        choose: impl FnOnce(&mut RelationWriter, &AttrMap) -> Result<Load>,
    ) -> Result<u64> {
        let options = &self.subscription.options;
        let mut writer = relmap::open_table(options, table)?;
        let map = AttrMap::for_published(remote, writer.descriptor())?;
        map.set_key_of(&mut writer)?;
        let load = choose(&mut writer, &map)?;
        let (mut merge, mut confirmation) = (None, None);
        match &load {
            Load::Replace => _ = relmap::delete_rows(options, &mut writer)?,
            Load::Merge(extra) => {
                merge = Some(Merge::begin(&mut writer, &map, extra, table.is_heal)?)
            }
            Load::Confirm(reason) => {
                confirmation = Some(Confirmation::begin(&mut writer, &map, table, reason)?)
            }
            Load::Insert | Load::Resolve | Load::AddMissing => {}
        }
        // Only the server's own COPY fires statement triggers, as the built-in subscriber's does.
        let projector = Projector::for_copy(options, remote, table.local())?;
        let by_server = load.only_inserts()
            && projector.is_none()
            && !writer.traits().trigger_functions.is_empty()
            && !remote.columns.is_empty();
        let binary = map.binary_is_safe()
            && !by_server
            && options.format != Format::Text
            && !projector.as_ref().is_some_and(Projector::has_expressions);

        let mut reader = self.reader()?;
        let size = reader.lock_for_copy(remote.raw())?;
        reader.start_copy(remote.raw(), selection, binary)?;
        let mut progress = Progress::begin(self.sync_slot, table.id, remote, size);
        let mut next = |each: &mut dyn FnMut(&[u8]) -> Result<()>| {
            let has_more = reader.read_copy(&mut |message| {
                progress.note_row(message.len());
                each(message)
            })?;
            progress.show(!has_more && !matches!(selection, Selection::Pages(_)));
            crash_point::reached("in_copy");
            Ok(has_more)
        };
        let rows = if by_server {
            writer.copy_from(&map.positions().collect::<Vec<_>>(), |buffer| {
                next(&mut |line| {
                    buffer.extend_from_slice(line);
                    Ok(())
                })
            })?
        } else {
            // Readers of a table that is copied again must see its old rows throughout, so its
            // indexes stay in use.
            match (selection, &load) {
                (Selection::All, Load::Insert) if size >= LARGE_BYTES => {
                    _ = writer.defer_indexes()?
                }
                (Selection::Pages(_), _) if writer.traits().is_plain() => {
                    writer.batch_index_entries()
                }
                _ => {}
            }
            let width = remote.raw().columns.len();
            let parser = RowParser::new(binary, width);
            let row = writer.new_replicated_row();
            read_rows(
                &map,
                projector.as_ref().map(|it| (it, width)),
                parser,
                row,
                next,
                |row| match (&mut merge, &mut confirmation) {
                    (Some(merge), _) => merge.write(&mut writer, row, resolver),
                    (_, Some(confirmation)) => confirmation.check(&mut writer, row),
                    _ if load == Load::Resolve => resolver.insert(&mut writer, &map, row),
                    _ if load == Load::AddMissing && writer.find(row)?.is_some() => Ok(()),
                    _ => writer.queue_insert(row),
                },
            )?
        };
        if let Some(merge) = merge {
            let source = relmap::source_of(options, &writer)?;
            merge.end(&mut writer, resolver, source.as_ref())?;
        }
        crash_point::reached("before_index_build");
        writer.finish()?;
        self.release(reader)?;
        Ok(rows)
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

/// Hands each row that `next` brings to `write`, and returns how many there were. A projector comes
/// with the number of the provider's columns.
fn read_rows(
    map: &AttrMap,
    projector: Option<(&Projector, usize)>,
    mut parser: RowParser,
    mut row: ReplicatedRow,
    mut next: impl FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool>,
    mut write: impl FnMut(&ReplicatedRow) -> Result<()>,
) -> Result<u64> {
    let mut rows = 0;
    let mut theirs = Cells::new(projector.map_or(0, |it| it.1));
    let mut insert = |message: &[u8]| {
        row.clear();
        let set = |index, cell: Cell| {
            if let Some(position) = map.position(index) {
                row.cells.set(position, cell);
            }
        };
        let is_row = match projector {
            None => parser.parse(message, set)?,
            Some((projector, width)) => {
                theirs.clear();
                let is_row = parser.parse(message, |index, cell| theirs.set(index, cell))?;
                if is_row {
                    projector.row(&Vec::from_iter((0..width).map(|at| theirs.get(at))), set)?;
                }
                is_row
            }
        };
        if !is_row {
            return Ok(());
        }
        rows += 1;
        write(&row)
    };
    while next(&mut insert)? {}
    Ok(rows)
}

/// Has a table copied again. It refuses at once what the copy would, since a table that waits for
/// its copy gets no changes.
pub fn request_resync(
    subscription: &Subscription,
    table: &Table,
    remote: Option<&PublishedTable>,
    delete_extra: Option<bool>,
) -> Result<()> {
    // A copy has no times, so only a heal can tell the provider's changes from later ones of ours.
    let options = &subscription.options;
    if options.is_two_way(options.policy_of(table))
        && delete_extra != Some(true)
        && table.state == TableState::Ready
        && let Some(locked) = table.lock_if_unchanged(subscription.id)?
    {
        return locked.heal(subscription.id);
    }
    if let Some(remote) = remote {
        let again = Table {
            replace_rows: true,
            is_heal: false,
            delete_extra,
            ..table.clone()
        };
        let choose = || {
            let mut writer = relmap::open_table(&subscription.options, table)?;
            // Columns that are missing may yet be added, by `follow_schema` or by hand.
            let Ok(map) = AttrMap::for_published(remote, writer.descriptor()) else {
                return Ok(None);
            };
            Load::choose(&subscription.options, &again, remote, &mut writer, &map).map(Some)
        };
        transaction::dry_run(|| relmap::as_replica(subscription, choose))?;
        let extra = ExtraRows::of(table, remote, delete_extra)?;
        if extra != ExtraRows::Remove {
            relmap::require_none_held(subscription, table)?;
        }
        if let (ExtraRows::Keep(reason), None) = (extra, delete_extra) {
            let notice = failure!(
                ERRCODE_SUCCESSFUL_COMPLETION,
                "To remove them, pass delete_extra => true. Its changes that have yet to arrive are given up, and only the provider's present rows come.",
                "table \"{}\" keeps the rows that the provider lacks, because {reason}",
                table.label()
            );
            report::ereport(PgLogLevel::NOTICE, notice);
        }
    }
    table.copy_again(subscription.id, delete_extra)
}
