//! Carries a SQLSTATE of the user's own through pgrx.
//!
//! pgrx reports a code that its enum lacks as XX000. So the true one is kept here, and an error
//! context callback puts it back when the server builds the report with that message.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::ERRCODE_INTERNAL_ERROR;
use pgrx::pg_sys::{self, ErrorContextCallback};

use super::sys::raw;
use super::{plain, report};
use crate::error::SqlState;

thread_local! {
    static UNDER_WAY: RefCell<Option<(SqlState, String)>> = const { RefCell::new(None) };
    static FRAME: Cell<ErrorContextCallback> = const {
        Cell::new(ErrorContextCallback { previous: null_mut(), callback: Some(on_report), arg: null_mut() })
    };
}

/// Call this when an error with this message is about to be handed to pgrx.
pub fn remember(sqlstate: SqlState, message: &str) {
    // An error can be sent to another thread, and this call refuses any but the main one.
    plain::GetUserId();
    UNDER_WAY.set(Some((sqlstate, message.to_owned())));
    let frame = FRAME.with(Cell::as_ptr);
    // SAFETY: the frame lasts as long as the process, and is never on the stack twice. Whoever owns
    // a frame below it takes both off at once.
    unsafe {
        let mut present = pg_sys::error_context_stack;
        while !present.is_null() && present != frame {
            present = (*present).previous;
        }
        if present.is_null() {
            (*frame).previous = pg_sys::error_context_stack;
            pg_sys::error_context_stack = frame;
        }
    }
}

/// The true SQLSTATE of an error that has come through pgrx.
pub fn restore(reported: SqlState, message: &[u8]) -> SqlState {
    let is_this_one = |(_, kept): &mut (SqlState, String)| {
        reported == ERRCODE_INTERNAL_ERROR && kept.as_bytes() == message
    };
    let kept = UNDER_WAY.try_with(|kept| kept.borrow_mut().take_if(is_this_one));
    kept.ok()
        .flatten()
        .map_or(reported, |(sqlstate, _)| sqlstate)
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_report(_argument: *mut c_void) {
    // SAFETY: `remember` puts this on the stack, where it may change the report that is being built.
    unsafe {
        report::if_raising(|error| {
            if !error.message.is_null() {
                let message = CStr::from_ptr(error.message).to_bytes();
                raw::errcode(restore(SqlState::unpack(error.sqlerrcode), message).pack());
            }
        });
    }
}
