//! Background workers: starting them, their signals, and waiting.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;
use std::time::Duration;

use pgrx::pg_sys::{self, BackendState, BackgroundWorker, BgwHandleStatus, Datum, GucContext, Oid};

use crate::error::Result;
use crate::pg::sys::raw;
use crate::pg::{compat, memory, plain, text};

pub type Pid = i32;

pub fn own_pid() -> Pid {
    plain::MyProcPid()
}

/// What a worker is started with.
pub struct Launch<'a> {
    /// Its `backend_type` in `pg_stat_activity`.
    pub kind: &'a str,
    pub function: &'a str,
    pub argument: &'a str,
}

impl Launch<'_> {
    fn describe(&self) -> BackgroundWorker {
        fn fill(field: &mut [c_char], text: &str) {
            assert!(
                text.len() < field.len(),
                "\"{text}\" does not fit a worker's description"
            );
            field
                .iter_mut()
                .zip(text.bytes())
                .for_each(|(place, byte)| *place = byte as c_char);
        }
        let mut worker = BackgroundWorker {
            bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS
                | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION) as c_int,
            bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
            bgw_restart_time: pg_sys::BGW_NEVER_RESTART,
            ..BackgroundWorker::default()
        };
        fill(&mut worker.bgw_name, self.kind);
        fill(&mut worker.bgw_type, self.kind);
        fill(&mut worker.bgw_library_name, "pg_inflow");
        fill(&mut worker.bgw_function_name, self.function);
        fill(&mut worker.bgw_extra, self.argument);
        worker
    }

    /// Has the postmaster keep such a worker running. Only while the library is preloaded.
    ///
    /// It does nothing in a server that `pg_upgrade` has started. That has noted the next
    /// transaction id already, so rows that were written now would seem to come from the future.
    pub fn keep_running(&self) {
        // SAFETY: the postmaster sets this from its command line, before it loads libraries.
        if unsafe { pg_sys::IsBinaryUpgrade } {
            return;
        }
        let mut worker = BackgroundWorker {
            bgw_restart_time: 1,
            ..self.describe()
        };
        // SAFETY: the server copies the description.
        unsafe { pg_sys::RegisterBackgroundWorker(&mut worker) }
    }

    /// `None` if `max_worker_processes` has no room. This process is woken when the worker starts
    /// and when it exits.
    pub fn start(&self) -> Option<Child> {
        let mut worker = BackgroundWorker {
            bgw_notify_pid: own_pid(),
            ..self.describe()
        };
        let mut handle = std::ptr::null_mut();
        // SAFETY: the server copies the description, and the handle must outlive any transaction.
        unsafe {
            let _lasting = memory::Switched::to(pg_sys::TopMemoryContext);
            pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle).then(|| Child(handle))
        }
    }
}

pub struct Child(*mut pg_sys::BackgroundWorkerHandle);

impl Child {
    pub fn has_exited(&self) -> bool {
        // SAFETY: the handle is live until it is dropped.
        unsafe { pg_sys::GetBackgroundWorkerPid(self.0, &mut 0) == BgwHandleStatus::BGWH_STOPPED }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and freeing it leaves the worker running.
        unsafe { pg_sys::pfree(self.0.cast()) }
    }
}

/// Sets up a worker's signals, and returns its argument. With the server's own handler for SIGTERM,
/// a worker can be stopped while it waits for a lock.
pub(super) fn begin_worker() -> String {
    // SAFETY: this runs first in a worker, whose description ends its argument with a zero.
    unsafe {
        compat::handle_signal(pg_sys::SIGTERM, raw::die);
        compat::handle_signal(pg_sys::SIGHUP, raw::SignalHandlerForConfigReload);
        let kind = CStr::from_ptr((*pg_sys::MyBgworkerEntry).bgw_type.as_ptr());
        super::log::report_termination_calmly(kind.to_string_lossy().into_owned());
        pg_sys::BackgroundWorkerUnblockSignals();
        CStr::from_ptr((*pg_sys::MyBgworkerEntry).bgw_extra.as_ptr())
            .to_string_lossy()
            .into_owned()
    }
}

/// With no database, only the shared catalogs can be read. With no role, the worker is the
/// bootstrap superuser.
pub fn connect(database: Option<Oid>, role: Option<Oid>) {
    // SAFETY: the server checks that this is a worker, and that it has not connected before.
    unsafe {
        match database {
            Some(database) => pg_sys::BackgroundWorkerInitializeConnectionByOid(
                database,
                role.unwrap_or_default(),
                0,
            ),
            None => pg_sys::BackgroundWorkerInitializeConnection(null(), null(), 0),
        }
        pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
    }
}

/// As the bootstrap superuser, whatever `ALLOW_CONNECTIONS` says.
pub fn connect_even_if_closed(database: Oid) {
    let flags = pg_sys::BGWORKER_BYPASS_ALLOWCONN;
    // SAFETY: as in `connect`.
    unsafe {
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, flags);
        pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
    }
}

