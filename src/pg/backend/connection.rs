//! A logical replication connection, through the server's `libpqwalreceiver`.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, WalRcvExecStatus, WalReceiverConn, WalReceiverFunctionsType};

use super::cancel::Unanswered;
use super::conninfo::{check_connection_string, password_required};
use super::server;
use crate::error::{Error, Report, Result, SqlState, failure};
use crate::pg::report::catch;
use crate::pg::{compat, memory, sys, text, transaction};

const FILLED_IN: &str = "the library fills in every function";

pub struct Connection {
    raw: *mut WalReceiverConn,
    library: &'static WalReceiverFunctionsType,
    socket: Option<c_int>,
    /// libpq holds a pointer to this for as long as it is connected.
    notices: Notices,
    /// What messages call the other end.
    pub peer: &'static str,
}

/// The warnings that the provider has sent, as libpq words them.
pub type Notices = Rc<RefCell<Vec<String>>>;

pub enum Received<'a> {
    Message(&'a [u8]),
    NothingYet,
    End,
}

fn library() -> &'static WalReceiverFunctionsType {
    // SAFETY: loading the library sets the pointer to a static table.
    unsafe {
        if pg_sys::WalReceiverFunctions.is_null() {
            pg_sys::load_file(c"libpqwalreceiver".as_ptr(), false);
        }
        pg_sys::WalReceiverFunctions
            .as_ref()
            .expect("libpqwalreceiver did not initialize")
    }
}

/// One of libpq's functions, which the library has brought in.
///
/// # Safety
/// `F` must be that function's type.
pub(super) unsafe fn libpq<F>(name: &CStr) -> F {
    // SAFETY: by the caller's promise; a missing function raises an error.
    unsafe {
        let function = pg_sys::load_external_function(
            c"libpqwalreceiver".as_ptr(),
            name.as_ptr(),
            true,
            null_mut(),
        );
        std::mem::transmute_copy(&function)
    }
}

static TIMED_OUT: AtomicBool = AtomicBool::new(false);

extern "C" fn on_timeout() {
    TIMED_OUT.store(true, Ordering::Relaxed);
    // SAFETY: these flags are made for signal handlers to set.
    unsafe { (pg_sys::QueryCancelPending, pg_sys::InterruptPending) = (1, 1) };
}

/// The library waits for ever, but heeds a cancel. `call` must hold no resource of the server while
/// it waits.
fn within<T>(limit: Option<Duration>, call: impl FnOnce() -> T) -> Result<T> {
    thread_local! {
        static TIMER: Cell<Option<c_int>> = const { Cell::new(None) };
    }
    /// Any id past the server's own asks for a free one.
    const FREE_ID: c_int = 1000;
    // SAFETY: the timer is registered once, and stopped before the cancel that it may have left is
    // taken back.
    unsafe {
        let timer = TIMER
            .get()
            .unwrap_or_else(|| sys::RegisterTimeout(FREE_ID, on_timeout));
        TIMER.set(Some(timer));
        if let Some(limit) = limit {
            sys::enable_timeout_after(
                timer,
                limit.as_millis().clamp(1, c_int::MAX as u128) as c_int,
            );
        }
        server::release_catalog_snapshot();
        let outcome = catch(call);
        sys::disable_timeout(timer, false);
        let timed_out = TIMED_OUT.swap(false, Ordering::Relaxed);
        if timed_out {
            pg_sys::QueryCancelPending = 0;
        }
        outcome.map_err(|caught| {
            if timed_out {
                silent(limit.unwrap_or_default())
            } else {
                caught.into_error()
            }
        })
    }
}

pub fn silent(limit: Duration) -> Error {
    let hint = "Check the network and the provider. The limit follows wal_receiver_timeout.";
    failure!(
        ERRCODE_CONNECTION_FAILURE,
        hint,
        "the provider has not answered for {limit:?}"
    )
}

/// libpq's messages are in no known encoding.
pub(super) unsafe fn libpq_message(message: *const c_char) -> String {
    // SAFETY: the caller passes null or a string.
    let bytes = unsafe {
        message.as_ref().map_or(&b"unknown error"[..], |_| {
            CStr::from_ptr(message).to_bytes()
        })
    };
    String::from_utf8_lossy(&text::convert_lossily(bytes, false)).into_owned()
}

