//! Locks on the extension's own objects. They show in `pg_locks` as advisory, with an `objsubid`
//! that SQL cannot take.

use std::ffi::c_int;

use pgrx::pg_sys::{self, LOCKTAG, LockAcquireResult};

#[derive(Clone, Copy)]
pub enum Lock {
    /// Each worker of a subscription shares this for life. Whoever holds it alone knows that none
    /// runs.
    Run(i64),
    /// Held by the worker that copies a table, by its row's id.
    Copy(i64),
    /// Held to change what a subscription has in quarantine.
    Quarantine(i64),
}

impl Lock {
    fn acquire(self, mode: u32, for_session: bool, wait: bool) -> bool {
        let (kind, id) = match self {
            Lock::Run(id) => (0, id),
            Lock::Copy(id) => (1, id),
            Lock::Quarantine(id) => (2, id),
        };
        let tag = LOCKTAG {
            locktag_field1: super::server::database().into(),
            locktag_field2: (id >> 32) as u32,
            locktag_field3: id as u32,
            locktag_field4: 18_766 + kind,
            locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
            locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        };
        assert!(crate::pg::transaction::is_active());
        // SAFETY: there is a transaction, and the tag is that of an advisory lock.
        unsafe {
            pg_sys::LockAcquire(&tag, mode as c_int, for_session, !wait)
                != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
        }
    }

    pub fn share_for_session(self) {
        self.acquire(pg_sys::ShareLock, true, true);
    }

    /// Until the transaction ends.
    pub fn take(self) {
        self.acquire(pg_sys::ExclusiveLock, false, true);
    }

    pub fn try_take(self) -> bool {
        self.acquire(pg_sys::ExclusiveLock, false, false)
    }
}
