//! Numbered temporary files that outlive transactions, in a `FileSet`. They go where
//! `temp_tablespaces` says, and the server removes what a crash leaves of them.

use std::cell::{Cell, RefCell};
use std::ffi::CString;

use pgrx::pg_sys;

use super::{process, server};
use crate::error::{Result, failure};
use crate::pg::compat::{self, FileSet};
use crate::pg::{memory, transaction};

thread_local! {
    /// A process that is told to exit drops nothing, so a hook removes these.
    static LIVE_SETS: RefCell<Vec<*mut FileSet>> = RefCell::default();
    static HAS_EXIT_HOOK: Cell<bool> = const { Cell::new(false) };
    /// The server counts only open files against `temp_file_limit`, and ours are closed.
    static BYTES_IN_FILES: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct TempFiles {
    /// Made with the first file.
    set: Option<*mut FileSet>,
    lengths: Vec<usize>,
}

fn file_name(number: usize) -> CString {
    CString::new(number.to_string()).expect("digits are no zero bytes")
}

fn create_set() -> *mut FileSet {
    if !HAS_EXIT_HOOK.replace(true) {
        process::at_exit(|| LIVE_SETS.take().into_iter().for_each(delete_set));
    }
    // SAFETY: the caller has a transaction, in which tablespaces are looked up. The set is used in
    // later ones, so it goes in memory that lasts.
    let set = unsafe {
        let _lasting = memory::Switched::to(pg_sys::TopMemoryContext);
        compat::create_file_set()
    };
    LIVE_SETS.with_borrow_mut(|sets| sets.push(set));
    set
}

fn delete_set(set: *mut FileSet) {
    // SAFETY: the set has just left `LIVE_SETS`, so this happens once. It raises no error: a file
    // that cannot be removed is only logged.
    unsafe {
        compat::delete_file_set(set);
        pg_sys::pfree(set.cast());
    }
}

impl TempFiles {
    pub fn count(&self) -> usize {
        self.lengths.len()
    }

    fn bytes(&self) -> usize {
        self.lengths.iter().sum()
    }

    /// Writes the next file.
    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        let total = BYTES_IN_FILES.get() + bytes.len();
        let limit = server::setting(c"temp_file_limit").and_then(|text| text.parse::<usize>().ok());
        if let Some(kilobytes) = limit.filter(|kilobytes| total > kilobytes << 10) {
            return Err(failure!(
                ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
                "Raise temp_file_limit.",
                "temporary file size exceeds temp_file_limit ({kilobytes}kB)"
            ));
        }
        transaction::ensure(|| {
            let set = *self.set.get_or_insert_with(create_set);
            // SAFETY: the set is live, and the bytes are only read. After an error, the rollback
            // closes the file.
            unsafe {
                let file = compat::create_file_in_set(set, file_name(self.count()).as_ptr());
                pg_sys::BufFileWrite(file, bytes.as_ptr().cast_mut().cast(), bytes.len());
                pg_sys::BufFileClose(file);
            }
            Ok(())
        })?;
        self.lengths.push(bytes.len());
        BYTES_IN_FILES.set(total);
        Ok(())
    }

    /// Makes `buffer` hold the file with this number, from 0.
    pub fn read(&self, number: usize, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(self.lengths[number], 0);
        let set = self.set.expect("a file has been added");
        // SAFETY: the set is live, and the buffer has the size that is passed.
        let count = transaction::ensure(|| unsafe {
            let file = compat::open_file_in_set(set, file_name(number).as_ptr());
            let count = pg_sys::BufFileRead(file, buffer.as_mut_ptr().cast(), buffer.len());
            pg_sys::BufFileClose(file);
            Ok(count)
        })?;
        assert_eq!(count, buffer.len(), "a temporary file has been cut short");
        Ok(())
    }
}

impl Drop for TempFiles {
    fn drop(&mut self) {
        let Some(set) = self.set else { return };
        BYTES_IN_FILES.set(BYTES_IN_FILES.get() - self.bytes());
        LIVE_SETS.with_borrow_mut(|sets| sets.retain(|&live| live != set));
        delete_set(set);
    }
}
