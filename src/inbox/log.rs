//! The trigger: from a change to an event.

use std::cell::{Cell as Flag, RefCell};
use std::rc::Rc;

use pgrx::pg_sys::{self, Oid, RepOriginId};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::order;
use crate::cell::Cell;
use crate::error::{Error, Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::trigger::{ChangeEncoder, EncodedChange, Operation, TriggerCall};
use crate::pg::events::{self, Event, Listener};
use crate::pg::table::Descriptor;
use crate::pg::user::{self, Impersonation};
use crate::pg::watch::Watch;
use crate::pg::{origin, text};
use crate::writer::{RelationWriter, ReplicatedRow};
use crate::{catalog, quote};

/// The columns that the trigger fills, and their types. An inbox must have the first five, and `id`.
const FIELDS: [(&str, Oid); 14] = [
    ("table_name", pg_sys::TEXTOID),
    ("operation", pg_sys::TEXTOID),
    ("old_data", pg_sys::JSONBOID),
    ("new_data", pg_sys::JSONBOID),
    ("created_at", pg_sys::TIMESTAMPTZOID),
    ("schema_name", pg_sys::TEXTOID),
    ("row_key", pg_sys::JSONBOID),
    ("source", pg_sys::TEXTOID),
    ("source_lsn", pg_sys::PG_LSNOID),
    ("source_time", pg_sys::TIMESTAMPTZOID),
    ("attempts", pg_sys::INT4OID),
    ("available_at", pg_sys::TIMESTAMPTZOID),
    ("row_hash", pg_sys::INT8OID),
    ("old_row_hash", pg_sys::INT8OID),
];
const REQUIRED: usize = 5;

/// One trigger's settings, kept until its table or its inbox changes.
struct Route {
    watch: Watch,
    inbox: Oid,
    inbox_name: String,
    inbox_owner: Oid,
    /// In the database's encoding.
    names: [Vec<u8>; 2],
    table_token: u64,
    initial_copy: bool,
    encoder: ChangeEncoder,
}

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
    static ROUTES: RefCell<FxHashMap<Oid, Rc<Route>>> = RefCell::default();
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

/// Whether events may be written in batches: no inbox has been seen with code of its own, which could tell.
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
                SINKS.with_borrow_mut(|sinks| sinks.iter_mut().for_each(|sink| sink.0 = pg_sys::InvalidOid));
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

/// Refuses what could never work, both when a trigger is attached and when it first fires.
pub(super) fn check_attachment(table: Oid, inbox: Oid) -> Result<()> {
    let name = catalog::table_name(inbox)?;
    let sql = format!("SELECT $1 = $2 OR $1 IN (SELECT inbox FROM ({}) AS known)", super::INBOXES);
    if catalog::value(&sql, &[&table, &inbox])? {
        let (hint, table) = ("Attach it to the tables whose changes you need.", catalog::table_name(table)?);
        return Err(failure!(
            ERRCODE_INVALID_OBJECT_DEFINITION,
            hint,
            "cannot log the changes of {table}, which is an inbox"
        ));
    }
    let sql = "SELECT json_build_array(attname, atttypid::int8) FROM pg_attribute JOIN pg_class ON oid = attrelid
               WHERE attrelid = $1 AND relkind IN ('r', 'p')";
    let columns: Vec<(String, u32)> = catalog::query(sql, &[&inbox])?;
    let has = |(wanted, data_type): &(&str, Oid)| {
        columns.iter().any(|column| column.0 == *wanted && fits(column.1.into(), *data_type))
    };
    match FIELDS[..REQUIRED].iter().find(|field| !has(field)) {
        Some((column, _)) => {
            let hint =
                "An inbox is a table with the first six columns of inflow.event_inbox. inflow.create_inbox makes one.";
            Err(failure!(
                ERRCODE_WRONG_OBJECT_TYPE,
                hint,
                "{name} is not an inbox: it lacks column \"{column}\", or its type"
            ))
        }
        None => Ok(()),
    }
}

fn fits(actual: Oid, wanted: Oid) -> bool {
    actual == wanted || (wanted, actual) == (pg_sys::TEXTOID, pg_sys::VARCHAROID)
}

#[derive(Deserialize)]
struct Source {
    table: u32,
    inbox: Option<u32>,
    columns: Option<Vec<String>>,
    initial_copy: bool,
}

impl Source {
    /// `enable_inbox` checked its caller's rights, and left a row. Nobody can borrow that row for another table.
    fn attached(id: &str, lineage: &[Oid]) -> Result<Option<Source>> {
        let sql = "SELECT relation::oid::int8 AS table, (SELECT oid::int8 FROM pg_class WHERE oid = inbox) AS inbox,
                       columns, initial_copy FROM inflow.inbox_source WHERE id = $1";
        let source: Option<Source> = catalog::first(sql, &[&id.parse::<i64>().ok()])?;
        Ok(source.filter(|source| lineage.contains(&source.table.into())))
    }

    /// For a trigger made with CREATE TRIGGER. It may write to the default inbox, since attaching it takes a grant, and
    /// to any other only if the table's owner could.
    fn by_hand(call: &TriggerCall, name: Option<&String>, lineage: &[Oid]) -> Result<Source> {
        let sql = "SELECT tgrelid::int8 FROM unnest($1) WITH ORDINALITY AS l (oid, place)
                   JOIN pg_trigger ON tgrelid = l.oid AND tgname = (SELECT tgname FROM pg_trigger WHERE oid = $2)
                   WHERE tgparentid = 0 ORDER BY place LIMIT 1";
        let tables: Vec<i64> = lineage.iter().map(|oid| oid.to_u32().into()).collect();
        let top = if call.is_inherited() { catalog::first(sql, &[&tables, &call.oid()])? } else { None };
        let table: u32 = top.unwrap_or(lineage[0].into());
        // A bare name is looked for beside the table, and then among our inboxes, whatever the writer's search_path.
        let sql = "SELECT json_build_array(c.oid::int8,
                       c.oid = 'inflow.event_inbox'::regclass OR has_table_privilege(t.relowner, c.oid, 'INSERT'))
                   FROM pg_class AS t, parse_ident($1) AS parts, pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
                   WHERE t.oid = $2 AND c.relname = parts[cardinality(parts)] AND CASE cardinality(parts)
                       WHEN 1 THEN n.oid = t.relnamespace OR n.nspname IN ('inflow', 'public') ELSE n.nspname = parts[1] END
                   ORDER BY n.oid <> t.relnamespace, n.nspname LIMIT 1";
        let name = name.map_or("inflow.event_inbox", String::as_str);
        let inbox = match catalog::first::<(u32, bool)>(sql, &[&name, &Oid::from(table)])? {
            Some((_, false)) => {
                let hint =
                    "Grant INSERT on it to the owner of the trigger's table, or attach it with inflow.enable_inbox.";
                return Err(failure!(ERRCODE_INSUFFICIENT_PRIVILEGE, hint, "permission denied for inbox {name}"));
            }
            found => found.map(|(inbox, _)| inbox),
        };
        Ok(Source { table, inbox, columns: None, initial_copy: false })
    }
}

