//! One physical table, open for writing.
//!
//! A `ResultRel` points into its executor's memory and holds resources of its subtransaction. It is
//! *live* while both exist and that subtransaction's resource owner is current, which
//! `Executor::step` sees to. Every `unsafe fn` here needs it to be live.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, CmdType, EState, MemoryContext, NodeTag, Relation, ResultRelInfo, TM_Result,
    TupleTableSlot,
};

use super::convert::Value;
use super::descriptor::Descriptor;
use super::entries::{Entries, open_indexes};
use super::relcache;
use super::tuple_search::{TupleSearch, are_same};
use crate::pg::compat::{self, Reindex};
use crate::pg::{memory, sys, text};

/// Queued rows are written at these sizes. Larger batches gain little, and leave the provider's
/// socket unread longer.
const QUEUE_ROWS: usize = 128;
const QUEUE_BYTES: usize = 64 << 10;
/// With no indexes to write, a batch is quick, and can be as large as those of COPY.
const UNINDEXED_QUEUE_ROWS: usize = 1000;

/// The executor caches what it derives from a command's kind and columns. Where that matters, a
/// `ResultRel` serves one purpose, and is opened again for another.
#[derive(Clone, PartialEq, Eq)]
pub enum Purpose {
    Insert,
    /// Whether each column is set.
    Update(Vec<bool>),
}

pub struct ResultRel {
    pub table: Relation,
    pub estate: *mut EState,
    pub target: *mut ResultRelInfo,
    /// This table's attribute for each column of the descriptor.
    pub attributes: Vec<usize>,
    /// The row to be written.
    pub new: *mut TupleTableSlot,
    /// The row that was found.
    pub found: *mut TupleTableSlot,
    pub search: Option<TupleSearch>,
    pub purpose: Option<Purpose>,
    /// Its indexes are left out for now, and must be rebuilt.
    pub unindexed: bool,
    /// Its rows are heap tuples, so their TIDs can be guessed.
    pub is_heap: bool,
    pub entries: Entries,
    /// How many lockers the change under way has waited for.
    pub(super) waits: Cell<u8>,
    recheck: *mut pg_sys::EPQState,
    bulk: pg_sys::BulkInsertState,
    queue: Vec<*mut TupleTableSlot>,
    queued_rows: usize,
    queued_bytes: usize,
}

