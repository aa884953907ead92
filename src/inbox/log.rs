//! The trigger: from a change to an event.

use std::cell::{Cell as Flag, RefCell};

use pgrx::pg_sys::{self, Oid};

use super::route::Route;
use super::sink::{self, Envelope, Sink, as_owner};
use super::{moved, nested};
use crate::error::{Result, failure};
use crate::pg::backend::change_encoder::EncodedChange;
use crate::pg::backend::server;
use crate::pg::backend::trigger::TriggerCall;
use crate::pg::events::{self, Event, Listener};

thread_local! {
    /// While a worker batches, the inboxes that stay open from event to event.
    static SINKS: RefCell<Vec<(Oid, Box<Sink>)>> = RefCell::default();
    static BATCHING: Flag<bool> = const { Flag::new(false) };
    static INBOX_RUNS_CODE: Flag<bool> = const { Flag::new(false) };
    static COPYING: Flag<bool> = const { Flag::new(false) };
    /// The buffers of the last event, for the next.
    static ENCODED: Flag<Option<Box<EncodedChange>>> = const { Flag::new(None) };
    static SOURCE_INDEX: Flag<Option<i64>> = const { Flag::new(None) };
    /// The inboxes in which an event has that index already.
    static INDEXED: RefCell<Vec<Oid>> = RefCell::default();
}

/// Tells the trigger the place in its source transaction of the change that is being applied.
#[inline]
pub fn set_source_index(index: Option<i64>) {
    SOURCE_INDEX.set(index);
    INDEXED.with_borrow_mut(Vec::clear);
    nested::forget();
}

/// A change can make several events, as when its row moves to another partition. Only the first gets
/// the index, or a consumer would take the others for repeats.
pub(super) fn take_source_index(inbox: Oid) -> Option<i64> {
    let index = SOURCE_INDEX.get()?;
    INDEXED.with_borrow_mut(|indexed| {
        let is_first = !indexed.contains(&inbox);
        indexed.extend(is_first.then_some(inbox));
        is_first.then_some(index)
    })
}

/// Tells the trigger that the changes which `work` makes are those of a copy.
pub fn during_copy<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            COPYING.set(self.0);
        }
    }
    let _restore = Restore(COPYING.replace(true));
    work()
}

/// Whether events may be written in batches: no inbox has been seen with code of its own, which
/// could tell.
pub fn can_batch() -> bool {
    !INBOX_RUNS_CODE.get()
}

/// From now until `end_batch`, or a rollback, events are queued. No other code may run in between.
pub fn begin_batch() {
    if !BATCHING.replace(true) {
        events::listen(Listener::Inbox, |event| {
            if matches!(event, Event::Aborted | Event::RolledBack(_)) {
                BATCHING.set(false);
                // Their writers hear of the rollback next, and must not be closed before that.
                SINKS.with_borrow_mut(|sinks| {
                    sinks
                        .iter_mut()
                        .for_each(|sink| sink.0 = pg_sys::InvalidOid)
                });
            }
            Ok(())
        });
    }
}

pub fn end_batch() {
    BATCHING.set(false);
    for (inbox, sink) in SINKS.take() {
        let _owner = (inbox != pg_sys::InvalidOid).then(|| as_owner(sink.owner()));
        drop(sink);
    }
}

/// The row becomes JSON as the user who changed it, since casts may run code.
pub fn log_change(call: &TriggerCall) -> Result<()> {
    if !call.is_after_each_change() {
        let hint = "Use AFTER ... FOR EACH ROW, or attach it with inflow.enable_inbox.";
        return Err(failure!(
            ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED,
            hint,
            "inflow.log_change must be fired AFTER each row"
        ));
    }
    let route = Route::of(call)?;
    if !route.initial_copy && (COPYING.get() || server::is_built_in_copy()) {
        return Ok(());
    }
    let (row, mut change) = (call.change(), ENCODED.take().unwrap_or_default());
    if route.encoder.encode(&row, &mut change) {
        let _owner = as_owner(route.inbox_owner);
        if BATCHING.get() {
            write_in_batch(call, &route, &change)?;
        } else {
            write_now(call, &route, &change)?;
        }
    }
    ENCODED.set(Some(change));
    Ok(())
}

/// No other trigger fires in a batch, so the events come in the order of their changes.
fn write_in_batch(call: &TriggerCall, route: &Route, change: &EncodedChange) -> Result<()> {
    let kept = SINKS.with_borrow_mut(|sinks| {
        let at = sinks.iter().position(|(inbox, _)| *inbox == route.inbox)?;
        Some(sinks.swap_remove(at).1)
    });
    let mut sink = kept.map_or_else(|| Sink::open(route).map(Box::new), Ok)?;
    if sink.runs_code() {
        INBOX_RUNS_CODE.set(true);
        return Err(failure!(
            ERRCODE_T_R_SERIALIZATION_FAILURE,
            "The transaction is applied again, without batches.",
            "inbox {} has code of its own",
            route.inbox_name
        ));
    }
    let [old_row, _] = sink::row_hashes(route, call.operation(), change);
    let envelope = Envelope {
        operation: call.operation(),
        id: None,
        source_index: take_source_index(route.inbox),
        moved_from: moved::origin_of(call, route, old_row),
    };
    sink.write(route, change, envelope)?;
    SINKS.with_borrow_mut(|sinks| sinks.push((route.inbox, sink)));
    Ok(())
}

fn write_now(call: &TriggerCall, route: &Route, change: &EncodedChange) -> Result<()> {
    let (operation, is_nested) = (call.operation(), call.is_nested());
    let source_index = (!is_nested).then(|| take_source_index(route.inbox));
    let [old, new] = sink::row_hashes(route, operation, change);
    let moved_from = moved::origin_of(call, route, old);
    nested::in_order(call, route, [old.or(moved_from), new], |id| {
        let envelope = Envelope {
            operation,
            id,
            source_index: source_index.flatten(),
            moved_from,
        };
        Sink::open(route)?.write(route, change, envelope)
    })
}
