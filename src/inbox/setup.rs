//! Making, changing, dropping and listing inboxes.

use pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::{INBOXES, forget_dropped, not_an_inbox, require_owner};
use crate::catalog::{self, run_as_user};
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::transaction::subtransaction;
use crate::pg::user::{self, Impersonation, LocalSettings};
use crate::quote::{self, identifier};

/// These run with the caller's rights, so they give nothing on an inbox that was not granted.
const CONSUMER_FUNCTIONS: &str =
    "inflow.claim_events, inflow.ack_events, inflow.fail_event, inflow.release_event,
    inflow.extend_lease, inflow.requeue_dead_events, inflow.discard_dead_events";

fn check_attempts(max_attempts: i64) -> Result<()> {
    if max_attempts < 1 {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Allow at least one.",
            "max_attempts is {max_attempts}"
        ));
    }
    Ok(())
}

/// Made by the extension's owner, who alone can create in its schema, and then given to the caller.
pub fn create(name: &str, max_attempts: i64) -> Result<Oid> {
    catalog::require_matching_version()?;
    check_attempts(max_attempts)?;
    let (table, caller) = (
        quote::qualified("inflow", name),
        identifier(&user::name(user::current())),
    );
    let options: String = catalog::value(
        "SELECT coalesce(array_to_string(reloptions, ', '), 'fillfactor=100') FROM pg_class WHERE oid = 'inflow.event_inbox'::regclass",
        &[],
    )?;
    catalog::as_owner(|| {
        let parts = "INCLUDING DEFAULTS INCLUDING INDEXES INCLUDING COMMENTS";
        run_as_user(&format!(
            "CREATE TABLE {table} (LIKE inflow.event_inbox {parts}) WITH ({options})"
        ))?;
        run_as_user(&format!("ALTER TABLE {table} OWNER TO {caller}"))
    })?;
    forget_dropped()?;
    let sql =
        "INSERT INTO inflow.inbox_config VALUES ($1::regclass, $2) RETURNING inbox::oid::int8";
    catalog::value::<u32>(sql, &[&table, &max_attempts]).map(Oid::from)
}

/// Returns the name of an inbox that is the caller's own.
fn owned(inbox: Oid) -> Result<String> {
    catalog::require_matching_version()?;
    let name = require_owner(inbox)?;
    let sql = format!("SELECT FROM ({INBOXES}) AS known WHERE inbox = $1");
    match catalog::run(&sql, &[&inbox])? {
        0 => Err(not_an_inbox(&name)),
        _ => Ok(name),
    }
}

pub fn alter(inbox: Oid, max_attempts: i64) -> Result<()> {
    owned(inbox)?;
    check_attempts(max_attempts)?;
    let sql = "INSERT INTO inflow.inbox_config VALUES ($1, $2) ON CONFLICT (inbox) DO UPDATE SET max_attempts = $2";
    catalog::run(sql, &[&inbox, &max_attempts])?;
    server::invalidate(inbox);
    Ok(())
}

/// The server refuses this for the default inbox, and our event trigger for one that is attached.
pub fn drop(inbox: Oid) -> Result<()> {
    run_as_user(&format!("DROP TABLE {}", owned(inbox)?))?;
    forget_dropped()
}

pub fn grant(inbox: Oid, consumer: Oid) -> Result<()> {
    let inbox = owned(inbox)?;
    if catalog::run("SELECT FROM pg_roles WHERE oid = $1", &[&consumer])? == 0 {
        let id = consumer.to_u32();
        return Err(failure!(
            ERRCODE_UNDEFINED_OBJECT,
            "pg_roles lists the roles.",
            "role with OID {id} does not exist"
        ));
    }
    let consumer = identifier(&user::name(consumer));
    run_as_user(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON {inbox} TO {consumer}"
    ))?;
    let sql = format!("GRANT EXECUTE ON FUNCTION {CONSUMER_FUNCTIONS} TO {consumer}");
    catalog::as_owner(|| run_as_user(&sql))?;
    Ok(())
}

/// A table that is locked, as by VACUUM FULL, must not keep `health` from answering.
fn unless_locked<T>(read: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let briefly = || {
        let settings = LocalSettings::begin();
        settings.set(c"lock_timeout", c"200ms");
        read()
    };
    match subtransaction(briefly) {
        Err(error) if error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The rows of `inflow.inboxes`.
pub fn status() -> Result<Vec<Vec<Option<String>>>> {
    #[derive(Deserialize)]
    struct Row {
        name: String,
        owner: u32,
        tables: String,
        max_attempts: String,
    }
    let sql = format!(
        "SELECT inbox::text AS name, relowner::int8 AS owner, max_attempts::text,
             ARRAY(SELECT relation::oid FROM inflow.inbox_source AS s
                 WHERE s.inbox = known.inbox AND EXISTS (
                     SELECT FROM pg_trigger WHERE tgrelid = relation AND tgenabled <> 'D'
                         AND position(convert_to(s.id::text, 'SQL_ASCII') IN tgargs) > 0)
                 ORDER BY relation::text)::text AS tables
         FROM ({INBOXES}) AS known JOIN pg_class ON oid = inbox
         WHERE $2 OR has_table_privilege($1, inbox, 'SELECT') ORDER BY 1"
    );
    let dead = "SELECT ARRAY[inbox::text, count(*)::text] FROM inflow.dead_events GROUP BY inbox";
    let dead =
        unless_locked(|| catalog::query(dead, &[]))?.map(FxHashMap::<String, String>::from_iter);
    let count = |Row {
                     name,
                     owner,
                     tables,
                     max_attempts,
                 }| {
        let _owner = Impersonation::restricted(owner.into());
        let sql = format!(
            "SELECT ARRAY[count(*)::text, (clock_timestamp() - min(created_at))::text] FROM {name}"
        );
        let count = || catalog::with_safe_names(|| spi::query(&sql, &[], Plan::Once));
        let counted: Option<Vec<[Option<String>; 2]>> = unless_locked(count)?;
        let [pending, age] = counted.and_then(|mut rows| rows.pop()).unwrap_or_default();
        let dead = dead
            .as_ref()
            .map(|it| it.get(&name).map_or("0", String::as_str).to_owned());
        Ok(vec![
            Some(name),
            pending,
            dead,
            age,
            Some(tables),
            Some(max_attempts),
        ])
    };
    catalog::query(&sql, &[&user::current(), &catalog::is_monitor()?])?
        .into_iter()
        .map(count)
        .collect()
}
