//! The local tables that a subscription with `follow_schema` has followed, and no longer does.
//!
//! Their rows came from the provider. So when such a table is published again, or another takes its
//! name there, it can be healed, where a stranger's table could only be added to. Any subscription
//! also remembers those for which changes may yet come, from its quarantine or from before their copy.

use super::tables::Table;
use super::{first, query, run, to_json};
use crate::error::Result;
use crate::lsn::Lsn;

impl Table {
    pub fn is_former(&self) -> bool {
        self.id == 0
    }
}

/// One that was renamed or dropped here since is the user's again.
pub fn load(subscription: i64) -> Result<Vec<Table>> {
    query(
        "SELECT 0 AS id, c.oid::int8 AS local_oid, remote_oid, remote_schema, remote_name, remote_layout,
             'ready' AS state, true AS replace_rows, false AS is_heal, copied_at_lsn, '0/0' AS paired_at_lsn,
             '0/0' AS oid_changed_at_lsn
         FROM inflow.former_table JOIN pg_class AS c ON c.oid = relation JOIN pg_namespace AS n ON n.oid = relnamespace
         WHERE subscription_id = $1 AND (nspname, relname) = (remote_schema::name, remote_name::name)",
        &[&subscription],
    )
}

pub fn remember(subscription: i64, table: &Table) -> Result<()> {
    run(
        "DELETE FROM inflow.former_table
         WHERE subscription_id = $1 AND (relation = $2 OR NOT EXISTS (SELECT FROM pg_class WHERE oid = relation))",
        &[&subscription, &table.local()],
    )?;
    run(
        "INSERT INTO inflow.former_table VALUES ($1, $2, $3, $4, $5, $6::jsonb, $7)",
        &[
            &subscription,
            &table.local(),
            &i64::from(table.remote_oid),
            &table.remote_schema,
            &table.remote_name,
            &to_json(&table.remote_layout),
            &table.copied_at_lsn,
        ],
    )?;
    Ok(())
}

/// The local OIDs of those that another subscription now fills from the same provider. Where a
/// built-in one gets its rows from is not known.
pub fn taken_over(subscription: i64) -> Result<Vec<u32>> {
    query(
        "WITH provider AS (
             SELECT id, provider_identity #> '{identity,system}' AS system, provider_identity #> '{identity,database}' AS database
             FROM inflow.subscription_config
         ), feeders (relation) AS (
             SELECT relation::oid FROM inflow.subscription_table JOIN provider ON provider.id = subscription_id
             WHERE subscription_id <> $1 AND (system, database) = (SELECT system, database FROM provider WHERE id = $1)
             UNION SELECT srrelid FROM pg_subscription_rel
         )
         SELECT f.relation::oid::int8 FROM inflow.former_table AS f
         WHERE subscription_id = $1 AND EXISTS (
             (SELECT f.relation::oid UNION SELECT relid FROM pg_partition_tree(f.relation)
                 UNION SELECT relid FROM pg_partition_ancestors(f.relation))
             INTERSECT TABLE feeders)",
        &[&subscription],
    )
}

/// The position of the last copy that the table had before it left, or zero.
pub fn copied_at(subscription: i64, table: &Table) -> Result<Lsn> {
    let sql = "SELECT copied_at_lsn FROM inflow.former_table WHERE subscription_id = $1 AND relation = $2";
    Ok(first(sql, &[&subscription, &table.local()])?.unwrap_or_default())
}

pub fn forget(subscription: i64, table: &Table) -> Result<()> {
    let sql = "DELETE FROM inflow.former_table WHERE subscription_id = $1 AND relation = $2";
    run(sql, &[&subscription, &table.local()]).map(drop)
}

pub fn forget_all(subscription: i64) -> Result<()> {
    let sql = "DELETE FROM inflow.former_table WHERE subscription_id = $1";
    run(sql, &[&subscription]).map(drop)
}
