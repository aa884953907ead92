//! Our side, as the planner sees it. Names of tables are SQL, and all others are bare.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LocalTable {
    pub name: String,
    pub owner: u32,
    /// The topmost table above it, or itself.
    pub root: String,
    pub is_partition: bool,
    pub is_partitioned: bool,
    /// A foreign key refers to it.
    pub is_referenced: bool,
    /// As `pg_class.relreplident`.
    pub identity: char,
    pub columns: Vec<LocalColumn>,
    pub indexes: Vec<LocalIndex>,
    pub checks: Vec<LocalCheck>,
    /// The rule of ownership lets us remove its rows.
    #[serde(skip)]
    pub owns_rows: bool,
    /// Or at least those with our source.
    #[serde(skip)]
    pub owns_its_source: bool,
    /// Another subscription has rows in it, under another source.
    #[serde(skip)]
    pub has_other_sources: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LocalColumn {
    pub name: String,
    /// The topmost table that has it, which is the one to alter.
    pub table: String,
    pub type_oid: u32,
    pub typmod: i32,
    pub type_name: String,
    /// The topmost table in which it is NOT NULL.
    pub not_null_in: Option<String>,
    /// If its type is a domain that refuses NULL: the type beneath.
    pub type_that_takes_nulls: Option<String>,
    pub has_default: bool,
    pub value_in_older_rows: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LocalIndex {
    pub name: String,
    pub schema: String,
    /// The statement that drops it, or the index above it of which it is a part.
    pub drop: String,
    pub method: String,
    pub key: Vec<String>,
    pub is_plain: bool,
    pub is_unique: bool,
    pub is_exclusion: bool,
    pub is_primary: bool,
    pub is_identity: bool,
    pub is_deferrable: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct LocalCheck {
    pub name: String,
    /// The topmost table that has it.
    pub table: String,
}

/// What one of the provider's columns is in our terms.
#[derive(Clone, Debug)]
pub struct ColumnType {
    /// Zero if the type is missing here.
    pub oid: u32,
    pub name: String,
    /// Empty, or a COLLATE clause after a space.
    pub collate: String,
}

impl LocalTable {
    pub fn heal_removes_rows(&self) -> bool {
        self.owns_rows || self.owns_its_source
    }

    pub fn column(&self, name: &str) -> Option<&LocalColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn primary_key(&self) -> Option<&LocalIndex> {
        self.indexes.iter().find(|index| index.is_primary)
    }
}

pub fn is_same_set(some: &[String], others: &[String]) -> bool {
    is_subset(some, others) && is_subset(others, some)
}

pub fn is_subset(some: &[String], all: &[String]) -> bool {
    some.iter().all(|name| all.contains(name))
}
