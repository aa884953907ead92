//! Raising, catching and logging errors.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::pg_sys::{self, ErrorData};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder};

use super::sys::raw;
use super::{custom_sqlstate, memory, text};
use crate::error::{Error, Report, Result, SqlState};

impl Error {
    /// Raises this error in PostgreSQL, with its SQLSTATE, detail and hint.
    pub fn raise(self) -> ! {
        ErrorReport::from(self).report(PgLogLevel::ERROR);
        unreachable!("an error does not return")
    }
}

impl From<Error> for ErrorReport {
    fn from(error: Error) -> Self {
        let report = error.into_report();
        let code = PgSqlErrorCode::from(report.sqlstate.pack());
        // pgrx passes the bytes on as they are, so only what is valid in both encodings may go
        // through it.
        let safe = |text: String| {
            if text::convert_lossily(text.as_bytes(), true) == text.as_bytes() {
                text.replace('\0', "")
            } else {
                text.replace(
                    |character: char| !character.is_ascii() || character == '\0',
                    "?",
                )
            }
        };
        let message = safe(report.message);
        if report.sqlstate != code {
            custom_sqlstate::remember(report.sqlstate, &message);
        }
        let mut converted = ErrorReport::new(code, message, "pg_inflow");
        if let Some(detail) = report.detail {
            converted = converted.set_detail(safe(detail));
        }
        if let Some(hint) = report.hint {
            converted = converted.set_hint(safe(hint));
        }
        converted
    }
}

/// An error's parts in the database's encoding. They are converted later, when the catalog can be
/// read again.
pub struct Caught {
    sqlstate: SqlState,
    parts: [Option<Vec<u8>>; 4],
}

thread_local! {
    /// pgrx drops an error's context, its bytes outside UTF-8 and a SQLSTATE of the user's own, so
    /// we keep a copy.
    static LAST_RAISED: Cell<Option<Caught>> = const { Cell::new(None) };
}

/// Gives `read` the report that the server is building, if it is an error or worse.
///
/// # Safety
/// Only for a callback on `error_context_stack`.
pub(super) unsafe fn if_raising(read: impl FnOnce(&ErrorData)) {
    // SAFETY: the server calls such a callback while it builds a report, which CopyErrorData reads.
    // In a critical section nothing may be allocated, and an error ends the server anyway.
    unsafe {
        if pg_sys::CritSectionCount > 0 {
            return;
        }
        // FreeErrorData would leave parts of the copy behind.
        memory::scratch(|| {
            let error = &*pg_sys::CopyErrorData();
            if error.elevel >= PgLogLevel::ERROR as c_int {
                read(error);
            }
        });
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn keep_error(_argument: *mut c_void) {
    // SAFETY: `catch` puts this on the stack, and a report's parts are null or strings.
    unsafe {
        if_raising(|error| {
            let bytes = |part: *mut c_char| {
                (!part.is_null()).then(|| CStr::from_ptr(part).to_bytes().to_vec())
            };
            LAST_RAISED.set(Some(Caught {
                sqlstate: SqlState::unpack(error.sqlerrcode),
                parts: [error.message, error.detail, error.hint, error.context].map(bytes),
            }));
        });
    }
}

/// Runs `work` with `callback` hearing of each report, and stops the unwinding of what it raises.
///
/// # Safety
/// `callback` must be fit for `error_context_stack`, with this argument.
#[inline]
unsafe fn overhear<T>(
    callback: unsafe extern "C-unwind" fn(*mut c_void),
    arg: *mut c_void,
    work: impl FnOnce() -> T,
) -> std::thread::Result<T> {
    // SAFETY: the frame is taken off the stack again before it goes out of scope. The counters are
    // put back as they were, because raising an error zeroes them.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let holdoff = (
            pg_sys::InterruptHoldoffCount,
            pg_sys::QueryCancelHoldoffCount,
        );
        let mut frame = pg_sys::ErrorContextCallback {
            previous,
            callback: Some(callback),
            arg,
        };
        pg_sys::error_context_stack = &raw mut frame;
        let outcome = catch_unwind(AssertUnwindSafe(work));
        pg_sys::error_context_stack = previous;
        if outcome.is_err() {
            (
                pg_sys::InterruptHoldoffCount,
                pg_sys::QueryCancelHoldoffCount,
            ) = holdoff;
        }
        outcome
    }
}

/// Runs `work`, and catches what it raises, Rust's panics included.
///
/// After a raised error the caller must roll back before it uses the server again, and only then
/// call `into_error`.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Caught> {
    // SAFETY: the callback takes no argument.
    unsafe { overhear(keep_error, null_mut(), work) }.map_err(|payload| {
        let payload = AssertUnwindSafe(payload);
        PgTryBuilder::new(move || resume_unwind({ payload }.0))
            .catch_others(Caught::from)
            .execute()
    })
}