impl Route {
    fn read(call: &TriggerCall) -> Result<Route> {
        let (watch, lineage, arguments) = (Watch::new(), call.lineage(), call.arguments());
        lineage.iter().for_each(|&table| watch.add(table));
        let attached = arguments.get(1).map_or(Ok(None), |id| Source::attached(id, &lineage))?;
        let token = attached.as_ref().and_then(|_| arguments[1].parse::<u64>().ok());
        let source = attached.map_or_else(|| Source::by_hand(call, arguments.first(), &lineage), Ok)?;
        let Some(inbox) = source.inbox.map(Oid::from) else {
            let (hint, name) =
                ("Drop the trigger, which \\d on its table shows.", arguments.first().map_or("", String::as_str));
            return Err(failure!(
                ERRCODE_UNDEFINED_TABLE,
                hint,
                "the inbox {name} of this table's trigger does not exist"
            ));
        };
        watch.add(inbox);
        check_attachment(lineage[0], inbox)?;
        let sql = "SELECT json_build_array(nspname, relname, relowner::int8)
                   FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace WHERE c.oid = $1";
        let (schema, name, _): (String, String, u32) = catalog::value(sql, &[&Oid::from(source.table)])?;
        let (_, _, owner): (String, String, u32) = catalog::value(sql, &[&inbox])?;
        Ok(Route {
            watch,
            inbox,
            inbox_name: catalog::table_name(inbox)?,
            inbox_owner: owner.into(),
            table_token: token
                .map_or_else(|| server::stable_hash(quote::qualified(&schema, &name).as_bytes(), 0), |id| id << 1),
            names: [schema, name].map(|name| text::to_server(&name).into_owned()),
            initial_copy: source.initial_copy,
            encoder: ChangeEncoder::new(call, source.columns.as_deref()),
        })
    }

