//! Every difference between PostgreSQL 14 to 18. An `unsafe fn` here demands what the server's
//! function does.

#![cfg_attr(not(feature = "extension"), allow(dead_code))]
#![allow(
    unsafe_op_in_unsafe_fn,
    clippy::missing_safety_doc,
    reason = "each function is one call into the server"
)]

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::*;

use super::memory::pointer_list;

#[cfg(not(any(
    feature = "pg14",
    feature = "pg15",
    feature = "pg16",
    feature = "pg17",
    feature = "pg18"
)))]
compile_error!(
    r#"forward your version features to pg_inflow, as in pg18 = ["pgrx/pg18", "pg_inflow/pg18"]"#
);

pub const MAJOR: u32 = PG_MAJORVERSION_NUM;

/// `since!(16, { new }, { old })` compiles only the block for the version being built.
macro_rules! since {
    (15, $new:block, $old:block) => { since!(@ feature = "pg14", $new, $old) };
    (16, $new:block, $old:block) => { since!(@ any(feature = "pg14", feature = "pg15"), $new, $old) };
    (17, $new:block, $old:block) => { since!(@ not(any(feature = "pg17", feature = "pg18")), $new, $old) };
    (18, $new:block, $old:block) => { since!(@ not(feature = "pg18"), $new, $old) };
    (@ $older:meta, $new:block, $old:block) => { std::cfg_select! { $older => { $old } _ => { $new } } };
}

pub unsafe fn attribute<'a>(row_type: TupleDesc, index: usize) -> &'a FormData_pg_attribute {
    since!(
        18,
        {
            let compact = (*row_type).compact_attrs.as_ptr();
            &*compact
                .add((*row_type).natts as usize)
                .cast::<FormData_pg_attribute>()
                .add(index)
        },
        { &*(*row_type).attrs.as_ptr().add(index) }
    )
}

/// Gives `estate` a range table of the one `entry`, with `updated` as the columns that an update
/// sets.
pub unsafe fn init_range_table(
    estate: *mut EState,
    entry: *mut RangeTblEntry,
    updated: *mut Bitmapset,
) {
    let table = pointer_list([entry]);
    since!(
        16,
        {
            let mut permissions = null_mut();
            (*addRTEPermissionInfo(&mut permissions, entry)).updatedCols = updated;
            since!(
                18,
                { ExecInitRangeTable(estate, table, permissions, bms_make_singleton(1)) },
                { ExecInitRangeTable(estate, table, permissions) }
            )
        },
        {
            (*entry).updatedCols = updated;
            ExecInitRangeTable(estate, table)
        }
    )
}

pub unsafe fn init_recheck(state: *mut EPQState, estate: *mut EState) {
    since!(
        16,
        { EvalPlanQualInit(state, estate, null_mut(), null_mut(), -1, null_mut()) },
        { EvalPlanQualInit(state, estate, null_mut(), null_mut(), -1) }
    )
}

pub unsafe fn primary_key(table: Relation) -> Oid {
    since!(18, { RelationGetPrimaryKeyIndex(table, false) }, {
        RelationGetPrimaryKeyIndex(table)
    })
}

pub unsafe fn begin_index_scan(
    table: Relation,
    index: Relation,
    snapshot: Snapshot,
    keys: c_int,
) -> IndexScanDesc {
    since!(
        18,
        { index_beginscan(table, index, snapshot, null_mut(), keys, 0) },
        { index_beginscan(table, index, snapshot, keys, 0) }
    )
}

/// The strategy by which an operator family tests for equality. Before 18 only B-trees and hash
/// indexes have a known one.
pub unsafe fn equality_strategy(method: Oid, family: Oid) -> Option<u16> {
    since!(
        18,
        {
            let strategy =
                IndexAmTranslateCompareType(CompareType::COMPARE_EQ, method, family, true);
            (strategy != 0).then_some(strategy)
        },
        {
            let _ = family;
            match method {
                BTREE_AM_OID => Some(BTEqualStrategyNumber as u16),
                HASH_AM_OID => Some(HTEqualStrategyNumber as u16),
                _ => None,
            }
        }
    )
}

/// Which indexes need an entry for a new version of a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reindex {
    None,
    All,
    #[allow(dead_code, reason = "not before 16")]
    Summarizing,
}

pub unsafe fn update_tuple(
    table: Relation,
    old: ItemPointer,
    new: *mut TupleTableSlot,
    command: CommandId,
    snapshot: Snapshot,
) -> (TM_Result::Type, Reindex) {
    let (mut failure, mut lock, mut indexes) = Default::default();
    let result = table_tuple_update(
        table,
        old,
        new,
        command,
        snapshot,
        null_mut(),
        true,
        &mut failure,
        &mut lock,
        &mut indexes,
    );
    let reindex = since!(
        16,
        {
            match indexes {
                TU_UpdateIndexes::TU_None => Reindex::None,
                TU_UpdateIndexes::TU_Summarizing => Reindex::Summarizing,
                _ => Reindex::All,
            }
        },
        { if indexes { Reindex::All } else { Reindex::None } }
    );
    (result, reindex)
}

