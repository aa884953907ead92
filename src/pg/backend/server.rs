//! Small facts about this server, and small requests to it.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::time::Duration;

use pgrx::pg_sys::{self, Oid};

use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::{compat, memory, plain, sys, text, transaction, user};

pub fn database() -> Oid {
    plain::MyDatabaseId()
}

pub fn system_identifier() -> u64 {
    plain::GetSystemIdentifier()
}

/// Tells this database from each copy of it. A base backup has the same identifiers, but its files
/// are other files.
pub fn fingerprint() -> String {
    use std::os::unix::fs::MetadataExt;
    // A backend works in the data directory, where this file is never written again.
    let file = std::fs::metadata("PG_VERSION").map(|file| (file.ino(), file.mtime()));
    let (inode, written_at) = file.unwrap_or_default();
    let (system, database) = (system_identifier(), database().to_u32());
    format!("{system}/{database}/{inode}/{written_at}")
}

/// A look into the catalog leaves a snapshot behind, which would hold back VACUUM during a wait.
pub fn release_catalog_snapshot() {
    // SAFETY: the server does this at any invalidation, and a scan has its own registration.
    unsafe { pg_sys::InvalidateCatalogSnapshot() }
}

/// Hears of changes to the catalog, as the start of a transaction would.
pub fn accept_invalidations() {
    assert!(!transaction::is_active());
    // SAFETY: no transaction is open, so no cached entry is in use.
    unsafe { pg_sys::AcceptInvalidationMessages() }
}

/// Microseconds since 2000.
pub fn now() -> i64 {
    plain::GetCurrentTimestamp()
}

pub fn random() -> u64 {
    let mut bits = 0u64;
    // SAFETY: the buffer has the size that is passed.
    let is_filled = unsafe { pg_sys::pg_strong_random((&raw mut bits).cast(), size_of::<u64>()) };
    assert!(is_filled, "no source of randomness");
    bits
}

/// A hash that is the same in every version, and so may be stored.
pub fn stable_hash(bytes: &[u8], seed: u64) -> u64 {
    // SAFETY: the bytes are only read, and no more of them than there are.
    unsafe {
        sys::hash_bytes_extended(
            bytes.as_ptr(),
            bytes.len().min(c_int::MAX as usize) as c_int,
            seed,
        )
    }
}

/// A setting as `SHOW` gives it, but without a unit; `None` if this version lacks it.
pub fn setting(name: &CStr) -> Option<String> {
    // SAFETY: the result is null or a string.
    unsafe { text::from_server_c(pg_sys::GetConfigOption(name.as_ptr(), true, false)) }
}

/// The name of the database's encoding.
#[cfg(feature = "extension")]
pub fn encoding() -> String {
    setting(c"server_encoding").unwrap_or_default()
}

pub fn number_setting(name: &CStr) -> u64 {
    setting(name)
        .and_then(|value| value.parse().ok())
        .unwrap_or(0)
}

/// A setting in milliseconds, where 0 means never.
pub fn timeout_setting(name: &CStr) -> Option<Duration> {
    Some(Duration::from_millis(number_setting(name))).filter(|limit| !limit.is_zero())
}

/// How many locks the whole server can hold.
pub fn lock_capacity() -> usize {
    let holders = plain::MaxBackends() as u64 + number_setting(c"max_prepared_transactions");
    (number_setting(c"max_locks_per_transaction") * holders) as usize
}

pub fn tracks_commit_times() -> bool {
    plain::track_commit_timestamp()
}

/// Where this process's last commit record ends.
pub fn last_commit() -> Lsn {
    plain::XactLastCommitEnd().into()
}

pub fn flushed_wal() -> Lsn {
    // SAFETY: reads shared memory; workers run only on a primary.
    unsafe { compat::flushed_wal() }.into()
}

/// Makes this process's last commit durable.
pub fn flush_last_commit() {
    // SAFETY: the position is one that was written.
    unsafe { pg_sys::XLogFlush(pg_sys::XactLastCommitEnd) }
}

/// Waits until the synchronous standbys have the WAL up to `position`, which must be flushed, if
/// `synchronous_commit` asks for that. Unlike a commit's own wait, it cannot be cancelled.
pub fn wait_for_standbys(position: Lsn) {
    unsafe extern "C-unwind" {
        fn SyncRepWaitForLSN(position: pg_sys::XLogRecPtr, is_commit: bool);
    }
    // The server does not say how a wait has ended. But it clears `waitLSN` only if it has had to
    // wait, so the standbys are there once a call leaves that alone.
    loop {
        // SAFETY: interrupts are held, as the function demands. Others read `waitLSN` only while
        // this process is in the queue, which it leaves before the function returns.
        let has_waited = unsafe {
            (*pg_sys::MyProc).waitLSN = pg_sys::XLogRecPtr::MAX;
            pg_sys::InterruptHoldoffCount += 1;
            pg_sys::ffi::pg_guard_ffi_boundary(|| SyncRepWaitForLSN(position.into(), false));
            pg_sys::InterruptHoldoffCount -= 1;
            std::mem::take(&mut (*pg_sys::MyProc).waitLSN) == 0
        };
        if !has_waited {
            return;
        }
        super::process::check_interrupts();
    }
}

