//! The ways by which the server calls into the extension.

use pgrx::PgLogLevel;

use crate::error::Result;
use crate::pg::report::{Caught, catch};
use crate::pg::transaction;

/// Runs `body`, and raises what it returns or raises, in the database's encoding and with its own
/// SQLSTATE.
///
/// # Safety
/// The server must be the direct caller of a function that does nothing but call this, since errors
/// leave by `longjmp`.
pub unsafe fn guard<T>(secret: bool, body: impl FnOnce() -> Result<T>) -> T {
    let caught = match catch(|| body().map_err(|error| Caught::encode(error.into_report()))) {
        Ok(Ok(value)) => return value,
        Ok(Err(caught)) | Err(caught) => caught.without_context(),
    };
    // SAFETY: by the caller's promise.
    unsafe { caught.emit(PgLogLevel::ERROR as u32, secret) };
    unreachable!("an error does not return")
}

/// # Safety
/// As for `guard`.
pub unsafe fn worker(main: fn(&str) -> Result<()>) {
    // SAFETY: by the caller's promise.
    unsafe {
        guard(true, || {
            let argument = super::process::begin_worker();
            catch(|| main(&argument)).unwrap_or_else(|caught| {
                transaction::abandon();
                Err(caught.into_error())
            })
        })
    }
}

/// Exports `fn(&mut Call) -> Result<Reply>` as a function that SQL can name. The server does not
/// log the statement of one marked `secret` when it fails.
#[cfg(feature = "extension")]
macro_rules! sql_functions {
    ($($symbol:ident => $body:path $(, $secret:ident)?;)+) => {$(
        const _: () = {
            #[allow(unsafe_code)]
            #[unsafe(export_name = concat!("pg_finfo_", stringify!($symbol)))]
            extern "C" fn info() -> &'static pgrx::pg_sys::Pg_finfo_record {
                &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }

            #[allow(unsafe_code)]
            #[unsafe(export_name = stringify!($symbol))]
            unsafe extern "C-unwind" fn call(call: pgrx::pg_sys::FunctionCallInfo) -> pgrx::pg_sys::Datum {
                let secret = !stringify!($($secret)?).is_empty();
                // SAFETY: only the server calls this, with a call of the function that SQL
                // declares.
                unsafe { $crate::pg::backend::entry::guard(secret, || $crate::pg::backend::function::run(call, $body)) }
            }
        };
    )+};
}

/// Exports each `fn(&str) -> Result<()>` under a name, as a background worker's main function.
///
/// It is given the worker's `bgw_extra`. SIGTERM ends the worker at its next wait or check for
/// interrupts, so it needs no signal handlers of its own. An error that it returns is logged, and
/// ends it.
///
/// ```no_run
/// pg_inflow::worker_functions! { my_extension_main => follow; }
///
/// fn follow(_argument: &str) -> pg_inflow::Result<()> {
///     pgrx::bgworkers::BackgroundWorker::connect_worker_to_spi(Some("postgres"), None);
///     Ok(())
/// }
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! worker_functions {
    ($($symbol:ident => $main:path;)+) => {$(
        const _: () = {
            #[allow(unsafe_code)]
            #[unsafe(export_name = stringify!($symbol))]
            unsafe extern "C-unwind" fn exported(_: pgrx::pg_sys::Datum) {
                let main = $main;
                // SAFETY: only the server calls this.
                unsafe { $crate::run_exported_worker(main) }
            }
        };
    )+};
}

#[cfg(feature = "extension")]
pub(crate) use sql_functions;
