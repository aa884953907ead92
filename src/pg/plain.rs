//! The server's functions and variables that need no promise from a caller, under their own names.
//!
//! Only those belong here that take and give plain values, for which any argument is valid or
//! raises an error.

#![allow(non_snake_case)]
#![cfg_attr(not(feature = "extension"), allow(dead_code))]

use std::ffi::c_int;

use pgrx::pg_sys::{
    self, Oid, RepOriginId, SubTransactionId, TimestampTz, TransactionId, XLogRecPtr,
};

use super::sys::infallible;

macro_rules! functions {
    (when $condition:expr; $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        #[inline]
        pub fn $name($($argument: $type),*) $(-> $result)? {
            assert!($condition);
            // SAFETY: see the module. The condition is all that the function asks of the backend's
            // state.
            unsafe { pg_sys::$name($($argument),*) }
        }
    )+};
}

/// For those that each transaction asks many times. They raise no error, so all that they need of
/// pgrx's guard is its check for the main thread.
macro_rules! getters {
    ($(fn $name:ident() -> $result:ty;)+) => {$(
        #[inline]
        #[track_caller]
        pub fn $name() -> $result {
            pg_sys::submodules::thread_check::check_active_thread();
            // SAFETY: it reads the backend's own state, on the only thread that writes it.
            unsafe { infallible::$name() }
        }
    )+};
}

macro_rules! variables {
    ($($name:ident: $type:ty;)+) => {$(
        #[inline]
        pub fn $name() -> $type {
            // SAFETY: copies a global that no signal handler writes.
            unsafe { pg_sys::$name }
        }
    )+};
}

getters! {
    fn GetCurrentSubTransactionId() -> SubTransactionId;
    fn GetUserId() -> Oid;
    fn IsInParallelMode() -> bool;
    fn IsTransactionState() -> bool;
}

functions! {
    when true;
    fn GetCurrentTimestamp() -> TimestampTz;
    fn GetDatabaseEncoding() -> c_int;
    fn GetTopTransactionIdIfAny() -> TransactionId;
    fn IsTransactionBlock() -> bool;
    fn NewGUCNestLevel() -> c_int;
    fn SetClientEncoding(encoding: c_int) -> c_int;
    fn SetCurrentStatementStartTimestamp();
    fn SetUserIdAndSecContext(role: Oid, restrictions: c_int);
    fn pg_get_client_encoding() -> c_int;
}

functions! {
    // These read shared memory, which a process has once it has its own entry there.
    when !MyProc().is_null();
    fn GetSystemIdentifier() -> u64;
    fn RecoveryInProgress() -> bool;
}

functions! {
    when IsTransactionState();
    fn GetCurrentTransactionId() -> TransactionId;
    fn has_privs_of_role(member: Oid, role: Oid) -> bool;
    fn superuser_arg(role: Oid) -> bool;
}

variables! {
    MaxBackends: c_int;
    MyDatabaseId: Oid;
    MyProc: *mut pg_sys::PGPROC;
    MyProcPid: c_int;
    SessionReplicationRole: c_int;
    XactLastCommitEnd: XLogRecPtr;
    XactReadOnly: bool;
    maintenance_work_mem: c_int;
    process_shared_preload_libraries_in_progress: bool;
    replorigin_session_origin: RepOriginId;
    track_commit_timestamp: bool;
}
