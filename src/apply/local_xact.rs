//! One local transaction: the tables that it has open, and the work that it has put off.
//!
//! Putting work off is sound only while nothing can tell. The hazard is the user's code, such as a
//! trigger or a function in a default: it may read any table, and would miss a row that is still
//! queued. So before a change that runs such code, all that waits is written. The local transaction
//! then ends with that source transaction, unless `group_through` lets it go on.

use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::applier::Config;
use super::backlog::{Backlogs, Disposal};
use super::open_table::{OpenTable, Shortcuts};
use super::table_batches::TableBatches;
use super::truncate::Truncation;
use super::user_code::UserCode;
use super::writers::Writers;
use super::{ApplyError, ApplyMode, Counts, Failure, Resolver, Scope, deferred, schema_doubt};
use crate::catalog::options::GroupThrough;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::inbox::log as inbox;
use crate::mapping::messages;
use crate::pg::backend::{process, server};
use crate::pg::transaction;
use crate::protocol::framing;
use crate::protocol::pgoutput::{
    Change, Message, Relation, RelationId, RelationIds, RowChange, SourceXact,
};
use crate::relmap::{self, RelMap};
use crate::settings;
use crate::writer::{RelationWriter, ReplicatedRow};

/// Each open table takes some tens of kilobytes, and locks on its indexes. With this many open, the
/// changes of further plain tables are batched by table.
const FEW_OPEN_TABLES: usize = 32;
/// With this many, all are closed.
const MOST_OPEN_TABLES: usize = 512;
/// A guess at the number of a table's indexes and partitions.
const LOCKS_OF_AN_OPEN_TABLE: usize = 3;

pub struct LocalXact<'a> {
    config: &'a Config,
    relmap: &'a mut RelMap,
    resolver: Resolver<'a>,
    shortcuts: Shortcuts,
    source: SourceXact,
    /// How many changes of that transaction have come, the one under way included.
    source_index: u64,
    /// Whether all of them come, so that counting them gives their places.
    is_source_whole: bool,
    open: FxHashMap<RelationId, OpenTable>,
    batches: TableBatches,
    backlogs: Backlogs,
    counts: Counts,
    /// The table of the change under way, to blame an error on.
    current: Option<RelationId>,
    /// The open tables whose writes may be waiting.
    unflushed: Vec<RelationId>,
    writers: Writers,
    /// The relation that the last message described, if that is what it did.
    last_described: Option<RelationId>,
    /// The last source transaction that ran code of the user's, counted from 1.
    ran_code_in: Option<u64>,
    has_truncated: bool,
    /// The last relation with no description whose changes were passed over.
    warned_of: Option<RelationId>,
    /// How often a table was opened. Each stays locked until the transaction ends.
    tables_locked: usize,
    /// Other processes are applying the transactions before or after these.
    has_company: bool,
}

impl<'a> LocalXact<'a> {
    pub(super) fn new(
        config: &'a Config,
        relmap: &'a mut RelMap,
        mut resolver: Resolver<'a>,
        mode: ApplyMode,
    ) -> Self {
        let has_policy = config.options.has_policy();
        // A handler may read any table, so nothing may wait when it is called.
        let has_handler = config.options.conflict_handler.is_some();
        let queues = settings::fast_paths()
            && (mode == ApplyMode::Fast || (mode == ApplyMode::CheckConflicts && !has_handler));
        resolver.set_hasty(queues);
        LocalXact {
            config,
            relmap,
            resolver,
            shortcuts: Shortcuts {
                queues,
                assumes_no_conflict: mode == ApplyMode::Fast || !has_policy,
                has_no_policy: !has_policy,
                ignores_authors: !server::tracks_commit_times(),
                reorders: false,
            },
            source: SourceXact::default(),
            source_index: 0,
            is_source_whole: true,
            open: FxHashMap::default(),
            batches: TableBatches::default(),
            backlogs: Backlogs::default(),
            counts: Counts::default(),
            current: None,
            unflushed: Vec::new(),
            writers: Writers::default(),
            last_described: None,
            ran_code_in: None,
            has_truncated: false,
            warned_of: None,
            tables_locked: 0,
            has_company: false,
        }
    }

    /// Says that other processes apply the neighbouring transactions meanwhile. This one then fails
    /// rather than run the user's code or settle a conflict, whose outcome might depend on theirs.
    pub fn note_company(&mut self) {
        self.has_company = true;
    }

