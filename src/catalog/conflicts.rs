//! The log of conflicts, and the record of which local transactions wrote the provider's rows.

use pgrx::pg_sys::{Oid, TransactionId};

use super::{first, run};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::pg::backend::spi::Time;
use crate::settings;

pub struct Conflict<'a> {
    pub relation: Oid,
    pub kind: &'a str,
    pub resolution: &'a str,
    pub local_row: Option<String>,
    pub remote_row: String,
    pub source_lsn: Option<Lsn>,
    pub may_diverge: bool,
}

pub fn record(subscription: i64, conflict: &Conflict) -> Result<()> {
    let Conflict {
        relation,
        kind,
        resolution,
        local_row,
        remote_row,
        source_lsn,
        may_diverge,
    } = conflict;
    run(
        "INSERT INTO inflow.conflict_log (subscription_id, relation, kind, resolution, local_row, remote_row, source_lsn, may_diverge)
         VALUES ($1, $2, $3, $4, $5::jsonb, $6::jsonb, $7, $8)",
        &[&subscription, relation, kind, resolution, local_row, remote_row, source_lsn, may_diverge],
    )
    .map(drop)
}

/// For a table whose logged rows may hold values that are now to be masked.
pub fn forget_rows(subscription: i64, table: Oid) -> Result<()> {
    let sql = "UPDATE inflow.conflict_log SET (local_row, remote_row) = (NULL, NULL) WHERE subscription_id = $1 AND relation = $2";
    run(sql, &[&subscription, &table]).map(drop)
}

/// Removes what is past its time, a bounded amount at once. Returns whether more may be left.
pub fn prune(subscription: i64) -> Result<bool> {
    const AT_ONCE: i64 = 10_000;
    // An id that is half-way round could soon be another transaction's.
    run(
        "DELETE FROM inflow.own_transaction WHERE subscription_id = $1 AND age(xid::text::xid) > 1e9",
        &[&subscription],
    )?;
    let cutoff = Time(server::now() - settings::conflict_retention().as_micros() as i64);
    let sql = "DELETE FROM inflow.conflict_log WHERE id = ANY (ARRAY(
                   SELECT id FROM inflow.conflict_log WHERE subscription_id = $1 AND occurred_at < $2 LIMIT $3))";
    Ok(run(sql, &[&subscription, &cutoff, &AT_ONCE])? == AT_ONCE as u64)
}

/// Only the worker holds the origin, so a copy, a replay or a repair commits without it. This keeps
/// their rows from passing for local writes.
pub fn mark_transaction_as_own(subscription: i64) -> Result<()> {
    if server::tracks_commit_times() {
        let sql = "INSERT INTO inflow.own_transaction VALUES ($1, $2) ON CONFLICT DO NOTHING";
        run(sql, &[&subscription, &server::transaction_id()])?;
    }
    Ok(())
}

pub fn is_own_transaction(subscription: i64, xid: TransactionId) -> Result<bool> {
    let sql = "SELECT FROM inflow.own_transaction WHERE (subscription_id, xid) = ($1, $2)";
    Ok(run(sql, &[&subscription, &i64::from(xid.into_inner())])? == 1)
}

/// Has the rows that exist now count as the provider's, whoever wrote them: they came by the
/// built-in subscriber or by a restore, or the user has said that they need no copy.
pub fn take_over_present_rows(subscription: i64) -> Result<()> {
    let sql = "UPDATE inflow.subscription_config SET took_over_at = $2 WHERE id = $1";
    run(sql, &[&subscription, &server::now()])?;
    Ok(())
}

/// When `take_over_present_rows` was last called, in microseconds since 2000.
pub fn took_over_at(subscription: i64) -> Result<Option<i64>> {
    let sql = "SELECT took_over_at FROM inflow.subscription_config WHERE id = $1";
    Ok(first(sql, &[&subscription])?.flatten())
}

/// Takes the user's word that the conflicts which may have diverged have been seen to.
pub fn acknowledge(subscription: i64) -> Result<()> {
    let sql = "UPDATE inflow.conflict_log SET may_diverge = false WHERE subscription_id = $1 AND may_diverge";
    run(sql, &[&subscription]).map(drop)
}
