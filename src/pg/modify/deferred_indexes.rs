//! Bringing indexes up to date after a load that left them out.
//!
//! A build needs locks that shut out readers. Waiting for those while we hold weaker ones invites a
//! deadlock: an application reads the table, we queue behind it, it writes the table and queues
//! behind us, and it is the one to be cancelled. So we never wait. If the locks are not free, the
//! missing entries are inserted one by one, which is slower but disturbs nobody.

use pgrx::pg_sys::{self, LOCKMODE, Oid, Relation};

use super::relcache;
use crate::pg::{compat, memory, transaction};

/// Takes the lock that `validate_index` needs, so that `complete` will not have to wait for it.
/// False if it is not free, or if a table has an exclusion constraint, which that does not check.
///
/// # Safety
/// `tables` must be open and locked.
pub unsafe fn reserve(tables: &[Relation]) -> bool {
    let mut locks = Vec::new();
    for &table in tables {
        // SAFETY: by the caller's promise.
        unsafe {
            let excludes = |index| relcache::read_index(index, |_, form| form.indisexclusion);
            if indexes_of(table)
                .into_iter()
                .any(|index| excludes(index) == Some(true))
            {
                return false;
            }
            locks.push(((*table).rd_id, pg_sys::ShareUpdateExclusiveLock));
        }
    }
    // SAFETY: a table is open, so there is a transaction.
    unsafe { try_lock_all(&locks) }
}

/// # Safety
/// `tables` must have been reserved in this transaction, and no index of theirs may be open.
pub unsafe fn complete(tables: &[Oid]) {
    // SAFETY: the reservation keeps the tables and their indexes from being dropped.
    memory::scratch(|| unsafe {
        let mut indexes = Vec::new();
        for &oid in tables {
            let table = pg_sys::relation_open(oid, pg_sys::NoLock as LOCKMODE);
            indexes.extend(indexes_of(table).into_iter().map(|index| (oid, index)));
            pg_sys::relation_close(table, pg_sys::NoLock as LOCKMODE);
        }
        let locks_to_build = |&(table, index): &(Oid, Oid)| {
            [
                (table, pg_sys::ShareLock),
                (index, pg_sys::AccessExclusiveLock),
            ]
        };
        if try_lock_all(&indexes.iter().flat_map(locks_to_build).collect::<Vec<_>>()) {
            indexes.dedup_by_key(|(table, _)| *table);
            for (table, _) in indexes {
                transaction::with_snapshot(|| compat::rebuild_indexes(table));
            }
            return;
        }
        for (table, index) in indexes {
            if relcache::read_index(index, |_, form| form.indisready) == Some(true) {
                transaction::with_snapshot(|| {
                    pg_sys::validate_index(table, index, pg_sys::GetActiveSnapshot())
                });
            }
        }
    });
}

unsafe fn indexes_of(table: Relation) -> Vec<Oid> {
    // SAFETY: the caller has `table` open, and the list is one of OIDs.
    unsafe { memory::oids(pg_sys::RelationGetIndexList(table)) }
}

/// Takes all of the locks without waiting, or none.
unsafe fn try_lock_all(locks: &[(Oid, u32)]) -> bool {
    // SAFETY: the caller is in a transaction, and only what was just taken is released.
    unsafe {
        let take =
            |&&(oid, mode): &&(Oid, u32)| pg_sys::ConditionalLockRelationOid(oid, mode as LOCKMODE);
        let taken = locks.iter().take_while(take).count();
        if taken < locks.len() {
            for &(oid, mode) in &locks[..taken] {
                pg_sys::UnlockRelationOid(oid, mode as LOCKMODE);
            }
        }
        taken == locks.len()
    }
}