impl ResultRel {
    /// Takes over the reference to `table`, which is the descriptor's table or one of its
    /// partitions.
    pub unsafe fn open(
        table: Relation,
        descriptor: &Descriptor,
        purpose: Purpose,
        unindexed: bool,
        context: MemoryContext,
    ) -> ResultRel {
        // SAFETY: the caller has `table` open and locked, and `context` alive. A partition has
        // every column of its parent, under the same name.
        unsafe {
            let estate = {
                let _parent = memory::Switched::to(context);
                pg_sys::CreateExecutorState()
            };
            // A table may be opened again for each change, so all that belongs to it, an index's
            // working memory too, must go when it is closed.
            let _lasting = memory::Switched::to((*estate).es_query_cxt);
            let attribute = |column: &super::Column| {
                if (*table).rd_id == descriptor.oid() {
                    column.index
                } else {
                    attribute_named(table, column)
                }
            };
            let attributes: Vec<usize> = descriptor.columns().iter().map(attribute).collect();
            let mut updated = null_mut();
            for (position, &index) in attributes.iter().enumerate() {
                if !matches!(&purpose, Purpose::Update(set) if !set[position]) {
                    let member = index as c_int + 1 - pg_sys::FirstLowInvalidHeapAttributeNumber;
                    updated = pg_sys::bms_add_member(updated, member);
                }
            }
            let entry = memory::node::<pg_sys::RangeTblEntry>(NodeTag::T_RangeTblEntry);
            (*entry).rtekind = pg_sys::RTEKind::RTE_RELATION;
            (*entry).relid = (*table).rd_id;
            (*entry).relkind = (*(*table).rd_rel).relkind;
            (*entry).rellockmode = pg_sys::RowExclusiveLock as c_int;
            compat::init_range_table(estate, entry, updated);

            let target = memory::node::<ResultRelInfo>(NodeTag::T_ResultRelInfo);
            pg_sys::InitResultRelInfo(target, table, 1, null_mut(), 0);
            (*estate).es_opened_result_relations = memory::pointer_list([target]);
            prepare_triggers(target);
            let unindexed = unindexed && !relcache::is_partitioned(table);
            if !unindexed && !relcache::is_partitioned(table) {
                pg_sys::ExecOpenIndices(target, false);
            }
            let cares = relcache::firing_triggers(table).any(|trigger| trigger.tgnattr > 0)
                || (*(*table).rd_att)
                    .constr
                    .as_ref()
                    .is_some_and(|constraints| constraints.has_generated_stored);
            ResultRel {
                table,
                estate,
                target,
                attributes,
                new: pg_sys::ExecAllocTableSlot(
                    &raw mut (*estate).es_tupleTable,
                    (*table).rd_att,
                    &pg_sys::TTSOpsVirtual,
                ),
                found: pg_sys::table_slot_create(table, &raw mut (*estate).es_tupleTable),
                search: None,
                purpose: cares.then_some(purpose),
                unindexed,
                is_heap: pg_sys::table_slot_callbacks(table)
                    == &raw const pg_sys::TTSOpsBufferHeapTuple,
                entries: Entries::new(target, estate),
                waits: Cell::new(0),
                recheck: null_mut(),
                bulk: if unindexed {
                    pg_sys::GetBulkInsertState()
                } else {
                    null_mut()
                },
                queue: Vec::new(),
                queued_rows: 0,
                queued_bytes: 0,
            }
        }
    }

    /// Releases all but the table's lock. Nothing may be waiting.
    pub unsafe fn close(&mut self) {
        // SAFETY: each of these was opened under the current resource owner, and is not used again.
        unsafe {
            if let Some(search) = self.search.take() {
                search.close();
            }
            if !self.bulk.is_null() {
                pg_sys::FreeBulkInsertState(self.bulk);
                pg_sys::table_finish_bulk_insert(self.table, 0);
            }
            if !self.recheck.is_null() {
                pg_sys::EvalPlanQualEnd(self.recheck);
            }
            pg_sys::ExecResetTupleTable((*self.estate).es_tupleTable, false);
            pg_sys::ExecCloseResultRelations(self.estate);
            pg_sys::FreeExecutorState(self.estate);
            pg_sys::relation_close(self.table, pg_sys::NoLock as c_int);
        }
    }

    pub unsafe fn blocks(&self) -> u32 {
        // SAFETY: the table is open, and is one that has storage.
        unsafe {
            pg_sys::RelationGetNumberOfBlocksInFork(self.table, pg_sys::ForkNumber::MAIN_FORKNUM)
        }
    }

    /// Lets go of the rows that were read, and so of their pages. VACUUM waits for a pinned page,
    /// and the deadlock detector does not see that wait.
    #[inline]
    pub unsafe fn release_pins(&self) {
        // SAFETY: the slots belong to the executor state; those of triggers are null until used.
        unsafe {
            let target = &*self.target;
            for slot in [self.found, target.ri_TrigOldSlot, target.ri_TrigNewSlot] {
                if !slot.is_null() && (*slot).tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0 {
                    pg_sys::ExecClearTuple(slot);
                }
            }
        }
    }

    /// Frees what evaluating constraints and indexes for one row has allocated.
    #[inline]
    pub unsafe fn reset_row_memory(&self) {
        // SAFETY: the executor state is alive, and the row's expressions are done with.
        unsafe {
            if let Some(context) = (*self.estate).es_per_tuple_exprcontext.as_ref()
                && !(*context.ecxt_per_tuple_memory).isReset
            {
                pg_sys::MemoryContextReset(context.ecxt_per_tuple_memory);
            }
        }
    }

