//! The inbox: a trigger turns changes into events, and consumers claim them, in order for each row.

pub mod claim;
pub mod consume;
pub mod log;
mod order;
mod route;
pub mod setup;
pub mod wake;

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use crate::catalog;
use crate::error::{Result, failure};
use crate::pg::user;

/// An inbox's columns, in the order of `inflow.event_inbox`.
const COLUMNS: &str = "id, table_name, operation, old_data, new_data, created_at, schema_name, row_key, source, \
    source_lsn, source_time, attempts, available_at, last_error, row_hash, old_row_hash, hold";

/// Every inbox that our functions work on, and its number of attempts.
const INBOXES: &str = "SELECT 'inflow.event_inbox'::regclass AS inbox, 10 AS max_attempts
    UNION ALL SELECT inbox, max_attempts FROM inflow.inbox_config WHERE inbox IN (SELECT oid FROM pg_class)";

/// An inbox that the current user may consume.
pub struct Inbox {
    pub oid: Oid,
    /// Quoted for SQL.
    pub name: String,
    pub max_attempts: i64,
}

impl Inbox {
    pub fn open(oid: Oid) -> Result<Inbox> {
        #[derive(Deserialize)]
        struct Row {
            name: String,
            max_attempts: Option<i64>,
            permitted: bool,
        }
        let sql = format!(
            "SELECT c.oid::regclass::text AS name, max_attempts, has_table_privilege($2, c.oid, 'SELECT')
                 AND has_table_privilege($2, c.oid, 'UPDATE') AND has_table_privilege($2, c.oid, 'DELETE') AS permitted
             FROM pg_class AS c LEFT JOIN ({INBOXES}) AS known ON inbox = c.oid WHERE c.oid = $1"
        );
        let row = catalog::first(&sql, &[&oid, &user::current()])?;
        let Row {
            name,
            max_attempts,
            permitted,
        } = row.ok_or_else(|| crate::Error::UndefinedTable {
            table: oid.to_u32().to_string(),
        })?;
        let Some(max_attempts) = max_attempts else {
            return Err(failure!(
                ERRCODE_WRONG_OBJECT_TYPE,
                "Make one with inflow.create_inbox.",
                "{name} is not an inbox"
            ));
        };
        if !permitted {
            let hint = "Its owner can allow it with inflow.grant_inbox.";
            return Err(failure!(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                hint,
                "permission denied for inbox {name}"
            ));
        }
        Ok(Inbox {
            oid,
            name,
            max_attempts,
        })
    }
}

/// Runs the consumer's own statements. A queue's statistics are always stale, so the planner is not
/// left to choose.
pub fn as_consumer<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let settings = user::LocalSettings::begin();
    for method in [c"enable_seqscan", c"enable_bitmapscan", c"jit"] {
        settings.set(method, c"off");
    }
    settings.set(c"plan_cache_mode", c"force_generic_plan");
    catalog::with_safe_names(work)
}
