//! The errors that stand against a subscription.

use pgrx::pg_sys::Oid;

use super::{first, run};
use crate::error::{Error, Report, Result};
use crate::lsn::Lsn;
use crate::pg::text;

/// In place of a table's id, for an error of the stream.
pub const STREAM: i64 = 0;
/// The same, for a change of the schema that could not be followed.
pub const SCHEMA: i64 = -1;
/// The same, for a step of a migration.
pub const MIGRATION: i64 = -2;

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
        let mut report = error.into_report();
        // An error with a context comes from inside a function. One that works for the application
        // and finds no object here has almost always named it without its schema.
        let is_undefined = ["42883", "42P01", "42704"].contains(&report.sqlstate.as_str());
        if is_undefined && report.context.is_some() {
            let hint = "Replicated changes are applied with an empty search_path. Name the object with its schema, or use ALTER FUNCTION ... SET search_path.";
            report.hint = Some(hint.to_owned());
        }
        Box::new(ErrorReport {
            report,
            relation: None,
            row_key: None,
            lsn: None,
        })
    }
}

/// An error's text can quote characters that the database's encoding cannot hold.
pub fn storable(message: &str) -> String {
    text::from_server(&text::convert_lossily(
        message.replace('\0', "").as_bytes(),
        true,
    ))
    .into_owned()
}

pub fn record(subscription: i64, table_id: i64, error: &ErrorReport) -> Result<()> {
    let Report {
        sqlstate,
        message,
        detail,
        hint,
        context,
    } = &error.report;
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
            &error.relation,
            &error.row_key,
            &error.lsn,
        ],
    )
    .map(drop)
}

pub fn clear(subscription: i64, table_id: i64) -> Result<()> {
    let sql = "DELETE FROM inflow.subscription_error WHERE (subscription_id, table_id) = ($1, $2)";
    run(sql, &[&subscription, &table_id]).map(drop)
}

/// Of the error that stands against the stream.
pub fn standing_message(subscription: i64) -> Result<Option<String>> {
    let sql = "SELECT message FROM inflow.subscription_error WHERE (subscription_id, table_id) = ($1, $2)";
    first(sql, &[&subscription, &STREAM])
}

/// If an error stands against the stream: its position, or zero for one that has none.
pub fn standing(subscription: i64) -> Result<Option<Lsn>> {
    let sql = "SELECT coalesce(source_lsn, '0/0') FROM inflow.subscription_error WHERE (subscription_id, table_id) = ($1, $2)";
    first(sql, &[&subscription, &STREAM])
}
