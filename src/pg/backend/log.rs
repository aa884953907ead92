//! What background processes write to the server's log.

use std::ffi::{CStr, CString, c_int};
use std::ptr::null;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgrx::pg_sys::{self, ErrorData};
use pgrx::{PgLogLevel, PgSqlErrorCode};

use crate::error::Report;
use crate::pg::sys::raw;
use crate::pg::{report, text};

/// Writes a line at the level LOG.
pub fn info(message: String) {
    let line = Report::new(PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION, message);
    report::ereport(PgLogLevel::LOG, line.into());
}

/// Logs an error that has been dealt with, at the level ERROR and without raising it again.
pub fn error(report: &Report) {
    let encode = |part: &str| {
        let bytes = text::convert_lossily(part.replace('\0', "").as_bytes(), true);
        CString::new(bytes).expect("zero bytes were taken out")
    };
    let message = encode(&report.message);
    let [detail, hint, context] =
        [&report.detail, &report.hint, &report.context].map(|part| part.as_deref().map(encode));
    let format = c"%s".as_ptr();
    // SAFETY: the strings outlive the calls. Leaving out `errfinish` leaves out the jump, and the
    // last two calls are the ones with which the server ends an error that it has caught.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            raw::errstart(PgLogLevel::ERROR as c_int, null());
            raw::errcode(report.sqlstate.pack());
            raw::errmsg(format, message.as_ptr());
            if let Some(detail) = &detail {
                raw::errdetail(format, detail.as_ptr());
            }
            if let Some(hint) = &hint {
                raw::errhint(format, hint.as_ptr());
            }
            if let Some(context) = &context {
                raw::errcontext_msg(format, context.as_ptr());
            }
            raw::errhidestmt(true);
        });
        pg_sys::EmitErrorReport();
        pg_sys::FlushErrorState();
    }
}

static WAS_TERMINATED: AtomicBool = AtomicBool::new(false);
static PREVIOUS_HOOK: OnceLock<pg_sys::emit_log_hook_type> = OnceLock::new();

/// The server ends a worker on SIGTERM by raising FATAL, which reads like a fault although it is
/// how every worker stops. This has an ordinary line logged in its place.
pub(super) fn report_termination_calmly(kind: String) {
    // SAFETY: the hook is a static function, which calls the one that it replaces.
    unsafe {
        PREVIOUS_HOOK.get_or_init(|| pg_sys::emit_log_hook);
        pg_sys::emit_log_hook = Some(on_log);
    }
    super::process::at_exit(move || {
        if WAS_TERMINATED.load(Relaxed) {
            info(format!("{kind} stops, as it was asked to"));
        }
    });
}

unsafe extern "C-unwind" fn on_log(report: *mut ErrorData) {
    // SAFETY: the server passes the report that it is about to write, and lets a hook turn that
    // off. This frame holds nothing to drop, so the previous hook may leave by a jump.
    unsafe {
        let is_termination = (*report).elevel == PgLogLevel::FATAL as c_int
            && !(*report).message_id.is_null()
            && CStr::from_ptr((*report).message_id)
                .to_bytes()
                .starts_with(b"terminating background worker");
        if is_termination {
            (*report).output_to_server = false;
            WAS_TERMINATED.store(true, Relaxed);
        } else if let Some(Some(previous)) = PREVIOUS_HOOK.get() {
            previous(report);
        }
    }
}
