//! An open writer's life in a transaction. This is what makes the executor safe to use.
//!
//! A session builds an executor at each level of the transaction where it is used, and the executor
//! ends with that level: closed if the level is released, dropped untouched if it aborts. So no
//! executor outlives what it points to, whatever becomes of the writer.
//!
//! A caller's closure runs in the caller's memory context. Ours is reset after each change, and the
//! closure may keep what it allocates.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_INVALID_TRANSACTION_STATE;
use pgrx::pg_sys::{
    ACL_DELETE, ACL_INSERT, ACL_NO_RIGHTS, ACL_SELECT, ACL_UPDATE, Oid, SubTransactionId,
};

use super::bulk::CopySource;
use super::bulk::Rows;
use super::cells::Cells;
use super::descriptor::Descriptor;
use super::executor::{
    Columns, Executor, Key, Locator, Modification, Needs, Options, Outcome, Step, privileges_of,
};
use super::own_versions;
use super::rel_info::{RelInfo, Traits};
use super::stored::{Authorship, StoredRow};
use crate::error::{Error, Report, Result};
use crate::pg::events::{self, Event, Listener};
use crate::pg::memory::{self, Switched};
use crate::pg::sys::infallible;
use crate::pg::{text, transaction};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Open,
    /// The writer is gone, but an executor could not be closed then.
    Dropped,
    Expired,
}

struct Shared {
    name: String,
    table: Oid,
    opened_at: SubTransactionId,
    status: Cell<Status>,
    /// Set for the length of a call. If it stays set, the call raised an error at that level.
    working_at: Cell<Option<SubTransactionId>>,
    /// From the outermost level to the innermost.
    executors: RefCell<Vec<Executor>>,
}

thread_local! {
    static OPEN: RefCell<Vec<Rc<Shared>>> = RefCell::default();
    /// The tables that calls further up the stack are writing.
    static BUSY: RefCell<Vec<Oid>> = RefCell::default();
}

struct Busy;

impl Busy {
    #[inline]
    fn mark(shared: &Shared) -> Result<Busy> {
        BUSY.with_borrow_mut(|busy| {
            if busy.contains(&shared.table) {
                return Err(Error::WriterBusy {
                    table: shared.name.clone(),
                });
            }
            busy.push(shared.table);
            Ok(Busy)
        })
    }
}

impl Drop for Busy {
    #[inline]
    fn drop(&mut self) {
        BUSY.with_borrow_mut(Vec::pop);
    }
}

pub struct Session {
    shared: Rc<Shared>,
    rel_info: Rc<RelInfo>,
    options: Options,
}

impl Session {
    pub fn open(table: Oid, options: Options) -> Result<Session> {
        transaction::require_writable("open a writer")?;
        text::prepare_conversions();
        events::listen(Listener::Writers, on_event);
        // No rows can be written while a savepoint of SQL's ends, so this is the next chance.
        close_dropped_writers();
        // SAFETY: there is a transaction, and the executor is registered, or closed, before
        // anything can end it.
        let executor = unsafe { Executor::open(table, &options)? };
        let rel_info = executor.rel_info.clone();
        let shared = Rc::new(Shared {
            name: rel_info.descriptor.name().to_owned(),
            table,
            opened_at: executor.level,
            status: Cell::new(Status::Open),
            working_at: Cell::new(None),
            executors: RefCell::new(vec![executor]),
        });
        OPEN.with_borrow_mut(|open| open.push(shared.clone()));
        let mut session = Session {
            shared,
            rel_info,
            options,
        };
        // SAFETY: `with_executor` passes an executor of the current level.
        session.with_executor(false, |executor| unsafe { executor.check_user() })?;
        Ok(session)
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.rel_info.descriptor
    }

    pub fn traits(&self) -> &Traits {
        &self.rel_info.traits
    }

