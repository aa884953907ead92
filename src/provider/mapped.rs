//! What a mapping has made of a published table.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::publications::PublishedTable;
use crate::rules::Name;

pub struct Mapped {
    /// As the provider has it, with only the columns that must be read.
    pub raw: PublishedTable,
    /// The name and origin of each of our columns.
    pub outputs: Vec<(String, Origin)>,
    pub binding: Binding,
}

/// Where the values of one of our columns come from. A number is a place among the provider's columns.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Column(usize),
    /// With the column whose place it takes, if any.
    Computed(Option<usize>),
    Constant(String),
}

/// What the stream must know of a table to restate it, and cannot see by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// Its name on the provider.
    pub table: Name,
    /// The table whose rule holds for it: itself, a relative, or what it was called.
    pub rule: Option<Name>,
    /// The computed columns that cannot help to find a row, since they are not immutable.
    pub unrepeatable: Vec<String>,
    pub aliases: Vec<Alias>,
    /// The names and numbers of the provider's columns that the rule hides.
    #[serde(default)]
    pub hidden: Vec<(String, i16)>,
    /// The names of the provider's columns up to the last of those.
    #[serde(default)]
    pub leading: Vec<String>,
    /// The OIDs of all that have been its partitions while it was masked. One that leaves keeps the rule.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub partitions: BTreeSet<u32>,
}

/// A column that another source of our table has renamed, and this one has yet to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alias {
    pub number: i16,
    pub theirs: String,
    pub ours: String,
}

impl Binding {
    /// Whether the provider's columns, in their order, begin with other names than they did.
    pub fn is_rearranged<'a>(&self, names: impl Iterator<Item = &'a String>) -> bool {
        self.leading
            .iter()
            .zip(names)
            .any(|(then, now)| then != now)
    }
}

impl Origin {
    pub fn replaces(&self) -> Option<usize> {
        match *self {
            Origin::Column(place) | Origin::Computed(Some(place)) => Some(place),
            _ => None,
        }
    }
}

impl PublishedTable {
    /// The table in the provider's own terms.
    pub fn raw(&self) -> &PublishedTable {
        self.mapped.as_ref().map_or(self, |it| &it.raw)
    }

    /// Of the column at this place.
    pub fn origin(&self, place: usize) -> Origin {
        let mapped = self.mapped.as_ref();
        mapped.map_or(Origin::Column(place), |it| it.outputs[place].1.clone())
    }

    pub fn binding(&self) -> Option<&Binding> {
        self.mapped.as_ref().map(|it| &it.binding)
    }

    /// Our name for the provider's column, if its values are stored as they are.
    pub fn stored_as(&self, name: &str) -> Option<&str> {
        let from = self.raw().columns.iter().position(|it| it.name == name)?;
        let place = (0..self.columns.len()).find(|&it| self.origin(it) == Origin::Column(from))?;
        Some(&self.columns[place].name)
    }
}