/// Runs `work`, and gives `None` if the server raises `code` in it. The same code from a function
/// or statement that it has called, which shows in the error's context, is raised like any other.
///
/// # Safety
/// Nothing is rolled back, so the server must hold nothing where it raises that code.
#[inline]
pub unsafe fn unless_refused<T>(code: PgSqlErrorCode, work: impl FnOnce() -> T) -> Option<T> {
    type Raised = Cell<Option<c_int>>;
    #[pgrx::pg_guard]
    unsafe extern "C-unwind" fn note(raised: *mut c_void) {
        // SAFETY: this is on the stack only while its argument lives.
        unsafe {
            let raised = &*raised.cast::<Raised>();
            if_raising(|error| raised.set(error.context.is_null().then_some(error.sqlerrcode)));
        }
    }
    let raised = Raised::new(None);
    // SAFETY: the argument is the one that the callback expects, and the caller vouches for the
    // rest.
    unsafe {
        match overhear(note, (&raw const raised).cast_mut().cast(), work) {
            Ok(value) => Some(value),
            Err(_) if raised.get() == Some(code as c_int) => {
                pg_sys::FlushErrorState();
                None
            }
            Err(payload) => resume_unwind(payload),
        }
    }
}

impl From<CaughtError> for Caught {
    fn from(caught: CaughtError) -> Self {
        let (from_server, report) = match caught {
            CaughtError::PostgresError(report) => (true, report),
            CaughtError::ErrorReport(report)
            | CaughtError::RustPanic {
                ereport: report, ..
            } => (false, report),
        };
        let is_this_one = |kept: &Caught| {
            from_server
                && kept.parts[0]
                    .as_deref()
                    .is_some_and(|m| String::from_utf8_lossy(m) == report.message())
        };
        LAST_RAISED
            .take()
            .filter(is_this_one)
            .unwrap_or_else(|| Caught {
                sqlstate: custom_sqlstate::restore(
                    report.sql_error_code().into(),
                    report.message().as_bytes(),
                ),
                parts: [Some(report.message()), report.detail(), report.hint(), None]
                    .map(|part| part.map(Vec::from)),
            })
    }
}

impl Caught {
    pub fn into_error(self) -> Error {
        let decode = |part: Vec<u8>| {
            String::from_utf8_lossy(&text::convert_lossily(&part, false)).into_owned()
        };
        let [message, detail, hint, context] = self.parts.map(|part| part.map(decode));
        Report {
            sqlstate: self.sqlstate,
            message: message.unwrap_or_default(),
            detail,
            hint,
            context,
        }
        .into()
    }
}

impl Caught {
    pub fn encode(report: Report) -> Self {
        let parts = [
            Some(report.message),
            report.detail,
            report.hint,
            report.context,
        ];
        let encode = |part: String| text::convert_lossily(part.as_bytes(), true);
        Caught {
            sqlstate: report.sqlstate,
            parts: parts.map(|part| part.map(encode)),
        }
    }

    pub fn without_context(mut self) -> Self {
        self.parts[3] = None;
        self
    }

    /// Reports at `level`. A secret report is logged without the statement and context, which may
    /// hold a password.
    ///
    /// # Safety
    /// From `ERROR` up this leaves by `longjmp`: no Rust frame that needs dropping may lie between
    /// it and the server.
    pub unsafe fn emit(self, level: u32, secret: bool) {
        // SAFETY: the parts are copied into the server's memory, so nothing here needs dropping at
        // errfinish.
        unsafe {
            let code = self.sqlstate.pack();
            let copy = |part: Vec<u8>| pg_sys::pnstrdup(part.as_ptr().cast(), part.len());
            let [message, detail, hint, context] = self.parts.map(|part| part.map(copy));
            if !raw::errstart(level as c_int, null()) {
                return;
            }
            raw::errcode(code);
            let format = c"%s".as_ptr();
            message.map(|text| raw::errmsg(format, text));
            detail.map(|text| raw::errdetail(format, text));
            hint.map(|text| raw::errhint(format, text));
            context.map(|text| raw::errcontext_msg(format, text));
            raw::errhidestmt(secret);
            raw::errhidecontext(secret);
            raw::errfinish(c"pg_inflow".as_ptr(), 0, null());
        }
    }
}

/// Reports something that is no error.
pub fn ereport(level: PgLogLevel, error: Error) {
    assert!(level < PgLogLevel::ERROR);
    let report = Caught::encode(error.into_report());
    // SAFETY: below ERROR it returns, but for a pending cancel, which the boundary turns into
    // unwinding.
    memory::scratch(|| unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| report.emit(level as u32, true))
    });
}