    /// Makes `values`, which follow the descriptor, the row to be written.
    #[inline]
    pub unsafe fn stage(&self, values: &[Value]) {
        // SAFETY: the slot is a virtual one of this table, so its arrays have a place for each
        // attribute.
        unsafe {
            let slot = self.new;
            // A virtual slot has something to free only once it has been materialized.
            if (*slot).tts_flags & pg_sys::TTS_FLAG_SHOULDFREE as u16 != 0 {
                pg_sys::ExecClearTuple(slot);
            }
            (*slot).tts_flags |= pg_sys::TTS_FLAG_EMPTY as u16;
            (*slot).tts_tid.ip_posid = 0;
            (*slot)
                .tts_isnull
                .write_bytes(1, (*(*slot).tts_tupleDescriptor).natts as usize);
            for (value, &index) in values.iter().zip(&self.attributes) {
                *(*slot).tts_values.add(index) = value.unwrap_or(pg_sys::Datum::null());
                *(*slot).tts_isnull.add(index) = value.is_none();
            }
            sys::infallible::ExecStoreVirtualTuple(slot);
        }
    }

    pub unsafe fn triggers(&self) -> Option<&pg_sys::TriggerDesc> {
        // SAFETY: this is the executor state's own copy, which no invalidation frees.
        unsafe { (*self.target).ri_TrigDesc.as_ref() }
    }

    pub unsafe fn compute_generated(&self, command: CmdType::Type) {
        // SAFETY: the table is open, and the caller has staged a row in `new`.
        unsafe {
            if (*(*self.table).rd_att)
                .constr
                .as_ref()
                .is_some_and(|constraints| constraints.has_generated_stored)
            {
                sys::ExecComputeStoredGenerated(self.target, self.estate, self.new, command);
            }
        }
    }

    /// Completes and checks the staged row. `placed` says that it is known to belong in this
    /// partition.
    #[inline]
    unsafe fn check(&self, command: CmdType::Type, placed: bool) {
        // SAFETY: the table is open, and the caller has staged a row in `new`.
        unsafe {
            (*self.new).tts_tableOid = (*self.table).rd_id;
            if !(*(*self.table).rd_att).constr.is_null() {
                self.compute_generated(command);
                pg_sys::ExecConstraints(self.target, self.new, self.estate);
            }
            if !placed && (*(*self.table).rd_rel).relispartition {
                pg_sys::ExecPartitionCheck(self.target, self.new, self.estate, true);
            }
        }
    }

    pub unsafe fn insert(&mut self) {
        // SAFETY: the table is open, and the caller has staged a row in `new`.
        unsafe {
            self.flush_rows();
            (*self.estate).es_output_cid = pg_sys::GetCurrentCommandId(true);
            pg_sys::ExecSimpleRelationInsert(self.target, self.estate, self.new);
        }
    }