    fn of(call: &TriggerCall) -> Result<Rc<Route>> {
        if let Some(route) =
            ROUTES.with_borrow(|routes| routes.get(&call.oid()).filter(|r| r.watch.is_quiet()).cloned())
        {
            return Ok(route);
        }
        let route = Rc::new(Route::read(call)?);
        ROUTES.with_borrow_mut(|routes| routes.insert(call.oid(), route.clone()));
        Ok(route)
    }
}

impl Sink {
    fn open(route: &Route, change: EncodedChange) -> Result<Box<Sink>> {
        let writer = RelationWriter::open(route.inbox)?;
        super::wake::at_commit(&route.inbox_name);
        let position = |descriptor: &Descriptor, (name, data_type): (&str, Oid)| {
            descriptor.position(name).filter(|&position| fits(descriptor.columns()[position].type_oid(), data_type))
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
            let name = |id| Ok::<_, Error>((id, origin::name(id)?.map(|name| text::to_server(&name).into_owned())));
            self.origin = origin::current().map(name).transpose()?;
        }
        let source = self.origin.as_ref().and_then(|known| known.1.as_deref());
        // The built-in subscriber does not say which source transaction it is applying.
        let stamp = Some(origin::stamp()).filter(|stamp| source.is_some() && stamp.lsn != 0);
        let change = &self.change;
        let [old_hash, new_hash] = [&change.old, &change.new].map(|side| order::row_hash(route.table_token, side.hash));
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
        let mut set =
            |position: Option<usize>, cell: Option<Cell>| position.map(|at| cells.set(at, cell.unwrap_or(Cell::Null)));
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
            (old_row_hash, Some(old_hash).filter(|_| has_old && old_hash != hash)),
        ] {
            set(position, number.map(i64::to_be_bytes).as_ref().map(|bytes| Cell::Binary(bytes)));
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

/// The row becomes JSON as the user who changed it, since casts may run code. The event is written as the inbox's
/// owner, so that the inbox's own code never runs with that user's rights.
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
    let mut kept =
        SINKS.with_borrow_mut(|sinks| sinks.iter().position(is_this_inbox).map(|at| sinks.swap_remove(at).1));
    let mut fresh = EncodedChange::default();
    if route.encoder.encode(call, kept.as_mut().map_or(&mut fresh, |sink| &mut sink.change)) {
        let _owner = as_owner(route.inbox_owner);
        let mut sink = kept.take().map_or_else(|| Sink::open(&route, fresh), Ok)?;
        if BATCHING.get() && !sink.writer.traits().is_plain() {
            INBOX_RUNS_CODE.set(true);
            let (hint, name) = ("The transaction is applied again, without batches.", &route.inbox_name);
            return Err(failure!(ERRCODE_T_R_SERIALIZATION_FAILURE, hint, "inbox {name} has code of its own"));
        }
        sink.write(&route, call.operation())?;
        kept = BATCHING.get().then_some(sink);
    }
    SINKS.with_borrow_mut(|sinks| sinks.extend(kept.map(|sink| (route.inbox, sink))));
    Ok(())
}
