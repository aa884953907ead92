//! The stored picture of one of the provider's tables.

use serde::{Deserialize, Serialize};

use crate::lsn::Lsn;
use crate::provider::mapped::Binding;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::shape::{Member, Shape};
use crate::rules::Name;

/// The provider's table as it was when we last compared, so that `follow_schema` can tell what has
/// changed since. Version 0.1.0 stored only the first three fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KnownLayout {
    /// By number, with those that have vanished.
    pub columns: Vec<KnownColumn>,
    /// The highest column number in use then.
    pub last_number: i16,
    /// Changes when the table is rewritten.
    pub storage: String,
    pub shape: Option<Shape>,
    /// Changes from before this were made under another schema, and may not fit ours.
    pub changed_at: Lsn,
    /// Its partitions, or its place among them, are yet to be made like the provider's.
    pub is_unplaced: bool,
    /// It is attached and copied only once the stream is here. `ddl/default_partition.rs` says why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attach_at: Option<Lsn>,
    /// Our table had rows when `follow_schema` took it in, which nobody asked it to, or has got such
    /// rows from another of its partition tree.
    pub has_own_rows: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owed: Option<Owed>,
    /// It was no longer published at this position, and is followed until the stream is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_at: Option<Lsn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binding: Option<Binding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<Gap>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_partitions: Vec<KeptPartition>,
}

/// A partition that the provider's table has lost, and whose rows ours still has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptPartition {
    oid: u32,
    pub schema: String,
    pub name: String,
    parent: u32,
    bound: String,
}

impl KeptPartition {
    pub fn of(member: &Member) -> Option<Self> {
        member.link.as_ref().map(|link| KeptPartition {
            oid: member.oid,
            schema: member.schema.clone(),
            name: member.name.clone(),
            parent: link.parent,
            bound: link.bound.clone(),
        })
    }

    pub fn has_place_of(&self, member: &Member) -> bool {
        member.link.as_ref().map(|it| (it.parent, &it.bound)) == Some((self.parent, &self.bound))
    }

    /// Whether `member` is this partition again, or has its place.
    pub fn is_succeeded_by(&self, member: &Member) -> bool {
        member.oid == self.oid || self.has_place_of(member)
    }
}

/// A time in which the table's changes were not sent. Nothing makes up for all of them
/// unasked, so `inflow.health` shows it until the table is copied again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// The table is still not published.
    Open,
    Closed,
    /// The same, in a table with rows to keep, for which a new copy is no cure.
    Kept,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownColumn {
    pub number: i16,
    /// The local column's name. Empty for one that came and went before we saw it.
    pub name: String,
    pub former_names: Vec<String>,
    pub type_oid: u32,
    pub typmod: i32,
    pub not_null: bool,
    pub vanished: bool,
}

/// What the table is to get once it has its rows and the stream is past `changed_at`. Earlier rows
/// need not satisfy a key that the provider made later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owed {
    /// The provider's OIDs.
    pub indexes: Vec<u32>,
    pub identity: bool,
}

impl From<&PublishedColumn> for KnownColumn {
    fn from(column: &PublishedColumn) -> Self {
        KnownColumn {
            number: column.number,
            name: column.name.clone(),
            type_oid: column.type_oid,
            typmod: column.typmod,
            not_null: column.not_null,
            ..KnownColumn::default()
        }
    }
}

impl KnownLayout {
    pub fn first_sight(table: &PublishedTable) -> Self {
        KnownLayout {
            columns: table.columns.iter().map(KnownColumn::from).collect(),
            last_number: table.last_number,
            storage: table.storage.clone(),
            shape: Some(table.shape.clone()).filter(|shape| !shape.family.is_empty()),
            binding: table.binding().cloned(),
            ..KnownLayout::default()
        }
    }

    /// The table whose rule in the mapping holds for it.
    pub fn rule(&self) -> Option<&Name> {
        self.binding.as_ref()?.rule.as_ref()
    }

    pub fn live_columns(&self) -> impl Iterator<Item = &KnownColumn> + Clone {
        self.columns.iter().filter(|column| !column.vanished)
    }

    pub fn member(&self, oid: u32) -> Option<&Member> {
        self.shape.as_ref()?.member(oid)
    }

    /// Whether the table's rows mean what they did when this was stored.
    pub fn has_columns_of(&self, table: &PublishedTable) -> bool {
        let known = self.live_columns();
        let now = table.columns.iter();
        known
            .map(|it| (it.number, &it.name, it.type_oid, it.typmod, it.not_null))
            .eq(now.map(|it| (it.number, &it.name, it.type_oid, it.typmod, it.not_null)))
    }

    pub fn is_picture_of(&self, table: &PublishedTable) -> bool {
        self.has_columns_of(table)
            && (self.last_number, &self.storage) == (table.last_number, &table.storage)
            && self.shape.as_ref() == Some(&table.shape)
            && self.binding.as_ref() == table.binding()
    }

    /// For `create_indexes`. `oid` is the provider's table.
    pub fn owe_all_indexes(&mut self, oid: u32) {
        let indexes = self.member(oid).into_iter().flat_map(|it| &it.indexes);
        let plain: Vec<u32> = indexes.filter(|it| it.is_plain).map(|it| it.oid).collect();
        if !plain.is_empty() {
            self.owed.get_or_insert_default().indexes = plain;
        }
    }
}