    /// Checks the staged row now, and writes it later with others. No trigger may fire on this
    /// table.
    pub unsafe fn enqueue(&mut self, size: usize, placed: bool) {
        // SAFETY: a row is staged. The queue's slots live in the executor state, and own copies of
        // their rows.
        unsafe {
            self.check(CmdType::CMD_INSERT, placed);
            if self.queued_rows == self.queue.len() {
                let _lasting = memory::Switched::to((*self.estate).es_query_cxt);
                self.queue.push(pg_sys::table_slot_create(
                    self.table,
                    &raw mut (*self.estate).es_tupleTable,
                ));
            }
            pg_sys::ExecCopySlot(self.queue[self.queued_rows], self.new);
            self.queued_rows += 1;
            self.queued_bytes += size;
            if self.queued_bytes >= QUEUE_BYTES
                || self.queued_rows
                    >= if self.unindexed {
                        UNINDEXED_QUEUE_ROWS
                    } else {
                        QUEUE_ROWS
                    }
            {
                self.flush_rows();
            }
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.queued_rows > 0 || self.entries.are_waiting()
    }

    /// Writes the queued rows, and at most `entries` of the index entries that wait. Returns what
    /// is left of `entries`.
    pub unsafe fn flush(&mut self, entries: usize) -> usize {
        // SAFETY: both need only that this is live.
        unsafe {
            self.flush_rows();
            self.entries.write(entries)
        }
    }

    /// After this, a unique index finds every row.
    #[inline]
    pub unsafe fn flush_rows(&mut self) {
        if self.queued_rows == 0 {
            return;
        }
        let count = std::mem::take(&mut self.queued_rows);
        self.queued_bytes = 0;
        // SAFETY: the table is open, and each of these slots holds a checked row.
        unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            pg_sys::table_multi_insert(
                self.table,
                self.queue.as_mut_ptr(),
                count as c_int,
                command,
                0,
                self.bulk,
            );
            if !self.bulk.is_null() {
                pg_sys::ReleaseBulkInsertStatePin(self.bulk);
            }
            for &slot in &self.queue[..count] {
                if (*self.target).ri_NumIndices > 0 {
                    self.entries.add(slot, None, &[]);
                    self.reset_row_memory();
                }
                pg_sys::ExecClearTuple(slot);
            }
        }
    }

    /// Locks the found row. False if another transaction came first, and it must be found again.
    pub unsafe fn lock_found(&self) -> bool {
        // SAFETY: the table is open, and the caller has found a row, which is in `found`.
        unsafe {
            if self.waited_for_locker(|| true) {
                return false;
            }
            let (mut tid, mut failure) = ((*self.found).tts_tid, pg_sys::TM_FailureData::default());
            let (mode, wait) = (
                pg_sys::LockTupleMode::LockTupleExclusive,
                pg_sys::LockWaitPolicy::LockWaitBlock,
            );
            let command = self.command_that_sees_found();
            let snapshot = pg_sys::GetActiveSnapshot();
            let result = pg_sys::table_tuple_lock(
                self.table,
                &mut tid,
                snapshot,
                self.found,
                command,
                mode,
                wait,
                0,
                &mut failure,
            );
            succeeded(result)
        }
    }

    /// The table must be a heap, and a row must have been found.
    #[inline]
    pub(super) unsafe fn found_header(&self) -> pg_sys::HeapTupleHeader {
        // SAFETY: a heap's slot that holds a row holds a heap tuple.
        unsafe { (*(*self.found.cast::<pg_sys::HeapTupleTableSlot>()).tuple).t_data }
    }

    /// Whether this transaction is known to have written the found row.
    #[inline]
    pub unsafe fn found_is_own(&self) -> bool {
        // SAFETY: the caller has found a row, and its header is read only in a heap.
        self.is_heap
            && unsafe {
                let header = self.found_header();
                (*header).t_infomask & pg_sys::HEAP_XMIN_COMMITTED as u16 == 0
                    && sys::infallible::TransactionIdIsCurrentTransactionId(
                        (*header).t_choice.t_heap.t_xmin,
                    )
            }
    }

    /// The unique indexes in which the staged row has the very values of the found one, which it
    /// replaces. No other row can have those, and checking would walk every version of this one.
    pub unsafe fn unchanged_unique_indexes(&self) -> Vec<pg_sys::Oid> {
        // SAFETY: both slots hold a row of this table.
        let keys = unsafe { self.unique_keys() };
        keys.filter_map(|(index, is_same)| is_same.then_some(index))
            .collect()
    }

