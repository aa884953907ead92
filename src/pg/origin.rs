//! Replication origins, and the session's place in one.
//!
//! From PostgreSQL 16 every abort, even a savepoint's, moves the session's origin to the position
//! in the server's variables. So the position is kept aside here, and the variables hold it only
//! for the length of a commit.
//!
//! A commit can still fail after that, as with a serialization failure, and no callback of the
//! transaction runs between the error and the abort. An error context callback does, so one is on
//! the stack during the commit, and takes the position out of the variables again.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use pgrx::PgLogLevel;
use pgrx::pg_sys::{self, Datum, RepOriginId, SubTransactionId};

use super::events::{self, Event, Listener};
use super::{compat, modify, plain, report, text, transaction};
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;

const NO_ORIGIN: RepOriginId = 0;
/// The server's `DoNotReplicateId`.
const SOME_ORIGIN: RepOriginId = RepOriginId::MAX;
/// The server's `TopSubTransactionId`.
const TOP_LEVEL: SubTransactionId = 1;

/// A source transaction's position and commit time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Stamp {
    pub lsn: u64,
    pub time: i64,
}

#[derive(Default)]
struct Session {
    /// Counts the sessions set up, so that a handle can tell whether this one is still its own.
    serial: u64,
    origin: RepOriginId,
    /// What was set before each level of the open transaction changed it, to go back to on a
    /// rollback.
    undo: Vec<(SubTransactionId, Stamp)>,
    /// The position has been handed to the server for a commit.
    committing: bool,
    /// Its handle is gone, but the open transaction has yet to commit the position.
    abandoned: bool,
    /// A new handle took it over in the open transaction, and must resume after that position.
    taken_over: bool,
    /// Its handle went inside `attribute`, where the origin cannot be given up.
    dropped: bool,
    /// The first level of the open transaction whose position may move only with a commit.
    commit_only_from: Option<SubTransactionId>,
    /// The open transaction is prepared because its source was, so its position is the prepare's.
    mirrors_prepare: bool,
    /// Another process holds the origin, and would lose it if we gave it up.
    is_borrowed: bool,
}

thread_local! {
    static SESSION: RefCell<Session> = RefCell::default();
    static SHARED: &'static Cell<Shared> = find_shared();
    static COMMIT_FRAME: Cell<pg_sys::ErrorContextCallback> = const {
        Cell::new(pg_sys::ErrorContextCallback { previous: null_mut(), callback: Some(on_report), arg: null_mut() })
    };
}

/// Each library that links this crate has its own statics. This lives where they all find it, so
/// that the inbox sees the position of another extension's origin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Shared {
    stamp: Stamp,
    attributed_to: RepOriginId,
}

fn find_shared() -> &'static Cell<Shared> {
    // SAFETY: the variable's name fixes its layout, and both it and what it points to last as long
    // as the process.
    unsafe {
        let variable = pg_sys::find_rendezvous_variable(c"pg_inflow origin 1".as_ptr());
        if (*variable).is_null() {
            *variable =
                pg_sys::MemoryContextAllocZero(pg_sys::TopMemoryContext, size_of::<Shared>());
        }
        &*(*variable).cast()
    }
}

pub fn stamp() -> Stamp {
    SHARED.with(|shared| shared.get().stamp)
}

fn replace_stamp(stamp: Stamp) -> Stamp {
    SHARED.with(|shared| {
        shared
            .replace(Shared {
                stamp,
                ..shared.get()
            })
            .stamp
    })
}

fn in_server() -> RepOriginId {
    plain::replorigin_session_origin()
}

/// The origin that this session's changes are attributed to, whoever set it.
#[cfg(feature = "extension")]
pub fn current() -> Option<RepOriginId> {
    let attributed = || SHARED.with(|shared| shared.get().attributed_to);
    Some(if in_server() == SOME_ORIGIN {
        attributed()
    } else {
        in_server()
    })
    .filter(|&origin| origin != NO_ORIGIN)
}