/// Whether a logical slot could decode the open transaction. A slot that is made later waits for
/// its end, because this gives the transaction an id first.
pub fn may_be_decoded() -> bool {
    assert!(transaction::is_active());
    let (mut slots, mut active) = (0, 0);
    // SAFETY: there is a transaction.
    unsafe {
        pg_sys::GetTopTransactionId();
        pg_sys::ReplicationSlotsCountDBSlots(database(), &mut slots, &mut active)
    }
}

/// The id of the open transaction or savepoint, which the rows that it writes carry.
pub fn transaction_id() -> i64 {
    plain::GetCurrentTransactionId().into_inner().into()
}

pub fn transaction_start() -> i64 {
    // SAFETY: it reads a variable.
    unsafe { pg_sys::GetCurrentTransactionStartTimestamp() }
}

pub fn in_transaction_block() -> bool {
    plain::IsTransactionBlock()
}

pub fn notify(channel: &CStr, payload: &str) -> Result<()> {
    transaction::require("NOTIFY")?;
    let payload = text::to_server_c(payload)?;
    // SAFETY: there is a transaction, and the server copies both strings.
    unsafe { sys::Async_Notify(channel.as_ptr(), payload.as_ptr()) };
    Ok(())
}

pub fn is_superuser(role: Oid) -> bool {
    plain::superuser_arg(role)
}

pub fn acts_for(role: Oid) -> bool {
    plain::has_privs_of_role(user::current(), role)
}

/// The owner of a table in the extension's schema, if the table exists.
pub fn owner_of_own_table(name: &CStr) -> Option<Oid> {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and the catalog's row is read before it is released.
    unsafe {
        let table = pg_sys::get_relname_relid(
            name.as_ptr(),
            pg_sys::get_namespace_oid(c"inflow".as_ptr(), true),
        );
        let row =
            pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::RELOID as c_int, table.into());
        row.as_ref()?;
        let owner = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(row)).relowner;
        pg_sys::ReleaseSysCache(row);
        Some(owner)
    }
}

/// Those that are closed to connections too.
pub fn databases() -> Vec<Oid> {
    /// `datconnlimit` of a database whose drop was interrupted.
    const INVALID: i32 = -2;
    assert!(transaction::is_active());
    let mut databases = Vec::new();
    // SAFETY: there is a transaction, and this catalog can be read without a database.
    unsafe {
        let catalog =
            pg_sys::table_open(pg_sys::DatabaseRelationId, pg_sys::AccessShareLock as c_int);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        while let Some(row) =
            pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut()
        {
            let database = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(row);
            if database.datconnlimit != INVALID {
                databases.push(database.oid);
            }
        }
        pg_sys::table_endscan(scan);
        pg_sys::table_close(catalog, pg_sys::AccessShareLock as c_int);
    }
    databases
}

pub fn is_standby() -> bool {
    // SAFETY: reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn is_built_in_worker() -> bool {
    // SAFETY: reads a variable of this process.
    unsafe { sys::IsLogicalWorker() }
}

/// Whether this process is a built-in subscription's worker that is copying a table, and not yet
/// streaming to it.
pub fn is_built_in_copy() -> bool {
    // SAFETY: a logical worker is a background worker, whose name ends with a zero. Triggers run in
    // a transaction.
    unsafe {
        if !sys::IsLogicalWorker() || !transaction::is_active() {
            return false;
        }
        // Its name ends in "for subscription 16394 sync 16385".
        let name = CStr::from_ptr((*pg_sys::MyBgworkerEntry).bgw_name.as_ptr()).to_string_lossy();
        let mut words = name
            .rsplit(' ')
            .map(|word| word.parse::<u32>().map(Oid::from).map_err(|_| word));
        let (Some(Ok(table)), Some(Err("sync")), Some(Ok(subscription))) =
            (words.next(), words.next(), words.next())
        else {
            return false;
        };
        memory::scratch(|| sys::GetSubscriptionRelState(subscription, table, &mut 0) as u8 == b'd')
    }
}

/// Takes a sequence's next value, as the current user.
pub fn nextval(sequence: Oid) -> i64 {
    assert!(transaction::is_active());
    let (function, none) = (pg_sys::F_NEXTVAL.into(), pg_sys::InvalidOid);
    // SAFETY: there is a transaction, and the function checks what the OID names.
    unsafe { pg_sys::OidFunctionCall1Coll(function, none, sequence.into()).value() as i64 }
}

/// Makes every session forget what it has cached about a table, once this transaction commits.
pub fn invalidate(table: Oid) {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and a table that does not exist raises an error.
    unsafe {
        pg_sys::CacheInvalidateRelcacheByRelid(table);
        pg_sys::CommandCounterIncrement();
    }
}

/// The partitioned tables above a table, from its parent to the root.
pub fn partition_ancestors(table: Oid) -> Vec<Oid> {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and the result is a list of OIDs.
    memory::scratch(|| unsafe {
        if pg_sys::get_rel_relispartition(table) {
            memory::oids(sys::get_partition_ancestors(table))
        } else {
            Vec::new()
        }
    })
}