/// Before 16, the executor finds an update's generated columns by the address of its `ResultRelInfo`.
/// A copy of that must then write index entries as for an insert, which loses only a hint to the index.
pub unsafe fn copy_knows_updated_columns(target: *mut ResultRelInfo) -> bool {
    let constraints = (*(*(*target).ri_RelationDesc).rd_att).constr.as_ref();
    MAJOR >= 16 || !constraints.is_some_and(|it| it.has_generated_stored)
}

/// Returns the deferred unique indexes that must be checked again.
pub unsafe fn insert_index_entries(
    target: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    estate: *mut EState,
    update: Option<Reindex>,
) -> *mut List {
    since!(
        16,
        {
            let summarizing = update == Some(Reindex::Summarizing);
            ExecInsertIndexTuples(
                target,
                slot,
                estate,
                update.is_some(),
                false,
                null_mut(),
                null_mut(),
                summarizing,
            )
        },
        {
            ExecInsertIndexTuples(
                target,
                slot,
                estate,
                update.is_some(),
                false,
                null_mut(),
                null_mut(),
            )
        }
    )
}

/// Writes a transactional logical message with no content.
pub unsafe fn log_empty_message(prefix: *const c_char) {
    since!(
        17,
        {
            unsafe extern "C-unwind" {
                fn LogLogicalMessage(
                    prefix: *const c_char,
                    content: *const c_char,
                    size: usize,
                    transactional: bool,
                    flush: bool,
                ) -> XLogRecPtr;
            }
            pg_guard_ffi_boundary(|| LogLogicalMessage(prefix, prefix, 0, true, false));
        },
        {
            unsafe extern "C-unwind" {
                fn LogLogicalMessage(
                    prefix: *const c_char,
                    content: *const c_char,
                    size: usize,
                    transactional: bool,
                ) -> XLogRecPtr;
            }
            pg_guard_ffi_boundary(|| LogLogicalMessage(prefix, prefix, 0, true));
        }
    )
}

pub unsafe fn begin_index_sort(
    table: Relation,
    index: Relation,
    kilobytes: c_int,
) -> *mut Tuplesortstate {
    since!(
        15,
        { tuplesort_begin_index_btree(table, index, false, false, kilobytes, null_mut(), 0) },
        { tuplesort_begin_index_btree(table, index, false, kilobytes, null_mut(), false) }
    )
}

pub unsafe fn after_update(
    estate: *mut EState,
    target: *mut ResultRelInfo,
    old: ItemPointer,
    new: *mut TupleTableSlot,
    recheck: *mut List,
) {
    since!(
        15,
        {
            ExecARUpdateTriggers(
                estate,
                target,
                null_mut(),
                null_mut(),
                old,
                null_mut(),
                new,
                recheck,
                null_mut(),
                false,
            )
        },
        { ExecARUpdateTriggers(estate, target, old, null_mut(), new, recheck, null_mut()) }
    )
}

pub unsafe fn after_delete(estate: *mut EState, target: *mut ResultRelInfo, old: ItemPointer) {
    since!(
        15,
        { ExecARDeleteTriggers(estate, target, old, null_mut(), null_mut(), false) },
        { ExecARDeleteTriggers(estate, target, old, null_mut(), null_mut()) }
    )
}

pub unsafe fn holds_lock(tag: &LOCKTAG, mode: LOCKMODE) -> bool {
    since!(17, { LockHeldByMe(tag, mode, false) }, {
        LockHeldByMe(tag, mode)
    })
}

/// Whether a unique index has `NULLS NOT DISTINCT`.
pub unsafe fn nulls_are_equal(info: *const IndexInfo) -> bool {
    since!(15, { (*info).ii_NullsNotDistinct }, {
        let _ = info;
        false
    })
}

/// Whether [`truncate`] heeds `as_owner` for a trigger. Before 18 an AFTER trigger is only queued as
/// the owner, and runs as the current user.
pub fn runs_truncate_trigger_as_owner(is_before: bool) -> bool {
    MAJOR >= if is_before { 16 } else { 18 }
}

pub unsafe fn truncate(
    tables: *mut List,
    oids: *mut List,
    logged: *mut List,
    restart: bool,
    as_owner: bool,
) {
    let restrict = DropBehavior::DROP_RESTRICT;
    since!(
        16,
        { ExecuteTruncateGuts(tables, oids, logged, restrict, restart, as_owner) },
        {
            let _ = as_owner;
            ExecuteTruncateGuts(tables, oids, logged, restrict, restart)
        }
    )
}

pub unsafe fn rebuild_indexes(table: Oid) {
    let (flags, mut options) = (
        REINDEX_REL_CHECK_CONSTRAINTS as c_int,
        ReindexParams::default(),
    );
    since!(
        17,
        { reindex_relation(std::ptr::null(), table, flags, &raw mut options) },
        { reindex_relation(table, flags, &mut options) }
    );
}