pub fn find(name: &CStr) -> Result<Option<RepOriginId>> {
    transaction::require("finding a replication origin")?;
    // SAFETY: there is a transaction.
    Ok(
        Some(unsafe { pg_sys::replorigin_by_name(name.as_ptr(), true) })
            .filter(|&origin| origin != NO_ORIGIN),
    )
}

pub fn name(origin: RepOriginId) -> Result<Option<String>> {
    transaction::require("finding a replication origin")?;
    let mut name = null_mut();
    // SAFETY: there is a transaction, the reserved ids are kept out, and the name is null or a
    // string.
    unsafe {
        if origin != NO_ORIGIN && origin != SOME_ORIGIN {
            pg_sys::replorigin_by_oid(origin, true, &mut name);
        }
        Ok(text::from_server_c(name))
    }
}

pub fn create(name: &CStr) -> Result<RepOriginId> {
    transaction::require_writable("create a replication origin")?;
    // SAFETY: there is a transaction that may write.
    Ok(transaction::with_snapshot(|| unsafe {
        pg_sys::replorigin_create(name.as_ptr())
    }))
}

pub fn drop(name: &CStr) -> Result<()> {
    transaction::require_writable("drop a replication origin")?;
    // SAFETY: there is a transaction that may write.
    transaction::with_snapshot(|| unsafe {
        pg_sys::replorigin_drop_by_name(name.as_ptr(), false, true)
    });
    Ok(())
}

/// Without room for origins in shared memory, the server's functions must not be called.
fn require_capacity() -> Result<()> {
    let (setting, capacity) = compat::origin_capacity();
    if capacity > 0 {
        return Ok(());
    }
    let message = format!("cannot query or manipulate replication origin when \"{setting}\" is 0");
    let report = crate::Report::new(
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        message,
    );
    Err(report
        .hint(format!("Raise {setting} and restart the server."))
        .into())
}

pub fn advance(origin: RepOriginId, lsn: Lsn, backward: bool) -> Result<()> {
    transaction::require_writable("advance a replication origin")?;
    require_capacity()?;
    // SAFETY: there is a transaction that may write. The lock keeps the origin from being dropped
    // meanwhile.
    unsafe {
        pg_sys::LockRelationOid(ORIGIN_CATALOG, pg_sys::RowExclusiveLock as c_int);
        pg_sys::replorigin_advance(origin, lsn.into(), 0, backward, true);
        // The server leaves the record unflushed, and a transaction that has no id does not flush
        // it either.
        pg_sys::XLogFlush(pg_sys::XactLastRecEnd);
    }
    Ok(())
}

/// `pg_replication_origin`, for which pgrx has no constant.
const ORIGIN_CATALOG: pg_sys::Oid = pg_sys::Oid::from_u32(6000);

pub fn progress(origin: RepOriginId, flush: bool) -> Result<Lsn> {
    require_capacity()?;
    // SAFETY: origins have shared memory.
    Ok(unsafe { pg_sys::replorigin_get_progress(origin, flush) }.into())
}

/// Returns the session's serial number. `holder` is a process that has the origin, and shares it.
pub fn setup_session(origin: RepOriginId, holder: Option<c_int>) -> Result<u64> {
    require_capacity()?;
    if plain::RecoveryInProgress() {
        return Err(Error::ReadOnly {
            action: "set up a replication origin",
        });
    }
    let taken_over = SESSION.with_borrow_mut(|session| {
        (session.abandoned && session.is_live() && session.origin == origin).then(|| {
            session.abandoned = false;
            session.taken_over = true;
            session.serial
        })
    });
    if let Some(serial) = taken_over {
        return Ok(serial);
    }
    if in_server() != NO_ORIGIN {
        return Err(Error::SessionHasOrigin);
    }
    events::listen(Listener::Origin, on_event);
    // SAFETY: origins have shared memory, and the exit hook is a static function.
    unsafe {
        compat::origin_session_setup(origin, holder.unwrap_or(0));
        pg_sys::replorigin_session_origin = origin;
        if SESSION.with_borrow(|session| session.serial == 0) {
            pg_sys::before_shmem_exit(Some(on_exit), Datum::null());
        }
    }
    replace_stamp(Stamp::default());
    Ok(SESSION.with_borrow_mut(|session| {
        *session = Session {
            serial: session.serial + 1,
            origin,
            is_borrowed: holder.is_some(),
            ..Session::default()
        };
        session.serial
    }))
}

