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
    /// Held by a claim that has taken over an event whose lease ran out.
    TakenEvent(i64),
}

impl Lock {
    fn tag(self) -> LOCKTAG {
        let (kind, id) = match self {
            Lock::Run(id) => (0, id),
            Lock::Copy(id) => (1, id),
            Lock::Quarantine(id) => (2, id),
            Lock::TakenEvent(id) => (3, id),
        };
        LOCKTAG {
            locktag_field1: super::server::database().into(),
            locktag_field2: (id >> 32) as u32,
            locktag_field3: id as u32,
            locktag_field4: 18_766 + kind,
            locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
            locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        }
    }

    fn acquire(self, mode: u32, for_session: bool, wait: bool) -> bool {
        let tag = self.tag();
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

    /// Whether another session has taken it.
    pub fn is_taken(self) -> bool {
        let is_free = self.acquire(pg_sys::ShareLock, false, false);
        if is_free {
            // SAFETY: this very lock was just acquired.
            unsafe { pg_sys::LockRelease(&self.tag(), pg_sys::ShareLock as c_int, false) };
        }
        !is_free
    }

    pub fn try_take(self) -> bool {
        self.acquire(pg_sys::ExclusiveLock, false, false)
    }
}
