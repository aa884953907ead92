//! The executor's state for one table at one level of a transaction, kept from change to change.
//!
//! Every `unsafe fn` here needs that level to be the current one, which `Session` sees to, and a
//! [`Step`] proves. When the level aborts, the server frees all of this, and the `Executor` is
//! dropped without being touched.

mod access;
mod change;
mod compare;
#[cfg(feature = "extension")]
pub mod prefetch;
mod search;
mod values;

use std::ffi::c_int;
use std::rc::Rc;

pub use access::{Columns, Needs, Privileges, check_access, privileges_of};
use pgrx::pg_sys::{self, CmdType, MemoryContext, Oid, SubTransactionId};
use rustc_hash::FxHashMap;

use super::cells::Cells;
use super::convert::{Converter, Value};
use super::deferred_indexes;
use super::entries::ALL;
use super::hidden_indexes::HiddenIndexes;
use super::rel_info::RelInfo;
use super::relcache;
use super::result_rel::{Purpose, ResultRel};
use super::stored::StoredRow;
use super::tuple_search::KeyKind;
use crate::error::{Error, Result};
use crate::pg::user::{self, Impersonation};
use crate::pg::{memory, sys, transaction};

pub(super) const ROOT: usize = 0;

/// The columns by which rows are found, in place of the table's own key.
#[derive(Clone)]
pub struct Key {
    pub positions: Vec<usize>,
    pub kind: KeyKind,
}

#[derive(Clone)]
pub struct Options {
    pub key: Option<Key>,
    pub as_table_owner: bool,
    pub shortcuts: bool,
    pub batches_entries: bool,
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
    pub(super) rel_info: Rc<RelInfo>,
    pub(super) options: Options,
    owner: pg_sys::ResourceOwner,
    context: MemoryContext,
    scratch: MemoryContext,
    snapshot: pg_sys::Snapshot,
    /// The table itself, then the partitions met so far.
    pub(super) result_rels: Vec<ResultRel>,
    partitions: FxHashMap<Oid, usize>,
    routing: Option<(
        *mut pg_sys::ModifyTableState,
        *mut pg_sys::PartitionTupleRouting,
    )>,
    converters: Vec<Converter>,
    /// Each column's default, once it has been needed; null for none.
    defaults: Vec<Option<*mut pg_sys::ExprState>>,
    key_columns: Vec<usize>,
    key_kind: KeyKind,
    /// The members of `result_rels` that this change has read rows of, which may pin pages.
    read_from: Vec<usize>,
    /// Whether the key decides a row's partition. If not, all are searched.
    key_routes: bool,
    key: Vec<Value>,
    row: Vec<Value>,
    /// The user who was last checked, and the privileges that they were found to have.
    granted: (Oid, Privileges),
    /// Who queued the rows or index entries that wait, and so as whom they are written.
    queued_by: Option<Oid>,
    /// Set while inserts leave the indexes out.
    pub(super) deferred: Option<HiddenIndexes>,
}

/// An executor in the middle of [`Executor::step`], which is all that its operations need to be
/// safe.
pub struct Step<'a>(&'a mut Executor);

impl Step<'_> {
    pub(super) fn executor(&mut self) -> &mut Executor {
        self.0
    }
}