/// The library needs a transaction, but no snapshot. One would hold back VACUUM for as long as the
/// provider takes, and a slot that is made in this same cluster can take very long.
fn in_transaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    if transaction::is_active() {
        work()
    } else {
        transaction::run(work, None)
    }
}

impl Connection {
    pub fn open(
        conninfo: &str,
        name: &str,
        needs_password: bool,
        limit: Option<Duration>,
    ) -> Result<Self> {
        in_transaction(|| Self::connect(conninfo, name, needs_password, limit))
    }

    fn connect(
        conninfo: &str,
        name: &str,
        needs_password: bool,
        limit: Option<Duration>,
    ) -> Result<Self> {
        check_connection_string(conninfo, needs_password)?;
        let (conninfo, name, library) = (
            text::to_server_c(conninfo)?,
            text::to_server_c(name)?,
            library(),
        );
        let mut error = null_mut();
        // SAFETY: the strings outlive the call, and the connection's memory must outlive any
        // transaction.
        let raw = within(limit, || unsafe {
            let _lasting = memory::Switched::to(pg_sys::TopMemoryContext);
            compat::connect(
                library,
                conninfo.as_ptr(),
                needs_password,
                name.as_ptr(),
                &mut error,
            )
        });
        let raw = raw.map_err(|error| {
            if error.sqlstate() == "2F003" {
                password_required()
            } else {
                error
            }
        })?;
        if raw.is_null() {
            let hint = "Check the connection string and its password, that the role has REPLICATION, and pg_hba.conf on the provider.";
            // SAFETY: the library set the message.
            let reason = unsafe { libpq_message(error) };
            return Err(failure!(
                ERRCODE_CONNECTION_FAILURE,
                hint,
                "could not connect to the provider: {reason}"
            ));
        }
        let connection = Connection {
            raw,
            library,
            socket: None,
            notices: Notices::default(),
            peer: "the provider",
        };
        // SAFETY: the function is of that type.
        let unchecked = needs_password
            && compat::MAJOR < 16
            && unsafe { connection.ask(c"PQconnectionUsedPassword") } == 0;
        if unchecked {
            Err(password_required())
        } else {
            Ok(connection)
        }
    }

    /// libpq's `PGconn`.
    pub(super) fn inner(&self) -> *mut c_void {
        // SAFETY: in every supported version, the library's struct starts with that pointer.
        unsafe { *self.raw.cast() }
    }

    /// # Safety
    /// `function` must be one of libpq's that takes a connection and gives an `int`.
    unsafe fn ask(&self, function: &CStr) -> c_int {
        // SAFETY: by the caller's promise.
        unsafe { libpq::<unsafe extern "C" fn(*mut c_void) -> c_int>(function)(self.inner()) }
    }

    /// From here on, the provider's errors and warnings name their SQLSTATE, their context and their C
    /// function, and the warnings are kept for the caller to take.
    pub fn listen_closely(&mut self) -> Notices {
        type Processor = unsafe extern "C" fn(*mut c_void, *const c_char);
        type SetProcessor = unsafe extern "C" fn(*mut c_void, Processor, *mut c_void) -> usize;
        type SetLevel = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;
        const PQERRORS_VERBOSE: c_int = 2;
        const PQSHOW_CONTEXT_ALWAYS: c_int = 2;
        unsafe extern "C" fn keep(notices: *mut c_void, message: *const c_char) {
            // SAFETY: libpq passes a string, and the pointer that it was given.
            let (notices, message) = unsafe {
                (
                    &*notices.cast::<RefCell<Vec<String>>>(),
                    CStr::from_ptr(message),
                )
            };
            notices
                .borrow_mut()
                .push(message.to_string_lossy().into_owned());
        }
        // SAFETY: the types are libpq's, and `self.notices` is dropped after the disconnection.
        unsafe {
            let notices = Rc::as_ptr(&self.notices).cast_mut().cast();
            libpq::<SetLevel>(c"PQsetErrorVerbosity")(self.inner(), PQERRORS_VERBOSE);
            libpq::<SetLevel>(c"PQsetErrorContextVisibility")(self.inner(), PQSHOW_CONTEXT_ALWAYS);
            libpq::<SetProcessor>(c"PQsetNoticeProcessor")(self.inner(), keep, notices);
        }
        self.notices.clone()
    }

