//! The default partition, whose rows a new partition may take over.
//!
//! The hazard is a change that is sent for the default partition and arrives after its row has moved:
//! a DELETE would find nothing. A heal makes up for that only where it may remove rows. Elsewhere the
//! new partition waits, unattached and with its changes in its backlog, until the stream has passed
//! the statement that made it. `KnownLayout::attach_at` is that position.

use pgrx::pg_sys::Oid;

use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table};
use crate::error::{Result, failure};

pub(super) fn of(parent: Oid) -> Result<Option<Oid>> {
    let sql =
        "SELECT partdefid::int8 FROM pg_partitioned_table WHERE partrelid = $1 AND partdefid <> 0";
    Ok(catalog::first::<u32>(sql, &[&parent])?.map(Oid::from))
}

/// The subscription's tables that are the default partition, or a part of it.
pub(super) fn subscribed(subscription: &Subscription, default: Oid) -> Result<Vec<Table>> {
    let sql = "SELECT relid::oid::int8 FROM pg_partition_tree($1)";
    let parts: Vec<u32> = catalog::query(sql, &[&default])?;
    let mut tables = tables::load(subscription.id)?;
    tables.retain(|table| parts.contains(&table.local_oid));
    Ok(tables)
}

/// Another subscription that writes to it directly, and not through its parent.
pub(super) fn other_feeder(subscription: &Subscription, default: Oid) -> Result<Option<String>> {
    let sql = "
        SELECT s.name
        FROM inflow.subscription_table JOIN inflow.subscription_config AS s ON s.id = subscription_id
        WHERE relation IN (SELECT relid FROM pg_partition_tree($2)) AND s.id <> $1
        UNION ALL
        SELECT subname FROM pg_subscription_rel JOIN pg_subscription AS s ON s.oid = srsubid
        WHERE srrelid IN (SELECT relid FROM pg_partition_tree($2))
        LIMIT 1";
    catalog::first(sql, &[&subscription.id, &default])
}

/// Only `follow_schema` attaches a partition that waits, and its rows would never show in its parent.
pub fn require_none_waiting(subscription: &Subscription) -> Result<()> {
    let tables = tables::load(subscription.id)?;
    let Some(table) = tables
        .iter()
        .find(|it| it.remote_layout.attach_at.is_some())
    else {
        return Ok(());
    };
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Let the subscription run until inflow.tables shows it ready, and try again.",
        "cannot turn follow_schema off while partition \"{}\" waits to be attached",
        table.label()
    ))
}
