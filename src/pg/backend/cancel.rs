//! Cancelling, on the provider, a command that we no longer wait for.
//!
//! A walsender that waits does not notice that we have gone. It would keep its slot, and finish the
//! command at some later time that nobody expects.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::Duration;

use super::connection::libpq;
use super::process;

/// A provider that can be reached takes a request in a few round trips.
const PATIENCE: Duration = Duration::from_secs(2);

type SendCancel = unsafe extern "C" fn(*mut c_void, *mut c_char, c_int) -> c_int;
type FreeCancel = unsafe extern "C" fn(*mut c_void);

/// libpq's `PGcancel`, with its functions, since none can be looked up while the process exits.
struct Request {
    raw: *mut c_void,
    send: SendCancel,
    free: FreeCancel,
}

// SAFETY: libpq makes a `PGcancel` to be used from any thread, and it outlives its connection.
unsafe impl Send for Request {}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: it is ours, and null is allowed.
        unsafe { (self.free)(self.raw) }
    }
}

impl Request {
    /// `PQcancel` has no timeout and heeds no signal, so it would hang with the provider. It gets a
    /// thread that runs nothing of the server's and can be left behind.
    fn send(self) {
        let (done, outcome) = mpsc::channel::<()>();
        let work = move || {
            let (request, _done, mut reason) = (self, done, [0; 256]);
            // SAFETY: the buffer has the size that is passed.
            unsafe { (request.send)(request.raw, reason.as_mut_ptr(), reason.len() as c_int) };
        };
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is filled before it is read. The thread inherits the full mask, so the
        // server's signal handlers never run in it.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let _ = std::thread::Builder::new().spawn(work);
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        }
        let _ = outcome.recv_timeout(PATIENCE);
    }
}

thread_local! {
    static UNANSWERED: Cell<Option<Request>> = const { Cell::new(None) };
    static IS_HOOKED: Cell<bool> = const { Cell::new(false) };
}

fn cancel_unanswered() {
    if let Some(request) = UNANSWERED.take() {
        request.send();
    }
}

/// Runs `command`, and cancels it on the provider if it fails here or the process exits meanwhile.
///
/// # Safety
/// `connection` must be a live `PGconn`.
pub(super) unsafe fn unless_answered<T, E>(
    connection: *mut c_void,
    command: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    type GetCancel = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    if !IS_HOOKED.replace(true) {
        process::at_exit(cancel_unanswered);
    }
    // SAFETY: the types are libpq's, and the caller vouches for the connection.
    UNANSWERED.set(Some(unsafe {
        Request {
            send: libpq(c"PQcancel"),
            free: libpq(c"PQfreeCancel"),
            raw: libpq::<GetCancel>(c"PQgetCancel")(connection),
        }
    }));
    let outcome = command();
    if outcome.is_err() {
        cancel_unanswered();
    }
    UNANSWERED.set(None);
    outcome
}
