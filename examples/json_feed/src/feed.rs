//! Applies a file of JSON lines. A line's position is the offset of its end, so the origin says
//! where to read on.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use pg_inflow::{Lsn, OriginSession, RelationWriter, Report, Result, transaction};
use pgrx::PgSqlErrorCode::{ERRCODE_INVALID_JSON_TEXT, ERRCODE_IO_ERROR};
use pgrx::datum::TimestampWithTimeZone;
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Change {
    table: String,
    /// When the source committed it.
    at: String,
    /// Values stay as they are written, because parsing a number would round it.
    row: BTreeMap<String, Box<RawValue>>,
    #[serde(default)]
    deleted: bool,
}

/// Applies the whole lines that are new.
pub fn apply_new_lines(session: &OriginSession, path: &str) -> Result<()> {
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
    while file.read_line(&mut line).map_err(unreadable)? > 0 && line.ends_with('\n') {
        pgrx::check_for_interrupts!();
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
        match serde_json::from_str::<Option<String>>(value.get()) {
            Ok(None) => row.set_null(column.as_str())?,
            Ok(Some(text)) => row.set_text(column.as_str(), &text)?,
            Err(error) if value.get().starts_with('"') => Err(invalid(error.to_string()))?,
            Err(_) => row.set_text(column.as_str(), value.get())?,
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
