//! Logging the rows that a table has already.
//!
//! The hazard is a row that changes between being read and being logged: its snapshot would follow
//! the event of a newer version. So writers wait until the caller's transaction ends.

use pgrx::pg_sys::Oid;

use super::direct::Direct;
use super::source::InboxSource;
use super::{require_owner, upgrade};
use crate::catalog::{self, run_as_user};
use crate::error::{Result, failure};
use crate::pg::backend::row_change;
use crate::pg::backend::trigger::Operation;
use crate::pg::transaction;

/// Returns how many rows it logged.
pub fn backfill(table: Oid, inbox: Oid) -> Result<u64> {
    catalog::require_matching_version()?;
    transaction::require_writable("backfill an inbox")?;
    let name = require_owner(table)?;
    require_copied(table, &name)?;
    run_as_user(&format!("LOCK TABLE {name} IN SHARE MODE"))?;
    let Some(source) = InboxSource::of(table, inbox)? else {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Call inflow.enable_inbox first, so that no later change is missed.",
            "table {name} is not attached to inbox {}",
            catalog::table_name(inbox)?
        ));
    };
    require_attached_children(table, &name, inbox)?;
    upgrade::one(inbox)?;
    let log = |leaf| log_rows(leaf, &source, inbox);
    leaves(table)?.into_iter().map(log).sum()
}

/// Copied rows make no events, so those that are still to come would be missed.
fn require_copied(table: Oid, name: &str) -> Result<()> {
    let sql = "SELECT FROM inflow.subscription_table WHERE state <> 'ready' AND (relation = $1
                   OR relation IN (SELECT relid FROM pg_partition_tree($1) UNION SELECT pg_partition_ancestors($1)))";
    if catalog::run(sql, &[&table])? == 0 {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Try again when inflow.tables shows it ready.",
        "a subscription is still copying table {name}"
    ))
}

/// A query of the table shows its children's rows, so the caller would take them for logged.
fn require_attached_children(table: Oid, name: &str, inbox: Oid) -> Result<()> {
    let sql = "SELECT inhrelid::int8 FROM pg_inherits JOIN pg_class ON oid = inhrelid
               WHERE inhparent = $1 AND NOT relispartition
                   AND NOT EXISTS (SELECT FROM inflow.inbox_source WHERE relation = inhrelid AND inbox = $2)";
    let Some(child) = catalog::first::<u32>(sql, &[&table, &inbox])? else {
        return Ok(());
    };
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Call inflow.enable_inbox and inflow.backfill_inbox for each child too.",
        "table {}, which inherits from {name}, is not attached to inbox {}",
        catalog::table_name(child.into())?,
        catalog::table_name(inbox)?
    ))
}

/// The tables that hold its rows. An inheritance child is not among them, as it has its own triggers.
fn leaves(table: Oid) -> Result<Vec<Oid>> {
    let sql = "SELECT json_build_array(oid::int8, relkind) FROM pg_class
               WHERE (oid = $1 OR oid IN (SELECT relid FROM pg_partition_tree($1))) AND relkind <> 'p' ORDER BY oid";
    let check = |(leaf, kind): (u32, char)| match kind {
        'r' => Ok(leaf.into()),
        _ => Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Attach the inbox to the other partitions one by one.",
            "cannot backfill from {}, which is a foreign table",
            catalog::table_name(leaf.into())?
        )),
    };
    catalog::query(sql, &[&table])?
        .into_iter()
        .map(check)
        .collect()
}

fn log_rows(leaf: Oid, source: &InboxSource, inbox: Oid) -> Result<u64> {
    let mut log = Direct::new(source, inbox);
    row_change::scan(leaf, Operation::Snapshot, |row| log.write(row))?;
    Ok(log.finish())
}
