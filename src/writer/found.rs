//! Rows on their way out of a table.

use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_sys::{RepOriginId, TransactionId};

use super::row::{ColumnRef, ReplicatedRow};
use super::value::FromColumn;
use crate::cell::Cell;
use crate::error::{Error, Result};
use crate::pg::modify::{Authorship, Descriptor, StoredRow};

/// A copy of a row that a writer found and locked, and who wrote it. It can outlive the writer.
///
/// ```no_run
/// # use pg_inflow::*;
/// # fn example(writer: &mut RelationWriter, key: &Row) -> Result<()> {
/// if let Some(local) = writer.find(key)? {
///     let name: Option<&str> = local.get("name")?;
///     pgrx::info!("{name:?} was written by transaction {} at {:?}", local.xmin(), local.commit_time());
/// }
/// # Ok(()) }
/// ```
///
/// Its borrowed values cannot outlive it:
///
/// ```compile_fail,E0505
/// # fn example(local: pg_inflow::FoundRow) -> pg_inflow::Result<()> {
/// let name: &str = local.get("name")?;
/// drop(local);
/// println!("{name}");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct FoundRow {
    pub(super) stored: StoredRow,
    converted: Vec<Option<String>>,
}

impl FoundRow {
    pub(super) fn new(stored: StoredRow) -> Self {
        FoundRow {
            converted: stored.converted_texts(),
            stored,
        }
    }

    /// The descriptor of its table, when it was found.
    pub fn descriptor(&self) -> &Descriptor {
        &self.stored.descriptor
    }

    /// A column's value. Ask for an `Option` if it may be NULL.
    ///
    /// `serde_json` rounds a number that an `f64` cannot hold. For every digit, pass
    /// [`to_row`](Self::to_row) to [`to_json`](crate::RelationWriter::to_json).
    pub fn get<'row, T: FromColumn<'row>>(&'row self, column: impl ColumnRef) -> Result<T> {
        let position = column.position(self.descriptor())?;
        let column = &self.descriptor().columns()[position];
        let converted = self.converted[position]
            .as_ref()
            .map(|text| Cell::Text(text.as_bytes()));
        let cell = converted.unwrap_or(self.stored.cells.get(position));
        let fits = T::fits(column.base_type_oid());
        fits.then(|| T::from_cell(cell)).flatten().ok_or_else(|| {
            let (table, column) = (
                self.descriptor().name().to_owned(),
                column.name().to_owned(),
            );
            match cell {
                Cell::Null if fits => Error::UnexpectedNull { table, column },
                _ => Error::WrongType {
                    table,
                    column,
                    rust_type: std::any::type_name::<T>(),
                },
            }
        })
    }

    /// All its values, whatever their types, as a row that a writer takes. They are written as they
    /// were found, whatever the session's settings are, then or now.
    pub fn to_row(&self) -> ReplicatedRow {
        ReplicatedRow {
            descriptor: self.descriptor().clone(),
            cells: self.stored.cells.clone(),
        }
    }

    /// Whether both are the same version of the same row.
    pub fn is_same_row(&self, other: &FoundRow) -> bool {
        self.stored.is_same_row(&other.stored)
    }

    /// Its table or partition, and its block and item there.
    #[cfg(feature = "extension")]
    pub(crate) fn place(&self) -> (pgrx::pg_sys::Oid, (u32, u16)) {
        self.stored.place()
    }

    /// Who wrote it.
    pub fn authorship(&self) -> &Authorship {
        &self.stored.authorship
    }

    /// See [`Authorship::xmin`].
    pub fn xmin(&self) -> TransactionId {
        self.authorship().xmin
    }

    /// See [`Authorship::commit_origin`].
    pub fn commit_origin(&self) -> Option<RepOriginId> {
        self.authorship().commit_origin
    }

    /// See [`Authorship::commit_time`].
    pub fn commit_time(&self) -> Option<TimestampWithTimeZone> {
        self.authorship().commit_time
    }
}
