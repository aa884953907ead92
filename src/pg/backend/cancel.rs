//! Cancelling, on the provider, a command that we no longer wait for.
//!
//! A walsender that waits does not notice that we have gone. It would keep its slot, and finish the
//! command at some later time that nobody expects.

use std::cell::{Cell, RefCell};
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
    /// By connection, since each has at most one command under way.
    static UNANSWERED: RefCell<Vec<(*mut c_void, Request)>> = const { RefCell::new(Vec::new()) };
    static IS_HOOKED: Cell<bool> = const { Cell::new(false) };
}

fn cancel_all() {
    for (_, request) in UNANSWERED.take() {
        request.send();
    }
}

/// A command that is under way. It is cancelled if this is dropped, or the process exits, before
/// the answer.
pub(super) struct Unanswered(*mut c_void);

impl Unanswered {
    /// # Safety
    /// `connection` must be a live `PGconn`.
    pub(super) unsafe fn on(connection: *mut c_void) -> Self {
        type GetCancel = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
        if !IS_HOOKED.replace(true) {
            process::at_exit(cancel_all);
        }
        // SAFETY: the types are libpq's, and the caller vouches for the connection.
        let request = unsafe {
            Request {
                send: libpq(c"PQcancel"),
                free: libpq(c"PQfreeCancel"),
                raw: libpq::<GetCancel>(c"PQgetCancel")(connection),
            }
        };
        UNANSWERED.with_borrow_mut(|all| all.push((connection, request)));
        Unanswered(connection)
    }

    fn take_request(&self) -> Option<Request> {
        UNANSWERED.with_borrow_mut(|all| {
            let place = all
                .iter()
                .position(|(connection, _)| *connection == self.0)?;
            Some(all.swap_remove(place).1)
        })
    }

    pub(super) fn answered(self) {
        self.take_request();
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some(request) = self.take_request() {
            request.send();
        }
    }
}
