//! Letting go of the locks on objects that this transaction has created.
//!
//! A new table takes four or more locks until the commit, and thousands of tables would fill the
//! server's lock table. No other session can see these objects before then, so their locks keep
//! nobody out.
//!
//! The hazard is a hot standby. It takes each ACCESS EXCLUSIVE lock that it reads of in the WAL,
//! keeps it until the commit, and shuts down if its own lock table is full. Where there may be one,
//! the locks stay, so that the transaction fails here instead.

use std::ffi::c_int;

use pgrx::pg_sys::SysCacheIdentifier::{CONSTROID, NAMESPACEOID, TYPEOID};
use pgrx::pg_sys::{self, LOCKMODE, LOCKTAG, LockTagType, Oid};
use rustc_hash::FxHashSet;

use crate::error::Result;
use crate::pg::{compat, memory, transaction};

/// `pg_constraint`, for which pgrx has no constant.
const CONSTRAINT_CATALOG: Oid = Oid::from_u32(2606);

/// Whether another server may replay this one's WAL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standbys {
    None,
    Possible,
}

/// One mode of a lock on a relation or another object of this database.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct HeldLock {
    class: Oid,
    object: Oid,
    mode: LOCKMODE,
}

/// Runs `work`, and releases the locks that it took on objects of this transaction's making. Locks
/// on all other objects stay, such as the one on a parent that gains a partition.
pub fn unlocking<T>(standbys: Standbys, work: impl FnOnce() -> Result<T>) -> Result<T> {
    transaction::require("creating objects")?;
    if standbys == Standbys::Possible {
        return work();
    }
    let before = held_locks();
    let result = work()?;
    for lock in held_locks().difference(&before) {
        if lock.is_on_new_object() {
            lock.release();
        }
    }
    Ok(result)
}

fn held_locks() -> FxHashSet<HeldLock> {
    let mut held = FxHashSet::default();
    // SAFETY: the server returns a copy of its lock table, in the scratch context.
    memory::scratch(|| unsafe {
        let all = &*pg_sys::GetLockStatusData();
        for lock in memory::slice(all.locks, all.nelements) {
            let tag = lock.locktag;
            if lock.pid != pg_sys::MyProcPid || tag.locktag_field1 != pg_sys::MyDatabaseId.to_u32()
            {
                continue;
            }
            let (class, object) = match tag.locktag_type.into() {
                LockTagType::LOCKTAG_RELATION => {
                    (pg_sys::RelationRelationId, tag.locktag_field2.into())
                }
                LockTagType::LOCKTAG_OBJECT => {
                    (tag.locktag_field2.into(), tag.locktag_field3.into())
                }
                _ => continue,
            };
            let modes = 1..=pg_sys::AccessExclusiveLock as LOCKMODE;
            let modes = modes.filter(|mode| lock.holdMask & (1 << mode) != 0);
            held.extend(modes.map(|mode| HeldLock {
                class,
                object,
                mode,
            }));
        }
    });
    held
}

impl HeldLock {
    fn is_on_new_object(&self) -> bool {
        let cache = match self.class {
            pg_sys::RelationRelationId => return is_new_relation(self.object),
            CONSTRAINT_CATALOG if has_new_index(self.object) => return true,
            pg_sys::TypeRelationId => TYPEOID,
            pg_sys::NamespaceRelationId => NAMESPACEOID,
            CONSTRAINT_CATALOG => CONSTROID,
            _ => return false,
        };
        // SAFETY: there is a transaction, and each of these caches has one OID for its key.
        unsafe {
            let row = pg_sys::SearchSysCache1(cache as c_int, self.object.into());
            if row.is_null() {
                return false;
            }
            let header = &*(*row).t_data;
            // A row that we have only altered has our id too, but is no first version.
            let is_first = u32::from(header.t_infomask)
                & (pg_sys::HEAP_UPDATED | pg_sys::HEAP_XMIN_COMMITTED)
                == 0;
            let is_new = is_first
                && pg_sys::TransactionIdIsCurrentTransactionId(header.t_choice.t_heap.t_xmin);
            pg_sys::ReleaseSysCache(row);
            is_new
        }
    }

    fn release(&self) {
        let (kind, second, third) = if self.class == pg_sys::RelationRelationId {
            (LockTagType::LOCKTAG_RELATION, self.object, Oid::INVALID)
        } else {
            (LockTagType::LOCKTAG_OBJECT, self.class, self.object)
        };
        let tag = LOCKTAG {
            locktag_field1: super::server::database().into(),
            locktag_field2: second.into(),
            locktag_field3: third.into(),
            locktag_field4: 0,
            locktag_type: kind as u8,
            locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
        };
        // SAFETY: nobody else can reach the object, and our next use of it locks it again. The
        // server counts how often a lock was taken, and refuses to release another owner's.
        unsafe {
            while compat::holds_lock(&tag, self.mode) && pg_sys::LockRelease(&tag, self.mode, false)
            {
            }
        }
    }
}

fn is_new_relation(oid: Oid) -> bool {
    const LOCK: LOCKMODE = pg_sys::AccessShareLock as LOCKMODE;
    // SAFETY: there is a transaction, and the relation is read while it is open.
    unsafe {
        let relation = pg_sys::try_relation_open(oid, LOCK);
        if relation.is_null() {
            return false;
        }
        let is_new = (*relation).rd_createSubid != 0;
        pg_sys::relation_close(relation, LOCK);
        is_new
    }
}

/// Attaching a partition alters the row of its primary key, which then no longer looks new.
fn has_new_index(constraint: Oid) -> bool {
    // SAFETY: there is a transaction.
    let index = unsafe { pg_sys::get_constraint_index(constraint) };
    index != Oid::INVALID && is_new_relation(index)
}