/// Whether the session with this serial number still holds its origin. SQL can reset it behind our
/// back.
pub fn require_session(serial: u64) -> Result<()> {
    let holds =
        SESSION.try_with(|session| session.borrow().serial == serial && session.borrow().is_live());
    if holds == Ok(true) {
        Ok(())
    } else {
        Err(Error::NoSessionOrigin)
    }
}

impl Session {
    fn is_live(&self) -> bool {
        self.origin != NO_ORIGIN && in_server() == self.origin
    }
}

/// The serial number of the session, if it holds this origin.
pub fn session_of(origin: RepOriginId) -> Option<u64> {
    SESSION.with_borrow(|session| {
        (session.is_live() && session.origin == origin).then_some(session.serial)
    })
}

/// The position that the open transaction has set, and will commit.
pub fn pending() -> Option<Lsn> {
    SESSION
        .with_borrow(|session| !session.undo.is_empty())
        .then(|| stamp().lsn.into())
}

/// If the open transaction has set a position, the durable one that a rollback would leave.
pub fn before_pending() -> Result<Option<Lsn>> {
    let origin = SESSION.with_borrow(|session| session.origin);
    pending().map(|_| progress(origin, true)).transpose()
}

pub fn was_taken_over() -> bool {
    SESSION.with_borrow(|session| session.taken_over)
}

/// Gives up the origin. If the open transaction has a position to commit, that waits for its end, or
/// its rows would commit without the position, and be applied again.
pub fn release_session(serial: u64) {
    if require_session(serial).is_err() {
        let _ = SESSION.try_with(|session| {
            let mut session = session.borrow_mut();
            session.dropped |= session.serial == serial && in_server() == SOME_ORIGIN;
        });
        return;
    }
    if transaction::is_active() {
        adopt_earlier_position();
        if pending().is_some() {
            return SESSION.with_borrow_mut(|session| session.abandoned = true);
        }
    }
    reset_session(serial);
}

/// Does the release that `attribute` has held up.
fn release_if_dropped() {
    let dropped =
        |session: &mut Session| std::mem::take(&mut session.dropped).then_some(session.serial);
    if let Some(serial) = SESSION.with_borrow_mut(dropped) {
        release_session(serial);
    }
}

/// A position that was set before the open transaction, and has yet to commit, belongs to the rows
/// that this one has written.
fn adopt_earlier_position() {
    let earlier =
        SESSION.with_borrow(|session| session.undo.first().map_or(stamp(), |undo| undo.1));
    let has_written = plain::GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId
        || modify::has_waiting_rows();
    if has_written && would_move_to(earlier) {
        SESSION.with_borrow_mut(|session| session.undo.insert(0, (TOP_LEVEL, earlier)));
    }
}

fn would_move_to(stamp: Stamp) -> bool {
    let origin = SESSION.with_borrow(|session| session.is_live().then_some(session.origin));
    origin.is_some_and(|origin| progress(origin, false).is_ok_and(|at| at < stamp.lsn.into()))
}

/// This cannot fail, since the server's only check is that the session holds an origin.
fn reset_session(serial: u64) {
    if require_session(serial).is_ok() {
        disarm();
        replace_stamp(Stamp::default());
        let ended = SESSION.replace(Session {
            serial,
            ..Session::default()
        });
        // SAFETY: the session holds the origin.
        unsafe {
            pg_sys::replorigin_session_origin = NO_ORIGIN;
            if !ended.is_borrowed {
                pg_sys::replorigin_session_reset();
            }
        }
    }
}

pub fn set_stamp(serial: u64, stamp: Stamp) -> Result<()> {
    require_session(serial)?;
    let (before, level) = (replace_stamp(stamp), transaction::current_level());
    // What is set between transactions is part of none, so no rollback takes it back.
    if transaction::is_active() {
        SESSION.with_borrow_mut(|session| {
            if session.undo.last().is_none_or(|(last, _)| *last != level) {
                session.undo.push((level, before));
            }
        });
    }
    Ok(())
}