    /// Each index that a foreign key could refer to, and whether the found row and the staged one
    /// have the same bytes in its columns.
    unsafe fn unique_keys(&self) -> impl Iterator<Item = (pg_sys::Oid, bool)> {
        // SAFETY: both slots hold a row of this table, and its indexes are open.
        unsafe {
            pg_sys::slot_getallattrs(self.found);
            pg_sys::slot_getallattrs(self.new);
            let is_same =
                |index: usize| match (value_of(self.found, index), value_of(self.new, index)) {
                    (Some(old), Some(new)) => {
                        are_same(compat::attribute((*self.table).rd_att, index), old, new)
                    }
                    (old, new) => old.is_none() && new.is_none(),
                };
            open_indexes(self.target).filter_map(move |(index, info)| {
                let form = &*(*index).rd_index;
                let is_key = form.indisunique
                    && form.indimmediate
                    && form.indisvalid
                    && !form.indisexclusion
                    && (*info).ii_Predicate.is_null()
                    && (*info).ii_Expressions.is_null();
                let mut columns = relcache::key_attributes(form);
                is_key.then(|| ((*index).rd_id, columns.all(|it| it.is_some_and(is_same))))
            })
        }
    }

    /// Starts a new command only if this one wrote the found row. Each pair of commands that insert
    /// and change a row costs memory until the transaction ends, so a new command for every change
    /// would make it grow without bound.
    #[inline]
    unsafe fn command_that_sees_found(&self) -> pg_sys::CommandId {
        // SAFETY: the caller has found a row, and its header is read only in a heap.
        unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            let is_earlier =
                || sys::infallible::HeapTupleHeaderGetCmin(self.found_header()) < command;
            if self.is_heap && (!self.found_is_own() || is_earlier()) {
                return command;
            }
            pg_sys::CommandCounterIncrement();
            pg_sys::GetCurrentCommandId(true)
        }
    }

    unsafe fn recheck(&mut self) -> *mut pg_sys::EPQState {
        // SAFETY: the state lives in the executor state's context, and `close` ends it.
        unsafe {
            if self.recheck.is_null() {
                let _lasting = memory::Switched::to((*self.estate).es_query_cxt);
                self.recheck = memory::zeroed();
                compat::init_recheck(self.recheck, self.estate);
            }
            (*self.estate).es_output_cid = pg_sys::GetCurrentCommandId(true);
            self.recheck
        }
    }

    /// Replaces the found row with the staged one. False as for `lock_found`.
    ///
    /// The server's helper needs the row locked beforehand, which costs a WAL record. `direct`
    /// takes the helper's steps without that lock, which only a BEFORE trigger needs.
    pub unsafe fn update(&mut self, direct: bool, placed: bool) -> bool {
        // SAFETY: the caller has found a row and staged another, both in this table's slots.
        unsafe {
            if !direct
                || self
                    .triggers()
                    .is_some_and(|triggers| triggers.trig_update_before_row)
            {
                // Locking stores the row anew, and the staged one may point into the old copy.
                pg_sys::ExecMaterializeSlot(self.new);
                if !self.lock_found() {
                    return false;
                }
                let recheck = self.recheck();
                (*recheck).origslot = self.new;
                pg_sys::ExecSimpleRelationUpdate(
                    self.target,
                    self.estate,
                    recheck,
                    self.found,
                    self.new,
                );
                return true;
            }
            pg_sys::CheckCmdReplicaIdentity(self.table, CmdType::CMD_UPDATE);
            self.check(CmdType::CMD_UPDATE, placed);
            if self.waited_for_locker(|| self.unique_keys().any(|(_, is_same)| !is_same)) {
                return false;
            }
            let (mut old, command) = ((*self.found).tts_tid, self.command_that_sees_found());
            let snapshot = (*self.estate).es_snapshot;
            let (result, reindex) =
                compat::update_tuple(self.table, &mut old, self.new, command, snapshot);
            if !succeeded(result) {
                return false;
            }
            let unchanged = if reindex == Reindex::All && self.found_is_own() {
                self.unchanged_unique_indexes()
            } else {
                Vec::new()
            };
            // The new row has been copied, and a unique index may make us wait.
            self.release_pins();
            let mut deferred = null_mut();
            if reindex != Reindex::None && (*self.target).ri_NumIndices > 0 {
                deferred = self.entries.add(self.new, Some(reindex), &unchanged);
            }
            if self.triggers().is_some() {
                (*self.estate).es_output_cid = command;
                compat::after_update(self.estate, self.target, &mut old, self.new, deferred);
            }
            true
        }
    }

    /// Deletes the found row. Its result and `direct` are as for `update`.
    pub unsafe fn delete(&mut self, direct: bool) -> bool {
        // SAFETY: the table is open, and the caller has found a row, which is in `found`.
        unsafe {
            if !direct
                || self
                    .triggers()
                    .is_some_and(|triggers| triggers.trig_delete_before_row)
            {
                if !self.lock_found() {
                    return false;
                }
                let recheck = self.recheck();
                (*recheck).origslot = self.found;
                pg_sys::ExecSimpleRelationDelete(self.target, self.estate, recheck, self.found);
                return true;
            }
            pg_sys::CheckCmdReplicaIdentity(self.table, CmdType::CMD_DELETE);
            if self.waited_for_locker(|| true) {
                return false;
            }
            let (mut old, command) = ((*self.found).tts_tid, self.command_that_sees_found());
            let (snapshot, failure) = (
                (*self.estate).es_snapshot,
                &mut pg_sys::TM_FailureData::default(),
            );
            let result = pg_sys::table_tuple_delete(
                self.table,
                &mut old,
                command,
                snapshot,
                null_mut(),
                true,
                failure,
                false,
            );
            if succeeded(result) && self.triggers().is_some() {
                (*self.estate).es_output_cid = command;
                compat::after_delete(self.estate, self.target, &mut old);
            }
            succeeded(result)
        }
    }
}