    /// The changes that follow are those of this source transaction.
    #[inline]
    pub fn begin(&mut self, source: SourceXact) {
        self.source = source;
        self.source_index = 0;
        self.resolver.set_source(source);
        self.counts.transactions += 1;
    }

    /// The same, for changes from a backlog. Those that version 0.1.0 stored do not know their places.
    pub fn begin_part(&mut self, source: SourceXact) {
        self.begin(source);
        self.is_source_whole = false;
    }

    #[inline]
    fn count_change(&mut self, message: &[u8]) {
        self.source_index += 1;
        let counted = self.is_source_whole.then_some(self.source_index);
        let index = framing::without_index(message).0.or(counted);
        inbox::set_source_index(index.map(|index| index as i64));
    }

    pub fn relmap(&mut self) -> &mut RelMap {
        self.relmap
    }

    /// Whether no further source transaction may join, since the user's code or a TRUNCATE has run.
    pub fn must_commit(&self) -> bool {
        let options = &self.config.options;
        self.has_truncated
            || (self.ran_code_in.is_some() && !options.groups_through(GroupThrough::Triggers))
    }

    /// Ends a source transaction that another is to follow. Its deferred triggers fire now, or they
    /// would see the later ones' rows.
    #[inline]
    pub fn end_source(&mut self) -> Result<(), ApplyError> {
        if self.ran_code_in == Some(self.counts.transactions) {
            self.write_all_that_waits()?;
            inbox::set_source_index(None);
            transaction::fire_deferred_triggers();
        }
        Ok(())
    }

    /// The tables in which a row has met another on a unique value.
    pub fn contested_tables(&self) -> &[Oid] {
        self.resolver.contested_tables()
    }

    /// About how many locks it will hold when it commits.
    pub fn locks(&self) -> usize {
        self.tables_locked + self.batches.table_count() + self.open.len() * LOCKS_OF_AN_OPEN_TABLE
    }

    /// Mirrors `apply_dispatch`. `message` is the bytes that `change` was parsed from.
    #[inline]
    pub fn apply(&mut self, message: &[u8], change: Change) -> Result<(), ApplyError> {
        match change {
            Change::Relation(relation) => self.handle_relation(message, relation)?,
            Change::Row(id, _) if framing::pending(message).is_some() => {
                self.handle_pending(id, message)?
            }
            Change::Row(id, change) => {
                self.count_change(message);
                (self.current, self.last_described) = (Some(id), None);
                if self.open.contains_key(&id) || self.open_or_store(id, message)? {
                    self.write(id, change)?;
                }
            }
            Change::Truncate {
                relations,
                restart_identity,
            } => {
                self.count_change(message);
                self.handle_truncate(message, relations, restart_identity)?;
            }
        }
        self.current = None;
        Ok(())
    }

    /// Has the mapping compute a row's values, if anybody wants them.
    fn handle_pending(&mut self, id: RelationId, message: &[u8]) -> Result<(), ApplyError> {
        self.current = Some(id);
        let finished = match self.dispose(id)? {
            None | Some((_, Disposal::Ignore)) => None,
            Some((table, Disposal::Backlog)) => messages::finish_for_later(message, table.local())?,
            Some((table, Disposal::Apply)) => {
                if messages::may_read(message, table.local())? {
                    self.write_all_that_waits()?;
                    self.current = Some(id);
                }
                messages::finish(message, table.local())?
            }
        };
        self.count_change(message);
        (self.current, self.last_described) = (Some(id), None);
        if let Some(finished) = finished
            && let Message::Change(Change::Row(_, change)) = Message::parse(&finished)?
            && (self.open.contains_key(&id) || self.open_or_store(id, &finished)?)
        {
            self.write(id, change)?;
        }
        Ok(())
    }

    /// Changes that wait were sent with the table's old columns, so they are written first.
    fn handle_relation(&mut self, message: &[u8], relation: Relation) -> Result<(), ApplyError> {
        let previous = self.last_described.replace(relation.id);
        let doubt = schema_doubt::at_relation(
            self.config,
            self.relmap,
            self.source.lsn,
            previous,
            relation.id,
        );
        if let Some((id, error)) = doubt {
            self.current = Some(id);
            return Err(error);
        }
        if !self.relmap.knows(message, relation) {
            if self.batches.has(relation.id) {
                self.apply_batches(&mut || Ok(()))?;
            }
            self.close(relation.id)?;
            self.relmap.define(message, relation);
        }
        Ok(())
    }

