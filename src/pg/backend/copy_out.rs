//! Commands whose `COPY … TO STDOUT` is read without ever waiting. The server's library would wait
//! for the first row, which may be long in coming.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use super::cancel::Unanswered;
use super::connection::{Connection, libpq, libpq_message};
use crate::error::{Error, Result, failure};
use crate::pg::{memory, text};

type Ask = unsafe extern "C" fn(*mut c_void) -> c_int;
type Free = unsafe extern "C" fn(*mut c_void);

/// Values of libpq's `ExecStatusType`.
const COMMAND_OK: c_int = 1;
const TUPLES_OK: c_int = 2;
const COPY_OUT: c_int = 3;

/// libpq's functions. Looking one up takes far longer than calling it.
struct Library {
    send_query: unsafe extern "C" fn(*mut c_void, *const c_char) -> c_int,
    get_copy_data: unsafe extern "C" fn(*mut c_void, *mut *mut c_char, c_int) -> c_int,
    get_result: unsafe extern "C" fn(*mut c_void) -> *mut c_void,
    error_message: unsafe extern "C" fn(*mut c_void) -> *const c_char,
    result_status: Ask,
    consume_input: Ask,
    is_busy: Ask,
    socket: Ask,
    clear: Free,
    free_memory: Free,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// See [`CopyOut::message`].
    Message,
    NothingYet,
    EndOfCopy,
    /// The connection can take the next command.
    EndOfCommand,
}

pub struct CopyOut {
    /// It comes before the connection, so that it is dropped first.
    unanswered: Option<Unanswered>,
    connection: Connection,
    library: Library,
    is_copying: bool,
    /// Null, or this many bytes from libpq's allocator.
    message: (*mut c_char, c_int),
}

impl CopyOut {
    pub fn new(connection: Connection) -> Self {
        // SAFETY: the types are libpq's.
        let library = unsafe {
            Library {
                send_query: libpq(c"PQsendQuery"),
                get_copy_data: libpq(c"PQgetCopyData"),
                get_result: libpq(c"PQgetResult"),
                error_message: libpq(c"PQerrorMessage"),
                result_status: libpq(c"PQresultStatus"),
                consume_input: libpq(c"PQconsumeInput"),
                is_busy: libpq(c"PQisBusy"),
                socket: libpq(c"PQsocket"),
                clear: libpq(c"PQclear"),
                free_memory: libpq(c"PQfreemem"),
            }
        };
        CopyOut {
            unanswered: None,
            connection,
            library,
            is_copying: false,
            message: (null_mut(), 0),
        }
    }

    /// `command` is one or more statements, each a `COPY` or a query whose rows are not wanted.
    pub fn send(&mut self, command: &str) -> Result<()> {
        let (command, connection) = (text::to_server_c(command)?, self.connection.inner());
        // SAFETY: the connection is live, and libpq refuses a command while one is under way.
        unsafe {
            if (self.library.send_query)(connection, command.as_ptr()) == 0 {
                return Err(self.error());
            }
            self.unanswered = Some(Unanswered::on(connection));
        }
        Ok(())
    }

    #[inline]
    pub fn poll(&mut self) -> Result<Arrival> {
        let arrival = self.take_arrived()?;
        if arrival != Arrival::NothingYet {
            return Ok(arrival);
        }
        // SAFETY: the connection is live.
        if unsafe { (self.library.consume_input)(self.connection.inner()) } == 0 {
            return Err(self.error());
        }
        self.take_arrived()
    }

    /// What `poll` last announced.
    #[inline]
    pub fn message(&self) -> &[u8] {
        // SAFETY: the bytes last until the next poll, which the borrow of `self` rules out.
        unsafe { memory::slice(self.message.0.cast(), self.message.1) }
    }

    pub fn socket(&self) -> Option<c_int> {
        // SAFETY: the connection is live.
        Some(unsafe { (self.library.socket)(self.connection.inner()) }).filter(|&it| it >= 0)
    }

    #[inline]
    fn free_message(&mut self) {
        let (bytes, _) = std::mem::replace(&mut self.message, (null_mut(), 0));
        // SAFETY: they are libpq's or null, and no longer referred to.
        unsafe { (self.library.free_memory)(bytes.cast()) }
    }

    #[inline]
    fn take_arrived(&mut self) -> Result<Arrival> {
        self.free_message();
        let connection = self.connection.inner();
        // SAFETY: the connection is live. A result is asked for only when that does not wait, and is
        // cleared once.
        unsafe {
            loop {
                if self.is_copying {
                    match (self.library.get_copy_data)(connection, &mut self.message.0, 1) {
                        0 => return Ok(Arrival::NothingYet),
                        -1 => self.is_copying = false,
                        ..-1 => return Err(self.error()),
                        length => {
                            self.message.1 = length;
                            return Ok(Arrival::Message);
                        }
                    }
                }
                if (self.library.is_busy)(connection) != 0 {
                    return Ok(Arrival::NothingYet);
                }
                let result = (self.library.get_result)(connection);
                if result.is_null() {
                    if let Some(command) = self.unanswered.take() {
                        command.answered();
                    }
                    return Ok(Arrival::EndOfCommand);
                }
                let status = (self.library.result_status)(result);
                (self.library.clear)(result);
                match status {
                    COPY_OUT => self.is_copying = true,
                    COMMAND_OK => return Ok(Arrival::EndOfCopy),
                    TUPLES_OK => {}
                    _ => return Err(self.error()),
                }
            }
        }
    }

    /// After any error the connection is of no more use.
    #[cold]
    fn error(&self) -> Error {
        // SAFETY: the connection is live, and its message is a string.
        let reason =
            unsafe { libpq_message((self.library.error_message)(self.connection.inner())) };
        failure!(
            ERRCODE_CONNECTION_FAILURE,
            "The provider's log may say more.",
            "{}",
            reason.trim_end()
        )
    }
}

impl Drop for CopyOut {
    fn drop(&mut self) {
        self.free_message();
    }
}
