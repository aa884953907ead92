//! Dynamic shared memory: a channel between two processes, and an array that outlasts its maker.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use pgrx::pg_sys::{self, dsm_segment, shm_mq_handle, shm_mq_result};

use crate::pg::{compat, memory};

/// Names a segment to other processes. The server never gives out 0.
pub type Handle = u32;

/// This process's view of a segment. It lasts until it is dropped, whatever transactions end.
struct Mapping(*mut dsm_segment);

impl Mapping {
    /// `None` if the server has as many segments as it can.
    fn create(bytes: usize) -> Option<Self> {
        let flags = pg_sys::DSM_CREATE_NULL_IF_MAXSEGMENTS as _;
        // SAFETY: any size is valid.
        Self::keep(unsafe { pg_sys::dsm_create(bytes, flags) })
    }

    /// `None` if the segment is gone.
    fn attach(handle: Handle) -> Option<Self> {
        // SAFETY: any handle is valid.
        Self::keep(unsafe { pg_sys::dsm_attach(handle) })
    }

    fn keep(segment: *mut dsm_segment) -> Option<Self> {
        (!segment.is_null()).then(|| {
            // SAFETY: it was just mapped.
            unsafe { pg_sys::dsm_pin_mapping(segment) };
            Mapping(segment)
        })
    }

    fn handle(&self) -> Handle {
        // SAFETY: it is mapped.
        unsafe { pg_sys::dsm_segment_handle(self.0) }
    }

    fn start(&self) -> *mut u8 {
        // SAFETY: it is mapped.
        unsafe { pg_sys::dsm_segment_address(self.0).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is mapped, and no resource owner knows of it.
        unsafe { pg_sys::dsm_detach(self.0) }
    }
}

/// The other process has dropped its end, or has exited.
pub struct Closed;

/// The bytes of the queue from the channel's maker, and of the one back. A longer message passes in parts.
const QUEUE_BYTES: [usize; 2] = [1 << 20, 16 << 10];

/// One end of two `shm_mq`s. Each process is woken when the other sends or leaves.
pub struct Channel {
    outgoing: *mut shm_mq_handle,
    incoming: *mut shm_mq_handle,
    mapping: Mapping,
}

impl Channel {
    pub fn create() -> Option<Self> {
        let mapping = Mapping::create(QUEUE_BYTES[0] + QUEUE_BYTES[1])?;
        // SAFETY: the two queues fill the segment, at aligned places.
        unsafe {
            let out = pg_sys::shm_mq_create(mapping.start().cast(), QUEUE_BYTES[0]);
            let back =
                pg_sys::shm_mq_create(mapping.start().add(QUEUE_BYTES[0]).cast(), QUEUE_BYTES[1]);
            Some(Self::join(mapping, out, back))
        }
    }

    /// For the one process to which the maker has given `handle`. `None` if the maker has left.
    pub fn attach(handle: Handle) -> Option<Self> {
        let mapping = Mapping::attach(handle)?;
        let start = mapping.start();
        // SAFETY: `create` has put the queues there.
        Some(unsafe { Self::join(mapping, start.add(QUEUE_BYTES[0]).cast(), start.cast()) })
    }

    /// # Safety
    /// The queues must lie in `mapping`, and nobody may have taken these ends.
    unsafe fn join(
        mapping: Mapping,
        outgoing: *mut pg_sys::shm_mq,
        incoming: *mut pg_sys::shm_mq,
    ) -> Self {
        // SAFETY: by the caller's promise. The handles keep using the context that they are made in.
        unsafe {
            let _lasting = memory::Switched::to(pg_sys::TopMemoryContext);
            pg_sys::shm_mq_set_sender(outgoing, pg_sys::MyProc);
            pg_sys::shm_mq_set_receiver(incoming, pg_sys::MyProc);
            Channel {
                outgoing: pg_sys::shm_mq_attach(outgoing, mapping.0, null_mut()),
                incoming: pg_sys::shm_mq_attach(incoming, mapping.0, null_mut()),
                mapping,
            }
        }
    }

    pub fn handle(&self) -> Handle {
        self.mapping.handle()
    }

    /// Waits while the queue is full, so the other process must be known to have attached.
    pub fn send(&mut self, message: &[u8]) -> Result<(), Closed> {
        // SAFETY: the handle is live, and the server copies the bytes.
        match unsafe { compat::send_to_queue(self.outgoing, message) } {
            shm_mq_result::SHM_MQ_SUCCESS => Ok(()),
            _ => Err(Closed),
        }
    }

    pub fn try_receive(&mut self) -> Result<Option<Vec<u8>>, Closed> {
        let (mut length, mut data) = (0, null_mut());
        // SAFETY: the handle is live, and the bytes stay where they are until the next call.
        unsafe {
            match pg_sys::shm_mq_receive(self.incoming, &mut length, &mut data, true) {
                shm_mq_result::SHM_MQ_SUCCESS => {
                    Ok(Some(memory::slice(data.cast::<u8>(), length).to_vec()))
                }
                shm_mq_result::SHM_MQ_WOULD_BLOCK => Ok(None),
                _ => Err(Closed),
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and the segment is unmapped only afterwards.
        unsafe {
            pg_sys::shm_mq_detach(self.outgoing);
            pg_sys::shm_mq_detach(self.incoming);
        }
    }
}

/// Rows of `N` numbers, which stay until they are destroyed or the server stops. The first word of
/// the segment says how many there are.
pub struct SharedRows<const N: usize>(Mapping, PhantomData<[AtomicU64; N]>);

impl<const N: usize> SharedRows<N> {
    pub fn create(rows: &[[u64; N]]) -> Option<Self> {
        let mapping = Mapping::create(size_of::<u64>() + size_of_val(rows))?;
        let words = mapping.start().cast::<u64>();
        // SAFETY: the segment is aligned, has this size, and is known to nobody else yet.
        unsafe {
            words.write(rows.len() as u64);
            words
                .add(1)
                .cast::<[u64; N]>()
                .copy_from(rows.as_ptr(), rows.len());
            pg_sys::dsm_pin_segment(mapping.0);
        }
        Some(SharedRows(mapping, PhantomData))
    }

    /// `handle` must be of rows of this width. `None` if they have been destroyed.
    pub fn attach(handle: Handle) -> Option<Self> {
        Some(SharedRows(Mapping::attach(handle)?, PhantomData))
    }

    pub fn handle(&self) -> Handle {
        self.0.handle()
    }

    pub fn rows(&self) -> &[[AtomicU64; N]] {
        let words = self.0.start().cast::<u64>();
        // SAFETY: `create` has written the count, which never changes, and that many rows.
        unsafe { std::slice::from_raw_parts(words.add(1).cast(), words.read() as usize) }
    }

    /// They go once the last process that looks at them has done so. Call this only once for a handle.
    pub fn destroy(self) {
        // SAFETY: the server raises an error if it is not pinned.
        unsafe { pg_sys::dsm_unpin_segment(self.handle()) }
    }
}
