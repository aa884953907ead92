//! Which local column each of the provider's columns goes to. Columns are paired by name, and a
//! local one with no partner gets its default on an insert and is kept by an update.

use std::cell::Cell as Flag;

use pgrx::pg_sys::{self, Oid};

use super::RemoteRelation;
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::pg::backend::data_type;
use crate::pg::compat;
use crate::pg::modify::{Column, Descriptor};
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{OWN_TEXT, Tuple};
use crate::provider::publications::PublishedTable;
use crate::provider::types::{BinaryForm, RemoteTypes};
use crate::quote;
use crate::writer::{RelationWriter, ReplicatedRow};

/// Built-in types whose binary form means the same on every server, and their arrays.
#[rustfmt::skip]
const SAME_IN_BINARY: &[Oid] = {
    use pg_sys::*;
    &[
        BOOLOID, INT2OID, INT4OID, INT8OID, FLOAT4OID, FLOAT8OID, NUMERICOID, OIDOID, BYTEAOID,
        UUIDOID, PG_LSNOID, TEXTOID, VARCHAROID, BPCHAROID, NAMEOID, JSONOID, JSONBOID, BITOID,
        VARBITOID, INETOID, CIDROID, MACADDROID, DATEOID, TIMEOID, TIMETZOID, TIMESTAMPOID,
        TIMESTAMPTZOID, POINTOID,
        INT4RANGEOID, INT8RANGEOID, NUMRANGEOID, DATERANGEOID, TSRANGEOID, TSTZRANGEOID,
        BOOLARRAYOID, INT2ARRAYOID, INT4ARRAYOID, INT8ARRAYOID, FLOAT4ARRAYOID, FLOAT8ARRAYOID,
        NUMERICARRAYOID, TEXTARRAYOID, VARCHARARRAYOID, UUIDARRAYOID, JSONBARRAYOID, DATEARRAYOID,
        TIMESTAMPTZARRAYOID,
    ]
};

/// Whether the provider's binary form gives this column the value that its text form would.
fn binary_is_safe(remote_type: u32, local: &Column) -> bool {
    let local = local.base_type_oid();
    // Before 17, a newer provider's infinite interval would pass for a very long one.
    let is_safe_interval = local == pg_sys::INTERVALOID && compat::MAJOR >= 17;
    remote_type == OWN_TEXT
        || (remote_type == local.to_u32() && (SAME_IN_BINARY.contains(&local) || is_safe_interval))
}

/// The same, by what the provider has said of its types. Needs a transaction.
fn binary_is_safe_by(types: &RemoteTypes, remote_type: u32, local: &Column) -> bool {
    let base = types.base_of(remote_type);
    let is_text = [pg_sys::TEXTOID, pg_sys::VARCHAROID].contains(&base.into());
    binary_is_safe(base, local)
        || match types.form_of(base).or(is_text.then_some(BinaryForm::Text)) {
            Some(BinaryForm::Text) => data_type::receives_text(local.base_type_oid()),
            Some(BinaryForm::Labels) => data_type::is_array_of_enum(local.base_type_oid()),
            None => false,
        }
}

/// What the map needs to know of one of the provider's columns.
struct Wanted<'a> {
    /// `None` for a column that is not stored.
    local_name: Option<&'a str>,
    type_oid: u32,
    in_key: bool,
}

pub struct AttrMap {
    local: Descriptor,
    /// The local position for each of the provider's columns.
    positions: Vec<Option<usize>>,
    /// The same, but only for the columns of the provider's key.
    key_positions: Vec<Option<usize>>,
    /// No two of the provider's rows have the same key, as they may with `REPLICA IDENTITY FULL`.
    key_is_unique: bool,
    /// The provider's type and the local position, where those alone do not make binary safe.
    unlike_types: Vec<(u32, usize)>,
    /// Those have been found safe too. Looking up their functions is too slow for each transaction.
    unlike_types_agree: Flag<bool>,
}

impl AttrMap {
    /// `local_names` has a name for each of the relation's columns that is to be stored.
    pub fn for_stream(
        remote: &RemoteRelation,
        local_names: &[Option<&str>],
        local: &Descriptor,
    ) -> Result<Self> {
        let columns = remote.columns.iter().zip(local_names);
        let wanted = columns.map(|(column, &local_name)| Wanted {
            local_name,
            type_oid: column.type_oid,
            in_key: column.in_key,
        });
        Self::new(local, wanted.collect(), !remote.has_full_identity)
    }

    pub fn for_published(remote: &PublishedTable, local: &Descriptor) -> Result<Self> {
        // A column list may leave out a part of the key, where only inserts are published.
        let is_sent = |name: &String| remote.columns.iter().any(|column| column.name == *name);
        let has_key = remote.key.iter().all(is_sent);
        let wanted = remote.columns.iter().map(|column| Wanted {
            local_name: Some(&column.name),
            type_oid: column.type_oid,
            in_key: has_key && remote.key.contains(&column.name),
        });
        Self::new(local, wanted.collect(), true)
    }

