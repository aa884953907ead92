//! Waiting for a transaction that has only locked a row, as `SELECT ... FOR UPDATE` does.
//!
//! A search does not see such a lock. The server would wait for it with the row's page pinned.
//! VACUUM may wait for that pin, and the locker for VACUUM, in a deadlock that nothing detects.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, MultiXactStatus::MultiXactStatusForKeyShare, TransactionId};

use super::result_rel::ResultRel;
use crate::pg::memory;

/// Waiting here takes no place in the row's queue, so lockers that follow one another could keep us
/// out for ever. After this many of them the server does the waiting.
const MOST_WAITS: u8 = 4;

struct Locker {
    xid: TransactionId,
    is_key_share: bool,
}

impl ResultRel {
    /// Waits if another's lock on the found row is in our way. If that returns true, the row has
    /// been let go and must be found again. `FOR KEY SHARE` is in the way only if `is_exclusive`.
    #[inline]
    pub(super) unsafe fn waited_for_locker(&self, is_exclusive: impl Fn() -> bool) -> bool {
        // SAFETY: the caller has found a row, and its header is read only in a heap.
        unsafe {
            let waits = self.waits.take();
            if !self.is_heap
                || !is_only_locked((*self.found_header()).t_infomask.into())
                || waits == MOST_WAITS
            {
                return false;
            }
            let Some(locker) = self.lockers().into_iter().find(|locker| {
                !pg_sys::TransactionIdIsCurrentTransactionId(locker.xid)
                    && pg_sys::TransactionIdIsInProgress(locker.xid)
                    && (!locker.is_key_share || is_exclusive())
            }) else {
                return false;
            };
            self.wait_unpinned(locker.xid);
            self.waits.set(waits + 1);
            true
        }
    }

    /// Lets go of the found row, and waits for a transaction to end.
    pub(super) unsafe fn wait_unpinned(&self, xid: TransactionId) {
        // SAFETY: this is live, and the server needs no row to name in an error.
        unsafe {
            self.release_pins();
            pg_sys::XactLockTableWait(xid, null_mut(), null_mut(), pg_sys::XLTW_Oper::XLTW_None);
        }
    }

    /// Some of them may have ended.
    unsafe fn lockers(&self) -> Vec<Locker> {
        // SAFETY: the flags that were read with `xmax` say whether it is a multixact. The server
        // gives a count of -1 for one that is too old to matter.
        unsafe {
            let Some((flags, xmax)) = self.read_xmax().filter(|&(flags, _)| is_only_locked(flags))
            else {
                return Vec::new();
            };
            if flags & pg_sys::HEAP_XMAX_IS_MULTI == 0 {
                return vec![Locker {
                    xid: xmax,
                    is_key_share: flags & pg_sys::HEAP_LOCK_MASK == pg_sys::HEAP_XMAX_KEYSHR_LOCK,
                }];
            }
            memory::scratch(|| {
                let mut members = null_mut();
                let count = pg_sys::GetMultiXactIdMembers(xmax, &mut members, false, true);
                let locker = |member: &pg_sys::MultiXactMember| Locker {
                    xid: member.xid,
                    is_key_share: member.status == MultiXactStatusForKeyShare,
                };
                let members = memory::slice(members, count);
                members.iter().map(locker).collect()
            })
        }
    }

    /// The found row's flags and `xmax`, which agree only under the page's lock.
    unsafe fn read_xmax(&self) -> Option<(u32, TransactionId)> {
        // SAFETY: a row that is fetched from a heap stays in its buffer, which the slot pins. The
        // found row may be a copy, so it takes a slot of its own.
        unsafe {
            let slot = pg_sys::table_slot_create(self.table, null_mut());
            let (mut tid, any) = ((*self.found).tts_tid, &raw mut pg_sys::SnapshotAnyData);
            let exists = pg_sys::table_tuple_fetch_row_version(self.table, &mut tid, any, slot);
            let read = exists.then(|| {
                let stored = &*slot.cast::<pg_sys::BufferHeapTupleTableSlot>();
                pg_sys::LockBuffer(stored.buffer, pg_sys::BUFFER_LOCK_SHARE as _);
                let header = (*stored.base.tuple).t_data;
                let read = (
                    (*header).t_infomask.into(),
                    (*header).t_choice.t_heap.t_xmax,
                );
                pg_sys::LockBuffer(stored.buffer, pg_sys::BUFFER_LOCK_UNLOCK as _);
                read
            });
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            read
        }
    }
}

/// A lock with no mode is one that `pg_upgrade` brought from before 9.3, and is long over.
#[inline]
fn is_only_locked(flags: u32) -> bool {
    flags & (pg_sys::HEAP_XMAX_LOCK_ONLY | pg_sys::HEAP_XMAX_INVALID) == pg_sys::HEAP_XMAX_LOCK_ONLY
        && flags & pg_sys::HEAP_LOCK_MASK != 0
}
