//! The trigger: from a change to an event.

use std::cell::{Cell as Flag, RefCell};

use pgrx::pg_sys::{self, Oid, RepOriginId};

use super::order;
use super::route::{FIELDS, Route, fits};
use crate::cell::Cell;
use crate::error::{Error, Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::trigger::{EncodedChange, Operation, TriggerCall};
use crate::pg::events::{self, Event, Listener};
use crate::pg::modify::Descriptor;
use crate::pg::user::{self, Impersonation};
use crate::pg::{origin, text};
use crate::writer::{RelationWriter, ReplicatedRow};

/// An inbox, open for writing.
struct Sink {
    writer: RelationWriter,
    owner: Oid,
    row: ReplicatedRow,
    positions: [Option<usize>; FIELDS.len()],
    change: EncodedChange,
    origin: Option<(RepOriginId, Option<Vec<u8>>)>,
}

thread_local! {
    /// While a worker batches, the inboxes that stay open from event to event.
    static SINKS: RefCell<Vec<(Oid, Box<Sink>)>> = RefCell::default();
    static BATCHING: Flag<bool> = const { Flag::new(false) };
    static INBOX_RUNS_CODE: Flag<bool> = const { Flag::new(false) };
    static COPYING: Flag<bool> = const { Flag::new(false) };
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
        let _owner = (inbox != pg_sys::InvalidOid).then(|| as_owner(sink.owner));
        drop(sink);
    }
}

fn as_owner(owner: Oid) -> Option<Impersonation> {
    (owner != user::current()).then(|| Impersonation::restricted(owner))
}

impl Sink {
    fn open(route: &Route, change: EncodedChange) -> Result<Box<Sink>> {
        let writer = RelationWriter::open(route.inbox)?;
        super::wake::at_commit(&route.inbox_name);
        let position = |descriptor: &Descriptor, (name, data_type): (&str, Oid)| {
            descriptor
                .position(name)
                .filter(|&position| fits(descriptor.columns()[position].type_oid(), data_type))
        };
        let positions = FIELDS.map(|field| position(writer.descriptor(), field));
        Ok(Box::new(Sink {
            row: writer.new_replicated_row(),
            writer,
            owner: route.inbox_owner,
            positions,
            change,
            origin: None,
        }))
    }

    fn write(&mut self, route: &Route, operation: Operation) -> Result<()> {
        let (has_old, has_new, name): (bool, bool, &[u8]) = match operation {
            Operation::Insert => (false, true, b"INSERT"),
            Operation::Update => (true, true, b"UPDATE"),
            Operation::Delete => (true, false, b"DELETE"),
            Operation::Truncate => (false, false, b"TRUNCATE"),
        };
        if self.origin.as_ref().map(|known| known.0) != origin::current() {
            let name = |id| {
                Ok::<_, Error>((
                    id,
                    origin::name(id)?.map(|name| text::to_server(&name).into_owned()),
                ))
            };
            self.origin = origin::current().map(name).transpose()?;
        }
        let source = self.origin.as_ref().and_then(|known| known.1.as_deref());
        // The built-in subscriber does not say which source transaction it is applying.
        let stamp = Some(origin::stamp()).filter(|stamp| source.is_some() && stamp.lsn != 0);
        let change = &self.change;
        let [old_hash, new_hash] =
            [&change.old, &change.new].map(|side| order::row_hash(route.table_token, side.hash));
        let hash = if has_new {
            new_hash
        } else if has_old {
            old_hash
        } else {
            order::table_hash(route.table_token)
        };

        let [
            table_name,
            operation,
            old_data,
            new_data,
            created_at,
            schema_name,
            row_key,
            source_name,
            source_lsn,
            source_time,
            attempts,
            available_at,
            row_hash,
            old_row_hash,
        ] = self.positions;
        let cells = &mut self.row.cells;
        cells.clear();
        let mut set = |position: Option<usize>, cell: Option<Cell>| {
            position.map(|at| cells.set(at, cell.unwrap_or(Cell::Null)))
        };
        for (position, text) in [
            (schema_name, Some(&*route.names[0])),
            (table_name, Some(&route.names[1])),
            (operation, Some(name)),
            (source_name, source),
        ] {
            set(position, text.map(Cell::Text));
        }
        let now = server::now();
        for (position, number) in [
            (created_at, Some(now)),
            (available_at, Some(now)),
            (source_lsn, stamp.map(|stamp| stamp.lsn as i64)),
            (source_time, stamp.map(|stamp| stamp.time)),
            (row_hash, Some(hash)),
            (
                old_row_hash,
                Some(old_hash).filter(|_| has_old && old_hash != hash),
            ),
        ] {
            set(
                position,
                number
                    .map(i64::to_be_bytes)
                    .as_ref()
                    .map(|bytes| Cell::Binary(bytes)),
            );
        }
        set(attempts, Some(Cell::Binary(&[0; 4])));
        let has_key = (has_old || has_new) && route.encoder.has_key();
        for (position, present, json) in [
            (old_data, has_old, &change.old.data),
            (new_data, has_new, &change.new.data),
            (row_key, has_key, &change.key),
        ] {
            match position {
                Some(position) if present => cells.set_jsonb(position, json),
                Some(position) => cells.set(position, Cell::Null),
                None => {}
            }
        }
        self.writer.queue_insert(&self.row)
    }
}

/// The row becomes JSON as the user who changed it, since casts may run code. The event is written
/// as the inbox's owner, so that the inbox's own code never runs with that user's rights.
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
    let is_this_inbox = |(inbox, _): &(Oid, _)| *inbox == route.inbox;
    let mut kept = SINKS.with_borrow_mut(|sinks| {
        sinks
            .iter()
            .position(is_this_inbox)
            .map(|at| sinks.swap_remove(at).1)
    });
    let mut fresh = EncodedChange::default();
    if route.encoder.encode(
        call,
        kept.as_mut().map_or(&mut fresh, |sink| &mut sink.change),
    ) {
        let _owner = as_owner(route.inbox_owner);
        let mut sink = kept.take().map_or_else(|| Sink::open(&route, fresh), Ok)?;
        if BATCHING.get() && !sink.writer.traits().is_plain() {
            INBOX_RUNS_CODE.set(true);
            let (hint, name) = (
                "The transaction is applied again, without batches.",
                &route.inbox_name,
            );
            return Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                hint,
                "inbox {name} has code of its own"
            ));
        }
        sink.write(&route, call.operation())?;
        kept = BATCHING.get().then_some(sink);
    }
    SINKS.with_borrow_mut(|sinks| sinks.extend(kept.map(|sink| (route.inbox, sink))));
    Ok(())
}
