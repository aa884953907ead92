//! Starting and ending transactions and subtransactions.

use std::ffi::CString;

use pgrx::pg_sys::{self, SubTransactionId};

use super::memory::Switched;
use super::report::catch;
use super::{modify, origin, plain, spi_results, sys, text};
use crate::error::{Error, Result};

pub fn is_active() -> bool {
    plain::IsTransactionState()
}

/// Whether the open transaction has written or locked a row.
#[cfg(feature = "extension")]
pub fn has_id() -> bool {
    plain::GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId
}

pub fn current_level() -> SubTransactionId {
    plain::GetCurrentSubTransactionId()
}

/// Gives the present transaction or savepoint an id, if it has none.
#[cfg(feature = "extension")]
pub fn current_xid() -> pg_sys::TransactionId {
    plain::GetCurrentTransactionId()
}

pub fn require(action: &'static str) -> Result<()> {
    if is_active() {
        Ok(())
    } else {
        Err(Error::NoTransaction { action })
    }
}

pub fn require_writable(action: &'static str) -> Result<()> {
    require(action)?;
    if plain::XactReadOnly() || plain::IsInParallelMode() {
        Err(Error::ReadOnly { action })
    } else {
        Ok(())
    }
}

pub fn require_idle_worker(action: &'static str) -> Result<()> {
    // SAFETY: reads globals.
    let idle = unsafe {
        !pg_sys::IsTransactionOrTransactionBlock()
            && !pg_sys::MyBgworkerEntry.is_null()
            && !pg_sys::MyBEEntry.is_null()
    };
    // The end of a transaction would free the cursors of an `SpiClient` from outside it.
    if idle && !spi_results::is_connected() {
        Ok(())
    } else {
        Err(Error::InTransaction { action })
    }
}

/// Runs `work` with a snapshot of the present, which is what most of the server expects to find
/// active.
pub fn with_snapshot<T>(work: impl FnOnce() -> T) -> T {
    assert!(is_active(), "a snapshot needs a transaction");
    // SAFETY: there is a transaction. If `work` raises an error, the rollback pops the snapshot.
    unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        result
    }
}

/// Runs `work` in a transaction of its own, from a background worker that is connected to a
/// database.
///
/// The transaction commits if `work` returns `Ok`. If it returns `Err`, or anything in it or in the
/// commit raises an error, it rolls back and the error is returned; the worker can go on. With an
/// [`OriginSession`](crate::OriginSession), the origin's position commits with the rows, and a
/// rollback never moves it.
///
/// What pgrx allocates in the server's memory inside `work` ends with the transaction, as under
/// pgrx's `BackgroundWorker::transaction`. So read a `String` from SPI, and not a `&str`, and let
/// no `PgRelation` leave `work`.
///
/// ```no_run
/// # use pg_inflow::*;
/// # fn apply(session: &OriginSession, lsn: Lsn, time: pgrx::datum::TimestampWithTimeZone) -> Result<()> {
/// transaction(|| {
///     session.set_transaction_origin(lsn, time)?;
///     let mut writer = RelationWriter::open_by_name("public", "readings")?;
///     let mut row = writer.new_row();
///     row.set("id", 7)?;
///     writer.insert(&row)
/// })
/// # }
/// ```
pub fn transaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    run(|| with_snapshot(work), None)
}

/// Like [`transaction`], but ends as `PREPARE TRANSACTION` does, under the name `gid`.
///
/// It is for a transaction that the source has prepared. The session's origin moves at the prepare,
/// and stays there even if the transaction is later rolled back. So set the position of the source's
/// prepare, and [finish it](crate::OriginSession::finish_prepared) as the source does.
pub fn prepared_transaction<T>(gid: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let gid = server_gid(gid)?;
    run(|| with_snapshot(work), Some(gid))
}

/// Converting a name outside ASCII may raise an error, which a transaction turns into a result.
fn server_gid(gid: &str) -> Result<CString> {
    if gid.is_ascii() {
        text::to_server_c(gid)
    } else {
        run(|| text::to_server_c(gid), None)
    }
}

/// A transaction with no snapshot of its own, for work that lasts and takes snapshots as it goes.
/// The caller chooses the type of error, and what the server raises is converted to it.
pub fn run<T, E: From<Error>>(
    work: impl FnOnce() -> Result<T, E>,
    prepare_as: Option<CString>,
) -> Result<T, E> {
    require_idle_worker("starting a transaction")?;
    // SAFETY: no transaction is open, so the calls follow the order that the server demands, and
    // the current context is none that a transaction's end frees.
    unsafe {
        let _restore = Switched::to(pg_sys::CurrentMemoryContext);
        let outcome = catch(|| {
            pg_sys::SetCurrentStatementStartTimestamp();
            pg_sys::StartTransactionCommand();
            text::prepare_conversions();
            let value = work()?;
            if let Some(gid) = &prepare_as {
                origin::mirror_prepare();
                pg_sys::BeginTransactionBlock();
                pg_sys::CommitTransactionCommand();
                pg_sys::PrepareTransactionBlock(gid.as_ptr());
            }
            pg_sys::CommitTransactionCommand();
            Ok(value)
        });
        if !matches!(outcome, Ok(Ok(_))) {
            abandon();
        }
        outcome.unwrap_or_else(|caught| Err(caught.into_error().into()))
    }
}

