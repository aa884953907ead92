//! The one way to apply changes. The stream, a spooled transaction, a backlog and a quarantine all
//! feed this.
//!
//! Its caller owns the local transaction: `begin` for each source transaction, `apply` for each
//! change, `finish` before the commit, and then `committed` or `rolled_back`.

use std::rc::Rc;

use pgrx::pg_sys::{Oid, RepOriginId};
use rustc_hash::FxHashMap;

use crate::apply::backlog::Backlogs;
use crate::apply::conflict::Resolver;
use crate::apply::table_batches::TableBatches;
use crate::apply::target::{self, ApplyMode, AttrMap, RelMapEntry, UserCode};
use crate::catalog::errors::ErrorReport;
use crate::catalog::subscription::{OnConflict, Options, Subscription};
use crate::catalog::tables::{Table, TableState};
use crate::error::{Error, Result, failure};
use crate::inbox::log as inbox;
use crate::lsn::Lsn;
use crate::pg::backend::{process, server};
use crate::pg::transaction;
use crate::protocol::pgoutput::{Change, Message, RelationId, RelationIds, RowChange, SourceXact};
use crate::relmap::align;
use crate::relmap::remote::{Disposal, RemoteRelation, RemoteRelations, Subscribed, disposal};
use crate::shmem::{Field, SharedState};
use crate::writer::RelationWriter;
use crate::{catalog, settings};

/// Each open table takes some tens of kilobytes, and locks on its indexes. With this many, the
/// changes of other plain tables are postponed, and with that many all are closed.
const FEW_OPEN_TABLES: usize = 32;
const MOST_OPEN_TABLES: usize = 512;
const LOCKS_OF_AN_OPEN_TABLE: usize = 3;

/// What an error asks of the stream, beyond trying again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    TextFormat,
    SchemaCheck,
}

#[derive(Default)]
struct Counts {
    transactions: u64,
    inserts: u64,
    updates: u64,
    deletes: u64,
}

pub struct Applier {
    options: Options,
    log_change: Oid,
    pub tables: Subscribed,
    pub layouts: RemoteRelations,
    targets: FxHashMap<RelationId, RelMapEntry>,
    open: Vec<RelationId>,
    postponed: TableBatches,
    backlogs: Backlogs,
    resolver: Resolver,
    source: SourceXact,
    manner: ApplyMode,
    /// Whether a logical slot could see this local transaction, once that has been asked.
    decoded: Option<bool>,
    counts: Counts,
    /// The table of the change under way.
    current: Option<RelationId>,
    /// Binary was our own choice, so a column that does not fit it is a reason to ask for text.
    pub binary_by_choice: bool,
    /// With `follow_schema`: the tables' known layouts explain every transaction before this.
    pub schema_known_to: Lsn,
    pub request: Option<Request>,
    /// The local transaction should end with this source transaction.
    pub should_commit: bool,
    /// Tables opened in this local transaction, each of which stays locked until it ends.
    tables_locked: usize,
}

impl Applier {
    /// Needs a transaction.
    pub fn new(
        subscription: &Subscription,
        origin: RepOriginId,
        tables: Vec<Table>,
    ) -> Result<Self> {
        Ok(Applier {
            options: subscription.options.clone(),
            log_change: catalog::value::<u32>(
                "SELECT 'inflow.log_change'::regproc::oid::int8",
                &[],
            )?
            .into(),
            tables: Subscribed::new(tables),
            layouts: RemoteRelations::default(),
            targets: FxHashMap::default(),
            open: Vec::new(),
            postponed: TableBatches::default(),
            backlogs: Backlogs::default(),
            resolver: Resolver::new(subscription, origin),
            source: SourceXact::default(),
            manner: ApplyMode {
                queues: false,
                wary: false,
                checks_authors: server::tracks_commit_times(),
            },
            decoded: None,
            counts: Counts::default(),
            current: None,
            binary_by_choice: false,
            schema_known_to: Lsn::from(u64::MAX),
            request: None,
            should_commit: false,
            tables_locked: 0,
        })
    }

    /// Between transactions.
    pub fn set_tables(&mut self, tables: Vec<Table>) {
        self.tables = Subscribed::new(tables);
        self.forget_targets();
    }

    /// Between transactions, after the tables or the layouts were replaced.
    pub fn forget_targets(&mut self) {
        self.targets.clear();
    }