    #[inline]
    fn write(&mut self, id: RelationId, change: RowChange) -> Result<(), ApplyError> {
        let mut table = self.open.get_mut(&id).expect("the caller has opened it");
        let code = table.user_code(&change);
        if code == UserCode::Any || !table.is_unflushed() {
            match code {
                UserCode::Any => self.prepare_for_code(id)?,
                UserCode::OnlyInbox | UserCode::None => self.prepare_to_queue(id)?,
            }
            table = self.open.get_mut(&id).expect("it stays open");
        }
        if code == UserCode::OnlyInbox && self.shortcuts.queues {
            inbox::begin_batch();
        }
        match change {
            RowChange::Insert { new } => {
                table.counts.inserts += 1;
                table.handle_insert(new, &mut self.resolver)
            }
            RowChange::Update { old, new } => {
                table.counts.updates += 1;
                table.handle_update(old, new, &mut self.resolver)
            }
            RowChange::Delete { old } => {
                table.counts.deletes += 1;
                table.handle_delete(old, &mut self.resolver)
            }
        }?;
        let may_have_changed = self.ran_code_in.is_some() && self.shortcuts.queues;
        if may_have_changed && !table.has_same_code(self.config.log_change) {
            return Err(ApplyError::ShortcutFailed("a table's code has changed"));
        }
        Ok(())
    }

    fn prepare_to_queue(&mut self, id: RelationId) -> Result<(), ApplyError> {
        // Whoever decodes this database must get the changes in the provider's order, a parent's
        // row before its child's.
        if !self.shortcuts.reorders {
            self.flush_tables(&mut || Ok(()))?;
        }
        self.unflushed.push(id);
        let table = self.open.get_mut(&id).expect("the caller has opened it");
        table.note_unflushed();
        Ok(())
    }

    /// The code could not alter or truncate a table that is open, and might swallow that error. So
    /// the others are closed.
    fn prepare_for_code(&mut self, id: RelationId) -> Result<(), ApplyError> {
        if self.has_company {
            return Err(ApplyError::ShortcutFailed("a table has gained code"));
        }
        self.ran_code_in = Some(self.counts.transactions);
        self.write_all_that_waits()?;
        if self.open.len() > 1 {
            let others = self.open.keys().copied().filter(|&other| other != id);
            for other in others.collect::<Vec<_>>() {
                self.close(other)?;
            }
        }
        self.current = Some(id);
        process::begin_statement();
        Ok(())
    }

    fn write_all_that_waits(&mut self) -> Result<(), ApplyError> {
        self.flush(|| Ok(()))?;
        inbox::end_batch();
        Ok(())
    }

    /// The subscribed table for a relation, and what is to become of its changes.
    fn dispose(&mut self, id: RelationId) -> Result<Option<(Rc<Table>, Disposal)>, ApplyError> {
        let is_first = !self.relmap.has_entry(id);
        if is_first && !self.relmap.is_described(id) {
            return self.dispose_of_undescribed(id).map(|()| None);
        }
        if let Some(remote) = self.relmap.surprise(id)?
            && !self
                .config
                .knows_schema(self.source.lsn, self.relmap.local(id))
        {
            let table = remote.label();
            self.current = Some(id);
            return Err(ApplyError::UnknownSchema { table });
        }
        let entry = self.relmap.entry(id, self.source.lsn)?;
        let (relatives, label) = (entry.relatives(), || entry.remote().label());
        if let Some(error) = schema_doubt::at_stray(self.config, relatives, label, self.source.lsn)
        {
            self.current = Some(id);
            return Err(error);
        }
        if is_first {
            schema_doubt::warn_of_kept_rows(self.config, relatives, self.source.lsn)?;
        }
        let disposal = |table: &Table| {
            Disposal::of(
                table.state_for_stream(),
                table.copied_at_lsn,
                self.source.lsn,
            )
        };
        Ok(entry.table().map(|table| (table.clone(), disposal(table))))
    }