/// Fixes a setting for the life of the process, above every other source.
pub fn pin_setting(name: &CStr, value: &str) -> Result<()> {
    let value = text::to_server_c(value)?;
    // SAFETY: the server copies both strings.
    unsafe {
        pg_sys::SetConfigOption(
            name.as_ptr(),
            value.as_ptr(),
            GucContext::PGC_SUSET,
            pg_sys::GucSource::PGC_S_OVERRIDE,
        )
    };
    Ok(())
}

thread_local! {
    static AT_EXIT: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default();
}

/// Runs `action` when the process exits, for whatever reason short of a crash, while shared memory
/// is still there.
pub fn at_exit(action: impl FnOnce() + 'static) {
    #[pgrx::pg_guard]
    unsafe extern "C-unwind" fn run(_code: c_int, _argument: Datum) {
        // The server calls its hooks from the last to the first.
        if let Some(action) = AT_EXIT.with_borrow_mut(Vec::pop) {
            action();
        }
    }
    // SAFETY: the hook is a static function.
    unsafe { pg_sys::before_shmem_exit(Some(run), Datum::null()) };
    AT_EXIT.with_borrow_mut(|actions| actions.push(Box::new(action)));
}

/// Sleeps until the process is woken, `socket` has data or `limit` has passed. Raises a pending
/// cancel, and exits if told to.
pub fn wait(limit: Duration, socket: Option<c_int>) {
    super::server::release_catalog_snapshot();
    let readable = if socket.is_some() {
        pg_sys::WL_SOCKET_READABLE
    } else {
        0
    };
    let events =
        (pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH | readable)
            as c_int;
    let milliseconds = limit.as_micros().div_ceil(1000).min(c_int::MAX as u128) as _;
    // SAFETY: the latch is this process's own.
    unsafe {
        let happened = match socket {
            Some(socket) => pg_sys::WaitLatchOrSocket(
                pg_sys::MyLatch,
                events,
                socket,
                milliseconds,
                pg_sys::PG_WAIT_EXTENSION,
            ),
            None => pg_sys::WaitLatch(
                pg_sys::MyLatch,
                events,
                milliseconds,
                pg_sys::PG_WAIT_EXTENSION,
            ),
        };
        if happened & pg_sys::WL_LATCH_SET as c_int != 0 {
            pg_sys::ResetLatch(pg_sys::MyLatch);
        }
    }
    check_interrupts();
}

#[inline]
pub fn check_interrupts() {
    pgrx::check_for_interrupts!();
}

/// Reads the configuration files again, if the process was told to. For a worker, between
/// transactions.
pub fn reload_settings() {
    // SAFETY: the flag is the one that the signal's handler sets.
    unsafe {
        if (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0 {
            pg_sys::ConfigReloadPending = 0;
            pg_sys::ProcessConfigFile(GucContext::PGC_SIGHUP);
        }
    }
}

/// Ends another process's `wait`. This raises no error.
pub fn wake(pid: Pid) {
    // SAFETY: a process's slot is in shared memory for good, and setting a latch that has changed
    // hands is harmless.
    unsafe {
        if let Some(process) = pg_sys::BackendPidGetProc(pid).as_mut() {
            pg_sys::SetLatch(&mut process.procLatch);
        }
    }
}

/// Asks one of this server's processes to exit.
pub fn terminate(pid: Pid) {
    // SAFETY: the signal goes only to a process that the server knows.
    unsafe {
        if !pg_sys::BackendPidGetProc(pid).is_null() {
            libc::kill(pid, libc::SIGTERM);
        }
    }
}

/// Sets what `pg_stat_activity` shows.
pub fn report_activity(active: bool, activity: &CStr) {
    let state = if active {
        BackendState::STATE_RUNNING
    } else {
        BackendState::STATE_IDLE
    };
    // SAFETY: the server copies the string.
    unsafe { pg_sys::pgstat_report_activity(state, activity.as_ptr()) }
}

/// Passes on what this process has written, so that autovacuum hears of it. Between transactions.
pub fn report_statistics(force: bool) {
    assert!(!crate::pg::transaction::is_active());
    // SAFETY: no transaction is open.
    unsafe { pg_sys::pgstat_report_stat(force) };
}

/// Advances `statement_timestamp()`, which the table's triggers may read.
pub fn begin_statement() {
    plain::SetCurrentStatementStartTimestamp()
}

/// Ends the process as a crash would, which restarts the whole server.
#[cfg(feature = "pg_test")]
pub fn crash() {
    // SAFETY: signals this very process.
    unsafe { libc::kill(own_pid(), libc::SIGKILL) };
}

/// How many sectors this process has had the kernel read from a disk, and not from its cache.
pub fn sectors_read() -> u64 {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the struct is plain numbers, which stay zero if the call fails.
    unsafe {
        libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
        usage.assume_init().ru_inblock as u64
    }
}
