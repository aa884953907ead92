//! The inbox: a trigger turns changes into events, and consumers claim them, in order for each row.

pub mod attach;
pub mod backfill;
pub mod claim;
pub mod consume;
pub mod dead;
mod direct;
mod fence;
pub mod joined;
pub mod log;
mod moved;
mod nested;
mod order;
mod route;
mod select;
pub mod setup;
mod sink;
mod source;
pub mod truncate;
pub mod upgrade;
pub mod wake;

use std::cell::RefCell;
use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::catalog;
use crate::error::{Error, Result, failure};
use crate::pg::user;
use crate::pg::watch::Watch;

/// An inbox's columns, in the order of `inflow.event_inbox`.
const COLUMNS: &str = "id, table_name, operation, old_data, new_data, created_at, schema_name, row_key, source, \
    source_lsn, source_time, attempts, available_at, last_error, row_hash, old_row_hash, hold, source_index, receipt, \
    order_hash, old_order_hash";

/// Every inbox that our functions work on, and its number of attempts.
const INBOXES: &str = "SELECT inbox, coalesce(max_attempts, 10) AS max_attempts
    FROM (SELECT 'inflow.event_inbox'::regclass AS inbox) AS default_inbox FULL JOIN inflow.inbox_config USING (inbox)
    WHERE inbox IN (SELECT oid FROM pg_class)";

/// An inbox that the current user may consume.
pub struct Inbox {
    pub oid: Oid,
    /// Quoted for SQL.
    pub name: String,
    pub max_attempts: i64,
    watch: Watch,
}

thread_local! {
    /// By the inbox and the user.
    static OPENED: RefCell<FxHashMap<(Oid, Oid), Rc<Inbox>>> = RefCell::default();
}

impl Inbox {
    pub fn open(oid: Oid) -> Result<Rc<Inbox>> {
        let key = (oid, user::current());
        let known = OPENED.with_borrow(|opened| opened.get(&key).cloned());
        if let Some(inbox) = known.filter(|inbox| inbox.watch.is_quiet()) {
            return Ok(inbox);
        }
        let inbox = Rc::new(Inbox::read(oid)?);
        OPENED.with_borrow_mut(|opened| opened.insert(key, inbox.clone()));
        Ok(inbox)
    }

    fn read(oid: Oid) -> Result<Inbox> {
        #[derive(Deserialize)]
        struct Row {
            max_attempts: i64,
            permitted: bool,
        }
        let watch = Watch::new();
        watch.add(oid);
        catalog::require_matching_version()?;
        let name = catalog::table_name(oid)?;
        let sql = format!(
            "SELECT max_attempts, has_table_privilege($2, $1, 'SELECT') AND has_table_privilege($2, $1, 'UPDATE')
                 AND has_table_privilege($2, $1, 'DELETE') AS permitted
             FROM ({INBOXES}) AS known WHERE inbox = $1"
        );
        let row: Row =
            catalog::first(&sql, &[&oid, &user::current()])?.ok_or_else(|| not_an_inbox(&name))?;
        if !row.permitted {
            return Err(failure!(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                "Its owner can allow it with inflow.grant_inbox.",
                "permission denied for inbox {name}"
            ));
        }
        upgrade::one(oid)?;
        Ok(Inbox {
            oid,
            name,
            max_attempts: row.max_attempts,
            watch,
        })
    }
}

fn not_an_inbox(name: &str) -> Error {
    failure!(
        ERRCODE_WRONG_OBJECT_TYPE,
        "Make one with inflow.create_inbox.",
        "{name} is not an inbox"
    )
}

/// Returns the table's name.
fn require_owner(table: Oid) -> Result<String> {
    let name = catalog::table_name(table)?;
    let sql = "SELECT pg_has_role($2, relowner, 'USAGE') FROM pg_class WHERE oid = $1";
    if catalog::value(sql, &[&table, &user::current()])? {
        return Ok(name);
    }
    Err(failure!(
        ERRCODE_INSUFFICIENT_PRIVILEGE,
        "Call this as the table's owner.",
        "must be owner of table {name}"
    ))
}

/// Inboxes and tables can be dropped with DROP TABLE, which leaves their rows here.
fn forget_dropped() -> Result<()> {
    for (table, column) in [
        ("inbox_config", "inbox"),
        ("dead_events", "inbox"),
        ("inbox_source", "relation"),
        ("inbox_key", "relation"),
        ("inbox_key", "inbox"),
    ] {
        let sql = format!(
            "DELETE FROM inflow.{table} WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = {column})"
        );
        catalog::run(&sql, &[])?;
    }
    Ok(())
}

/// Runs the consumer's own statements. A queue's statistics are always stale, so the planner is not
/// left to choose.
fn as_consumer<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let settings = user::LocalSettings::begin();
    for method in [c"enable_seqscan", c"enable_bitmapscan", c"jit"] {
        settings.set(method, c"off");
    }
    settings.set(c"plan_cache_mode", c"force_generic_plan");
    catalog::with_safe_names(work)
}