/// # Safety
/// `slot` must hold a row whose attributes up to `index` have been extracted.
#[inline]
pub unsafe fn value_of(slot: *mut TupleTableSlot, index: usize) -> Value {
    // SAFETY: by the caller's promise.
    unsafe { (!*(*slot).tts_isnull.add(index)).then(|| *(*slot).tts_values.add(index)) }
}

/// Looks up the functions of the triggers that fire, so that their caches go in the current
/// context. The server would do it at a trigger's first call, in memory that lasts for only that
/// change.
unsafe fn prepare_triggers(target: *mut ResultRelInfo) {
    // SAFETY: the caller has just initialized `target`, which has a place for each trigger's
    // function.
    unsafe {
        let Some(all) = (*target).ri_TrigDesc.as_ref() else {
            return;
        };
        let triggers = memory::slice(all.triggers, all.numtriggers)
            .iter()
            .enumerate();
        let mut firing = triggers
            .filter(|(_, trigger)| relcache::fires(trigger))
            .peekable();
        if firing.peek().is_none() {
            (*target).ri_TrigDesc = null_mut();
        }
        firing.for_each(|(at, trigger)| {
            pg_sys::fmgr_info(trigger.tgfoid, (*target).ri_TrigFunctions.add(at))
        });
    }
}

fn succeeded(result: TM_Result::Type) -> bool {
    match result {
        TM_Result::TM_Ok => true,
        TM_Result::TM_Updated | TM_Result::TM_Deleted => false,
        other => pgrx::error!("unexpected status {other} from the table's access method"),
    }
}

unsafe fn attribute_named(table: Relation, column: &super::Column) -> usize {
    let name = text::to_server(&column.name);
    // SAFETY: the caller has `table` open.
    unsafe {
        let row_type = (*table).rd_att;
        let count = (*row_type).natts as usize;
        // Partitions are mostly laid out like their parent, so the search starts at the parent's
        // attribute.
        let mut candidates = (0..count).map(|step| (column.index + step) % count);
        let found = candidates.find(|&index| {
            let attribute = compat::attribute(row_type, index);
            let same_name =
                std::ffi::CStr::from_ptr(attribute.attname.data.as_ptr()).to_bytes() == &*name;
            same_name && attribute.atttypid == column.type_oid
        });
        found.expect("a partition has every column of its parent")
    }
}
