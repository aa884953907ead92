//! What SQL functions leave for the end of their transaction, so that a rollback leaves nothing
//! behind.

use std::cell::RefCell;
use std::time::Duration;

use pgrx::pg_sys::SubTransactionId;

use crate::catalog::subscription::Subscription;
use crate::error::{Result, failure};
use crate::pg::backend::lock::Lock;
use crate::pg::backend::{process, server};
use crate::pg::events::{self, Event, Listener};
use crate::pg::transaction;
use crate::shmem::{Shared, SharedState};

enum Task {
    /// Have the subscription's worker look at the catalog, however the transaction ends.
    Announce(i64),
    /// Something that no rollback could undo, such as dropping a slot.
    BeforeCommit(Box<dyn FnOnce() -> Result<()>>),
    AfterCommit(Box<dyn FnOnce()>),
    /// It is new, so a rollback frees its entry.
    Created(i64),
}

thread_local! {
    static TASKS: RefCell<Vec<(SubTransactionId, Task)>> = RefCell::default();
}

fn add(task: Task) {
    events::listen(Listener::Subscriptions, on_event);
    TASKS.with_borrow_mut(|tasks| tasks.push((transaction::current_level(), task)));
}

fn entry(id: i64) -> Option<Shared> {
    SharedState::find(server::database(), id)
}

pub fn announce(subscription: &Subscription) {
    add(Task::Announce(subscription.id));
}

/// Makes room for a subscription in shared memory. Its worker starts after the commit.
pub fn register(subscription: &Subscription) -> Result<()> {
    if entry(subscription.id).is_none() {
        SharedState::find_or_add(server::database(), subscription.id, subscription.owner())?;
        add(Task::Created(subscription.id));
    }
    let (id, owner) = (subscription.id, subscription.owner_oid);
    add(Task::AfterCommit(Box::new(move || {
        entry(id)
            .into_iter()
            .for_each(|entry| entry.set_owner(owner.into()))
    })));
    announce(subscription);
    Ok(())
}

pub fn unregister(subscription: &Subscription) {
    let id = subscription.id;
    add(Task::AfterCommit(Box::new(move || {
        entry(id).into_iter().for_each(|entry| entry.remove(id))
    })));
}

pub fn before_commit(action: impl FnOnce() -> Result<()> + 'static) {
    add(Task::BeforeCommit(Box::new(action)));
}

/// Logs what has been done to a subscription, unless the transaction rolls back.
pub fn log(subscription: &Subscription, event: String) {
    let subscription = subscription.clone();
    before_commit(move || {
        subscription.log(event);
        Ok(())
    });
}

/// Whether this transaction has changed the subscription, which its worker cannot see yet.
pub fn has_changed(id: i64) -> bool {
    TASKS.with_borrow(|tasks| {
        tasks
            .iter()
            .any(|task| matches!(task.1, Task::Announce(changed) if changed == id))
    })
}

/// Returns when none of the subscription's processes runs. None starts until the transaction ends.
pub fn stop_workers(subscription: &Subscription) {
    while !Lock::Run(subscription.id).try_take() {
        entry(subscription.id)
            .into_iter()
            .flat_map(SharedState::pids)
            .for_each(process::terminate);
        process::wait(Duration::from_millis(5), None);
    }
}

fn on_event(event: Event) -> Result<()> {
    let take = |wanted: &dyn Fn(&(SubTransactionId, Task)) -> bool| {
        TASKS.with_borrow_mut(|tasks| {
            tasks
                .extract_if(.., |task| wanted(task))
                .map(|task| task.1)
                .collect::<Vec<_>>()
        })
    };
    let (tasks, kept) = match event {
        Event::BeforePrepare if TASKS.with_borrow(|tasks| !tasks.is_empty()) => {
            let hint = "Change subscriptions in a transaction that commits at once.";
            return Err(failure!(
                ERRCODE_FEATURE_NOT_SUPPORTED,
                hint,
                "cannot PREPARE a transaction that has changed a subscription"
            ));
        }
        Event::BeforePrepare | Event::BeforeRelease(_) => return Ok(()),
        Event::BeforeCommit => (take(&|task| matches!(task.1, Task::BeforeCommit(_))), true),
        Event::Committed => (take(&|_| true), true),
        Event::Aborted => (take(&|_| true), false),
        Event::RolledBack(level) => (take(&|task| task.0 >= level), false),
    };
    let mut announcements = Vec::new();
    for task in tasks {
        match task {
            Task::BeforeCommit(action) if kept => transaction::with_snapshot(action)?,
            Task::AfterCommit(action) if kept => action(),
            Task::Created(id) if !kept => entry(id).into_iter().for_each(|entry| entry.remove(id)),
            Task::Announce(id) => announcements.push(id),
            _ => {}
        }
    }
    // After a savepoint's rollback, an outer level may hold changes that a worker could not see
    // yet. It would take a new subscription for one that is gone.
    announcements.retain(|&id| !has_changed(id));
    for entry in announcements.into_iter().filter_map(entry) {
        entry.reset_backoff();
        entry.announce_change();
    }
    Ok(())
}
