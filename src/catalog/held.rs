//! Source transactions that are stored whole: in quarantine, or until the provider commits what it
//! prepared.

use serde::Deserialize;

use super::errors::{ErrorReport, storable};
use super::message_store::MessageStore;
use super::{first, query, run, value};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::spi::Time;
use crate::protocol::pgoutput::{SourceXact, Xid};

const QUARANTINED: &str =
    "FROM inflow.held_transaction WHERE subscription_id = $1 AND prepared_xid IS NULL";

pub enum Reason<'a> {
    Failed(&'a ErrorReport),
    /// It touches a row that this earlier entry touches.
    Behind(i64),
    Prepared(Xid),
}

impl Reason<'_> {
    pub fn message(&self) -> Option<&str> {
        match self {
            Reason::Failed(error) => Some(&error.report.message),
            Reason::Behind(_) | Reason::Prepared(_) => None,
        }
    }
}

pub struct NewEntry<'a> {
    pub id: i64,
    pub subscription: i64,
    pub source: SourceXact,
    pub reason: Reason<'a>,
    pub bytes: u64,
    pub change_count: u64,
    /// As JSON.
    pub changes: String,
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

/// An entry's messages are stored before its row, which can then be written once.
pub fn new_id() -> Result<i64> {
    value("SELECT nextval('inflow.held_transaction_id_seq')", &[])
}

pub fn insert(entry: &NewEntry) -> Result<()> {
    let (error, behind, xid) = match entry.reason {
        Reason::Failed(error) => (Some(error), None, None),
        Reason::Behind(id) => (None, Some(id), None),
        Reason::Prepared(xid) => (None, None, Some(i64::from(xid))),
    };
    run(
        "INSERT INTO inflow.held_transaction (
             id, subscription_id, source_lsn, source_time, bytes, change_count, changes,
             held_behind, prepared_xid, error_sqlstate, error_message, error_table
         ) OVERRIDING SYSTEM VALUE VALUES ($1, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12)",
        &[
            &entry.id,
            &entry.subscription,
            &entry.source.lsn,
            &Time(entry.source.time),
            &(entry.bytes as i64),
            &(entry.change_count as i64),
            &entry.changes,
            &behind,
            &xid,
            &error.map(|error| error.report.sqlstate.as_str()),
            &entry.reason.message().map(storable),
            &error.and_then(|error| error.relation),
        ],
    )?;
    Ok(())
}

pub fn set_error(id: i64, error: &ErrorReport) -> Result<()> {
    run(
        "UPDATE inflow.held_transaction
         SET (error_sqlstate, error_message, error_table, held_behind) = ($2, $3, $4, NULL)
         WHERE id = $1",
        &[
            &id,
            &error.report.sqlstate.as_str(),
            &storable(&error.report.message),
            &error.relation,
        ],
    )?;
    Ok(())
}

/// In the provider's order. One that comes from a backlog is older than its id says.
pub fn quarantined(subscription: i64) -> Result<Vec<Held>> {
    let time = "(extract(epoch FROM source_time - '2000-01-01 00:00+00') * 1000000)::int8";
    let sql = format!("SELECT id, source_lsn AS lsn, {time} AS time {QUARANTINED} ORDER BY 2, 1");
    query(&sql, &[&subscription])
}

pub fn is_quarantined(subscription: i64, id: i64) -> Result<bool> {
    // The plan is kept, and was perhaps made while the table was empty. With only the id to go by,
    // it cannot come to read all of the subscription's entries.
    let sql = "SELECT subscription_id = $1 AND prepared_xid IS NULL
               FROM inflow.held_transaction WHERE id = $2";
    Ok(first(sql, &[&subscription, &id])? == Some(true))
}

pub fn count_quarantined(subscription: i64) -> Result<u64> {
    count_quarantined_before(subscription, u64::MAX.into())
}

pub fn count_quarantined_before(subscription: i64, lsn: Lsn) -> Result<u64> {
    let sql = format!("SELECT count(*) {QUARANTINED} AND source_lsn < $2");
    value(&sql, &[&subscription, &lsn])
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
    run("DELETE FROM inflow.held_transaction WHERE id = $1", &[&id])?;
    Ok(())
}

pub fn delete_all(subscription: i64) -> Result<()> {
    run(
        "WITH gone AS (DELETE FROM inflow.held_transaction WHERE subscription_id = $1 RETURNING id)
         DELETE FROM inflow.held_messages WHERE transaction_id IN (TABLE gone)",
        &[&subscription],
    )?;
    Ok(())
}