    /// Runs a command that gives `width` columns of text, or none. After `COPY` or
    /// `START_REPLICATION`, `receive`.
    pub fn run(
        &mut self,
        command: &str,
        width: usize,
        limit: Option<Duration>,
    ) -> Result<Vec<Vec<Option<Vec<u8>>>>> {
        let (exec, types) = (
            self.library.walrcv_exec.expect(FILLED_IN),
            vec![pg_sys::TEXTOID; width],
        );
        in_transaction(|| {
            // SAFETY: there is a transaction, which the library needs for rows. They are copied
            // before their memory goes.
            memory::scratch(|| unsafe {
                let command = text::to_server_c(command)?;
                let send = || exec(self.raw, command.as_ptr(), width as c_int, types.as_ptr());
                let unanswered = Unanswered::on(self.inner());
                let result = &*within(limit, || guarded(send))?;
                unanswered.answered();
                if result.status == WalRcvExecStatus::WALRCV_ERROR {
                    let lost = pgrx::PgSqlErrorCode::ERRCODE_CONNECTION_FAILURE.into();
                    let sqlstate = if result.sqlstate == 0 {
                        lost
                    } else {
                        SqlState::unpack(result.sqlstate)
                    };
                    let report = Report::new(
                        sqlstate,
                        format!("{} said: {}", self.peer, libpq_message(result.err)),
                    );
                    return Err(report
                        .hint(format!("The log of {} may say more.", self.peer))
                        .into());
                }
                let mut rows = Vec::new();
                if !result.tuplestore.is_null() {
                    let slot = pg_sys::MakeSingleTupleTableSlot(
                        result.tupledesc,
                        &pg_sys::TTSOpsMinimalTuple,
                    );
                    while pg_sys::tuplestore_gettupleslot(result.tuplestore, true, false, slot) {
                        pg_sys::slot_getallattrs(slot);
                        let value = |at| {
                            crate::pg::modify::value_of(slot, at)
                                .map(|datum| memory::varlena_bytes(datum).to_vec())
                        };
                        rows.push((0..width).map(value).collect());
                    }
                    pg_sys::ExecDropSingleTupleTableSlot(slot);
                    pg_sys::tuplestore_end(result.tuplestore);
                }
                Ok(rows)
            })
        })
    }

    /// Never waits for data. It raises an error if the connection is lost.
    #[inline]
    pub fn receive(&mut self) -> Received<'_> {
        let (receive, mut buffer, mut socket) = (
            self.library.walrcv_receive.expect(FILLED_IN),
            null_mut(),
            -1,
        );
        // SAFETY: the buffer lasts until the next call, which the borrow of `self` rules out.
        unsafe {
            match guarded(|| receive(self.raw, &mut buffer, &mut socket)) {
                0 => {
                    self.socket = Some(socket).filter(|&socket| socket >= 0);
                    Received::NothingYet
                }
                ..0 => Received::End,
                length => Received::Message(memory::slice(buffer.cast(), length)),
            }
        }
    }

    /// Like [`Self::receive`], but it returns the error, which costs more for each call.
    pub fn try_receive(&mut self) -> Result<Received<'_>> {
        // The library holds nothing of the server's where it raises one.
        catch(|| self.receive()).map_err(|caught| caught.into_error())
    }

    /// What to wait on, once `receive` has found nothing.
    pub fn socket(&self) -> Option<c_int> {
        self.socket
    }

    /// It raises an error if the connection is lost.
    pub fn send(&mut self, message: &[u8]) {
        let send = self.library.walrcv_send.expect(FILLED_IN);
        // SAFETY: the message is only read.
        unsafe { guarded(|| send(self.raw, message.as_ptr().cast(), message.len() as c_int)) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let disconnect = self.library.walrcv_disconnect.expect(FILLED_IN);
        // SAFETY: this only closes the socket and frees memory, and raises no error, so it is fit
        // for unwinding too.
        unsafe { disconnect(self.raw) }
    }
}
