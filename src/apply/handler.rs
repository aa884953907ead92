//! Calling the user's `conflict_handler`.

use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::pg::backend::spi::{self, Plan};
use crate::provider::rows::printed;
use crate::quote::{self, identifier};
use crate::relmap;
use crate::writer::{RelationWriter, ReplicatedRow};

pub(super) enum Answer {
    /// It is left to the policy.
    None,
    KeepLocal,
    Write(ReplicatedRow),
}

/// `handler` is its name as SQL.
pub(super) fn ask(
    subscription: &Subscription,
    handler: &str,
    writer: &mut RelationWriter,
    kind: &str,
    rows: [Option<&ReplicatedRow>; 2],
) -> Result<Answer> {
    let [local, remote] = rows.map(|row| row.map(|it| writer.to_json(it)).transpose());
    let (local, remote) = (local?, remote?);
    writer.flush()?;
    let (table, columns) = (writer.descriptor().oid(), writer.descriptor().columns());
    let _owner = relmap::as_writer_of(subscription, table)?;
    // With each key comes the place in `rows` of one that has the same value there.
    let sql = format!(
        "SELECT json_build_array(kept::text, kept = $3::jsonb, CASE jsonb_typeof(kept) WHEN 'object' THEN ARRAY(
             SELECT json_build_array(key, CASE value WHEN $4::jsonb -> key THEN 1 WHEN $3::jsonb -> key THEN 0 END) FROM jsonb_each(kept)) END)
         FROM {handler}($1::regclass, $2, $3::jsonb, $4::jsonb) AS kept WHERE kept <> 'null'"
    );
    type Keys = Vec<(String, Option<usize>)>;
    let answer: Option<(String, Option<bool>, Option<Keys>)> =
        spi::query(&sql, &[&table, &kind, &local, &remote], Plan::Keep)?.pop();
    let (json, keys) = match answer {
        None => return Ok(Answer::None),
        Some((_, Some(true), _)) => return Ok(Answer::KeepLocal),
        Some((json, _, keys)) => (json, keys),
    };
    let place = |(name, from): (String, _)| Some((writer.descriptor().position(&name)?, from));
    let Some(places) =
        keys.and_then(|keys| keys.into_iter().map(place).collect::<Option<Vec<_>>>())
    else {
        return Err(failure!(
            ERRCODE_DATATYPE_MISMATCH,
            "Return an object whose keys are columns of the table, or NULL.",
            "conflict handler {handler} has returned no row of table \"{}\"",
            writer.descriptor().name()
        ));
    };
    let (mut row, mut positions) = (writer.new_replicated_row(), Vec::new());
    for (position, from) in places
        .into_iter()
        .filter(|it| !columns[it.0].is_generated())
    {
        // JSON does not hold every value exactly, so one that the handler has left alone is taken as it came.
        match from.and_then(|from| rows[from]) {
            Some(original) => row.cells.set(position, original.cells.get(position)),
            None => positions.push(position),
        }
    }
    if positions.is_empty() {
        return Ok(Answer::Write(row));
    }
    let mut definitions = Vec::new();
    for column in positions.iter().map(|&it| &columns[it]) {
        let data_type: String =
            catalog::value("SELECT format_type($1, -1)", &[&column.type_oid()])?;
        definitions.push(format!("{} {data_type}", identifier(column.name())));
    }
    let texts = quote::list(&positions, |&it| {
        printed(&format!("kept.{}", identifier(columns[it].name())))
    });
    let sql = format!(
        "SELECT ARRAY[{texts}] FROM jsonb_to_record($1::jsonb) AS kept ({})",
        definitions.join(", ")
    );
    let values: Vec<Vec<Option<String>>> = spi::query(&sql, &[&json], Plan::Keep)?;
    for (position, value) in positions.into_iter().zip(values.into_iter().flatten()) {
        match value {
            Some(text) => row.set_str(position, &text)?,
            None => row.set(position, Cell::Null)?,
        };
    }
    Ok(Answer::Write(row))
}