    /// Before 15, the provider does not describe a root that begins to be published in the place of
    /// its partitions. It does on a new connection, once the transactions before are committed.
    fn dispose_of_undescribed(&mut self, id: RelationId) -> Result<(), ApplyError> {
        let (family, lsn) = (self.relmap.family_of(id), self.source.lsn);
        if self.counts.transactions > 1 {
            return Err(ApplyError::ShortcutFailed("a table was not described"));
        }
        let table = format!("with OID {id}");
        if family.is_empty() {
            if self.config.options.follow_schema && !self.config.knows_schema(lsn, None) {
                return Err(ApplyError::UnknownSchema { table });
            }
            return Ok(self.relmap.entry(id, lsn).map(drop)?);
        }
        if self.warned_of.replace(id) != Some(id) {
            schema_doubt::warn_of_kept_rows(self.config, &family, lsn)?;
        }
        self.relmap.note_undescribed();
        schema_doubt::at_stray(self.config, &family, || table, lsn).map_or(Ok(()), Err)
    }

    /// Deals with a change for a table that is not open. Returns true if it has opened the table,
    /// and false if the change is stored for later or not wanted.
    fn open_or_store(&mut self, id: RelationId, message: &[u8]) -> Result<bool, ApplyError> {
        match self.dispose(id)? {
            None | Some((_, Disposal::Ignore)) => {}
            Some((table, Disposal::Backlog)) => {
                // A column may stop fitting before the backlog is applied, and text fits any.
                if self.config.binary_by_choice.is_some() {
                    return Err(ApplyError::MustStore);
                }
                self.add_to_backlog(id, &table, message)?;
            }
            Some((table, Disposal::Apply)) => {
                if self.writers.may_be_overtaken(table.local(), id) {
                    self.close_all()?;
                    self.current = Some(id);
                }
                let is_crowded = self.open.len() >= FEW_OPEN_TABLES
                    && self.shortcuts.queues
                    && self.shortcuts.reorders;
                let may_wait = is_crowded && self.relmap.entry(id, self.source.lsn)?.was_plain();
                if !may_wait && !self.batches.has(id) {
                    self.open_table(id, &table)?;
                    return Ok(true);
                }
                self.batches.add(id, self.source, message);
                if self.batches.is_full() {
                    self.apply_batches(&mut || Ok(()))?;
                }
            }
        }
        Ok(false)
    }

    fn add_to_backlog(&mut self, id: RelationId, table: &Table, message: &[u8]) -> Result<()> {
        let remote = self.relmap.entry(id, self.source.lsn)?.remote();
        self.backlogs
            .add(table.id, self.source, self.source_index, remote, message)
    }

    fn open_table(&mut self, id: RelationId, table: &Table) -> Result<(), ApplyError> {
        if self.open.len() >= MOST_OPEN_TABLES {
            self.close_all()?;
            self.current = Some(id);
        }
        let writer = relmap::open_table(&self.config.options, table)?;
        self.keep_open(id, writer)
    }

    fn keep_open(&mut self, id: RelationId, writer: RelationWriter) -> Result<(), ApplyError> {
        if self.tables_locked == 0 {
            self.shortcuts.reorders = self.shortcuts.queues && !server::may_be_decoded();
        }
        let entry = self.relmap.entry(id, self.source.lsn)?;
        let map = entry.attr_map(&writer)?;
        if let Some(types) = &self.config.binary_by_choice
            && !map.binary_is_safe_by(types)
        {
            let table = entry.remote().label();
            return Err(ApplyError::NeedsText { table });
        }
        let log_change = self.config.log_change;
        let policy = self
            .resolver
            .policy_for(entry.table().expect("only a subscribed table is opened"));
        let table = OpenTable::new(
            writer,
            entry.remote(),
            map,
            log_change,
            self.shortcuts,
            policy,
        )?;
        self.open.insert(id, table);
        self.tables_locked += 1;
        Ok(())
    }

    /// Applies the batched changes table by table, and calls `meanwhile` after each table.
    fn apply_batches(
        &mut self,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<(), ApplyError> {
        for (id, changes) in std::mem::take(&mut self.batches).by_table() {
            self.current = Some(id);
            let table = self.relmap.entry(id, self.source.lsn)?.table();
            let table = table.expect("only a subscribed table's changes are batched");
            let writer = relmap::open_table(&self.config.options, table)?;
            if !writer.traits().is_plain() {
                self.relmap.entry(id, self.source.lsn)?.attr_map(&writer)?;
                return Err(ApplyError::ShortcutFailed("a table has gained code"));
            }
            self.keep_open(id, writer)?;
            for (source, message) in changes {
                let Message::Change(Change::Row(_, change)) = Message::parse(message)? else {
                    unreachable!("only changes of rows are batched")
                };
                self.resolver.set_source(source);
                self.write(id, change)?;
            }
            self.close(id)?;
            process::check_interrupts();
            meanwhile()?;
        }
        self.resolver.set_source(self.source);
        self.current = None;
        Ok(())
    }

    fn close(&mut self, id: RelationId) -> Result<(), ApplyError> {
        let Some(table) = self.open.remove(&id) else {
            return Ok(());
        };
        self.counts.rows.push((table.oid().into(), table.counts));
        table.close()
    }

    fn close_all(&mut self) -> Result<(), ApplyError> {
        self.apply_batches(&mut || Ok(()))?;
        // They leave the map one by one, so that after an error the rest are still there.
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.close(id)?;
        }
        self.unflushed.clear();
        inbox::end_batch();
        Ok(())
    }