    /// Between transactions. Careful work takes no shortcut, so that an error strikes the change
    /// that causes it.
    pub fn set_pace(&mut self, careful: bool, expect_conflicts: bool) {
        self.manner.queues = !careful && settings::fast_paths();
        self.manner.wary =
            (careful || expect_conflicts) && self.resolver.policy != OnConflict::Error;
    }

    #[inline]
    pub fn begin(&mut self, source: SourceXact) {
        (self.source, self.resolver.source) = (source, Some(source));
        self.counts.transactions += 1;
    }

    pub fn source(&self) -> SourceXact {
        self.source
    }

    /// About how many the local transaction will hold when it commits.
    pub fn locks(&self) -> usize {
        self.tables_locked + self.postponed.table_count() + self.open.len() * LOCKS_OF_AN_OPEN_TABLE
    }

    /// `message` is the change's bytes.
    #[inline]
    pub fn apply(&mut self, message: &[u8], change: Change) -> Result<()> {
        match change {
            Change::Row(id, change) => self.apply_row(id, message, change),
            Change::Truncate {
                relations,
                restart_identity,
            } => self.truncate(message, relations, restart_identity),
            Change::Relation(relation) => {
                if self.layouts.define(message, relation) {
                    if self.postponed.has(relation.id) {
                        self.apply_postponed(&mut || Ok(()))?;
                    }
                    self.close(relation.id)?;
                    self.targets.remove(&relation.id);
                }
                Ok(())
            }
        }
    }

    #[inline]
    fn apply_row(&mut self, id: RelationId, message: &[u8], change: RowChange) -> Result<()> {
        if self
            .targets
            .get(&id)
            .is_none_or(|target| target.open.is_none())
            && !self.prepare(id, message)?
        {
            return Ok(());
        }
        self.write(id, change)
    }

    #[inline]
    fn write(&mut self, id: RelationId, change: RowChange) -> Result<()> {
        self.current = Some(id);
        let target = self.targets.get_mut(&id).expect("it is open");
        let open = target.open.as_ref().expect("it is open");
        if open.nature == UserCode::RunsCode {
            process::begin_statement();
        } else if open.folds.is_none() && matches!(change, RowChange::Update { old: None, .. }) {
            let ApplyMode {
                queues,
                wary,
                checks_authors,
            } = self.manner;
            let folds = queues && !wary && !checks_authors && target.could_fold();
            let folds = folds && !*self.decoded.get_or_insert_with(server::may_be_decoded);
            target.open.as_mut().expect("it is open").folds = Some(folds);
        }
        *match change {
            RowChange::Insert { .. } => &mut self.counts.inserts,
            RowChange::Update { .. } => &mut self.counts.updates,
            RowChange::Delete { .. } => &mut self.counts.deletes,
        } += 1;
        target.apply(change, self.manner, &mut self.resolver)?;
        self.current = None;
        Ok(())
    }

    /// The subscribed table for a change, and what is to become of the change.
    fn dispose(&mut self, id: RelationId) -> Result<Option<(Rc<Table>, Disposal)>> {
        if !self.targets.contains_key(&id) {
            let layout = self.layouts.get(id)?.clone();
            let table = self.tables.of(&layout).cloned();
            let explained = table
                .as_ref()
                .is_some_and(|table| align::is_current(table, &layout));
            if self.options.follow_schema
                && !explained
                && layout.schema != "inflow"
                && self.source.lsn >= self.schema_known_to
            {
                return Err(self.ask(Request::SchemaCheck, &layout));
            }
            self.targets.insert(id, RelMapEntry::new(layout, table));
        }
        let table = self.targets[&id].table.as_ref();
        Ok(table.map(|table| {
            (
                table.clone(),
                disposal(table.state, table.copied_at_lsn, self.source.lsn),
            )
        }))
    }

    fn ask(&mut self, request: Request, layout: &RemoteRelation) -> Error {
        self.request = Some(request);
        let hint = "If this persists, call inflow.resync_table.";
        failure!(
            ERRCODE_DATATYPE_MISMATCH,
            hint,
            "the columns of table \"{}.{}\" have changed",
            layout.schema,
            layout.name
        )
    }

