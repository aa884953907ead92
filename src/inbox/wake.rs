//! Notifying consumers. That waits for the commit, because a transaction that has notified cannot
//! be prepared.

use std::cell::RefCell;

use pgrx::pg_sys::SubTransactionId;

use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::events::{self, Event, Listener};
use crate::pg::transaction;

thread_local! {
    /// The inboxes to announce, each with the level that first asked.
    static DUE: RefCell<Vec<(SubTransactionId, String)>> = RefCell::default();
    /// The inboxes that transactions which this process prepared have written to.
    static PREPARED: RefCell<Vec<String>> = RefCell::default();
}

pub fn at_commit(inbox: &str) {
    events::listen(Listener::Notifications, on_event);
    DUE.with_borrow_mut(|due| {
        if due.iter().all(|(_, name)| name != inbox) {
            due.push((transaction::current_level(), inbox.to_owned()));
        }
    });
}

/// For a worker that has just committed a transaction that it had prepared.
pub fn after_commit_prepared() -> Result<()> {
    let inboxes = PREPARED.with_borrow(Vec::clone);
    if inboxes.is_empty() {
        Ok(())
    } else {
        transaction::transaction(|| inboxes.iter().try_for_each(|name| notify(name)))
    }
}

fn notify(inbox: &str) -> Result<()> {
    server::notify(c"inflow_inbox", inbox)
}

fn on_event(event: Event) -> Result<()> {
    match event {
        Event::BeforeCommit => DUE.take().iter().try_for_each(|(_, inbox)| notify(inbox))?,
        Event::BeforePrepare => PREPARED.with_borrow_mut(|prepared| {
            prepared.extend(DUE.take().into_iter().map(|(_, inbox)| inbox));
            prepared.sort_unstable();
            prepared.dedup();
        }),
        Event::RolledBack(level) => {
            DUE.with_borrow_mut(|due| due.retain(|(asked_at, _)| *asked_at < level))
        }
        Event::Aborted => DUE.with_borrow_mut(Vec::clear),
        Event::Committed | Event::BeforeRelease(_) => {}
    }
    Ok(())
}