    fn handle_truncate(
        &mut self,
        message: &[u8],
        relations: RelationIds,
        restart_identity: bool,
    ) -> Result<(), ApplyError> {
        self.close_all()?;
        (self.has_truncated, self.last_described) = (true, None);
        let mut due = Vec::new();
        let mut is_partial = false;
        for id in relations {
            // A backlog describes only its own table.
            if !self.relmap.is_described(id) {
                is_partial = true;
                continue;
            }
            match self.dispose(id)? {
                Some((table, Disposal::Apply)) => due.push((id, table)),
                Some((table, Disposal::Backlog)) => {
                    is_partial = true;
                    self.add_to_backlog(id, &table, message)?;
                }
                Some((_, Disposal::Ignore)) => is_partial = true,
                None => {}
            }
        }
        let truncation = Truncation {
            options: &self.config.options,
            tables: due,
            is_partial,
            restart_identity,
        };
        self.counts.rows.extend(truncation.run(&mut self.current)?);
        Ok(())
    }

    /// Announces the pages that these changes will need, as far as their tables are open. The
    /// leaves come first, since they say where the rows are.
    pub fn prefetch(&mut self, changes: &[(RelationId, RowChange)]) -> Result<(), ApplyError> {
        for has_leaves in [false, true].into_iter().filter(|_| self.shortcuts.queues) {
            for &(id, change) in changes {
                if let Some(table) = self.open.get_mut(&id) {
                    table.prefetch(change, has_leaves)?;
                }
            }
        }
        Ok(())
    }

    /// Writes what has been put off in short parts, and calls `meanwhile` between them. The commit
    /// would write it too, but all at once.
    pub fn flush(&mut self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<(), ApplyError> {
        self.apply_batches(&mut meanwhile)?;
        self.flush_tables(&mut meanwhile)
    }

    fn flush_tables(
        &mut self,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<(), ApplyError> {
        for id in self.unflushed.drain(..) {
            if let Some(table) = self.open.get_mut(&id) {
                while table.flush_some()? {
                    meanwhile()?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, scope: Scope) -> Result<Counts, ApplyError> {
        self.close_all()?;
        inbox::set_source_index(None);
        self.backlogs.write()?;
        // A prepared transaction would keep the rows locked, so its caller saves them afterwards.
        if !matches!(scope, Scope::Prepared(_)) {
            self.relmap.new_pairings().save()?;
        }
        if matches!(scope, Scope::Savepoint) && (self.ran_code_in.is_some() || self.has_truncated) {
            deferred::fire_deferred_triggers()?;
        }
        self.counts.conflicts = self.resolver.conflicts();
        if self.has_company && self.counts.conflicts > 0 {
            return Err(ApplyError::ShortcutFailed("a change has met a conflict"));
        }
        Ok(std::mem::take(&mut self.counts))
    }

    /// Says where `error` struck. The transaction or savepoint must have rolled back.
    pub(super) fn into_failure(mut self, error: ApplyError) -> Failure {
        inbox::end_batch();
        inbox::set_source_index(None);
        let relation = self.current.and_then(|id| self.relmap.local(id));
        // With rows queued, the error may well be an earlier row's.
        let open = self.current.and_then(|id| self.open.remove(&id));
        let key = open
            .filter(|_| !self.shortcuts.queues)
            .map(|table| table.last_key());
        self.open.clear();
        Failure {
            error,
            lsn: self.source.lsn,
            relation,
            row_key: key.and_then(|key| self.describe(&key).ok()),
        }
    }

    fn describe(&self, key: &ReplicatedRow) -> Result<String> {
        let options = relmap::writer_options(&self.config.options);
        let to_json = || options.open(key.descriptor().oid())?.to_json(key);
        transaction::ensure(|| transaction::subtransaction(to_json))
    }
}
