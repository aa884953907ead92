//! Writing events to an inbox.

use pgrx::pg_sys::{Oid, RepOriginId};

use super::route::{FIELDS, Route, fits};
use super::{fence, order};
use crate::cell::Cell;
use crate::error::Result;
use crate::pg::backend::change_encoder::EncodedChange;
use crate::pg::backend::server;
use crate::pg::backend::trigger::Operation;
use crate::pg::modify::Descriptor;
use crate::pg::user::{self, Impersonation};
use crate::pg::{origin, text};
use crate::writer::{RelationWriter, ReplicatedRow};

/// An inbox is opened, written and closed as its owner, so that its own code never runs with the
/// rights of whoever changed the row.
pub fn as_owner(owner: Oid) -> Option<Impersonation> {
    (owner != user::current()).then(|| Impersonation::restricted(owner))
}

/// What an event holds that its rows do not say.
pub struct Envelope {
    pub operation: Operation,
    /// Left to the inbox's default if `None`.
    pub id: Option<i64>,
    pub source_index: Option<i64>,
    /// For an insert, the hash that its row may have had in another partition.
    pub moved_from: Option<i64>,
}

/// The hashes of a change's row, before and after it.
pub fn row_hashes(route: &Route, operation: Operation, change: &EncodedChange) -> [Option<i64>; 2] {
    let (has_old, has_new, _) = shape(operation);
    [(has_old, &change.old), (has_new, &change.new)]
        .map(|(has_it, side)| has_it.then(|| order::row_hash(route.table_token, side.hash)))
}

/// Whether it has an old row and a new one, and its name.
fn shape(operation: Operation) -> (bool, bool, &'static [u8]) {
    match operation {
        Operation::Insert => (false, true, b"INSERT"),
        Operation::Update => (true, true, b"UPDATE"),
        Operation::Delete => (true, false, b"DELETE"),
        Operation::Truncate => (false, false, b"TRUNCATE"),
        Operation::Snapshot => (false, true, b"SNAPSHOT"),
    }
}

/// An event's main hash, and the one from before the change if that is another.
fn as_stored([old, new]: [Option<i64>; 2]) -> [Option<i64>; 2] {
    let main = new.or(old);
    [main, old.filter(|_| old != main)]
}

/// An inbox, open for writing.
pub struct Sink {
    writer: RelationWriter,
    owner: Oid,
    row: ReplicatedRow,
    positions: [Option<usize>; FIELDS.len()],
    origin: Option<(RepOriginId, Option<Vec<u8>>)>,
}

impl Sink {
    pub fn open(route: &Route) -> Result<Sink> {
        let writer = RelationWriter::open(route.inbox)?;
        super::wake::at_commit(&route.inbox_name);
        let position = |descriptor: &Descriptor, (name, data_type): (&str, Oid)| {
            descriptor
                .position(name)
                .filter(|&position| fits(descriptor.columns()[position].type_oid(), data_type))
        };
        Ok(Sink {
            positions: FIELDS.map(|field| position(writer.descriptor(), field)),
            row: writer.new_replicated_row(),
            writer,
            owner: route.inbox_owner,
            origin: None,
        })
    }

    pub fn owner(&self) -> Oid {
        self.owner
    }

    pub fn runs_code(&self) -> bool {
        !self.writer.traits().is_plain()
    }

    fn follow_origin(&mut self) -> Result<()> {
        match origin::current() {
            None => self.origin = None,
            Some(id) if self.origin.as_ref().is_some_and(|known| known.0 == id) => {}
            Some(id) => {
                let name = origin::name(id)?.map(|name| text::to_server(&name).into_owned());
                self.origin = Some((id, name));
            }
        }
        Ok(())
    }

    /// The event may be queued until the sink is dropped.
    pub fn write(
        &mut self,
        route: &Route,
        change: &EncodedChange,
        envelope: Envelope,
    ) -> Result<()> {
        self.follow_origin()?;
        let (has_old, has_new, name) = shape(envelope.operation);
        let source = self.origin.as_ref().and_then(|known| known.1.as_deref());
        // The built-in subscriber does not say which source transaction it is applying.
        let stamp = Some(origin::stamp()).filter(|stamp| source.is_some() && stamp.lsn != 0);
        let [old, new] = row_hashes(route, envelope.operation, change);
        let rows = fence::due(route)?.unwrap_or([old.or(envelope.moved_from), new]);
        let [hash, old_hash] = as_stored(rows);
        let ordered_by =
            [&change.old, &change.new].map(|side| side.order_hash.map(order::order_hash));
        let [ordered_by, was_ordered_by] = as_stored(ordered_by);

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
            order_hash,
            old_order_hash,
            source_index,
            id,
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
            (id.filter(|_| envelope.id.is_some()), envelope.id),
            (created_at, Some(now)),
            (available_at, Some(now)),
            (source_lsn, stamp.map(|stamp| stamp.lsn as i64)),
            (source_time, stamp.map(|stamp| stamp.time)),
            (source_index, stamp.and(envelope.source_index)),
            (
                row_hash,
                hash.or(Some(order::table_hash(route.table_token))),
            ),
            (old_row_hash, old_hash),
            (order_hash, ordered_by),
            (old_order_hash, was_ordered_by),
        ] {
            let bytes = number.map(i64::to_be_bytes);
            set(position, bytes.as_ref().map(|bytes| Cell::Binary(bytes)));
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