    /// Deals with a change for a table that is not open. Returns true if it has opened the table,
    /// to apply it.
    fn prepare(&mut self, id: RelationId, message: &[u8]) -> Result<bool> {
        self.current = Some(id);
        let Some((table, how @ (Disposal::Apply | Disposal::Backlog))) = self.dispose(id)? else {
            self.current = None;
            return Ok(false);
        };
        if how == Disposal::Backlog {
            let layout = self.targets[&id].layout.clone();
            // A column may stop fitting before the backlog is applied, and text can be applied to
            // any.
            if self.binary_by_choice {
                return Err(self.ask(Request::TextFormat, &layout));
            }
            self.current = None;
            return self
                .backlogs
                .add(table.id, self.source, &layout, message)
                .map(|()| false);
        }
        let may_wait =
            self.open.len() >= FEW_OPEN_TABLES && self.manner.queues && self.targets[&id].was_plain;
        if may_wait || self.postponed.has(id) {
            self.current = None;
            self.postponed.add(id, self.source, message);
            if self.postponed.is_full() {
                self.apply_postponed(&mut || Ok(()))?;
            }
            return Ok(false);
        }
        let runs_code = |id| {
            self.targets[id]
                .open
                .as_ref()
                .is_some_and(|open| open.nature == UserCode::RunsCode)
        };
        if self.open.len() >= MOST_OPEN_TABLES || self.open.first().is_some_and(runs_code) {
            self.close_all()?;
            self.current = Some(id);
        }
        let writer = target::open_table(&self.options, &table)?;
        let traits = writer.traits();
        let only_logs = traits.trigger_functions == [self.log_change]
            && !traits.calls_user_code
            && inbox::can_batch();
        let nature = if traits.is_plain() {
            UserCode::Plain
        } else if only_logs {
            UserCode::Logged
        } else {
            UserCode::RunsCode
        };
        match nature {
            // Its code finds every earlier change written, and no table open. Nothing of it reaches
            // a later transaction.
            UserCode::RunsCode => {
                self.close_all()?;
                self.should_commit = true;
            }
            UserCode::Logged if self.manner.queues => inbox::begin_batch(),
            _ => {}
        }
        self.open(id, &table, writer, nature).map(|()| true)
    }

    fn open(
        &mut self,
        id: RelationId,
        table: &Table,
        mut writer: RelationWriter,
        nature: UserCode,
    ) -> Result<()> {
        self.current = Some(id);
        let target = self.targets.get_mut(&id).expect("dispose made it");
        let layout = target.layout.clone();
        if target
            .mapping
            .as_ref()
            .is_none_or(|mapping| mapping.descriptor() != writer.descriptor())
        {
            let names = match self.options.follow_schema {
                true => align::local_names(&table.remote_layout, &layout),
                false => layout
                    .columns
                    .iter()
                    .map(|column| Some(column.name.as_str()))
                    .collect(),
            };
            target.map(AttrMap::new(
                &layout,
                writer.descriptor(),
                names.into_iter(),
            )?);
        }
        if self.binary_by_choice
            && target
                .mapping
                .as_ref()
                .is_some_and(|mapping| !mapping.binary_is_safe)
        {
            return Err(self.ask(Request::TextFormat, &layout));
        }
        if self.manner.queues && nature != UserCode::RunsCode {
            writer.batch_index_entries();
        }
        target.begin(writer, nature)?;
        self.open.push(id);
        self.tables_locked += 1;
        Ok(())
    }

    fn apply_postponed(&mut self, meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        for (id, changes) in std::mem::take(&mut self.postponed).by_table() {
            self.current = Some(id);
            let table = self.targets[&id]
                .table
                .clone()
                .expect("only a subscribed table's changes are postponed");
            let writer = target::open_table(&self.options, &table)?;
            if !writer.traits().is_plain() {
                let (hint, name) = (
                    "The transactions are applied again, one by one.",
                    table.label(),
                );
                return Err(failure!(
                    ERRCODE_T_R_SERIALIZATION_FAILURE,
                    hint,
                    "table \"{name}\" has gained code"
                ));
            }
            self.open(id, &table, writer, UserCode::Plain)?;
            for (source, message) in changes {
                let Message::Change(Change::Row(_, change)) = Message::parse(message)? else {
                    unreachable!("only changes of rows are postponed")
                };
                self.resolver.source = Some(source);
                self.write(id, change)?;
            }
            self.close(id)?;
            process::check_interrupts();
            meanwhile()?;
        }
        self.resolver.source = Some(self.source);
        Ok(())
    }

    fn close(&mut self, id: RelationId) -> Result<()> {
        let Some(target) = self
            .targets
            .get_mut(&id)
            .filter(|target| target.open.is_some())
        else {
            return Ok(());
        };
        self.open.retain(|&open| open != id);
        target.close()
    }

