//! Copying one table. Its rows and its new state commit together, so a crash never leaves it half
//! filled.

use std::time::{Duration, Instant};

use crate::apply::conflict::Resolver;
use crate::apply::target;
use crate::apply::timestamp;
use crate::catalog::subscription::{Format, OnConflict, Subscription};
use crate::catalog::tables::{Table, TableState};
use crate::catalog::{conflicts, errors};
use crate::error::{Result, failure};
use crate::inbox::log as inbox;
use crate::lsn::Lsn;
use crate::pg::backend::connection::{self, Received};
use crate::pg::backend::lock::Lock;
use crate::pg::backend::{process, server};
use crate::pg::transaction::transaction;
use crate::protocol::copy::RowParser;
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::provider::slot::Snapshot;
use crate::quote::{self, identifier};
use crate::relmap::remote::Subscribed;
use crate::shmem::SyncSlot;
use crate::writer::RelationWriter;
use crate::{crash_point, settings};

const PAGE_BYTES: u64 = 8192;
/// From this size, an empty table's indexes are built after its rows are in.
const LARGE_BYTES: u64 = 1 << 20;
const ROWS_PER_TURN: usize = 1000;

/// Copies tables under one snapshot.
pub struct TableSync<'a> {
    subscription: &'a Subscription,
    snapshot: &'a Snapshot,
    copier: SyncSlot,
    patience: Option<Duration>,
    /// Idle connections. One that is in the middle of a copy when that fails is dropped.
    spare: Vec<Provider>,
    published: Vec<PublishedTable>,
}

impl<'a> TableSync<'a> {
    pub fn new(
        subscription: &'a Subscription,
        snapshot: &'a Snapshot,
        copier: SyncSlot,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let mut copy = TableSync {
            subscription,
            snapshot,
            copier,
            patience,
            spare: Vec::new(),
            published: Vec::new(),
        };
        let mut reader = copy.reader()?;
        copy.published = reader.published_tables(&subscription.publications)?;
        copy.release(reader)?;
        Ok(copy)
    }

    /// `tables` with what the provider has for each, the largest first, so that copiers finish at
    /// about the same time.
    pub fn plan(&self, tables: Vec<Table>) -> Vec<(Table, Option<PublishedTable>)> {
        let subscribed = Subscribed::new(tables);
        let pairs = self.published.iter().filter_map(|remote| {
            Some((
                subscribed
                    .find(remote.oid, &remote.schema, &remote.name)?
                    .id,
                remote,
            ))
        });
        let remotes: rustc_hash::FxHashMap<i64, &PublishedTable> = pairs.collect();
        let due = subscribed
            .all
            .iter()
            .filter(|table| table.state == TableState::Copying);
        let mut plan: Vec<_> = due
            .map(|table| {
                (
                    (**table).clone(),
                    remotes.get(&table.id).map(|&remote| remote.clone()),
                )
            })
            .collect();
        plan.sort_by_key(|(_, remote)| {
            std::cmp::Reverse(remote.as_ref().map(|remote| remote.pages))
        });
        plan
    }

