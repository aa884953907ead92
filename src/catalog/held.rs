//! SourceXact transactions that are stored whole: in quarantine, or until the provider commits what
//! it prepared.

use serde::Deserialize;

use super::errors::{ErrorReport, storable};
use super::message_store::MessageStore;
use super::{as_owner, first, query, run, value};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::spi::{self, Plan, Time};
use crate::protocol::pgoutput::{SourceXact, Xid};

pub enum Reason<'a> {
    Failed(&'a ErrorReport),
    /// It touches a row that this earlier entry touches.
    Behind(i64),
    Prepared(Xid),
}

#[derive(Deserialize)]
pub struct Held {
    pub id: i64,
    lsn: Lsn,
    time: i64,
}

impl Held {
    pub fn source(&self) -> SourceXact {
        SourceXact {
            lsn: self.lsn,
            time: self.time,
        }
    }
}

pub fn insert(subscription: i64, source: SourceXact, bytes: u64, reason: &Reason) -> Result<i64> {
    let (trouble, behind, xid) = match *reason {
        Reason::Failed(trouble) => (Some(trouble), None, None),
        Reason::Behind(id) => (None, Some(id), None),
        Reason::Prepared(xid) => (None, None, Some(i64::from(xid))),
    };
    let id = value(
        "INSERT INTO inflow.held_transaction (subscription_id, source_lsn, source_time, bytes, held_behind, prepared_xid)
         VALUES ($1, $2, $3, $4, $5, $6) RETURNING id",
        &[&subscription, &source.lsn, &Time(source.time), &(bytes as i64), &behind, &xid],
    )?;
    trouble.map_or(Ok(()), |trouble| set_error(id, trouble))?;
    Ok(id)
}

pub fn set_error(id: i64, trouble: &ErrorReport) -> Result<()> {
    run(
        "UPDATE inflow.held_transaction SET (error_sqlstate, error_message, error_table, held_behind) = ($2, $3, $4, NULL)
         WHERE id = $1",
        &[&id, &trouble.report.sqlstate.as_str(), &storable(&trouble.report.message), &trouble.relation],
    )
    .map(drop)
}

pub fn set_summary(id: i64, count: u64, changes: &str) -> Result<()> {
    let sql = "UPDATE inflow.held_transaction SET (change_count, changes) = ($2, $3::jsonb) WHERE id = $1";
    run(sql, &[&id, &(count as i64), &changes]).map(drop)
}

pub fn add_keys(id: i64, hashes: Vec<i64>) -> Result<()> {
    run(
        "INSERT INTO inflow.held_key SELECT $1, unnest($2) ON CONFLICT DO NOTHING",
        &[&id, &hashes],
    )
    .map(drop)
}

/// The hashes of all that is in quarantine.
pub fn keys(subscription: i64) -> Result<impl Iterator<Item = i64>> {
    let sql = "SELECT string_agg(int8send(hash), '') FROM inflow.held_key
               WHERE transaction_id IN (SELECT id FROM inflow.held_transaction WHERE subscription_id = $1)";
    let packed = as_owner(|| spi::first_column(sql, &[&subscription], Plan::Keep))?
        .pop()
        .unwrap_or_default();
    Ok((0..packed.len() / 8).map(move |at| i64::from_be_bytes(packed.as_chunks().0[at])))
}

/// The latest entry that has one of these hashes.
pub fn latest_with(hashes: Vec<i64>) -> Result<Option<i64>> {
    let sql = "SELECT max((SELECT max(transaction_id) FROM inflow.held_key WHERE hash = wanted)) FROM unnest($1) AS wanted";
    value(sql, &[&hashes])
}

/// In order.
pub fn quarantined(subscription: i64) -> Result<Vec<Held>> {
    query(
        "SELECT id, source_lsn AS lsn, (extract(epoch FROM source_time) * 1000000)::int8 - 946684800000000 AS time
         FROM inflow.held_transaction WHERE subscription_id = $1 AND prepared_xid IS NULL ORDER BY id",
        &[&subscription],
    )
}

pub fn count_quarantined_before(subscription: i64, lsn: Lsn) -> Result<i64> {
    let sql = "SELECT count(*) FROM inflow.held_transaction
               WHERE subscription_id = $1 AND prepared_xid IS NULL AND source_lsn < $2";
    value(sql, &[&subscription, &lsn])
}

/// Of everything held, prepared transactions included.
pub fn total_bytes(subscription: i64) -> Result<u64> {
    value(
        "SELECT coalesce(sum(bytes), 0) FROM inflow.held_transaction WHERE subscription_id = $1",
        &[&subscription],
    )
}

pub fn find_prepared(subscription: i64, xid: Xid) -> Result<Option<i64>> {
    let sql =
        "SELECT id FROM inflow.held_transaction WHERE subscription_id = $1 AND prepared_xid = $2";
    first(sql, &[&subscription, &i64::from(xid)])
}

pub fn delete(id: i64) -> Result<()> {
    MessageStore::Held.delete(id)?;
    run(
        "DELETE FROM inflow.held_key WHERE transaction_id = $1",
        &[&id],
    )?;
    run("DELETE FROM inflow.held_transaction WHERE id = $1", &[&id]).map(drop)
}

pub fn delete_all(subscription: i64) -> Result<()> {
    query(
        "SELECT id FROM inflow.held_transaction WHERE subscription_id = $1",
        &[&subscription],
    )?
    .into_iter()
    .try_for_each(delete)
}
