//! Making inboxes, and attaching them to tables. The DDL runs as the caller, so the server checks
//! their rights.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::{INBOXES, Inbox, route};
use crate::catalog::{self, run_as_user};
use crate::error::{Error, Result, failure};
use crate::pg::backend::spi::{self, Plan};
use crate::pg::user::{self, Impersonation};
use crate::quote::{self, identifier, literal};

const ROW_OPERATIONS: [&str; 3] = ["INSERT", "UPDATE", "DELETE"];

pub struct Attachment {
    pub operations: Vec<String>,
    pub columns: Option<Vec<String>>,
    pub initial_copy: bool,
    pub local_changes: bool,
}

/// Made by the extension's owner, who alone can create in its schema, and then given to the caller.
pub fn create(name: &str, max_attempts: i64) -> Result<Oid> {
    if max_attempts < 1 {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Allow at least one.",
            "max_attempts is {max_attempts}"
        ));
    }
    let (table, caller) = (
        quote::qualified("inflow", name),
        identifier(&user::name(user::current())),
    );
    let options: String = catalog::value(
        "SELECT coalesce(array_to_string(reloptions, ', '), 'fillfactor=100') FROM pg_class WHERE oid = 'inflow.event_inbox'::regclass",
        &[],
    )?;
    catalog::as_owner(|| {
        let parts = "INCLUDING DEFAULTS INCLUDING IDENTITY INCLUDING INDEXES INCLUDING COMMENTS";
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

/// Inboxes and tables are dropped with DROP TABLE, which leaves their rows here.
fn forget_dropped() -> Result<()> {
    for (table, column) in [
        ("inbox_config", "inbox"),
        ("dead_events", "inbox"),
        ("inbox_source", "relation"),
    ] {
        catalog::run(
            &format!(
                "DELETE FROM inflow.{table} WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = {column})"
            ),
            &[],
        )?;
    }
    Ok(())
}

fn require_owner(table: Oid) -> Result<String> {
    let name = catalog::table_name(table)?;
    if catalog::value(
        "SELECT pg_has_role($2, relowner, 'USAGE') FROM pg_class WHERE oid = $1",
        &[&table, &user::current()],
    )? {
        return Ok(name);
    }
    Err(failure!(
        ERRCODE_INSUFFICIENT_PRIVILEGE,
        "Call this as the table's owner.",
        "must be owner of table {name}"
    ))
}

pub fn grant(inbox: Oid, consumer: Oid) -> Result<()> {
    require_owner(inbox)?;
    if catalog::run("SELECT FROM pg_roles WHERE oid = $1", &[&consumer])? == 0 {
        let id = consumer.to_u32();
        return Err(failure!(
            ERRCODE_UNDEFINED_OBJECT,
            "pg_roles lists the roles.",
            "role with OID {id} does not exist"
        ));
    }
    let (inbox, consumer) = (Inbox::open(inbox)?.name, identifier(&user::name(consumer)));
    run_as_user(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON {inbox} TO {consumer}"
    ))?;
    // These run with the caller's rights, so they give nothing on any other inbox.
    let functions =
        "inflow.claim_events, inflow.ack_events, inflow.fail_event, inflow.requeue_dead_events";
    catalog::as_owner(|| {
        run_as_user(&format!(
            "GRANT EXECUTE ON FUNCTION {functions} TO {consumer}"
        ))
    })
    .map(drop)
}

/// Drops the triggers of one attachment, and returns its id.
fn drop_triggers(table: Oid, name: &str, inbox: Oid) -> Result<Option<i64>> {
    let id: Option<i64> = catalog::first(
        "SELECT id FROM inflow.inbox_source WHERE relation = $1 AND inbox = $2",
        &[&table, &inbox],
    )?;
    let sql =
        "SELECT tgname FROM pg_trigger WHERE tgrelid = $1 AND tgfoid = 'inflow.log_change'::regproc
               AND position(convert_to($2::text, 'SQL_ASCII') IN tgargs) > 0";
    for trigger in catalog::query::<String>(sql, &[&table, &id])? {
        run_as_user(&format!("DROP TRIGGER {} ON {name}", identifier(&trigger)))?;
    }
    Ok(id)
}

pub fn attach(table: Oid, inbox: Oid, attachment: Attachment) -> Result<()> {
    let Attachment {
        operations,
        columns,
        initial_copy,
        local_changes,
    } = attachment;
    let (name, inbox_name) = (require_owner(table)?, catalog::table_name(inbox)?);
    let operations: Vec<String> = operations
        .iter()
        .map(|operation| operation.to_uppercase())
        .collect();
    let hint = "Choose among INSERT, UPDATE, DELETE and TRUNCATE.";
    if let Some(odd) = operations
        .iter()
        .find(|&name| name != "TRUNCATE" && !ROW_OPERATIONS.contains(&name.as_str()))
    {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            hint,
            "unknown operation \"{odd:.63}\""
        ));
    }
    if operations.is_empty() {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            hint,
            "no operation is to be logged"
        ));
    }
    let sql = "SELECT relkind IN ('r', 'p') AND relnamespace <> 'pg_catalog'::regnamespace FROM pg_class WHERE oid = $1";
    if !catalog::value::<bool>(sql, &[&table])? {
        let hint = "Use an ordinary or partitioned table.";
        return Err(failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            hint,
            "cannot log the changes of {name}"
        ));
    }
    route::check_attachment(table, inbox)?;
    if !catalog::value::<bool>(
        "SELECT has_table_privilege($1, $2, 'INSERT')",
        &[&user::current(), &inbox],
    )? {
        return Err(Error::PermissionDenied {
            table: inbox_name,
            privilege: "INSERT",
        });
    }
    let sql = "SELECT name FROM unnest($2) AS name
               EXCEPT SELECT attname::text FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped";
    if let Some(column) = catalog::first::<String>(sql, &[&table, &columns])? {
        let hint = "Names are case-sensitive.";
        return Err(failure!(
            ERRCODE_UNDEFINED_COLUMN,
            hint,
            "column \"{column:.63}\" of relation {name} does not exist"
        ));
    }

    run_as_user(&format!("LOCK TABLE {name} IN SHARE ROW EXCLUSIVE MODE"))?;
    forget_dropped()?;
    // The id is also the table's part of each event's hash. Taking it from the names keeps the
    // order of events that still wait when a table is detached and attached again.
    let from_names = (crate::pg::backend::server::stable_hash(
        format!("{name} {inbox_name}").as_bytes(),
        0,
    ) >> 1) as i64;
    let taken = catalog::run(
        "SELECT FROM inflow.inbox_source WHERE id = $1",
        &[&from_names],
    )? > 0;
    let id = drop_triggers(table, &name, inbox)?.unwrap_or(if taken {
        catalog::new_id()
    } else {
        from_names
    });
    catalog::run(
        "INSERT INTO inflow.inbox_source VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (id) DO UPDATE SET (columns, initial_copy) = ($4, $5)",
        &[&id, &table, &inbox, &columns, &initial_copy],
    )?;
    let chosen = |among: &[&str]| {
        among
            .iter()
            .filter(|&&one| operations.iter().any(|name| name == one))
            .copied()
            .collect::<Vec<_>>()
            .join(" OR ")
    };
    for (events, level) in [
        (chosen(&ROW_OPERATIONS), "row"),
        (chosen(&["TRUNCATE"]), "statement"),
    ] {
        if !events.is_empty() {
            let (trigger, inbox) = (format!("inflow_{level}_{id:x}"), literal(&inbox_name));
            let function = format!("inflow.log_change({inbox}, '{id}')");
            run_as_user(&format!(
                "CREATE TRIGGER {trigger} AFTER {events} ON {name} FOR EACH {level} EXECUTE FUNCTION {function}"
            ))?;
            run_as_user(&format!(
                "ALTER TABLE {name} ENABLE {} TRIGGER {trigger}",
                if local_changes { "ALWAYS" } else { "REPLICA" }
            ))?;
        }
    }
    Ok(())
}

