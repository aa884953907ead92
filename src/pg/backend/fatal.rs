//! Hearing of the error that ends a worker. A FATAL one cannot be caught.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use pgrx::{PgLogLevel, pg_sys};

use super::process;
use crate::error::{Report, Result, SqlState};
use crate::pg::report::{catch, if_raising};
use crate::pg::transaction;

thread_local! {
    static CAUSE: Cell<Option<Report>> = const { Cell::new(None) };
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn keep_fatal(_argument: *mut c_void) {
    // SAFETY: `run_worker` puts this on the stack, and a report's parts are null or strings. They
    // are not converted, because the process may have no database yet.
    unsafe {
        if_raising(|error| {
            if error.elevel < PgLogLevel::FATAL as c_int {
                return;
            }
            let text = |part: *mut c_char| {
                (!part.is_null()).then(|| CStr::from_ptr(part).to_string_lossy().into_owned())
            };
            let message = text(error.message).unwrap_or_default();
            CAUSE.set(Some(Report {
                hint: text(error.hint),
                ..Report::new(SqlState::unpack(error.sqlerrcode), message)
            }));
        });
    }
}

/// Runs all of a worker's work. If that fails in any way short of a crash, `on_failure` is called
/// as the process exits, when it can use shared memory and nothing else.
pub fn run_worker(
    work: impl FnOnce() -> Result<()>,
    on_failure: impl FnOnce(Report) + 'static,
) -> Result<()> {
    process::at_exit(|| CAUSE.take().map_or((), on_failure));
    // SAFETY: `catch` lets nothing unwind, so the frame is off the stack before it goes out of
    // scope.
    let outcome = unsafe {
        let previous = pg_sys::error_context_stack;
        let mut frame = pg_sys::ErrorContextCallback {
            previous,
            callback: Some(keep_fatal),
            arg: null_mut(),
        };
        pg_sys::error_context_stack = &raw mut frame;
        let outcome = catch(work);
        pg_sys::error_context_stack = previous;
        outcome
    };
    let outcome = outcome.unwrap_or_else(|caught| {
        transaction::abandon();
        Err(caught.into_error())
    });
    outcome.map_err(|error| {
        let report = error.into_report();
        CAUSE.set(Some(report.clone()));
        report.into()
    })
}