    fn reader(&mut self) -> Result<Provider> {
        let mut reader = self.spare.pop().map_or_else(
            || Provider::connect(self.subscription, Some("copy"), self.patience),
            Ok,
        )?;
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

    /// Does nothing if another copier has the table. Returns the number of conflicts.
    pub fn table(&mut self, table: &Table, remote: Option<&PublishedTable>) -> Result<u64> {
        let subscription = self.subscription;
        transaction(|| {
            if !Lock::Copy(table.id).try_take() || !table.is_in_state(TableState::Copying)? {
                return Ok(0);
            }
            let Some(remote) = remote else {
                let hint = "Call inflow.refresh_subscription.";
                return Err(failure!(
                    ERRCODE_UNDEFINED_TABLE,
                    hint,
                    "table \"{}\" is no longer published",
                    table.label()
                ));
            };
            crash_point::reached("before_copy");
            let origin = subscription.home_origin()?;
            let mut resolver = Resolver::new(subscription, origin.id());
            let load = || inbox::during_copy(|| self.load(table, remote, &mut resolver));
            let rows = origin.attribute(Lsn::ZERO, timestamp(server::now())?, load)?;
            conflicts::mark_transaction_as_own(subscription.id)?;
            errors::clear(subscription.id, table.id)?;
            if !table.mark_copied(self.snapshot.lsn, rows)? {
                let hint = "The subscription's tables were changed meanwhile.";
                return Err(failure!(
                    ERRCODE_QUERY_CANCELED,
                    hint,
                    "the copy of \"{}\" is no longer wanted",
                    table.label()
                ));
            }
            crash_point::reached("before_copy_commit");
            Ok(resolver.conflicts)
        })
    }

    fn load(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        resolver: &mut Resolver,
    ) -> Result<u64> {
        let options = &self.subscription.options;
        let mut writer = target::open_table(options, table)?;
        let names = remote
            .columns
            .iter()
            .map(|column| Some(column.name.as_str()));
        let positions: Vec<usize> = target::positions(writer.descriptor(), names)?
            .into_iter()
            .flatten()
            .collect();
        if table.replace_rows {
            writer.delete_all()?;
        }
        let merges = resolver.policy != OnConflict::Error && !writer.is_empty()?;
        // Only the server's own COPY fires statement triggers, as the built-in subscriber's copy
        // does.
        let by_server =
            !merges && !writer.traits().trigger_functions.is_empty() && !positions.is_empty();
        let local = |position: &usize| &writer.descriptor().columns()[*position];
        let fits = remote
            .columns
            .iter()
            .zip(&positions)
            .all(|(column, position)| target::binary_is_safe(column.type_oid, local(position)));
        let binary = fits && !by_server && options.format != Format::Text;

        let mut source = RangeReaders {
            readers: Vec::new(),
            finished: Vec::new(),
            turn: 0,
            rows: 0,
            patience: self.patience,
        };
        let size = self.start(remote, binary, &mut source.readers)?;
        let (copier, expected) = (self.copier, remote.estimated_rows);
        let mut next = |each: &mut dyn FnMut(&[u8]) -> Result<()>| {
            let more = source.read_some(each)?;
            copier.show(table.id, source.rows, expected);
            crash_point::reached("in_copy");
            Ok(more)
        };
        let rows = if by_server {
            writer.copy_from(&positions, |buffer| {
                next(&mut |line| {
                    buffer.extend_from_slice(line);
                    Ok(())
                })
            })?
        } else {
            // Readers of a table that is copied again must see its old rows throughout, so its
            // indexes stay in use.
            if size >= LARGE_BYTES && !table.replace_rows && !merges {
                writer.defer_indexes()?;
            }
            insert_rows(
                &mut writer,
                &positions,
                binary,
                merges.then_some(resolver),
                next,
            )?
        };
        crash_point::reached("before_index_build");
        drop(writer);
        source
            .finished
            .into_iter()
            .try_for_each(|reader| self.release(reader))?;
        Ok(rows)
    }

    /// Starts a `COPY` for each range of the table, on a connection each. Returns the table's size.
    fn start(
        &mut self,
        remote: &PublishedTable,
        binary: bool,
        readers: &mut Vec<Provider>,
    ) -> Result<u64> {
        let mut first = self.reader()?;
        let source = remote.source();
        // With the table locked, its files as they are now can be compared with those that the
        // snapshot knows. A table that was rewritten since would read as empty.
        let (size, rewritten): (u64, bool) = first.value(&format!(
            "SELECT json_build_array(coalesce(sum(pg_relation_size(c.oid)), 0), coalesce(bool_or(relfilenode <> pg_relation_filenode(c.oid)), false))
             FROM pg_class AS c WHERE relkind = 'r' AND NOT EXISTS (SELECT FROM {source} AND false)
                 AND c.oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree({oid}::oid)) || {oid}::oid)",
            oid = remote.oid
        ))?;
        if rewritten {
            let hint = "The copy starts again by itself, with a new snapshot.";
            return Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                hint,
                "table \"{}\" was rewritten on the provider",
                remote.label()
            ));
        }
        let wanted = if remote.partitioned {
            1
        } else {
            (size / settings::copy_range_bytes()).min(settings::max_copy_workers() as u64)
        };
        let mut connections = vec![first];
        // A provider with no connection to spare is read over fewer.
        connections.extend((1..wanted).map_while(|_| self.reader().ok()));
        let (count, pages) = (connections.len() as u64, size / PAGE_BYTES);
        let columns = quote::list(&remote.columns, |column| identifier(&column.name));
        for (range, mut reader) in (0..count).zip(connections) {
            let bound = |edge: u64, operator| match edge % count {
                0 => String::new(),
                _ => format!(" AND ctid {operator} '({},0)'", pages * edge / count),
            };
            let (from, to, format) = (
                bound(range, ">="),
                bound(range + 1, "<"),
                if binary { "binary" } else { "text" },
            );
            reader.run(&format!(
                "COPY (SELECT {columns} FROM {source}{from}{to}) TO STDOUT (FORMAT {format})"
            ))?;
            readers.push(reader);
        }
        Ok(size)
    }
}

fn insert_rows(
    writer: &mut RelationWriter,
    positions: &[usize],
    binary: bool,
    mut resolver: Option<&mut Resolver>,
    mut next: impl FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool>,
) -> Result<u64> {
    let (mut parser, mut row, mut rows) = (
        RowParser::new(binary, positions.len()),
        writer.new_replicated_row(),
        0,
    );
    let mut insert = |message: &[u8]| {
        row.clear();
        if !parser.parse(message, |place, cell| row.cells.set(positions[place], cell))? {
            return Ok(());
        }
        rows += 1;
        match &mut resolver {
            Some(resolver) => resolver.insert(writer, &row),
            None => writer.queue_insert(&row),
        }
    };
    while next(&mut insert)? {}
    Ok(rows)
}

/// The ranges of one table, read in turn.
struct RangeReaders {
    readers: Vec<Provider>,
    finished: Vec<Provider>,
    turn: usize,
    rows: u64,
    patience: Option<Duration>,
}

impl RangeReaders {
    /// Hands over at least one message, or returns false at the end of every range.
    fn read_some(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let (since, mut idle) = (Instant::now(), 0);
        while !self.readers.is_empty() {
            process::check_interrupts();
            self.turn = (self.turn + 1) % self.readers.len();
            let (mut count, mut bytes) = (0, 0);
            while count < ROWS_PER_TURN && bytes < 1 << 20 {
                match self.readers[self.turn].connection.receive() {
                    Received::Message(message) => {
                        each(message)?;
                        (count, bytes) = (count + 1, bytes + message.len());
                    }
                    Received::NothingYet => break,
                    Received::End => {
                        self.finished.push(self.readers.swap_remove(self.turn));
                        break;
                    }
                }
            }
            self.rows += count as u64;
            if count > 0 {
                return Ok(true);
            }
            idle += 1;
            if let Some(reader) = self
                .readers
                .get(self.turn)
                .filter(|_| idle >= self.readers.len())
            {
                if let Some(limit) = self.patience.filter(|&limit| since.elapsed() > limit) {
                    return Err(connection::silent(limit));
                }
                let limit = Duration::from_millis(if self.readers.len() == 1 { 1000 } else { 1 });
                process::wait(limit, reader.connection.socket());
            }
        }
        Ok(false)
    }
}