    fn close_all(&mut self) -> Result<()> {
        self.apply_postponed(&mut || Ok(()))?;
        for id in std::mem::take(&mut self.open) {
            self.targets
                .get_mut(&id)
                .map_or(Ok(()), RelMapEntry::close)?;
        }
        inbox::end_batch();
        Ok(())
    }

    fn truncate(
        &mut self,
        message: &[u8],
        relations: RelationIds,
        restart_identity: bool,
    ) -> Result<()> {
        self.close_all()?;
        self.should_commit = true;
        let (mut due, mut partial) = (Vec::new(), false);
        for id in relations {
            // A backlog describes only its own table.
            let disposal = if self.layouts.get(id).is_ok() {
                self.dispose(id)?
            } else {
                None
            };
            partial |= self.layouts.get(id).is_err()
                || disposal
                    .as_ref()
                    .is_some_and(|(_, how)| *how != Disposal::Apply);
            match disposal {
                Some((table, Disposal::Apply)) => due.push((id, table)),
                Some((table, Disposal::Backlog)) => {
                    self.backlogs
                        .add(table.id, self.source, &self.targets[&id].layout, message)?
                }
                _ => {}
            }
        }
        for (id, table) in &due {
            self.current = Some(*id);
            let mut writer = target::open_table(&self.options, table)?;
            // Foreign keys let tables be truncated only together, and here one of them is being
            // copied.
            if partial {
                writer.delete_all()?;
            }
        }
        if !partial {
            target::writer_options(&self.options).truncate(
                &due.iter()
                    .map(|(_, table)| table.local())
                    .collect::<Vec<_>>(),
                restart_identity,
            )?;
        }
        self.current = None;
        Ok(())
    }

    /// Writes what waits, in short parts with a call of `meanwhile` between them. `finish` does it
    /// all at once.
    pub fn flush(&mut self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        self.apply_postponed(&mut meanwhile)?;
        for id in &self.open {
            while self
                .targets
                .get_mut(id)
                .map_or(Ok(false), RelMapEntry::flush_some)?
            {
                meanwhile()?;
            }
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.close_all()?;
        self.backlogs.write()
    }

    /// Returns the number of conflicts that the transaction met.
    pub fn committed(&mut self, entry: Option<SharedState>) -> u64 {
        let (
            Counts {
                transactions,
                inserts,
                updates,
                deletes,
            },
            conflicts,
        ) = (&self.counts, self.resolver.conflicts);
        let fields = [
            Field::Transactions,
            Field::Inserts,
            Field::Updates,
            Field::Deletes,
            Field::Conflicts,
        ];
        for (field, &count) in
            fields
                .into_iter()
                .zip([transactions, inserts, updates, deletes, &conflicts])
        {
            entry
                .filter(|_| count > 0)
                .map(|entry| entry.add(field, count));
        }
        self.layouts.commit();
        self.reset();
        conflicts
    }

    /// Says where `error` struck. Between transactions, or in the one around a savepoint that has
    /// rolled back.
    pub fn rolled_back(&mut self, error: Error) -> Box<ErrorReport> {
        let target = self.current.and_then(|id| self.targets.get(&id));
        let relation = target
            .and_then(|target| target.table.as_ref())
            .map(|table| table.local());
        let key = target
            .and_then(|target| target.mapping.as_ref())
            .filter(|_| !self.manner.queues)
            .map(AttrMap::last_key);
        let options = target::writer_options(&self.options);
        self.targets.clear();
        self.open.clear();
        self.postponed = TableBatches::default();
        inbox::end_batch();
        self.layouts.roll_back();
        self.reset();
        let row_key = key.and_then(|key| {
            let describe = || options.open(key.descriptor().oid())?.to_json(&key);
            if transaction::is_active() {
                transaction::subtransaction(describe)
            } else {
                transaction::transaction(describe)
            }
            .ok()
        });
        Box::new(ErrorReport {
            report: error.into_report(),
            relation,
            row_key,
            lsn: Some(self.source.lsn),
        })
    }

    fn reset(&mut self) {
        (self.counts, self.backlogs, self.resolver.conflicts) =
            (Counts::default(), Backlogs::default(), 0);
        (
            self.current,
            self.decoded,
            self.should_commit,
            self.tables_locked,
        ) = (None, None, false, 0);
    }

    /// Whether a transaction that is prepared at `lsn` can be prepared here: which tables take it
    /// must not depend on where it commits.
    pub fn is_settled_at(&self, lsn: Lsn) -> bool {
        self.tables
            .all
            .iter()
            .all(|table| table.state == TableState::Ready && table.copied_at_lsn <= lsn)
    }
}