/// Refuses `PREPARE TRANSACTION` for the open transaction, unless the present level rolls back.
pub fn allow_only_commit() {
    let level = transaction::current_level();
    SESSION.with_borrow_mut(|session| _ = session.commit_only_from.get_or_insert(level));
}

/// Says that the open transaction is about to be prepared as its source was.
pub fn mirror_prepare() {
    SESSION.with_borrow_mut(|session| session.mirrors_prepare = session.is_live());
}

/// The server moves an origin at the prepare, and nothing of ours need be loaded in the session that
/// later rolls the rows back. That is right only where the source has prepared too.
fn check_prepare() -> Result<()> {
    let (origin, is_refused, is_meant) = SESSION.with_borrow(|session| {
        (
            session.origin,
            session.commit_only_from.is_some(),
            session.mirrors_prepare,
        )
    });
    if is_meant || !would_move_to(stamp()) {
        return Ok(());
    }
    let name = name(origin)?.unwrap_or_default();
    if is_refused {
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Commit it instead. ROLLBACK PREPARED would undo the rows, but not the position.",
            "cannot prepare a transaction that has applied changes of replication origin \"{name}\""
        ));
    }
    let warning = failure!(
        ERRCODE_WARNING,
        "ROLLBACK PREPARED will not move it back. Roll back only if the source does.",
        "preparing this transaction moves replication origin \"{name}\" to {}",
        Lsn::from(stamp().lsn)
    );
    report::ereport(PgLogLevel::WARNING, warning);
    Ok(())
}

/// Makes the open transaction write a commit record, and wait for it as `synchronous_commit` says,
/// even if it changes nothing. Without that record an origin does not move.
pub fn force_commit_record() -> Result<()> {
    transaction::require_writable("advance a replication origin")?;
    // SAFETY: there is a transaction that may write, and the record's data outlives the insert.
    unsafe {
        if pg_sys::GetTopTransactionIdIfAny() == pg_sys::InvalidTransactionId {
            pg_sys::GetTopTransactionId();
            if pg_sys::synchronous_commit
                != pg_sys::SyncCommitLevel::SYNCHRONOUS_COMMIT_OFF as c_int
            {
                let mut filler = 0u8;
                pg_sys::XLogBeginInsert();
                pg_sys::XLogRegisterData((&raw mut filler).cast(), 1);
                pg_sys::XLogInsert(pg_sys::RmgrIds::RM_XLOG_ID as u8, pg_sys::XLOG_NOOP as u8);
            }
        }
    }
    Ok(())
}

/// Runs `work` with its changes attributed to `origin`, which need not be free. The origin does not
/// move.
///
/// Any abort would crash if the server's variable named an origin that the session does not hold.
/// So it gets the id that stands for "some origin", which logical decoding filters like any other,
/// and the true one is kept beside the stamp.
pub fn attribute<T>(origin: RepOriginId, stamp: Stamp, work: impl FnOnce() -> T) -> T {
    struct Restore(RepOriginId, Shared);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: if `work` has given up the session's origin, that does not come back.
            unsafe {
                if pg_sys::replorigin_session_origin == SOME_ORIGIN {
                    pg_sys::replorigin_session_origin = self.0;
                    SHARED.with(|shared| shared.set(self.1));
                }
            }
            release_if_dropped();
        }
    }
    let _restore = Restore(
        in_server(),
        SHARED.with(|shared| {
            shared.replace(Shared {
                stamp,
                attributed_to: origin,
            })
        }),
    );
    // SAFETY: the server never looks for a session behind this id.
    unsafe { pg_sys::replorigin_session_origin = SOME_ORIGIN };
    lead_with_message();
    work()
}