    /// Runs `work` on this level's executor. With `loading`, one that has put off its indexes stays
    /// as it is.
    #[inline]
    fn with_executor<T>(
        &mut self,
        loading: bool,
        work: impl FnOnce(&mut Executor) -> Result<T>,
    ) -> Result<T> {
        let shared = &*self.shared;
        let table = || shared.name.clone();
        shared.check_usable()?;
        // SAFETY: these read globals, and a session cannot leave the main thread.
        let (writable, level) = unsafe {
            let writable = infallible::IsTransactionState()
                && !pgrx::pg_sys::XactReadOnly
                && !infallible::IsInParallelMode();
            (writable, infallible::GetCurrentSubTransactionId())
        };
        if !writable {
            transaction::require_writable("write a row")?;
        }
        let _busy = Busy::mark(shared)?;
        let mut executors = shared.executors.borrow_mut();
        if executors
            .last()
            .is_some_and(|outer| outer.level != level && outer.has_unfinished_work())
        {
            return Err(Error::RowsQueued { table: table() });
        }
        shared.working_at.set(Some(level));
        let is_stale = |executor: &mut Executor| {
            executor.level == level
                && if executor.defers_indexes() {
                    !loading
                } else {
                    !executor.rel_info.is_current()
                }
        };
        // SAFETY: executors of levels that have ended are gone, so one of the current level is
        // alive.
        let result = (|| unsafe {
            if let Some(stale) = executors.pop_if(is_stale) {
                stale.close();
            }
            if executors
                .last()
                .is_none_or(|executor| executor.level != level)
            {
                let executor = Executor::open(shared.table, &self.options)?;
                self.rel_info = executor.rel_info.clone();
                executors.push(executor);
            }
            work(executors.last_mut().expect("one was just made"))
        })();
        shared.working_at.set(None);
        result
    }

    /// One change, for rows made from `descriptors`.
    #[inline]
    fn step<T>(
        &mut self,
        needs: Needs,
        descriptors: &[&Descriptor],
        work: impl FnOnce(&mut Step) -> Result<T>,
    ) -> Result<T> {
        self.with_executor(privileges_of(needs) == ACL_INSERT, |executor| {
            if descriptors
                .iter()
                .any(|&descriptor| *descriptor != executor.rel_info.descriptor)
            {
                return Err(Error::WrongDescriptor {
                    table: executor.rel_info.descriptor.name().to_owned(),
                });
            }
            // SAFETY: `with_executor` passes an executor of the current level.
            unsafe { executor.step(needs, work) }
        })
    }

    pub fn set_key(&mut self, key: Key) -> Result<()> {
        self.options.key = Some(key.clone());
        self.with_executor(false, |_| Ok(()))?;
        // SAFETY: an executor's level is alive for as long as it is in the list.
        self.shared
            .executors
            .borrow_mut()
            .iter_mut()
            .for_each(|executor| unsafe { executor.set_key(Some(&key)) });
        Ok(())
    }

    /// Does all the work that `drop` would, and says why if it cannot.
    pub fn finish(self) -> Result<()> {
        let (shared, level) = (&*self.shared, transaction::current_level());
        shared.check_usable()?;
        transaction::require("finishing a writer")?;
        let is_held_up = |outer: &Executor| outer.level != level && outer.has_unfinished_work();
        if shared.executors.borrow().iter().any(is_held_up) {
            return Err(Error::RowsQueued {
                table: shared.name.clone(),
            });
        }
        shared.close_from(level);
        Ok(())
    }

    #[inline]
    pub fn insert(
        &mut self,
        descriptor: &Descriptor,
        cells: &Cells,
        may_queue: bool,
    ) -> Result<()> {
        self.step(
            &[(ACL_INSERT, Columns::Sent(cells))],
            &[descriptor],
            |step| step.insert(cells, may_queue),
        )
    }

    #[inline]
    pub fn modify(
        &mut self,
        descriptors: &[&Descriptor],
        locator: Locator,
        modification: Modification,
        condition: Option<&mut dyn FnMut(&Authorship) -> bool>,
    ) -> Result<Outcome> {
        let to_change = match modification {
            Modification::Update(cells) => (ACL_UPDATE, Columns::Sent(cells)),
            Modification::Delete => (ACL_DELETE, Columns::All),
        };
        // Searching reads the table, as a WHERE clause does.
        let to_find = match locator {
            Locator::Key(_) => ACL_SELECT,
            Locator::Found(_) => ACL_NO_RIGHTS,
        };
        let caller = memory::current();
        let mut condition = condition.map(|accepts| {
            move |author: &Authorship| {
                // SAFETY: the caller's context outlasts this call.
                let _callers = unsafe { Switched::to(caller) };
                accepts(author)
            }
        });
        self.step(&[to_change, (to_find, Columns::Key)], descriptors, |step| {
            let condition = condition.as_mut().map(|accepts| accepts as _);
            step.modify(locator, modification, condition)
        })
    }

