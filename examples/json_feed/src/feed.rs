//! Applies a file of JSON lines. A line's position is the offset of its end, so the origin says
//! where to read on.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use pg_inflow::{Lsn, OriginSession, RelationWriter, Report, Result, transaction};
use pgrx::PgSqlErrorCode::{ERRCODE_INVALID_JSON_TEXT, ERRCODE_IO_ERROR};
use pgrx::datum::TimestampWithTimeZone;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
struct Change {
    table: String,
    /// When the source committed it.
    at: String,
    row: Map<String, Value>,
    #[serde(default)]
    deleted: bool,
}

/// Applies the whole lines that are new, for as long as `go_on` says.
pub fn apply_new_lines(
    session: &OriginSession,
    path: &str,
    go_on: impl Fn() -> bool,
) -> Result<()> {
    let unreadable = |error| {
        Report::new(
            ERRCODE_IO_ERROR,
            format!("could not read \"{path}\": {error}"),
        )
    };
    let mut position = u64::from(session.progress());
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    file.seek(SeekFrom::Start(position)).map_err(unreadable)?;
    let mut line = String::new();
    while go_on() && file.read_line(&mut line).map_err(unreadable)? > 0 && line.ends_with('\n') {
        position += line.len() as u64;
        transaction(|| apply(session, &line, position.into()))?;
        line.clear();
    }
    Ok(())
}

fn apply(session: &OriginSession, line: &str, position: Lsn) -> Result<()> {
    let invalid = |problem: String| {
        Report::new(
            ERRCODE_INVALID_JSON_TEXT,
            format!("the line that ends at {position}: {problem}"),
        )
    };
    let change: Change = serde_json::from_str(line).map_err(|error| invalid(error.to_string()))?;
    let time: TimestampWithTimeZone = change
        .at
        .parse()
        .map_err(|_| invalid("\"at\" is no time".into()))?;
    session.set_transaction_origin(position, time)?;

    let mut writer = RelationWriter::open_by_name("public", &change.table)?;
    let mut row = writer.new_row();
    for (column, value) in &change.row {
        match value {
            Value::Null => row.set_null(column.as_str())?,
            Value::String(text) => row.set_text(column.as_str(), text)?,
            other => row.set_text(column.as_str(), &other.to_string())?,
        };
    }
    // A table with no key is a log, which only grows.
    let local = if writer.descriptor().key().is_empty() {
        None
    } else {
        writer.find(&row)?
    };
    match local {
        Some(local) if local.commit_time() > Some(time) => Ok(()),
        Some(local) if change.deleted => writer.delete_found(&local).map(drop),
        Some(local) => writer.update_found(&local, &row).map(drop),
        None if change.deleted => Ok(()),
        None => writer.insert(&row),
    }
}
