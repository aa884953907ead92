//! Rows on their way into a table.

use super::value::ToColumn;
use crate::cell::Cell;
use crate::error::{Error, Result};
use crate::pg::modify::{Cells, Descriptor};
use crate::pg::text;

/// Names a column: by its exact name, or by its position from 0.
pub trait ColumnRef {
    /// The column's position in `descriptor`.
    fn position(self, descriptor: &Descriptor) -> Result<usize>;
}

impl ColumnRef for &str {
    fn position(self, descriptor: &Descriptor) -> Result<usize> {
        descriptor
            .position(self)
            .ok_or_else(|| descriptor.no_such_column(self))
    }
}

impl ColumnRef for usize {
    #[inline]
    fn position(self, descriptor: &Descriptor) -> Result<usize> {
        descriptor.column(self).map(|_| self)
    }
}

/// What a writer takes as a row or a key: a [`Row`] or a [`ReplicatedRow`].
pub trait AsRow {
    /// The row's values.
    fn as_row(&self) -> &ReplicatedRow;
}

/// A row that holds each column as replication sends it. Every column starts as [`Cell::Unsent`].
///
/// The writer converts values with the column type's own input or receive function, so every type
/// works.
///
/// ```no_run
/// # use pg_inflow::*;
/// # fn example(writer: &mut RelationWriter) -> Result<()> {
/// let mut row = writer.new_replicated_row();
/// row.set("id", Cell::Binary(&7i32.to_be_bytes()))?.set("area", Cell::Text(b"((0,0),(1,1))"))?;
/// writer.insert(&row)
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ReplicatedRow {
    pub(crate) descriptor: Descriptor,
    pub(crate) cells: Cells,
}

impl ReplicatedRow {
    /// An empty row. It can be kept across transactions, for as long as the descriptor is the
    /// table's.
    pub fn new(descriptor: &Descriptor) -> Self {
        ReplicatedRow {
            descriptor: descriptor.clone(),
            cells: Cells::new(descriptor.columns().len()),
        }
    }

    /// The descriptor that it was made from.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Sets a column, copying the bytes. They are checked when the row is written.
    #[inline]
    pub fn set(&mut self, column: impl ColumnRef, cell: Cell) -> Result<&mut Self> {
        self.cells.set(column.position(&self.descriptor)?, cell);
        Ok(self)
    }

    /// Sets a column to the text form in a Rust string, which is converted to the database's
    /// encoding.
    pub fn set_str(&mut self, column: impl ColumnRef, text: &str) -> Result<&mut Self> {
        self.set(column, Cell::Text(&text::to_server(text)))
    }

    /// What a column holds, until the row changes:
    ///
    /// ```compile_fail,E0502
    /// # fn example(mut row: pg_inflow::ReplicatedRow) {
    /// let cell = row.get(0);
    /// row.clear();
    /// println!("{cell:?}");
    /// # }
    /// ```
    pub fn get(&self, column: impl ColumnRef) -> Result<Cell<'_>> {
        Ok(self.cells.get(column.position(&self.descriptor)?))
    }

    /// Makes every column unsent again, and keeps the memory, up to 256 kB, for the next row.
    #[inline]
    pub fn clear(&mut self) {
        self.cells.clear();
    }
}

/// A row that takes typed Rust values. It starts empty: an insert gives a column that is not set
/// its default, and an update keeps its value.
#[derive(Clone, Debug)]
pub struct Row(ReplicatedRow);

impl Row {
    /// An empty row. It can be kept across transactions, for as long as the descriptor is the
    /// table's.
    pub fn new(descriptor: &Descriptor) -> Self {
        Row(ReplicatedRow::new(descriptor))
    }

    /// The descriptor that it was made from.
    pub fn descriptor(&self) -> &Descriptor {
        self.0.descriptor()
    }

    /// Sets a column. `None` is NULL. [`ToColumn`] lists which Rust type fits which column.
    #[inline]
    pub fn set<T: ToColumn>(&mut self, column: impl ColumnRef, value: T) -> Result<&mut Self> {
        let descriptor = &self.0.descriptor;
        let position = column.position(descriptor)?;
        let column = &descriptor.columns()[position];
        if !T::fits(column.base_type_oid()) {
            let (table, column) = (descriptor.name().to_owned(), column.name().to_owned());
            return Err(Error::WrongType {
                table,
                column,
                rust_type: std::any::type_name::<T>(),
            });
        }
        value.with_cell(|cell| self.0.cells.set(position, cell));
        Ok(self)
    }

    /// Sets a column of any type to NULL.
    pub fn set_null(&mut self, column: impl ColumnRef) -> Result<&mut Self> {
        self.0.set(column, Cell::Null)?;
        Ok(self)
    }

    /// Sets a column of any type from its text form, as in a SQL literal.
    pub fn set_text(&mut self, column: impl ColumnRef, text: &str) -> Result<&mut Self> {
        self.0.set_str(column, text)?;
        Ok(self)
    }

    /// Empties the row, and keeps its memory for the next.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl AsRow for ReplicatedRow {
    fn as_row(&self) -> &ReplicatedRow {
        self
    }
}

impl AsRow for Row {
    fn as_row(&self) -> &ReplicatedRow {
        &self.0
    }
}