    pub fn find(&mut self, descriptor: &Descriptor, key: &Cells) -> Result<Option<StoredRow>> {
        self.step(&[(ACL_SELECT, Columns::All)], &[descriptor], |step| {
            step.find(key)
        })
    }

    #[cfg(feature = "extension")]
    pub fn prefetch(
        &mut self,
        descriptor: &Descriptor,
        cells: &Cells,
        pages: super::Pages,
    ) -> Result<()> {
        self.step(&[], &[descriptor], |step| step.prefetch(cells, pages))
    }

    pub fn conflicts(
        &mut self,
        descriptor: &Descriptor,
        cells: &Cells,
        old: Option<&StoredRow>,
    ) -> Result<Vec<StoredRow>> {
        self.step(&[(ACL_SELECT, Columns::All)], &[descriptor], |step| {
            step.conflicts(cells, old)
        })
    }

    #[cfg(feature = "extension")]
    pub fn is_unchanged_by(
        &mut self,
        old: &StoredRow,
        descriptor: &Descriptor,
        cells: &Cells,
    ) -> Result<bool> {
        self.step(
            &[(ACL_SELECT, Columns::All)],
            &[&old.descriptor, descriptor],
            |step| step.is_unchanged_by(old, cells),
        )
    }

    pub fn json(&mut self, descriptor: &Descriptor, cells: &Cells) -> Result<String> {
        self.step(&[], &[descriptor], |step| Ok(step.json(cells)))
    }

    /// With `like`, only the rows that have those values count.
    pub fn delete_rows(&mut self, which: Rows, like: Option<(&Descriptor, &Cells)>) -> Result<u64> {
        let (descriptors, like) = (Vec::from_iter(like.map(|it| it.0)), like.map(|it| it.1));
        self.step(&[(ACL_DELETE, Columns::All)], &descriptors, |step| {
            step.delete_rows(which, like)
        })
    }

    pub fn is_empty(&mut self, like: Option<(&Descriptor, &Cells)>) -> Result<bool> {
        let (descriptors, like) = (Vec::from_iter(like.map(|it| it.0)), like.map(|it| it.1));
        self.step(&[(ACL_SELECT, Columns::Any)], &descriptors, |step| {
            step.is_empty(like)
        })
    }

    pub fn defer_indexes(&mut self) -> Result<bool> {
        self.step(&[(ACL_INSERT, Columns::Any)], &[], |step| {
            step.defer_indexes()
        })
    }

    pub fn copy_from(&mut self, columns: &[usize], source: CopySource) -> Result<u64> {
        let caller = memory::current();
        let mut source = |buffer: &mut Vec<u8>| {
            // SAFETY: the caller's context outlasts this call.
            let _callers = unsafe { Switched::to(caller) };
            source(buffer)
        };
        // To COPY, a list of no columns means all of them.
        let written = if columns.is_empty() {
            Columns::All
        } else {
            Columns::At(columns)
        };
        self.step(&[(ACL_INSERT, written)], &[], |step| {
            step.copy_from(columns, &mut source)
        })
    }

    pub fn batch_index_entries(&mut self) {
        if self.options.shortcuts {
            self.options.batches_entries = true;
            self.shared
                .executors
                .borrow_mut()
                .iter_mut()
                .for_each(Executor::batch_index_entries);
        }
    }

    /// Returns whether some index entries still wait.
    pub fn flush(&mut self, entries: usize) -> Result<bool> {
        self.with_executor(false, |executor| {
            // SAFETY: `with_executor` passes an executor of the current level.
            unsafe {
                executor.flush(entries);
                pgrx::pg_sys::CommandCounterIncrement();
            }
            Ok(executor.has_waiting())
        })
    }
}

/// The fallback for a writer that was not finished. Its rows must be written here all the same,
/// because the caller's next statement expects to see them.
impl Drop for Session {
    fn drop(&mut self) {
        let shared = &self.shared;
        if shared.status.get() != Status::Open {
            return;
        }
        shared.status.set(Status::Dropped);
        // While unwinding, the rollback that follows cleans up. At exit, Rust's thread-locals may
        // be gone.
        let can_close =
            !std::thread::panicking() && OPEN.try_with(|_| ()).is_ok() && transaction::is_active();
        if can_close && shared.working_at.get().is_none() {
            shared.close_from(transaction::current_level());
            if shared.executors.borrow().is_empty() {
                // Writers mostly close in the reverse order of their opening.
                OPEN.with_borrow_mut(|open| {
                    open.iter()
                        .rposition(|other| Rc::ptr_eq(other, shared))
                        .map(|at| open.remove(at))
                });
            }
        }
    }
}

