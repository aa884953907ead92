//! The errors that stand against a subscription.

use pgrx::pg_sys::Oid;

use super::{first, run};
use crate::error::{Error, Report, Result};
use crate::lsn::Lsn;
use crate::pg::text;

/// In place of a table's id, for an error of the stream.
pub const STREAM: i64 = 0;

/// An error, and where in the stream it struck.
#[derive(Debug)]
pub struct ErrorReport {
    pub report: Report,
    pub relation: Option<Oid>,
    pub row_key: Option<String>,
    pub lsn: Option<Lsn>,
}

impl From<Error> for Box<ErrorReport> {
    fn from(error: Error) -> Self {
        Box::new(ErrorReport {
            report: error.into_report(),
            relation: None,
            row_key: None,
            lsn: None,
        })
    }
}

/// An error's text can quote characters that the database's encoding cannot hold.
pub(super) fn storable(message: &str) -> String {
    text::from_server(&text::convert_lossily(
        message.replace('\0', "").as_bytes(),
        true,
    ))
    .into_owned()
}

pub fn record(subscription: i64, table_id: i64, trouble: &ErrorReport) -> Result<()> {
    let Report {
        sqlstate,
        message,
        detail,
        hint,
        context,
    } = &trouble.report;
    let detail = [detail, context]
        .into_iter()
        .flatten()
        .cloned()
        .reduce(|detail, context| format!("{detail}\n{context}"));
    clear(subscription, table_id)?;
    run(
        "INSERT INTO inflow.subscription_error VALUES ($1, $2, $3, $4, $5, $6, $7, $8::jsonb, $9)",
        &[
            &subscription,
            &table_id,
            &sqlstate.as_str(),
            &storable(message),
            &detail.as_deref().map(storable),
            &hint.as_deref().map(storable),
            &trouble.relation,
            &trouble.row_key,
            &trouble.lsn,
        ],
    )
    .map(drop)
}

pub fn clear(subscription: i64, table_id: i64) -> Result<()> {
    let sql = "DELETE FROM inflow.subscription_error WHERE (subscription_id, table_id) = ($1, $2)";
    run(sql, &[&subscription, &table_id]).map(drop)
}

/// If an error stands against the stream: its position, or zero for one that has none.
pub fn standing(subscription: i64) -> Result<Option<Lsn>> {
    let sql = "SELECT coalesce(source_lsn, '0/0') FROM inflow.subscription_error WHERE (subscription_id, table_id) = ($1, $2)";
    first(sql, &[&subscription, &STREAM])
}
