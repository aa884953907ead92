//! Joining the two events of a row that moves between partitions.
//!
//! A provider sends such a move as a delete and an insert, with nothing to say that they belong
//! together. So an insert waits for a delete in another partition that came right before it. Where
//! that was no move, it only waits needlessly.

use std::cell::RefCell;

use pgrx::pg_sys::Oid;

use super::route::Route;
use crate::pg::backend::trigger::{Operation, TriggerCall};
use crate::pg::events::{self, Event, Listener};

struct Deleted {
    /// The inbox, the table and the depth of triggers. What other triggers log between the two
    /// events is deeper.
    stream: (Oid, u64, i32),
    partition: Oid,
    row: i64,
}

thread_local! {
    /// The streams whose last event was a delete.
    static DELETED: RefCell<Vec<Deleted>> = RefCell::default();
}

/// Notes an event, and returns the hash that its row may have had in another partition.
pub fn origin_of(call: &TriggerCall, route: &Route, old_row: Option<i64>) -> Option<i64> {
    if !route.is_partition {
        return None;
    }
    DELETED.with_borrow_mut(|deleted| {
        let operation = call.operation();
        if deleted.is_empty() && operation != Operation::Delete {
            return None;
        }
        let stream = (route.inbox, route.table_token, call.depth());
        let at = deleted.iter().position(|last| last.stream == stream);
        let last = at.map(|at| deleted.swap_remove(at));
        if operation == Operation::Delete {
            events::listen(Listener::MovedRows, |event| {
                if matches!(event, Event::Committed | Event::Aborted) {
                    DELETED.with_borrow_mut(Vec::clear);
                }
                Ok(())
            });
            deleted.push(Deleted {
                stream,
                partition: route.table,
                row: old_row?,
            });
        }
        let last = last.filter(|last| last.partition != route.table)?;
        (operation == Operation::Insert).then_some(last.row)
    })
}
