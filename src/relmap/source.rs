//! The rows of a table that are one subscription's, where its mapping has a `source`.

use crate::catalog::options::Options;
use crate::error::Result;
use crate::pg::modify::Rows;
use crate::quote::{identifier, literal};
use crate::writer::{RelationWriter, ReplicatedRow};

/// The values that each of them has. `None` if all rows count.
pub fn source_of(options: &Options, writer: &RelationWriter) -> Result<Option<ReplicatedRow>> {
    let source = &options.mapping.source;
    if source.is_empty() {
        return Ok(None);
    }
    let mut row = writer.new_replicated_row();
    for (column, value) in source {
        row.set_str(column.as_str(), value)?;
    }
    Ok(Some(row))
}

/// The same as SQL, to follow WHERE.
pub fn source_condition(options: &Options) -> String {
    let terms = options.mapping.source.iter();
    let terms =
        terms.map(|(column, value)| format!(" AND {} = {}", identifier(column), literal(value)));
    format!("true{}", String::from_iter(terms))
}

pub fn has_no_rows(options: &Options, writer: &mut RelationWriter) -> Result<bool> {
    // A table that has yet to get the columns may hold anybody's rows.
    let source = source_of(options, writer).unwrap_or_default();
    writer.has_none_like(source.as_ref())
}

pub fn delete_rows(options: &Options, writer: &mut RelationWriter) -> Result<u64> {
    let source = source_of(options, writer)?;
    writer.delete_like(Rows::All, source.as_ref())
}
