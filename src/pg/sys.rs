//! Server functions that pgrx does not bind. Their signatures are the same in every supported
//! version.

#![allow(non_snake_case)]
#![cfg_attr(not(feature = "extension"), allow(dead_code))]

use std::ffi::{c_char, c_int};

use pgrx::pg_sys::{self, *};

/// Declares functions, and wraps each so that its errors unwind, as pgrx does for those that it
/// binds.
macro_rules! guarded {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)+) => {$(
        #[inline]
        #[allow(clippy::too_many_arguments, reason = "the server chooses them")]
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            unsafe extern "C-unwind" {
                fn $name($($argument: $type),*) $(-> $result)?;
            }
            // SAFETY: the caller keeps the function's contract, and the closure holds nothing to
            // drop.
            unsafe { pg_sys::ffi::pg_guard_ffi_boundary(move || $name($($argument),*)) }
        }
    )+};
}

/// Only the server looks inside.
pub type BTScanInsert = *mut std::ffi::c_void;

guarded! {
    pub fn _bt_compare(index: Relation, key: BTScanInsert, page: Page, item: OffsetNumber) -> i32;
    pub fn _bt_mkscankey(index: Relation, entry: IndexTuple) -> BTScanInsert;
    pub fn Async_Notify(channel: *const c_char, payload: *const c_char);
    pub fn ExecCleanupTupleRouting(state: *mut ModifyTableState, routing: *mut PartitionTupleRouting);
    pub fn ExecComputeStoredGenerated(
        target: *mut ResultRelInfo,
        estate: *mut EState,
        slot: *mut TupleTableSlot,
        command: CmdType::Type,
    );
    pub fn ExecFindPartition(
        state: *mut ModifyTableState,
        root: *mut ResultRelInfo,
        routing: *mut PartitionTupleRouting,
        slot: *mut TupleTableSlot,
        estate: *mut EState,
    ) -> *mut ResultRelInfo;
    pub fn ExecSetupPartitionTupleRouting(estate: *mut EState, root: Relation) -> *mut PartitionTupleRouting;
    pub fn FinishPreparedTransaction(gid: *const c_char, commit: bool);
    pub fn GetSubscriptionRelState(subscription: Oid, table: Oid, lsn: *mut XLogRecPtr) -> c_char;
    pub fn IsLogicalWorker() -> bool;
    pub fn RelationGetPartitionQual(partition: Relation) -> *mut List;
    pub fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    pub fn coerce_to_target_type(
        state: *mut ParseState,
        node: *mut Node,
        from: Oid,
        to: Oid,
        typmod: i32,
        context: CoercionContext::Type,
        form: CoercionForm::Type,
        location: c_int,
    ) -> *mut Node;
    pub fn deparse_expression(node: *mut Node, context: *mut List, prefixes: bool, implicit_casts: bool) -> *mut c_char;
    pub fn raw_parser(source: *const c_char, mode: RawParseMode::Type) -> *mut List;
    pub fn transformExpr(state: *mut ParseState, raw: *mut Node, kind: ParseExprKind::Type) -> *mut Node;
    pub fn datumCopy(value: Datum, by_value: bool, length: c_int) -> Datum;
    pub fn datum_image_eq(left: Datum, right: Datum, by_value: bool, length: c_int) -> bool;
    pub fn datum_image_hash(value: Datum, by_value: bool, length: c_int) -> u32;
    pub fn disable_timeout(id: c_int, keep_indicator: bool);
    pub fn enable_timeout_after(id: c_int, milliseconds: c_int);
    pub fn find_all_inheritors(parent: Oid, lock: LOCKMODE, parent_counts: *mut *mut List) -> *mut List;
    pub fn get_partition_ancestors(partition: Oid) -> *mut List;
    pub fn hash_bytes_extended(bytes: *const u8, length: c_int, seed: u64) -> u64;
}

/// The server's own entry points, without pgrx's guard: for signal handlers, and for raising an
/// error that must leave as a `longjmp`.
pub mod raw {
    use std::ffi::{c_char, c_int};

    unsafe extern "C-unwind" {
        pub fn SignalHandlerForConfigReload(signal: c_int);
        pub fn die(signal: c_int);
        pub fn errcode(code: c_int) -> c_int;
        pub fn errcontext_msg(format: *const c_char, ...) -> c_int;
        pub fn errdetail(format: *const c_char, ...) -> c_int;
        pub fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
        pub fn errhidestmt(hide: bool) -> c_int;
        pub fn errhidecontext(hide: bool) -> c_int;
        pub fn errhint(format: *const c_char, ...) -> c_int;
        pub fn errmsg(format: *const c_char, ...) -> c_int;
        pub fn errstart(level: c_int, domain: *const c_char) -> bool;
    }
}

/// Functions that cannot raise an error, and that each change calls. pgrx's guard would cost more
/// than they do. Only for callers that are known to be on the main thread, as an executor is.
pub mod infallible {
    use pgrx::pg_sys::{
        CommandId, HeapTupleHeader, Numeric, Oid, SubTransactionId, TransactionId, TupleTableSlot,
    };

    unsafe extern "C" {
        pub fn AfterTriggerBeginQuery();
        pub fn ExecStoreVirtualTuple(slot: *mut TupleTableSlot) -> *mut TupleTableSlot;
        pub fn GetCurrentSubTransactionId() -> SubTransactionId;
        pub fn GetUserId() -> Oid;
        pub fn HeapTupleHeaderGetCmin(header: HeapTupleHeader) -> CommandId;
        pub fn IsInParallelMode() -> bool;
        pub fn IsTransactionState() -> bool;
        pub fn PopActiveSnapshot();
        pub fn TransactionIdIsCurrentTransactionId(xid: TransactionId) -> bool;
        pub fn numeric_is_inf(number: Numeric) -> bool;
        pub fn numeric_is_nan(number: Numeric) -> bool;
        pub fn toast_raw_datum_size(value: pgrx::pg_sys::Datum) -> usize;
    }
}