impl Executor {
    pub unsafe fn open(table: Oid, options: &Options) -> Result<Executor> {
        // SAFETY: the caller is in a transaction. What is opened belongs to this level's resource
        // owner and context.
        unsafe {
            let _owner = Owner::switch(pg_sys::CurTransactionResourceOwner);
            pg_sys::CommandCounterIncrement();
            let relation = pg_sys::try_relation_open(table, pg_sys::RowExclusiveLock as c_int);
            if relation.is_null() {
                return Err(Error::UndefinedTable {
                    table: table.to_u32().to_string(),
                });
            }
            // Opening an index or a partition key already evaluates the constant parts of its
            // expressions.
            let _user = become_owner(relation, options)
                .inspect_err(|_| pg_sys::relation_close(relation, pg_sys::NoLock as c_int))?;
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot());
            pg_sys::PushActiveSnapshot(snapshot);
            let rel_info = RelInfo::of(relation).inspect_err(|_| {
                pg_sys::PopActiveSnapshot();
                pg_sys::UnregisterSnapshot(snapshot);
                pg_sys::relation_close(relation, pg_sys::NoLock as c_int);
            })?;
            let (width, context) = (
                rel_info.descriptor.columns().len(),
                memory::new_context(pg_sys::CurTransactionContext),
            );
            let mut executor = Executor {
                level: transaction::current_level(),
                options: options.clone(),
                owner: pg_sys::CurTransactionResourceOwner,
                context,
                scratch: memory::new_context(context),
                snapshot,
                result_rels: Vec::with_capacity(1),
                partitions: FxHashMap::default(),
                routing: None,
                converters: vec![Converter::default(); width],
                defaults: vec![None; width],
                key_routes: false,
                key_columns: Vec::new(),
                key_kind: KeyKind::FirstMatch,
                read_from: Vec::new(),
                key: vec![None; width],
                row: vec![None; width],
                granted: (pg_sys::InvalidOid, 0),
                queued_by: None,
                deferred: None,
                rel_info,
            };
            executor
                .result_rels
                .push(executor.open_result_rel(relation, Purpose::Insert));
            sys::infallible::PopActiveSnapshot();
            executor.set_key(options.key.as_ref());
            Ok(executor)
        }
    }

    /// This level must be alive, but need not be the current one.
    pub unsafe fn set_key(&mut self, key: Option<&Key>) {
        let (own, columns) = (
            self.rel_info.descriptor.key(),
            self.rel_info.descriptor.columns(),
        );
        // Of a source's whole row only our own key counts, since the rest may have been changed
        // here.
        let yields_to_own = |key: &Key| {
            key.kind == KeyKind::FirstMatch
                && !own.is_empty()
                && own.iter().all(|position| key.positions.contains(position))
        };
        self.options.key = key.cloned();
        self.key_kind = key.map_or(KeyKind::FirstMatch, |key| key.kind);
        self.key_columns = match key {
            Some(key) if !yields_to_own(key) => {
                let exists = |&position: &usize| position < columns.len();
                key.positions.iter().copied().filter(exists).collect()
            }
            _ if !own.is_empty() => own.to_vec(),
            _ if !self.rel_info.deferrable_key.is_empty() => {
                self.key_kind = KeyKind::Unique;
                self.rel_info.deferrable_key.clone()
            }
            _ => (0..columns.len())
                .filter(|&position| !columns[position].generated)
                .collect(),
        };
        self.key_routes = self
            .rel_info
            .partition_columns
            .iter()
            .all(|position| self.key_columns.contains(position));
        self.key.fill(None);
        // SAFETY: the scans are ended under the resource owner that holds them.
        unsafe {
            let _owner = Owner::switch(self.owner);
            self.result_rels
                .iter_mut()
                .filter_map(|rel| rel.search.take())
                .for_each(|search| search.close());
        }
    }

    pub fn batch_index_entries(&mut self) {
        self.options.batches_entries = true;
        self.result_rels
            .iter_mut()
            .for_each(|rel| rel.entries.batch(self.rel_info.leaves.len()));
    }

    /// Writes what is queued, and releases all but the locks.
    pub unsafe fn close(mut self) {
        // SAFETY: this level is current, and the executor is consumed, so nothing is used once
        // freed.
        unsafe {
            self.flush(ALL);
            let _owner = Owner::switch(self.owner);
            let unindexed: Vec<Oid> = self
                .result_rels
                .iter()
                .filter(|rel| rel.unindexed)
                .map(|rel| (*rel.table).rd_id)
                .collect();
            if let Some((state, routing)) = self.routing {
                sys::ExecCleanupTupleRouting(state, routing);
            }
            self.result_rels
                .iter_mut()
                .rev()
                .for_each(|rel| rel.close());
            pg_sys::UnregisterSnapshot(self.snapshot);
            pg_sys::MemoryContextDelete(self.context);
            pg_sys::CommandCounterIncrement();
            if !unindexed.is_empty() {
                deferred_indexes::complete(&unindexed);
            }
            if let Some(hidden) = &self.deferred {
                hidden.discard_plans();
            }
        }
    }

    #[inline]
    pub fn defers_indexes(&self) -> bool {
        self.deferred.is_some()
    }

    /// Whether this level holds work that only it may finish.
    pub fn has_unfinished_work(&self) -> bool {
        self.defers_indexes() || self.has_waiting()
    }

    /// Checks that the user may use the table at all, which a policy forbids.
    pub unsafe fn check_user(&mut self) -> Result<()> {
        // SAFETY: this level is current, so the table is open.
        unsafe {
            let _user = become_owner(self.result_rels[ROOT].table, &self.options)?;
            self.authorize(sys::infallible::GetUserId(), &[])
        }
    }

    /// Does one change: as the right user, with a snapshot and scratch memory, and with its AFTER
    /// triggers at the end.
    #[inline]
    pub unsafe fn step<T>(
        &mut self,
        needs: Needs,
        work: impl FnOnce(&mut Step) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: this level is current, so the table is open. If `work` raises an error, the
        // rollback undoes the snapshot and the trigger level.
        unsafe {
            let _user = become_owner(self.result_rels[ROOT].table, &self.options)?;
            let user = sys::infallible::GetUserId();
            let privileges = privileges_of(needs);
            if self.granted.0 != user || self.granted.1 & privileges != privileges {
                self.authorize(user, needs)?;
            }
            if self.queued_by.is_some_and(|other| other != user) {
                self.flush(ALL);
            }
            self.in_scope(|this| work(&mut Step(this)))
        }
    }

    #[inline]
    unsafe fn in_scope<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let plain = self.rel_info.traits.is_plain() && self.options.shortcuts;
        // SAFETY: this level is current, so its owner, contexts and snapshot are alive. What is
        // pushed or begun here is ended here, or by the rollback.
        unsafe {
            let _owner = Owner::switch(self.owner);
            let switched = memory::Switched::to(self.scratch);
            if plain {
                pg_sys::PushActiveSnapshot(self.snapshot);
            } else {
                pg_sys::CommandCounterIncrement();
                pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            }
            // A partition can gain a trigger until we have locked it, so any partitioned table may
            // queue events.
            let may_trigger = !plain || self.rel_info.traits.partitioned;
            if may_trigger {
                sys::infallible::AfterTriggerBeginQuery();
            }
            let result = work(self);
            self.release_pins();
            if may_trigger {
                // A trigger's function keeps its cache in the context that is current when it first
                // fires.
                let _lasting = memory::Switched::to(self.context);
                pg_sys::AfterTriggerEndQuery(self.result_rels[ROOT].estate);
            }
            sys::infallible::PopActiveSnapshot();
            if !plain {
                pg_sys::CommandCounterIncrement();
            }
            self.result_rels[ROOT].reset_row_memory();
            drop(switched);
            pg_sys::MemoryContextReset(self.scratch);
            result
        }
    }

    #[inline]
    pub(super) unsafe fn release_pins(&mut self) {
        for index in self.read_from.drain(..) {
            // SAFETY: this level is current, so its result relations are live.
            unsafe { self.result_rels[index].release_pins() };
        }
    }

    /// Writes the queued rows, and at most `entries` of the index entries that wait.
    pub unsafe fn flush(&mut self, entries: usize) {
        if let Some(queuer) = self.queued_by {
            // Index expressions run now, and must run as whoever queued the rows.
            let _user = (queuer != user::current()).then(|| Impersonation::restricted(queuer));
            // SAFETY: this level is current, and `in_scope` makes its result relations live.
            unsafe {
                self.in_scope(|this| {
                    this.result_rels
                        .iter_mut()
                        .fold(entries, |left, rel| rel.flush(left))
                })
            };
            self.queued_by = self
                .result_rels
                .iter()
                .any(ResultRel::has_waiting)
                .then_some(queuer);
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.queued_by.is_some() && self.result_rels.iter().any(ResultRel::has_waiting)
    }

    /// The member of `result_rels` to which `row`, or else `key`, belongs.
    #[inline]
    unsafe fn route(&mut self, by_key: bool) -> Result<usize> {
        if !self.rel_info.traits.partitioned {
            return Ok(ROOT);
        }
        let root = &self.result_rels[ROOT];
        // SAFETY: the root is live, and the values are of its columns' types. The routing state
        // lasts as long as the executor.
        unsafe {
            let (state, routing) = *self.routing.get_or_insert_with(|| {
                let _lasting = memory::Switched::to(self.context);
                let state =
                    memory::node::<pg_sys::ModifyTableState>(pg_sys::NodeTag::T_ModifyTableState);
                (*state).ps.state = root.estate;
                (*state).operation = CmdType::CMD_INSERT;
                (*state).resultRelInfo = root.target;
                (*state).rootResultRelInfo = root.target;
                (
                    state,
                    sys::ExecSetupPartitionTupleRouting(root.estate, root.table),
                )
            });
            root.stage(if by_key { &self.key } else { &self.row });
            let partition =
                sys::ExecFindPartition(state, root.target, routing, root.new, root.estate);
            self.result_rel_for((*(*partition).ri_RelationDesc).rd_id)
        }
    }

    /// The member of `result_rels` for the table itself or one of its partitions.
    #[inline]
    pub(super) unsafe fn result_rel_for(&mut self, oid: Oid) -> Result<usize> {
        if oid == self.rel_info.descriptor.oid() {
            return Ok(ROOT);
        }
        if let Some(&rel) = self.partitions.get(&oid) {
            return Ok(rel);
        }
        // SAFETY: the partition is opened under this level's resource owner, and handed over or
        // closed.
        unsafe {
            let table = pg_sys::relation_open(oid, pg_sys::RowExclusiveLock as c_int);
            relcache::check_writable(table)
                .inspect_err(|_| pg_sys::relation_close(table, pg_sys::NoLock as c_int))?;
            self.result_rels
                .push(self.open_result_rel(table, Purpose::Insert));
        }
        self.partitions.insert(oid, self.result_rels.len() - 1);
        Ok(self.result_rels.len() - 1)
    }

    /// Opens a physical table again if it has cached what does not hold for an insert, or for this
    /// update. The root of a partitioned table is never written, so its routing state is safe from
    /// this.
    #[inline]
    unsafe fn repurpose(&mut self, rel: usize, update: Option<&Cells>) {
        if let Some(present) = &self.result_rels[rel].purpose {
            let sent = |cells: &Cells| {
                (0..self.row.len())
                    .map(|position| cells.is_sent(position))
                    .collect()
            };
            let wanted = update.map_or(Purpose::Insert, |cells| Purpose::Update(sent(cells)));
            if *present != wanted {
                // SAFETY: this level is current, and the callers hold no row of the old one.
                unsafe { self.reopen(rel, wanted) }
            }
        }
    }

    pub(super) unsafe fn reopen(&mut self, rel: usize, purpose: Purpose) {
        let old = &mut self.result_rels[rel];
        // SAFETY: the old one is live. The new one takes its own reference before the old one's is
        // released.
        unsafe {
            old.flush(ALL);
            let table = pg_sys::relation_open((*old.table).rd_id, pg_sys::NoLock as c_int);
            old.close();
            self.result_rels[rel] = self.open_result_rel(table, purpose);
        }
    }

    /// Takes over the reference to `table`.
    unsafe fn open_result_rel(&self, table: pg_sys::Relation, purpose: Purpose) -> ResultRel {
        // SAFETY: the caller has `table` open and locked, and the context lasts as long as we do.
        let mut rel = unsafe {
            ResultRel::open(
                table,
                &self.rel_info.descriptor,
                purpose,
                self.defers_indexes(),
                self.context,
            )
        };
        if self.options.batches_entries {
            rel.entries.batch(self.rel_info.leaves.len());
        }
        rel
    }
}

/// Every way into a table's code, from opening it to writing a row, passes through here. Work that
/// is left waiting is later done as the user who left it.
///
/// # Safety
/// `table` must be open.
#[inline]
unsafe fn become_owner(
    table: pg_sys::Relation,
    options: &Options,
) -> Result<Option<Impersonation>> {
    if !options.as_table_owner {
        return Ok(None);
    }
    // SAFETY: by the caller's promise.
    Impersonation::table_owner(unsafe { (*(*table).rd_rel).relowner })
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
