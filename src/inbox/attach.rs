//! Attaching an inbox to a table. The DDL runs as the caller, so the server checks their rights.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;

use super::{forget_dropped, require_owner, route, upgrade};
use crate::catalog::{self, run_as_user};
use crate::error::{Error, Result, failure};
use crate::pg::backend::server;
use crate::pg::{report, user};
use crate::quote::{identifier, literal};

const ROW_OPERATIONS: [&str; 3] = ["INSERT", "UPDATE", "DELETE"];

pub struct Attachment {
    pub operations: Vec<String>,
    pub columns: Option<Vec<String>>,
    pub initial_copy: bool,
    pub local_changes: bool,
    pub order_by: Option<Vec<String>>,
}

impl Attachment {
    fn logs(&self, operation: &str) -> bool {
        let is_it = |given: &String| given.eq_ignore_ascii_case(operation);
        self.operations.iter().any(is_it)
    }

    fn check_operations(&self) -> Result<()> {
        let hint = "Choose among INSERT, UPDATE, DELETE and TRUNCATE.";
        let is_unknown = |given: &&String| {
            let mut known = ROW_OPERATIONS.iter().chain(&["TRUNCATE"]);
            !known.any(|name| given.eq_ignore_ascii_case(name))
        };
        match self.operations.iter().find(is_unknown) {
            Some(odd) => Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                hint,
                "unknown operation \"{odd:.63}\""
            )),
            None if self.operations.is_empty() => Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                hint,
                "no operation is to be logged"
            )),
            None => Ok(()),
        }
    }

    fn check_columns(&self, table: Oid, name: &str) -> Result<()> {
        let sql = "SELECT name FROM unnest($2 || $3) AS name
                   EXCEPT SELECT attname::text FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped";
        match catalog::first::<String>(sql, &[&table, &self.columns, &self.order_by])? {
            Some(column) => Err(failure!(
                ERRCODE_UNDEFINED_COLUMN,
                "Names are case-sensitive.",
                "column \"{column:.63}\" of relation {name} does not exist"
            )),
            None if self.order_by.as_ref().is_some_and(Vec::is_empty) => Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Name at least one column, or pass NULL.",
                "order_by is empty"
            )),
            None => Ok(()),
        }
    }
}

fn check_tables(table: Oid, name: &str, inbox: Oid, inbox_name: &str) -> Result<()> {
    let sql = "SELECT relkind IN ('r', 'p') AND relnamespace <> 'pg_catalog'::regnamespace FROM pg_class WHERE oid = $1";
    if !catalog::value::<bool>(sql, &[&table])? {
        return Err(failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            "Use an ordinary or partitioned table.",
            "cannot log the changes of {name}"
        ));
    }
    route::check_attachment(table, inbox)?;
    let sql = "SELECT has_table_privilege($1, $2, 'INSERT')";
    if !catalog::value::<bool>(sql, &[&user::current(), &inbox])? {
        return Err(Error::PermissionDenied {
            table: inbox_name.to_owned(),
            privilege: "INSERT",
        });
    }
    Ok(())
}

/// Until such a key is checked two rows may share it, and no order of their events suits a consumer
/// that goes by the key alone.
fn warn_of_deferrable_key(table: Oid, name: &str) -> Result<()> {
    let sql = "SELECT FROM pg_index WHERE indisprimary AND NOT indimmediate
                   AND (indrelid = $1 OR indrelid IN (SELECT relid FROM pg_partition_tree($1)))";
    if catalog::run(sql, &[&table])? > 0 {
        let warning = failure!(
            ERRCODE_WARNING,
            "Make the key NOT DEFERRABLE, or have consumers remove an old row only if it equals old_data.",
            "the primary key of {name} is deferrable, so an event may give a key to a row before another event frees it"
        );
        report::ereport(PgLogLevel::WARNING, warning);
    }
    Ok(())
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

/// The id is also the table's part of each event's hash. Taking it from the names keeps the order of
/// events that still wait when a table is detached and attached again.
fn new_id(name: &str, inbox_name: &str) -> Result<i64> {
    let names = format!("{name} {inbox_name}");
    let id = (server::stable_hash(names.as_bytes(), 0) >> 1) as i64;
    let is_taken = catalog::run("SELECT FROM inflow.inbox_source WHERE id = $1", &[&id])? > 0;
    Ok(if is_taken { catalog::new_id() } else { id })
}

pub fn attach(table: Oid, inbox: Oid, attachment: &Attachment) -> Result<()> {
    catalog::require_matching_version()?;
    let (name, inbox_name) = (require_owner(table)?, catalog::table_name(inbox)?);
    attachment.check_operations()?;
    check_tables(table, &name, inbox, &inbox_name)?;
    attachment.check_columns(table, &name)?;
    warn_of_deferrable_key(table, &name)?;
    run_as_user(&format!("LOCK TABLE {name} IN SHARE ROW EXCLUSIVE MODE"))?;
    upgrade::one(inbox)?;
    // A DROP of the inbox must wait, and then see the attachment.
    run_as_user(&format!("LOCK TABLE {inbox_name} IN ROW EXCLUSIVE MODE"))?;
    forget_dropped()?;
    let id = drop_triggers(table, &name, inbox)?.map_or_else(|| new_id(&name, &inbox_name), Ok)?;
    catalog::run(
        "INSERT INTO inflow.inbox_source VALUES ($1, $2, $3, $4, $5, $6, false, $7)
         ON CONFLICT (id) DO UPDATE SET (columns, initial_copy, order_by, has_old_key, local_changes) = ($4, $5, $6, false, $7)",
        &[
            &id,
            &table,
            &inbox,
            &attachment.columns,
            &attachment.initial_copy,
            &attachment.order_by,
            &attachment.local_changes,
        ],
    )?;
    let function = format!("inflow.log_change({}, '{id}')", literal(&inbox_name));
    let when = if attachment.local_changes {
        "ALWAYS"
    } else {
        "REPLICA"
    };
    for (operations, level) in [(&ROW_OPERATIONS[..], "row"), (&["TRUNCATE"], "statement")] {
        let mut events = operations.to_vec();
        events.retain(|operation| attachment.logs(operation));
        if !events.is_empty() {
            let (trigger, events) = (format!("inflow_{level}_{id:x}"), events.join(" OR "));
            run_as_user(&format!(
                "CREATE TRIGGER {trigger} AFTER {events} ON {name} FOR EACH {level} EXECUTE FUNCTION {function}"
            ))?;
            run_as_user(&format!(
                "ALTER TABLE {name} ENABLE {when} TRIGGER {trigger}"
            ))?;
        }
    }
    Ok(())
}

/// `inbox` may have been dropped already.
pub fn detach(table: Oid, inbox: Oid) -> Result<()> {
    let name = require_owner(table)?;
    let id = drop_triggers(table, &name, inbox)?;
    catalog::run("DELETE FROM inflow.inbox_source WHERE id = $1", &[&id])?;
    Ok(())
}