/// Commits or rolls back a prepared transaction. A failure takes back the position that `stamp` sets.
pub fn finish_prepared(gid: &str, commit: bool, stamp: impl FnOnce() -> Result<()>) -> Result<()> {
    let finish = || {
        let gid = text::to_server_c(gid)?;
        stamp()?;
        origin::arm();
        // SAFETY: this is the only work of a top-level transaction, as the server demands.
        unsafe { sys::FinishPreparedTransaction(gid.as_ptr(), commit) };
        Ok(())
    };
    run(finish, None)
}

/// Runs `work` under a savepoint. If it returns `Err` or raises an error, all that it did is rolled
/// back, the error is returned, and the transaction goes on. A writer that was opened before stays
/// usable.
///
/// A cancel (57014) is returned like any other error; pass on what you do not handle.
///
/// `work` may use an `SpiClient` from outside. After a rollback, the rows that it has read stay
/// readable, and fetching from a cursor that it has opened raises 55000.
///
/// # Two handles of pgrx that must not leave `work`
///
/// pgrx ties neither of these to the life of what it points to. Using or dropping one too late can
/// crash the server, here as after a `CLOSE` or a PL/pgSQL `EXCEPTION` block without this crate.
///
/// - A `PgRelation` that `work` opens is closed when the savepoint ends. Return its OID instead.
/// - A cursor that `work` declares in SQL is closed by a rollback, even if `find_cursor` has given a
///   handle to it. Return its name instead.
///
/// ```no_run
/// # use pg_inflow::*;
/// # fn upsert(writer: &mut RelationWriter, row: &Row) -> Result<()> {
/// match subtransaction(|| writer.insert(row)) {
///     Err(error) if error.sqlstate() == "23505" => writer.update(row, row).map(drop),
///     other => other,
/// }
/// # }
/// ```
pub fn subtransaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    under_savepoint(work, true)
}

/// Like [`subtransaction`], but rolls back whatever the outcome.
#[cfg(feature = "extension")]
pub fn dry_run<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    under_savepoint(work, false)
}

/// Like [`subtransaction`], with a type of error that the caller chooses.
#[cfg(feature = "extension")]
pub fn run_in_savepoint<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    under_savepoint(work, true)
}

fn under_savepoint<T, E: From<Error>>(
    work: impl FnOnce() -> Result<T, E>,
    keep: bool,
) -> Result<T, E> {
    require("a subtransaction")?;
    let (outside, has_spi_client) = (current_level(), spi_results::is_connected());
    // SAFETY: the subtransaction is ended on every path, and then the caller's context and resource
    // owner, which belong to an outer level, are put back.
    unsafe {
        let (owner, depth) = (
            pg_sys::CurrentResourceOwner,
            pg_sys::GetCurrentTransactionNestLevel(),
        );
        let context = pg_sys::CurrentMemoryContext;
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = context;
        let outcome = catch(|| {
            work().inspect(|_| {
                if keep {
                    pg_sys::ReleaseCurrentSubTransaction()
                }
            })
        });
        while pg_sys::GetCurrentTransactionNestLevel() > depth {
            let roll_back = || pg_sys::RollbackAndReleaseCurrentSubTransaction();
            if has_spi_client {
                spi_results::keep_through(outside, roll_back);
            } else {
                roll_back();
            }
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (context, owner);
        modify::close_dropped_writers();
        outcome.unwrap_or_else(|caught| Err(caught.into_error().into()))
    }
}

/// Fires the triggers that wait for the commit, as the commit would. No query may be under way.
#[cfg(feature = "extension")]
pub fn fire_deferred_triggers() {
    assert!(is_active() && !spi_results::is_connected());
    assert_eq!(current_level(), 1, "a rollback would lose their work");
    // SAFETY: there is a transaction, at its top level and outside any query. The commit itself
    // calls this more than once.
    unsafe {
        pg_sys::CommandCounterIncrement();
        pg_sys::AfterTriggerFireDeferred();
        pg_sys::CommandCounterIncrement();
    }
}

/// Aborts whatever transaction a worker has open.
pub fn abandon() {
    origin::disarm();
    // SAFETY: this is the server's own recovery from an error in a worker.
    unsafe {
        if pg_sys::IsTransactionOrTransactionBlock() {
            pg_sys::AbortOutOfAnyTransaction();
        }
    }
}

/// Runs `work` in the open transaction, or else in one of its own.
pub fn ensure<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    if is_active() {
        work()
    } else {
        transaction(work)
    }
}