    fn new(local: &Descriptor, wanted: Vec<Wanted>, key_is_unique: bool) -> Result<Self> {
        check_columns(local, &wanted)?;
        let position = |column: &Wanted| local.position(column.local_name?);
        let key_position = |column: &Wanted| position(column).filter(|_| column.in_key);
        let unlike_type = |column: &Wanted| {
            let at = position(column)?;
            (!binary_is_safe(column.type_oid, &local.columns()[at]))
                .then_some((column.type_oid, at))
        };
        Ok(AttrMap {
            local: local.clone(),
            positions: wanted.iter().map(position).collect(),
            key_positions: wanted.iter().map(key_position).collect(),
            key_is_unique: key_is_unique
                && wanted.iter().any(|column| column.in_key)
                && wanted
                    .iter()
                    .all(|column| !column.in_key || column.local_name.is_some()),
            unlike_types: wanted.iter().filter_map(unlike_type).collect(),
            unlike_types_agree: Flag::new(false),
        })
    }

    pub fn local(&self) -> &Descriptor {
        &self.local
    }

    /// The local position of the provider's column at this index, if it is stored.
    #[inline]
    pub fn position(&self, remote_index: usize) -> Option<usize> {
        self.positions[remote_index]
    }

    /// The local positions of the stored columns, in the provider's order.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.positions.iter().flatten().copied()
    }

    /// The local positions of the columns of the provider's key.
    pub fn key_positions(&self) -> impl Iterator<Item = usize> {
        self.key_positions.iter().flatten().copied()
    }

    /// Has `writer` find rows by the provider's key. Where that has none, the writer keeps its own.
    pub fn set_key_of(&self, writer: &mut RelationWriter) -> Result<()> {
        let key: Vec<usize> = self.key_positions().collect();
        if self.key_is_unique {
            writer.set_unique_key_columns(&key)
        } else if key.is_empty() {
            Ok(())
        } else {
            writer.set_key_columns(&key)
        }
    }

    /// Whether a whole row of the provider's names one local row, by either side's key.
    pub fn identifies_rows(&self) -> bool {
        let local_key = self.local.key();
        let is_sent = |position: &usize| self.positions.contains(&Some(*position));
        self.key_is_unique || (!local_key.is_empty() && local_key.iter().all(is_sent))
    }

    /// Our own key, if it is the provider's and further columns that the provider sends.
    pub fn wider_local_key(&self) -> Option<&[usize]> {
        let ours = self.local.key();
        let is_sent = |position: &usize| self.positions.contains(&Some(*position));
        let is_wider = self.key_is_unique
            && self
                .key_positions()
                .all(|position| ours.contains(&position))
            && self.key_positions().count() < ours.len();
        (is_wider && ours.iter().all(is_sent)).then_some(ours)
    }

    /// Whether the table has no column with values of its own.
    pub fn fills_every_column(&self) -> bool {
        let stored = self
            .local
            .columns()
            .iter()
            .filter(|column| !column.is_generated());
        self.positions().count() == stored.count()
    }

    pub fn binary_is_safe(&self) -> bool {
        self.unlike_types.is_empty()
    }

    /// The same, where the provider has said what its own types are.
    pub fn binary_is_safe_by(&self, types: &RemoteTypes) -> bool {
        let mut columns = self.unlike_types.iter();
        let agree = self.unlike_types_agree.get()
            || columns
                .all(|&(remote, at)| binary_is_safe_by(types, remote, &self.local.columns()[at]));
        self.unlike_types_agree.set(agree);
        agree
    }

    /// Makes `row` hold the tuple's values. Returns whether each of them was sent.
    #[inline]
    pub fn fill_row(&self, tuple: Tuple, row: &mut ReplicatedRow) -> Result<bool> {
        fill(&self.positions, tuple, row)
    }

    /// Makes `key` hold the values of the provider's key.
    #[inline]
    pub fn fill_key(&self, tuple: Tuple, key: &mut ReplicatedRow) -> Result<()> {
        fill(&self.key_positions, tuple, key)?;
        Ok(())
    }
}

#[inline]
fn fill(positions: &[Option<usize>], tuple: Tuple, row: &mut ReplicatedRow) -> Result<bool> {
    if tuple.width() != positions.len() {
        return Err(Malformed::Invalid("a row does not fit its table").into());
    }
    row.clear();
    let mut all_sent = true;
    for (cell, position) in tuple.cells().zip(positions) {
        if let Some(position) = *position {
            all_sent &= cell != Cell::Unsent;
            row.cells.set(position, cell);
        }
    }
    Ok(all_sent)
}

fn check_columns(local: &Descriptor, wanted: &[Wanted]) -> Result<()> {
    let table = || format!("{}.{}", local.schema(), local.name());
    let list = |is_wrong: fn(Option<&Column>) -> bool| {
        let names = wanted.iter().filter_map(|column| column.local_name);
        let column = |name: &str| local.position(name).map(|at| &local.columns()[at]);
        let wrong = names.filter(|name| is_wrong(column(name)));
        quote::list(wrong, |name| format!("\"{name}\""))
    };
    let missing = list(|column| column.is_none());
    if !missing.is_empty() {
        return Err(failure!(
            ERRCODE_UNDEFINED_COLUMN,
            "Add it with ALTER TABLE, or set follow_schema => true.",
            "table \"{}\" lacks the provider's column {missing}",
            table()
        ));
    }
    let generated = list(|column| column.is_some_and(Column::is_generated));
    if !generated.is_empty() {
        return Err(failure!(
            ERRCODE_GENERATED_ALWAYS,
            "Use ALTER TABLE ... ALTER COLUMN ... DROP EXPRESSION, or leave the column out of the \
             publication.",
            "column {generated} of table \"{}\" is published, but generated here",
            table()
        ));
    }
    Ok(())
}
