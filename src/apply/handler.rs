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

/// `handler` is its name as SQL, and the rows are JSON.
pub(super) fn ask(
    subscription: &Subscription,
    handler: &str,
    writer: &RelationWriter,
    kind: &str,
    [local, remote]: [&Option<String>; 2],
) -> Result<Answer> {
    let (table, columns) = (writer.descriptor().oid(), writer.descriptor().columns());
    let _owner = relmap::as_writer_of(subscription, table)?;
    let sql = format!(
        "SELECT json_build_array(kept::text, kept = $3::jsonb, CASE jsonb_typeof(kept) WHEN 'object' THEN ARRAY(SELECT jsonb_object_keys(kept)) END)
         FROM {handler}($1::regclass, $2, $3::jsonb, $4::jsonb) AS kept WHERE kept <> 'null'"
    );
    let answer: Option<(String, Option<bool>, Option<Vec<String>>)> =
        spi::query(&sql, &[&table, &kind, local, remote], Plan::Keep)?.pop();
    let (json, names) = match answer {
        None => return Ok(Answer::None),
        Some((_, Some(true), _)) => return Ok(Answer::KeepLocal),
        Some((json, _, names)) => (json, names),
    };
    let position = |name: &String| writer.descriptor().position(name);
    let Some(mut positions) =
        names.and_then(|names| names.iter().map(position).collect::<Option<Vec<usize>>>())
    else {
        return Err(failure!(
            ERRCODE_DATATYPE_MISMATCH,
            "Return an object whose keys are columns of the table, or NULL.",
            "conflict handler {handler} has returned no row of table \"{}\"",
            writer.descriptor().name()
        ));
    };
    positions.retain(|&it| !columns[it].is_generated());
    let mut row = writer.new_replicated_row();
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