impl Shared {
    #[inline]
    fn check_usable(&self) -> Result<()> {
        let table = || self.name.clone();
        if self.status.get() != Status::Open {
            return Err(Error::WriterExpired { table: table() });
        }
        if self.working_at.get().is_some() {
            return Err(Error::WriterFailed { table: table() });
        }
        Ok(())
    }

    /// `level` must be the current one.
    fn close_from(&self, level: SubTransactionId) {
        // A writer that is in the middle of a call belongs to an outer level, and has nothing to
        // close here.
        let Ok(mut executors) = self.executors.try_borrow_mut() else {
            return;
        };
        if let Some(executor) = executors.pop_if(|executor| executor.level >= level) {
            self.working_at.set(Some(level));
            // SAFETY: inner levels have closed their own, so this executor belongs to the current
            // level.
            unsafe { executor.close() };
            self.working_at.set(None);
        }
    }

    fn refuse_to_commit(&self, problem: &str) -> Result<()> {
        let message = format!(
            "cannot commit while the writer for table \"{}\" {problem}",
            self.name
        );
        let hint = "Finish or drop each writer before its transaction ends, and catch errors only with a subtransaction.";
        Err(Report::new(ERRCODE_INVALID_TRANSACTION_STATE, message)
            .hint(hint)
            .into())
    }
}

/// Closes the writers of the current level that were dropped inside a later one, where a rollback
/// could have lost their rows.
pub fn close_dropped_writers() {
    let waits = |shared: &&Rc<Shared>| {
        shared.status.get() == Status::Dropped && shared.working_at.get().is_none()
    };
    let dropped: Vec<_> = OPEN.with_borrow(|open| open.iter().filter(waits).cloned().collect());
    for shared in dropped {
        shared.close_from(transaction::current_level());
    }
}

/// Whether a writer may hold rows that it has yet to write.
pub fn has_waiting_rows() -> bool {
    let waits = |shared: &Rc<Shared>| match shared.executors.try_borrow() {
        Ok(executors) => executors.iter().any(Executor::has_waiting),
        Err(_) => true,
    };
    OPEN.try_with(|open| open.borrow().iter().any(waits)) == Ok(true)
}

fn on_event(event: Event) -> Result<()> {
    let Ok(open) = OPEN.try_with(|open| open.borrow().clone()) else {
        return Ok(());
    };
    if matches!(event, Event::Committed | Event::Aborted) {
        own_versions::forget();
    }
    for shared in &open {
        let failed_from = |level| shared.working_at.get().is_some_and(|at| at >= level);
        match event {
            Event::BeforeCommit | Event::BeforePrepare if shared.status.get() == Status::Open => {
                return shared.refuse_to_commit("is open");
            }
            Event::BeforeCommit | Event::BeforePrepare if failed_from(0) => {
                return shared.refuse_to_commit("has failed");
            }
            Event::BeforeCommit | Event::BeforePrepare => shared.close_from(0),
            Event::BeforeRelease(level) if failed_from(level) => {
                return shared.refuse_to_commit("has failed");
            }
            Event::BeforeRelease(level) => shared.close_from(level),
            Event::Committed | Event::Aborted => forget_from(shared, 0),
            Event::RolledBack(level) => forget_from(shared, level),
        }
    }
    let is_over = |shared: &Rc<Shared>| match shared.status.get() {
        Status::Open => false,
        Status::Dropped => {
            shared.working_at.get().is_none()
                && shared.executors.try_borrow().is_ok_and(|e| e.is_empty())
        }
        Status::Expired => true,
    };
    OPEN.with_borrow_mut(|open| open.retain(|shared| !is_over(shared)));
    Ok(())
}

fn forget_from(shared: &Shared, level: SubTransactionId) {
    if shared.opened_at >= level {
        shared.status.set(Status::Expired);
    }
    if shared.working_at.get().is_some_and(|at| at >= level) {
        shared.working_at.set(None);
    }
    if let Ok(mut executors) = shared.executors.try_borrow_mut() {
        executors.retain(|executor| executor.level < level);
    }
}