/// A walsender that streams an open transaction looks up the origin of its first change, and asserts
/// that it is a real one. An empty logical message, for which it notes none, goes first instead.
fn lead_with_message() {
    thread_local! {
        static LED_IN: Cell<Option<(pg_sys::TransactionId, SubTransactionId)>> = const { Cell::new(None) };
    }
    // A savepoint's rollback takes its message along, so each level has its own.
    let place = || {
        Some((
            plain::GetTopTransactionIdIfAny(),
            transaction::current_level(),
        ))
    };
    if LED_IN.get() == place() || plain::XactReadOnly() || plain::IsInParallelMode() {
        return;
    }
    if super::backend::server::may_be_decoded() {
        // SAFETY: there is a transaction that may write, and the prefix is a string.
        unsafe { compat::log_empty_message(c"pg_inflow".as_ptr()) };
    }
    LED_IN.set(place());
}

/// Hands the position to the server, for the commit that follows at once.
pub fn arm() {
    SESSION.with_borrow_mut(|session| {
        if session.is_live() && stamp() != Stamp::default() {
            session.committing = true;
            show_to_server(stamp());
        }
    });
}

/// Takes the position back from the server. That fills in a time by itself where it was given none,
/// and would use it for the next commit too.
pub fn disarm() {
    SESSION.with_borrow_mut(|session| {
        session.committing = false;
        if session.is_live() {
            show_to_server(Stamp::default());
        }
    });
}

fn show_to_server(stamp: Stamp) {
    // SAFETY: sets globals, for which any value is valid.
    unsafe {
        pg_sys::replorigin_session_origin_lsn = stamp.lsn;
        pg_sys::replorigin_session_origin_timestamp = stamp.time;
    }
}

fn is_committing() -> bool {
    SESSION.with_borrow(|session| session.committing)
}

fn watch_for_errors() {
    let frame = COMMIT_FRAME.with(Cell::as_ptr);
    // SAFETY: the frame lasts as long as the process. It leaves the stack before the commit
    // returns: in `stop_watching`, or when whoever catches the error puts back their own stack.
    unsafe {
        (*frame).previous = pg_sys::error_context_stack;
        pg_sys::error_context_stack = frame;
    }
}

fn stop_watching() {
    let frame = COMMIT_FRAME.with(Cell::as_ptr);
    // SAFETY: if the frame is on top, what was below it is still there.
    unsafe {
        if pg_sys::error_context_stack == frame {
            pg_sys::error_context_stack = (*frame).previous;
        }
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_report(_argument: *mut c_void) {
    // SAFETY: `watch_for_errors` puts this on the stack.
    unsafe { report::if_raising(|_| show_to_server(Stamp::default())) };
}

fn undo_from(level: SubTransactionId) {
    SESSION.with_borrow_mut(|session| {
        while let Some((_, before)) = session.undo.pop_if(|(set_at, _)| *set_at >= level) {
            replace_stamp(before);
        }
        session.commit_only_from.take_if(|set_at| *set_at >= level);
    });
}

fn on_event(event: Event) -> Result<()> {
    match event {
        Event::BeforeCommit | Event::BeforePrepare => {
            // The `attribute` may have been another library's, which knows nothing of our session.
            release_if_dropped();
            if event == Event::BeforePrepare {
                check_prepare()?;
            }
            arm();
            if is_committing() {
                watch_for_errors();
            }
        }
        Event::BeforeRelease(_) => {}
        // Another extension's work at commit has caught an error, and the commit goes on.
        Event::RolledBack(_) if is_committing() => arm(),
        Event::RolledBack(level) => undo_from(level),
        Event::Committed | Event::Aborted => {
            if event == Event::Aborted {
                undo_from(0);
            }
            stop_watching();
            disarm();
            SESSION.with_borrow_mut(|session| {
                session.undo.clear();
                session.taken_over = false;
                session.commit_only_from = None;
                session.mirrors_prepare = false;
            });
            release_if_dropped();
        }
    }
    let (abandoned, serial) = SESSION.with_borrow(|session| (session.abandoned, session.serial));
    if abandoned && pending().is_none() {
        reset_session(serial);
    }
    Ok(())
}

/// Runs before the server aborts the transaction of a process that is told to exit, and before it
/// releases that process's locks: whoever waited for those finds the origin free.
#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_exit(_code: c_int, _argument: Datum) {
    reset_session(SESSION.with_borrow(|session| session.serial));
}
