//! A typed piece of the server's shared memory: a header, an array of entries, and an LWLock.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

use pgrx::pg_sys::{self, LWLock, LWLockMode};

use crate::pg::memory;

/// What the postmaster's hooks need of a [`SharedMemory`], whatever it holds.
pub trait Segment: Sync {
    /// # Safety
    /// Only the postmaster may call this, while it takes requests for shared memory.
    unsafe fn request(&self, entries: usize);

    /// # Safety
    /// Only the postmaster's start-up hook may call this, after `request`.
    unsafe fn attach(&self);
}

/// `H` and `T` must keep all their state in atomics, since no process can follow another's
/// pointers. Every process inherits the addresses from the postmaster.
pub struct SharedMemory<H, T> {
    name: &'static CStr,
    header: AtomicPtr<H>,
    entries: AtomicPtr<T>,
    length: AtomicUsize,
    lock: AtomicPtr<LWLock>,
}

impl<H: Sync, T: Sync> SharedMemory<H, T> {
    /// The offset of the entries, which follow the header.
    const ENTRIES_AT: usize = size_of::<H>().next_multiple_of(align_of::<T>());

    pub const fn new(name: &'static CStr) -> Self {
        SharedMemory {
            name,
            header: AtomicPtr::new(null_mut()),
            entries: AtomicPtr::new(null_mut()),
            length: AtomicUsize::new(0),
            lock: AtomicPtr::new(null_mut()),
        }
    }

    fn size(&self) -> usize {
        Self::ENTRIES_AT + self.length.load(Relaxed) * size_of::<T>()
    }

    /// `None` if the library was not preloaded.
    pub fn header(&self) -> Option<&'static H> {
        // SAFETY: the pointer is null, or to a header that `attach` wrote and that stays mapped.
        unsafe { self.header.load(Relaxed).as_ref() }
    }

    /// Empty if the library was not preloaded.
    pub fn entries(&self) -> &'static [T] {
        // SAFETY: the pointer is null, or to that many entries that `attach` wrote.
        unsafe { memory::slice(self.entries.load(Relaxed), self.length.load(Relaxed)) }
    }

    /// Runs `work` while no other process does. It must not wait for anything.
    pub fn exclusively<R>(&self, work: impl FnOnce() -> R) -> R {
        let lock = self.lock.load(Relaxed);
        assert!(!lock.is_null(), "the library was not preloaded");
        // SAFETY: the lock is in shared memory. If `work` raises an error, the abort releases it.
        unsafe {
            pg_sys::LWLockAcquire(lock, LWLockMode::LW_EXCLUSIVE);
            let result = work();
            pg_sys::LWLockRelease(lock);
            result
        }
    }
}

impl<H: Default + Sync, T: Default + Sync> Segment for SharedMemory<H, T> {
    unsafe fn request(&self, entries: usize) {
        self.length.store(entries, Relaxed);
        // SAFETY: the caller promises that this is the time for requests.
        unsafe {
            pg_sys::RequestAddinShmemSpace(self.size());
            pg_sys::RequestNamedLWLockTranche(self.name.as_ptr(), 1);
        }
    }

    unsafe fn attach(&self) {
        let mut existed = false;
        // SAFETY: no other process runs yet. The memory has the size that was requested, and the
        // server aligns it to a cache line, which suits any atomic.
        unsafe {
            let start = pg_sys::ShmemInitStruct(self.name.as_ptr(), self.size(), &mut existed);
            let header = start.cast::<H>();
            let entries = start.byte_add(Self::ENTRIES_AT).cast::<T>();
            if !existed {
                header.write(H::default());
                for index in 0..self.length.load(Relaxed) {
                    entries.add(index).write(T::default());
                }
            }
            self.header.store(header, Relaxed);
            self.entries.store(entries, Relaxed);
            let lock = pg_sys::GetNamedLWLockTranche(self.name.as_ptr());
            self.lock.store(lock.cast(), Relaxed);
        }
    }
}
