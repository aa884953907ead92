//! The executor's state for one table at one level of a transaction, kept from change to change.
//!
//! Every `unsafe fn` here needs that level to be the current one, which `Session` sees to. When the level aborts, the
//! server frees all of this, and the `Executor` is dropped without being touched.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::rc::Rc;

use pgrx::pg_sys::{self, AclMode, CmdType, MemoryContext, Oid, SubTransactionId};
use rustc_hash::FxHashMap;

use super::cells::Cells;
use super::convert::{Converter, Value};
use super::facts::{self, Facts};
use super::leaf::{Leaf, Purpose, value_of};
use super::lookup::{self, Lookup};
use super::stored::{Authorship, StoredRow};
use crate::error::{Error, Result};
use crate::pg::json::{Jsonb, RowEncoder};
use crate::pg::user::{self, Impersonation};
use crate::pg::{compat, memory, sys, transaction};

/// A privilege's bit and name.
pub type Privilege = (u32, &'static str);
pub const SELECT: Privilege = (pg_sys::ACL_SELECT, "SELECT");
pub const INSERT: Privilege = (pg_sys::ACL_INSERT, "INSERT");
pub const UPDATE: Privilege = (pg_sys::ACL_UPDATE, "UPDATE");
pub const DELETE: Privilege = (pg_sys::ACL_DELETE, "DELETE");

pub(super) const ROOT: usize = 0;

#[derive(Clone)]
pub struct Options {
    /// The positions of the columns by which rows are found, in place of the table's own key.
    pub key: Option<Vec<usize>>,
    pub as_table_owner: bool,
    pub shortcuts: bool,
}

#[derive(Clone, Copy)]
pub enum Locator<'a> {
    Key(&'a Cells),
    Found(&'a StoredRow),
}

#[derive(Clone, Copy)]
pub enum Modification<'a> {
    Update(&'a Cells),
    Delete,
}

/// What became of a conditional update or delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The row was found, and changed.
    Written,
    /// No row matches.
    Missing,
    /// The row was found, and the condition said to leave it.
    Declined,
}

pub struct Executor {
    pub level: SubTransactionId,
    pub(super) facts: Rc<Facts>,
    pub(super) options: Options,
    owner: pg_sys::ResourceOwner,
    context: MemoryContext,
    scratch: MemoryContext,
    snapshot: pg_sys::Snapshot,
    /// The table itself, then the partitions met so far.
    pub(super) leaves: Vec<Leaf>,
    partitions: FxHashMap<Oid, usize>,
    routing: Option<(*mut pg_sys::ModifyTableState, *mut pg_sys::PartitionTupleRouting)>,
    converters: Vec<Converter>,
    /// Each column's default, once it has been needed; null for none.
    defaults: Vec<Option<*mut pg_sys::ExprState>>,
    key_columns: Vec<usize>,
    /// Whether the key decides a row's partition. If not, all are searched.
    key_routes: bool,
    key: Vec<Value>,
    row: Vec<Value>,
    /// The user who was last checked, and the privileges that they were found to have.
    granted: (Oid, u32),
    /// Who queued the rows that wait, and so as whom they are written.
    queued_by: Option<Oid>,
    pub(super) defers_indexes: bool,
}

impl Executor {
    pub unsafe fn open(table: Oid, options: &Options) -> Result<Executor> {
        // SAFETY: see the module. What is opened belongs to this level's resource owner and context.
        unsafe {
            let _owner = Owner::switch(pg_sys::CurTransactionResourceOwner);
            pg_sys::CommandCounterIncrement();
            let relation = pg_sys::try_relation_open(table, pg_sys::RowExclusiveLock as c_int);
            if relation.is_null() {
                return Err(Error::UndefinedTable { table: table.to_u32().to_string() });
            }
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot());
            pg_sys::PushActiveSnapshot(snapshot);
            let facts = Facts::of(relation);
            pg_sys::PopActiveSnapshot();
            let facts = facts.inspect_err(|_| {
                pg_sys::UnregisterSnapshot(snapshot);
                pg_sys::relation_close(relation, pg_sys::NoLock as c_int);
            })?;
            let (descriptor, context) = (&facts.descriptor, memory::new_context(pg_sys::CurTransactionContext));
            let width = descriptor.columns().len();
            let mut executor = Executor {
                level: transaction::current_level(),
                options: options.clone(),
                owner: pg_sys::CurTransactionResourceOwner,
                context,
                scratch: memory::new_context(context),
                snapshot,
                leaves: vec![Leaf::open(relation, descriptor, Purpose::Insert, false, context)],
                partitions: FxHashMap::default(),
                routing: None,
                converters: vec![Converter::default(); width],
                defaults: vec![None; width],
                key_routes: false,
                key_columns: Vec::new(),
                key: vec![None; width],
                row: vec![None; width],
                granted: (pg_sys::InvalidOid, 0),
                queued_by: None,
                defers_indexes: false,
                facts,
            };
            executor.set_key(options.key.as_deref());
            Ok(executor)
        }
    }

    /// The table's own key is used wherever `key` covers it. This level must be alive, but need not be the current one.
    pub unsafe fn set_key(&mut self, key: Option<&[usize]>) {
        let (own, columns) = (self.facts.descriptor.key(), self.facts.descriptor.columns());
        self.key_columns = match key {
            Some(key) if own.is_empty() || !own.iter().all(|position| key.contains(position)) => {
                key.iter().copied().filter(|&position| position < columns.len()).collect()
            }
            _ if !own.is_empty() => own.to_vec(),
            _ => (0..columns.len()).filter(|&position| !columns[position].generated).collect(),
        };
        self.key_routes = self.facts.partition_columns.iter().all(|position| self.key_columns.contains(position));
        self.key.fill(None);
        // SAFETY: the scans are ended under the resource owner that holds them.
        unsafe {
            let _owner = Owner::switch(self.owner);
            self.leaves.iter_mut().filter_map(|leaf| leaf.lookup.take()).for_each(|lookup| lookup.close());
        }
    }

    /// Writes what is queued, and releases all but the locks.
    pub unsafe fn close(mut self) {
        // SAFETY: see the module; the executor is consumed.
        unsafe {
            self.flush();
            let _owner = Owner::switch(self.owner);
            let unindexed: Vec<Oid> = self.leaves.iter().filter(|l| l.unindexed).map(|l| (*l.table).rd_id).collect();
            if let Some((state, routing)) = self.routing {
                sys::ExecCleanupTupleRouting(state, routing);
            }
            self.leaves.iter_mut().rev().for_each(|leaf| leaf.close());
            pg_sys::UnregisterSnapshot(self.snapshot);
            pg_sys::MemoryContextDelete(self.context);
            pg_sys::CommandCounterIncrement();
            for table in unindexed {
                transaction::with_snapshot(|| compat::rebuild_indexes(table));
            }
        }
    }

    /// Whether this level holds work that only it may finish.
    pub fn has_unfinished_work(&self) -> bool {
        self.defers_indexes || (self.queued_by.is_some() && self.leaves.iter().any(|leaf| leaf.queued_rows > 0))
    }

    /// Does one change: as the right user, with a snapshot and scratch memory, and with its AFTER triggers at the end.
    #[inline]
    pub unsafe fn step<T>(&mut self, needs: Privilege, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // SAFETY: see the module. If `work` raises an error, the rollback undoes the snapshot and the trigger level.
        unsafe {
            let _user = match self.options.as_table_owner {
                true => Impersonation::table_owner((*(*self.leaves[ROOT].table).rd_rel).relowner)?,
                false => None,
            };
            let user = user::current();
            if self.granted.0 != user || self.granted.1 & needs.0 != needs.0 {
                self.authorize(user, needs)?;
            }
            if self.queued_by.is_some_and(|other| other != user) {
                self.flush();
            }
            self.in_scope(work)
        }
    }

    #[inline]
    unsafe fn in_scope<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let plain = self.facts.traits.is_plain() && self.options.shortcuts;
        // SAFETY: as for `step`.
        unsafe {
            let _owner = Owner::switch(self.owner);
            let switched = memory::Switched::to(self.scratch);
            if plain {
                pg_sys::PushActiveSnapshot(self.snapshot);
            } else {
                pg_sys::CommandCounterIncrement();
                pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            }
            // A partition can gain a trigger until we have locked it, so any partitioned table may queue events.
            let may_trigger = !plain || self.facts.traits.partitioned;
            if may_trigger {
                pg_sys::AfterTriggerBeginQuery();
            }
            let result = work(self);
            if may_trigger {
                pg_sys::AfterTriggerEndQuery(self.leaves[ROOT].estate);
            }
            pg_sys::PopActiveSnapshot();
            if !plain {
                pg_sys::CommandCounterIncrement();
            }
            self.leaves[ROOT].reset_row_memory();
            drop(switched);
            pg_sys::MemoryContextReset(self.scratch);
            result
        }
    }

    #[cold]
    unsafe fn authorize(&mut self, user: Oid, needs: Privilege) -> Result<()> {
        if self.granted.0 != user {
            self.granted = (user, 0);
        }
        // SAFETY: see the module.
        unsafe { check_access(self.leaves[ROOT].table, needs)? };
        self.granted.1 |= needs.0;
        Ok(())
    }

    pub unsafe fn flush(&mut self) {
        if let Some(queuer) = self.queued_by.take() {
            // Index expressions run now, and must run as whoever queued the rows.
            let _user = (queuer != user::current()).then(|| Impersonation::restricted(queuer));
            // SAFETY: see the module.
            unsafe { self.in_scope(|this| this.leaves.iter_mut().for_each(|leaf| leaf.flush())) }
        }
    }

    /// Fills `row` with the sent values.
    #[inline]
    unsafe fn convert_row(&mut self, cells: &Cells) {
        for (position, column) in self.facts.descriptor.columns().iter().enumerate() {
            // SAFETY: see the module; each converter keeps to its column.
            let convert = || unsafe { self.converters[position].convert(column, cells, position, self.context) };
            self.row[position] = (!column.generated).then(convert).flatten();
        }
    }

    unsafe fn fill_defaults(&mut self, cells: &Cells) {
        let root = &self.leaves[ROOT];
        for (position, column) in self.facts.descriptor.columns().iter().enumerate() {
            if cells.is_sent(position) || column.generated {
                continue;
            }
            // SAFETY: see the module. The expression's state lasts as long as the executor.
            unsafe {
                let state = *self.defaults[position].get_or_insert_with(|| {
                    let _lasting = memory::Switched::to(self.context);
                    let default = pg_sys::build_column_default(root.table, column.index as c_int + 1);
                    pg_sys::ExecInitExpr(pg_sys::expression_planner(default.cast()), null_mut())
                });
                if state.is_null() {
                    if column.type_oid != column.base_type_oid {
                        let null = pg_sys::Datum::null();
                        pg_sys::domain_check(null, true, column.type_oid, null_mut(), null_mut());
                    }
                    continue;
                }
                if (*root.estate).es_per_tuple_exprcontext.is_null() {
                    pg_sys::MakePerTupleExprContext(root.estate);
                }
                let mut is_null = false;
                let value = pg_sys::ExecEvalExpr(state, (*root.estate).es_per_tuple_exprcontext, &mut is_null);
                self.row[position] = (!is_null).then_some(value);
            }
        }
    }

    /// The leaf to which `row`, or else `key`, belongs.
    #[inline]
    unsafe fn route(&mut self, by_key: bool) -> Result<usize> {
        if !self.facts.traits.partitioned {
            return Ok(ROOT);
        }
        let root = &self.leaves[ROOT];
        // SAFETY: see the module. The routing state lasts as long as the executor.
        unsafe {
            let (state, routing) = *self.routing.get_or_insert_with(|| {
                let _lasting = memory::Switched::to(self.context);
                let state = memory::node::<pg_sys::ModifyTableState>(pg_sys::NodeTag::T_ModifyTableState);
                (*state).ps.state = root.estate;
                (*state).operation = CmdType::CMD_INSERT;
                (*state).resultRelInfo = root.target;
                (*state).rootResultRelInfo = root.target;
                (state, sys::ExecSetupPartitionTupleRouting(root.estate, root.table))
            });
            root.stage(if by_key { &self.key } else { &self.row });
            let partition = sys::ExecFindPartition(state, root.target, routing, root.new, root.estate);
            self.leaf((*(*partition).ri_RelationDesc).rd_id)
        }
    }

    /// The leaf for the table itself or one of its partitions.
    #[inline]
    pub(super) unsafe fn leaf(&mut self, oid: Oid) -> Result<usize> {
        if oid == self.facts.descriptor.oid() {
            return Ok(ROOT);
        }
        if let Some(&leaf) = self.partitions.get(&oid) {
            return Ok(leaf);
        }
        // SAFETY: see the module.
        unsafe {
            let table = pg_sys::relation_open(oid, pg_sys::RowExclusiveLock as c_int);
            facts::check_writable(table).inspect_err(|_| pg_sys::relation_close(table, pg_sys::NoLock as c_int))?;
            let descriptor = &self.facts.descriptor;
            self.leaves.push(Leaf::open(table, descriptor, Purpose::Insert, self.defers_indexes, self.context));
        }
        self.partitions.insert(oid, self.leaves.len() - 1);
        Ok(self.leaves.len() - 1)
    }

    /// Opens a leaf again if it has cached what does not hold for an insert, or for this update. The root of a
    /// partitioned table is never written, so its routing state is safe from this.
    #[inline]
    unsafe fn repurpose(&mut self, leaf: usize, update: Option<&Cells>) {
        if let Some(present) = &self.leaves[leaf].purpose {
            let sent = |cells: &Cells| (0..self.row.len()).map(|position| cells.is_sent(position)).collect();
            let wanted = update.map_or(Purpose::Insert, |cells| Purpose::Update(sent(cells)));
            if *present != wanted {
                // SAFETY: see the module.
                unsafe { self.reopen(leaf, wanted) }
            }
        }
    }

    pub(super) unsafe fn reopen(&mut self, leaf: usize, purpose: Purpose) {
        let old = &mut self.leaves[leaf];
        // SAFETY: see the module. The new leaf takes its own reference before the old one's is released.
        unsafe {
            old.flush();
            let table = pg_sys::relation_open((*old.table).rd_id, pg_sys::NoLock as c_int);
            old.close();
            *old = Leaf::open(table, &self.facts.descriptor, purpose, self.defers_indexes, self.context);
        }
    }

    pub unsafe fn insert(&mut self, cells: &Cells, may_queue: bool) -> Result<()> {
        // SAFETY: see the module.
        unsafe {
            self.convert_row(cells);
            self.fill_defaults(cells);
            self.insert_row(may_queue.then_some(cells.size()))
        }
    }

    #[inline]
    unsafe fn insert_row(&mut self, queue_size: Option<usize>) -> Result<()> {
        // SAFETY: see the module.
        unsafe {
            let index = self.route(false)?;
            self.repurpose(index, None);
            let leaf = &mut self.leaves[index];
            leaf.stage(&self.row);
            let unseen = self.options.shortcuts && !self.facts.traits.calls_user_code && leaf.triggers().is_none();
            // Hints need each row's place, which a queued row does not have yet.
            let hinted = !self.facts.hints.borrow().is_empty();
            match queue_size.filter(|_| unseen && !hinted) {
                Some(size) => {
                    self.queued_by = Some(self.granted.0);
                    leaf.enqueue(size, index != ROOT);
                }
                None => {
                    leaf.insert();
                    if hinted {
                        let lookup = leaf.lookup.take().unwrap_or_else(|| Lookup::plan(leaf, &self.key_columns));
                        lookup.note_written(leaf, leaf.new, &self.facts);
                        leaf.lookup = Some(lookup);
                    }
                }
            }
            leaf.reset_row_memory();
        }
        Ok(())
    }

    /// Fills `key`. If `converted` says so, `row` already holds the values of `cells`.
    #[inline]
    unsafe fn convert_key(&mut self, cells: &Cells, converted: bool) -> Result<()> {
        let descriptor = &self.facts.descriptor;
        for &position in &self.key_columns {
            let column = &descriptor.columns()[position];
            if !cells.is_sent(position) {
                return Err(Error::MissingKey { table: descriptor.name().to_owned(), column: column.name.clone() });
            }
            self.key[position] = match converted && !column.generated {
                true => self.row[position],
                // SAFETY: see the module; each converter keeps to its column.
                false => unsafe { self.converters[position].convert(column, cells, position, self.context) },
            };
        }
        Ok(())
    }

    /// Finds a row, for which `key` must be filled, and returns the leaf that holds it in `found`.
    #[inline]
    unsafe fn locate(&mut self, locator: Locator, update: Option<&Cells>) -> Result<Option<usize>> {
        // SAFETY: see the module.
        unsafe {
            match locator {
                Locator::Key(_) if self.key_routes => {
                    let leaf = self.route(true)?;
                    Ok(self.search(leaf, update).then_some(leaf))
                }
                Locator::Key(_) => {
                    for &oid in &self.facts.clone().leaves {
                        let leaf = self.leaf(oid)?;
                        if self.search(leaf, update) {
                            return Ok(Some(leaf));
                        }
                    }
                    Ok(None)
                }
                Locator::Found(row) if self.facts.leaves.contains(&row.leaf) => {
                    let index = self.leaf(row.leaf)?;
                    self.repurpose(index, update);
                    let leaf = &self.leaves[index];
                    let blocks = pg_sys::RelationGetNumberOfBlocksInFork(leaf.table, pg_sys::ForkNumber::MAIN_FORKNUM);
                    let unchanged = row.place.0 < blocks
                        && lookup::fetch(leaf, row.place, &raw mut pg_sys::SnapshotSelfData)
                        && Authorship::of(leaf.found).xmin == row.authorship.xmin;
                    Ok(unchanged.then_some(index))
                }
                Locator::Found(_) => Ok(None),
            }
        }
    }

    #[inline]
    unsafe fn search(&mut self, index: usize, update: Option<&Cells>) -> bool {
        // SAFETY: see the module.
        unsafe {
            if update.is_some() {
                self.repurpose(index, update);
            }
            let leaf = &mut self.leaves[index];
            leaf.flush();
            let mut lookup = leaf.lookup.take().unwrap_or_else(|| Lookup::plan(leaf, &self.key_columns));
            let found = lookup.find(leaf, &self.key, self.options.shortcuts.then_some(&self.facts));
            leaf.lookup = Some(lookup);
            found
        }
    }

    /// Gives the columns that were not sent the values of the found row.
    #[inline]
    unsafe fn merge_found(&mut self, leaf: usize, cells: &Cells) {
        let leaf = &self.leaves[leaf];
        for (position, column) in self.facts.descriptor.columns().iter().enumerate() {
            if !cells.is_sent(position) || column.generated {
                // SAFETY: the caller found a row, and a search extracts all its attributes.
                self.row[position] = unsafe { value_of(leaf.found, leaf.attributes[position]) };
            }
        }
    }

    /// Copies `row`'s values out of the found row, so that they outlast it.
    unsafe fn copy_row(&mut self) {
        let root = &self.leaves[ROOT];
        for (value, &index) in self.row.iter_mut().zip(&root.attributes) {
            // SAFETY: see the module; the value is of the attribute's type.
            *value = value.map(|datum| unsafe {
                let attribute = compat::attribute((*root.table).rd_att, index);
                sys::datumCopy(datum, attribute.attbyval, attribute.attlen.into())
            });
        }
    }

    pub unsafe fn modify(
        &mut self,
        locator: Locator,
        modification: Modification,
        mut condition: Option<&mut dyn FnMut(&Authorship) -> bool>,
    ) -> Result<Outcome> {
        let update = match modification {
            Modification::Update(cells) => Some(cells),
            Modification::Delete => None,
        };
        // SAFETY: see the module.
        unsafe {
            if let Some(cells) = update {
                self.convert_row(cells);
            }
            if let Locator::Key(key) = locator {
                self.convert_key(key, update.is_some_and(|cells| std::ptr::eq(cells, key)))?;
            }
            // Each round that fails has seen another transaction commit a change to the row.
            loop {
                let Some(index) = self.locate(locator, update)? else { return Ok(Outcome::Missing) };
                if condition.as_mut().is_some_and(|accepts| !accepts(&Authorship::of(self.leaves[index].found))) {
                    return Ok(Outcome::Declined);
                }
                let written = match update {
                    Some(cells) => self.update_found(index, cells, locator)?,
                    None => self.leaves[index].delete(self.options.shortcuts),
                };
                self.leaves[index].reset_row_memory();
                if written {
                    return Ok(Outcome::Written);
                }
                pgrx::check_for_interrupts!();
            }
        }
    }

    #[inline]
    unsafe fn update_found(&mut self, index: usize, cells: &Cells, locator: Locator) -> Result<bool> {
        // SAFETY: see the module; the caller found a row.
        unsafe {
            self.merge_found(index, cells);
            let leaf = &mut self.leaves[index];
            leaf.stage(&self.row);
            let routed_alike = matches!(locator, Locator::Key(key) if std::ptr::eq(key, cells)) && self.key_routes;
            if index == ROOT || routed_alike || pg_sys::ExecPartitionCheck(leaf.target, leaf.new, leaf.estate, false) {
                let written = leaf.update(self.options.shortcuts, index != ROOT);
                if let Some(lookup) = leaf.lookup.as_ref().filter(|_| written) {
                    lookup.note_written(leaf, leaf.new, &self.facts);
                }
                return Ok(written);
            }
            // The row moves to another partition. That must exist before anything is deleted.
            self.copy_row();
            self.route(false)?;
            let leaf = &mut self.leaves[index];
            let place = lookup::place_of((*leaf.found).tts_tid);
            if !leaf.delete(self.options.shortcuts) {
                return Ok(false);
            }
            // A BEFORE trigger may have kept the old row, and then there must be no second one.
            if leaf.triggers().is_none() || !lookup::fetch(leaf, place, &raw mut pg_sys::SnapshotSelfData) {
                self.insert_row(None)?;
            }
            Ok(true)
        }
    }

    pub unsafe fn find(&mut self, key: &Cells) -> Result<Option<StoredRow>> {
        // SAFETY: see the module.
        unsafe {
            self.convert_key(key, false)?;
            while let Some(index) = self.locate(Locator::Key(key), None)? {
                if self.leaves[index].lock_found() {
                    return Ok(Some(StoredRow::read(&self.leaves[index], &self.facts.descriptor)));
                }
            }
            Ok(None)
        }
    }

    /// The rows, locked, that unique indexes would not let stand beside `cells`, the one with the same key first.
    pub unsafe fn conflicts(&mut self, cells: &Cells, replacing: Option<&StoredRow>) -> Result<Vec<StoredRow>> {
        // SAFETY: see the module. The target keeps its indexes open, with an IndexInfo for each.
        unsafe {
            self.convert_row(cells);
            match replacing {
                None => self.fill_defaults(cells),
                Some(old) => match self.locate(Locator::Found(old), None)? {
                    Some(index) => {
                        self.merge_found(index, cells);
                        self.copy_row();
                    }
                    None => return Ok(Vec::new()),
                },
            }
            let index = self.route(false)?;
            self.repurpose(index, None);
            let leaf = &mut self.leaves[index];
            leaf.flush();
            leaf.stage(&self.row);
            leaf.compute_generated(CmdType::CMD_INSERT);
            let mut rows: Vec<StoredRow> = Vec::new();
            for unique in leaf.unique_indexes() {
                while let Some(other) =
                    compat::index_conflict(leaf.target, leaf.new, leaf.estate, memory::oid_list([unique]))
                {
                    if lookup::fetch(leaf, lookup::place_of(other), &raw mut pg_sys::SnapshotSelfData)
                        && leaf.lock_found()
                    {
                        let row = StoredRow::read(leaf, &self.facts.descriptor);
                        if !rows.iter().chain(replacing).any(|known| known.is_same_row(&row)) {
                            rows.push(row);
                        }
                        break;
                    }
                    pgrx::check_for_interrupts!();
                }
            }
            leaf.reset_row_memory();
            Ok(rows)
        }
    }

    /// The sent values, as `to_jsonb` shows them.
    pub unsafe fn json(&mut self, cells: &Cells) -> String {
        let columns = self.facts.descriptor.columns();
        // SAFETY: see the module; each converter keeps to its column, and the staged row has the table's type.
        unsafe {
            for (position, column) in columns.iter().enumerate() {
                self.row[position] = self.converters[position].convert(column, cells, position, self.context);
            }
            let sent = columns.iter().enumerate().filter(|(position, _)| cells.is_sent(*position));
            let root = &self.leaves[ROOT];
            root.stage(&self.row);
            let mut json = Jsonb::default();
            RowEncoder::new((*root.table).rd_att, sent.map(|(_, column)| column.index)).encode(root.new, &mut json);
            json.to_text()
        }
    }
}

/// # Safety
/// `table` must be open.
pub(super) unsafe fn check_access(table: pg_sys::Relation, (bits, privilege): Privilege) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        let (oid, user) = ((*table).rd_id, user::current());
        if bits != 0 && pg_sys::pg_class_aclcheck(oid, user, bits as AclMode) != pg_sys::AclResult::ACLCHECK_OK {
            return Err(Error::PermissionDenied { table: facts::name_of(table), privilege });
        }
        if pg_sys::check_enable_rls(oid, pg_sys::InvalidOid, true) == pg_sys::CheckEnableRlsResult::RLS_ENABLED as c_int
        {
            return Err(Error::RowSecurity { table: facts::name_of(table), user: user::name(user) });
        }
    }
    Ok(())
}

/// Makes a resource owner current until it is dropped.
pub(super) struct Owner(pg_sys::ResourceOwner);

impl Owner {
    #[inline]
    pub unsafe fn switch(owner: pg_sys::ResourceOwner) -> Self {
        // SAFETY: the caller passes a live owner.
        Owner(unsafe { (&raw mut pg_sys::CurrentResourceOwner).replace(owner) })
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: puts back the owner that was current in this scope.
        unsafe { pg_sys::CurrentResourceOwner = self.0 }
    }
}
