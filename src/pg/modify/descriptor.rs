//! A table's columns, as plain data.

use std::rc::Rc;

use pgrx::pg_sys::Oid;

use crate::error::{Error, Result};

/// A table's name, columns and key.
///
/// Writers for a table share one descriptor until the table's definition changes. Cloning and
/// comparing are cheap, so a loop can keep rows and column positions across transactions, and
/// rebuild them when `*writer.descriptor() != kept`.
#[derive(Clone, Debug)]
pub struct Descriptor(pub(super) Rc<Definition>);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Definition {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    pub key: Vec<usize>,
}

/// One column of a [`Descriptor`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub(super) name: String,
    /// Its place among the table's attributes, which count dropped columns too.
    pub(super) index: usize,
    pub(super) type_oid: Oid,
    pub(super) base_type_oid: Oid,
    pub(super) typmod: i32,
    pub(super) generated: bool,
}

impl PartialEq for Descriptor {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Descriptor {}

impl Descriptor {
    /// The table's OID.
    pub fn oid(&self) -> Oid {
        self.0.oid
    }

    /// The name of the table's schema.
    pub fn schema(&self) -> &str {
        &self.0.schema
    }

    /// The table's bare name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The columns, without dropped ones. A column's place here, from 0, is its position.
    pub fn columns(&self) -> &[Column] {
        &self.0.columns
    }

    /// The position of the column with exactly this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.columns.iter().position(|column| column.name == name)
    }

    /// The positions of the columns of the replica identity index, else of the primary key. Empty
    /// with neither. A deferrable key does not count, since rows may share it for a time.
    pub fn key(&self) -> &[usize] {
        &self.0.key
    }

    pub(crate) fn column(&self, position: usize) -> Result<&Column> {
        self.0
            .columns
            .get(position)
            .ok_or_else(|| self.no_such_column(position))
    }

    pub(crate) fn no_such_column(&self, column: impl ToString) -> Error {
        Error::UndefinedColumn {
            table: self.name().to_owned(),
            column: column.to_string(),
        }
    }
}

impl Column {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its declared type.
    pub fn type_oid(&self) -> Oid {
        self.type_oid
    }

    /// Its type, or for a domain the type beneath.
    pub fn base_type_oid(&self) -> Oid {
        self.base_type_oid
    }

    /// Its type modifier, such as a length; -1 for none.
    pub fn typmod(&self) -> i32 {
        self.typmod
    }

    /// Whether the server computes it. A value given for such a column is ignored.
    pub fn is_generated(&self) -> bool {
        self.generated
    }
}