/// The expression of a column that is computed when it is read, or null.
pub unsafe fn virtual_column(table: Relation, index: usize) -> *mut Node {
    since!(
        18,
        {
            let is_virtual =
                attribute((*table).rd_att, index).attgenerated as u8 == ATTRIBUTE_GENERATED_VIRTUAL;
            if is_virtual {
                build_generation_expression(table, index as c_int + 1)
            } else {
                null_mut()
            }
        },
        {
            let _ = (table, index);
            null_mut()
        }
    )
}

pub fn can_set_role(member: Oid, role: Oid) -> bool {
    assert!(super::transaction::is_active());
    // SAFETY: there is a transaction.
    unsafe {
        since!(16, { member_can_set_role(member, role) }, {
            is_member_of_role(member, role)
        })
    }
}

/// Whether several processes can commit with one replication origin.
pub const SHARES_ORIGINS: bool = MAJOR >= 16;

/// `holder` is the process that has the origin already, or 0.
pub unsafe fn origin_session_setup(origin: RepOriginId, holder: c_int) {
    since!(16, { replorigin_session_setup(origin, holder) }, {
        assert_eq!(holder, 0, "an origin cannot be shared before 16");
        replorigin_session_setup(origin)
    })
}

pub unsafe fn send_to_queue(queue: *mut shm_mq_handle, message: &[u8]) -> shm_mq_result::Type {
    let (length, data) = (message.len(), message.as_ptr().cast());
    since!(15, { shm_mq_send(queue, length, data, false, true) }, {
        shm_mq_send(queue, length, data, false)
    })
}

/// The setting that limits the number of origins, and its value.
pub fn origin_capacity() -> (&'static str, c_int) {
    // SAFETY: reads a global.
    unsafe {
        since!(
            18,
            {
                (
                    "max_active_replication_origins",
                    max_active_replication_origins,
                )
            },
            { ("max_replication_slots", max_replication_slots) }
        )
    }
}

pub unsafe fn flushed_wal() -> XLogRecPtr {
    since!(15, { GetFlushRecPtr(null_mut()) }, { GetFlushRecPtr() })
}

pub unsafe fn handle_signal(signal: u32, handler: unsafe extern "C-unwind" fn(c_int)) {
    since!(18, { pqsignal_be(signal as c_int, Some(handler)) }, {
        pqsignal(signal as c_int, Some(handler));
    })
}

/// Calls `request` at the moment when the postmaster takes requests for shared memory. Only from
/// `_PG_init`.
pub unsafe fn when_shared_memory_is_requested(request: fn()) {
    since!(
        15,
        {
            static HOOKS: std::sync::OnceLock<(shmem_request_hook_type, fn())> =
                std::sync::OnceLock::new();
            #[pgrx::pg_guard]
            unsafe extern "C-unwind" fn hook() {
                let (previous, request) = *HOOKS.get().expect("set before the hook");
                if let Some(previous) = previous {
                    pg_guard_ffi_boundary(|| previous());
                }
                request();
            }
            HOOKS.get_or_init(|| (shmem_request_hook, request));
            shmem_request_hook = Some(hook);
        },
        { request() }
    )
}

#[cfg(feature = "pg14")]
pub type FileSet = SharedFileSet;
#[cfg(not(feature = "pg14"))]
pub type FileSet = pgrx::pg_sys::FileSet;

pub unsafe fn create_file_set() -> *mut FileSet {
    let set = super::memory::zeroed();
    since!(15, { FileSetInit(set) }, {
        SharedFileSetInit(set, null_mut())
    });
    set
}

pub unsafe fn delete_file_set(set: *mut FileSet) {
    since!(15, { FileSetDeleteAll(set) }, {
        SharedFileSetDeleteAll(set)
    })
}

pub unsafe fn create_file_in_set(set: *mut FileSet, name: *const c_char) -> *mut BufFile {
    since!(15, { BufFileCreateFileSet(set, name) }, {
        BufFileCreateShared(set, name)
    })
}

pub unsafe fn open_file_in_set(set: *mut FileSet, name: *const c_char) -> *mut BufFile {
    since!(
        15,
        { BufFileOpenFileSet(set, name, libc::O_RDONLY, false) },
        { BufFileOpenShared(set, name, libc::O_RDONLY) }
    )
}

/// Opens a logical replication connection. Before 16 the library cannot insist that a password is
/// used.
pub unsafe fn connect(
    library: &WalReceiverFunctionsType,
    conninfo: *const c_char,
    must_use_password: bool,
    name: *const c_char,
    error: *mut *mut c_char,
) -> *mut WalReceiverConn {
    let connect = library
        .walrcv_connect
        .expect("the library fills in every function");
    pg_guard_ffi_boundary(|| {
        since!(
            17,
            { connect(conninfo, true, true, must_use_password, name, error) },
            {
                since!(
                    16,
                    { connect(conninfo, true, must_use_password, name, error) },
                    {
                        let _ = must_use_password;
                        connect(conninfo, true, name, error)
                    }
                )
            }
        )
    })
}
