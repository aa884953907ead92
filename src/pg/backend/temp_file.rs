//! A temporary file that outlives transactions. It counts against `temp_file_limit`, and the server
//! removes it at exit and after a crash.

use pgrx::pg_sys::{self, BufFile};

use crate::pg::memory;

pub struct TempFile(*mut BufFile);

impl TempFile {
    pub fn create() -> Self {
        // SAFETY: a file that outlives transactions belongs to no resource owner, and its memory
        // must last too.
        unsafe {
            let _lasting = memory::Switched::to(pg_sys::TopMemoryContext);
            TempFile(pg_sys::BufFileCreateTemp(true))
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        // SAFETY: the bytes are only read.
        unsafe { pg_sys::BufFileWrite(self.0, bytes.as_ptr().cast_mut().cast(), bytes.len()) }
    }

    pub fn rewind(&mut self) {
        // SAFETY: the file is open.
        assert_eq!(
            unsafe { pg_sys::BufFileSeek(self.0, 0, 0, libc::SEEK_SET) },
            0
        );
    }

    /// Fills `buffer` with what was written.
    pub fn read(&mut self, buffer: &mut [u8]) {
        // SAFETY: the buffer has the size that is passed.
        let count =
            unsafe { pg_sys::BufFileRead(self.0, buffer.as_mut_ptr().cast(), buffer.len()) };
        assert_eq!(
            count,
            buffer.len(),
            "a temporary file is shorter than what was written to it"
        );
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        // Closing writes, and so can fail. A worker that is unwinding exits soon, which closes the
        // file.
        if !std::thread::panicking() {
            // SAFETY: the file is open, and is not used again.
            unsafe { pg_sys::BufFileClose(self.0) }
        }
    }
}