/// `inbox` may have been dropped already.
pub fn detach(table: Oid, inbox: Oid) -> Result<()> {
    let name = require_owner(table)?;
    let id = drop_triggers(table, &name, inbox)?;
    catalog::run("DELETE FROM inflow.inbox_source WHERE id = $1", &[&id]).map(drop)
}

/// The rows of `inflow.inboxes`.
pub fn status() -> Result<Vec<Vec<Option<String>>>> {
    #[derive(Deserialize)]
    struct Row {
        name: String,
        owner: u32,
        dead: String,
        tables: String,
        max_attempts: String,
    }
    let sql = format!(
        "SELECT inbox::text AS name, relowner::int8 AS owner, max_attempts::text,
             (SELECT count(*)::text FROM inflow.dead_events AS d WHERE d.inbox = known.inbox) AS dead,
             ARRAY(SELECT relation::oid FROM inflow.inbox_source AS s
                 WHERE s.inbox = known.inbox AND relation IN (SELECT oid FROM pg_class) ORDER BY relation::text)::text AS tables
         FROM ({INBOXES}) AS known JOIN pg_class ON oid = inbox
         WHERE $2 OR has_table_privilege($1, inbox, 'SELECT') ORDER BY 1"
    );
    let count = |Row {
                     name,
                     owner,
                     dead,
                     tables,
                     max_attempts,
                 }| {
        let _owner = Impersonation::restricted(owner.into());
        let sql = format!(
            "SELECT ARRAY[count(*)::text, (clock_timestamp() - min(created_at))::text] FROM {name}"
        );
        let [pending, age] = catalog::with_safe_names(|| spi::query(&sql, &[], Plan::Once))?
            .pop()
            .unwrap_or_default();
        Ok(vec![
            Some(name),
            pending,
            Some(dead),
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
