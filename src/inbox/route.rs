//! Where a trigger's events go, what they hold, and whether they may go there.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashMap;

use super::source::InboxSource;
use crate::error::{Result, failure};
use crate::pg::backend::change_encoder::{ChangeEncoder, Columns};
use crate::pg::backend::row_change::RowChange;
use crate::pg::backend::server;
use crate::pg::backend::trigger::TriggerCall;
use crate::pg::text;
use crate::pg::watch::Watch;
use crate::{catalog, quote};

/// The columns that the trigger fills, and their types. An inbox must have the first five.
pub const FIELDS: [(&str, Oid); 18] = [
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
    ("order_hash", pg_sys::INT8OID),
    ("old_order_hash", pg_sys::INT8OID),
    ("source_index", pg_sys::INT8OID),
    ("id", pg_sys::INT8OID),
];
const REQUIRED: usize = 5;

/// One trigger's settings, kept until its table or its inbox changes.
pub struct Route {
    watch: Watch,
    /// The table that holds the rows.
    pub table: Oid,
    /// Whether that is a partition of the table which the events name.
    pub is_partition: bool,
    /// Whether a foreign key's action may change its rows.
    pub follows_foreign_key: bool,
    /// When `fence` last compared the encoder with its record.
    pub checked_in_epoch: Cell<u64>,
    pub inbox: Oid,
    pub inbox_name: String,
    pub inbox_owner: Oid,
    /// Where the inbox's ids come from, if that is the sequence that our inboxes share.
    pub sequence: Option<Oid>,
    /// In the database's encoding.
    pub names: [Vec<u8>; 2],
    pub table_token: u64,
    pub initial_copy: bool,
    pub encoder: ChangeEncoder,
}

thread_local! {
    static ROUTES: RefCell<FxHashMap<Oid, Rc<Route>>> = RefCell::default();
}

/// Refuses what could never work, both when a trigger is attached and when it first fires.
pub fn check_attachment(table: Oid, inbox: Oid) -> Result<()> {
    let name = catalog::table_name(inbox)?;
    let sql = format!(
        "SELECT $1 = $2 OR $1 IN (SELECT inbox FROM ({}) AS known)",
        super::INBOXES
    );
    if catalog::value(&sql, &[&table, &inbox])? {
        let (hint, table) = (
            "Attach it to the tables whose changes you need.",
            catalog::table_name(table)?,
        );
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
        columns
            .iter()
            .any(|column| column.0 == *wanted && fits(column.1.into(), *data_type))
    };
    match FIELDS[..REQUIRED].iter().find(|field| !has(field)) {
        Some((column, _)) => {
            let hint = "An inbox is a table with the first six columns of inflow.event_inbox. inflow.create_inbox makes one.";
            Err(failure!(
                ERRCODE_WRONG_OBJECT_TYPE,
                hint,
                "{name} is not an inbox: it lacks column \"{column}\", or its type"
            ))
        }
        None => Ok(()),
    }
}

pub fn fits(actual: Oid, wanted: Oid) -> bool {
    actual == wanted || (wanted, actual) == (pg_sys::TEXTOID, pg_sys::VARCHAROID)
}

pub fn token_of_attachment(id: u64) -> u64 {
    id << 1
}

/// The columns by which a table's rows are known. Version 0.1.0 preferred the replica identity, and
/// took no key that is deferrable. That holds until `upgrade` has dealt with its events.
fn key_columns(table: Oid, has_old_key: bool) -> Result<Option<Vec<String>>> {
    let sql = "SELECT ARRAY(
                   SELECT attname FROM unnest(indkey[:indnkeyatts - 1]) WITH ORDINALITY AS k (number, place)
                   JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number) ORDER BY place)
               FROM pg_index JOIN pg_class ON oid = indrelid WHERE indrelid = $1 AND indisvalid
                   AND ((indisprimary AND (indimmediate OR NOT $2)) OR (indisreplident AND relreplident = 'i'))
               ORDER BY indisprimary = $2 LIMIT 1";
    catalog::first(sql, &[&table, &has_old_key])
}

impl Route {
    fn read(call: &TriggerCall) -> Result<Route> {
        let change = call.change();
        let (watch, lineage) = (Watch::new(), change.lineage());
        lineage.iter().for_each(|&table| watch.add(table));
        let inherited = call.is_inherited().then(|| call.oid());
        let (source, inbox) = InboxSource::of_trigger(&call.arguments(), &lineage, inherited)?;
        Route::new(&source, inbox, &change, watch)
    }

    /// The route for the table of `change`, which is the source's table or a partition of it.
    pub fn new(
        source: &InboxSource,
        inbox: Oid,
        change: &RowChange,
        watch: Watch,
    ) -> Result<Route> {
        let table = change.lineage()[0];
        watch.add(inbox);
        check_attachment(table, inbox)?;
        let sql = "SELECT json_build_array(nspname, relname, relowner::int8)
                   FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace WHERE c.oid = $1";
        let (schema, name, _): (String, String, u32) =
            catalog::value(sql, &[&Oid::from(source.table)])?;
        let (_, _, owner): (String, String, u32) = catalog::value(sql, &[&inbox])?;
        let sql = "SELECT refobjid::int8 FROM pg_attrdef AS def
                   JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                   JOIN pg_depend ON (classid, objid, refclassid) = (def.tableoid, def.oid, 'pg_class'::regclass)
                   WHERE adrelid = $1 AND attname = 'id' AND atttypid = 'int8'::regtype
                       AND refobjid = 'inflow.event_inbox_id_seq'::regclass";
        let key = key_columns(table, source.has_old_key.unwrap_or(true))?;
        let columns = Columns {
            logged: source.columns.as_deref(),
            key: key.as_deref(),
            order_by: source.order_by.as_deref(),
            named_table: source.table.into(),
        };
        let by_name = || server::stable_hash(quote::qualified(&schema, &name).as_bytes(), 0);
        let actions = "SELECT FROM pg_constraint WHERE conrelid = $1 AND contype = 'f'
                           AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))";
        Ok(Route {
            watch,
            table,
            is_partition: table != source.table.into(),
            follows_foreign_key: catalog::run(actions, &[&table])? > 0,
            checked_in_epoch: Cell::new(0),
            inbox,
            inbox_name: catalog::table_name(inbox)?,
            inbox_owner: owner.into(),
            sequence: catalog::first::<u32>(sql, &[&inbox])?.map(Oid::from),
            table_token: source.id.map_or_else(by_name, token_of_attachment),
            names: [&schema, &name].map(|name| text::to_server(name).into_owned()),
            initial_copy: source.initial_copy,
            encoder: ChangeEncoder::new(change, columns),
        })
    }

    pub fn of(call: &TriggerCall) -> Result<Rc<Route>> {
        if let Some(route) = ROUTES.with_borrow(|routes| {
            routes
                .get(&call.oid())
                .filter(|r| r.watch.is_quiet())
                .cloned()
        }) {
            return Ok(route);
        }
        let route = Rc::new(Route::read(call)?);
        ROUTES.with_borrow_mut(|routes| routes.insert(call.oid(), route.clone()));
        Ok(route)
    }
}
