//! Tells modules when transactions and subtransactions end.

use std::cell::RefCell;
use std::ffi::c_void;

use pgrx::pg_sys::{self, SubTransactionId, SubXactEvent, XactEvent};

use crate::error::Result;

/// Ids of subtransactions only grow, so what happened at a level `>=` the one that ends happened
/// inside it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// Deferred triggers have run. An error still aborts the transaction.
    BeforeCommit,
    BeforePrepare,
    BeforeRelease(SubTransactionId),
    /// The transaction has committed or is prepared. From here on, an error would restart the
    /// server.
    Committed,
    Aborted,
    RolledBack(SubTransactionId),
}

/// Listeners hear of an event in this order. Those that write come before the check for open
/// writers, and the origin, after which nothing should fail, is last.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "extension"), allow(dead_code))]
pub enum Listener {
    Inbox,
    NestedEvents,
    MovedRows,
    Fences,
    Notifications,
    Subscriptions,
    SpiResults,
    Writers,
    Origin,
}

const LISTENERS: usize = Listener::Origin as usize + 1;

type Handler = fn(Event) -> Result<()>;

thread_local! {
    static HANDLERS: RefCell<[Option<Handler>; LISTENERS]> = const { RefCell::new([None; LISTENERS]) };
}

/// Has `handler` called for the rest of the session.
pub fn listen(listener: Listener, handler: Handler) {
    if HANDLERS.with_borrow(|handlers| handlers.iter().all(Option::is_none)) {
        // SAFETY: the callbacks are static functions, and the server never unloads a library.
        unsafe {
            pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
            pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
        }
    }
    HANDLERS.with_borrow_mut(|handlers| handlers[listener as usize] = Some(handler));
}

fn announce(event: Event) {
    // Rust may have dropped its thread-locals by the time that an exiting process aborts its
    // transaction.
    for place in 0..LISTENERS {
        if let Ok(Some(handler)) = HANDLERS.try_with(|handlers| handlers.borrow()[place]) {
            handler(event).unwrap_or_else(|error| error.raise());
        }
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => announce(Event::BeforeCommit),
        XactEvent::XACT_EVENT_PRE_PREPARE => announce(Event::BeforePrepare),
        XactEvent::XACT_EVENT_COMMIT | XactEvent::XACT_EVENT_PREPARE => announce(Event::Committed),
        XactEvent::XACT_EVENT_ABORT => announce(Event::Aborted),
        _ => {}
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: SubXactEvent::Type,
    level: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    match event {
        SubXactEvent::SUBXACT_EVENT_PRE_COMMIT_SUB => announce(Event::BeforeRelease(level)),
        SubXactEvent::SUBXACT_EVENT_ABORT_SUB => announce(Event::RolledBack(level)),
        _ => {}
    }
}
