//! The plan for one table.

use super::columns::ColumnPlanner;
use super::ours::{ColumnType, LocalTable};
use super::{Stage, Step, Stop, indexes, rows};
use crate::catalog::layout::{Gap, KnownColumn, KnownLayout};
use crate::error::Result;
use crate::provider::picture::ColumnNames;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::shape::{Member, Shape};

pub struct Situation<'a> {
    pub old: &'a KnownLayout,
    pub new: &'a PublishedTable,
    pub ours: &'a LocalTable,
    pub create_indexes: bool,
    /// A plan asks it only about columns that are new or have a new type.
    pub type_of: &'a dyn Fn(&PublishedColumn) -> Result<ColumnType>,
}

#[derive(Debug, Default)]
pub struct TablePlan {
    pub steps: Vec<Step>,
    /// Why the stream cannot bring the rows up to date, worded to follow "because".
    pub heal: Option<String>,
    /// Rows may have left the provider's table, or come and gone, with no word in the stream.
    pub may_miss_deletes: bool,
    pub stop: Option<Stop>,
    /// Of local columns: from, and to.
    pub renames: Vec<(String, String)>,
    /// The picture to store with the statements.
    pub layout: KnownLayout,
}

impl Situation<'_> {
    /// `None` if version 0.1.0 stored the picture, or the provider has been upgraded since.
    pub(super) fn old_shape(&self) -> Option<&Shape> {
        let shape = self.old.shape.as_ref();
        shape.filter(|shape| shape.major == self.new.shape.major)
    }

    /// The table itself, then and now.
    pub(super) fn members(&self) -> Option<(&Member, &Member)> {
        let oid = self.new.oid;
        self.old_shape()?
            .member(oid)
            .zip(self.new.shape.member(oid))
    }

    /// Whether any of its rows may have been written anew by something other than DML.
    pub(super) fn has_new_file(&self) -> bool {
        match self.old_shape() {
            Some(old) => old.family.iter().any(|before| {
                let now = self.new.shape.member(before.oid);
                now.is_some_and(|now| now.file != before.file)
            }),
            None => self.old.storage != self.new.storage,
        }
    }
}

impl TablePlan {
    pub(super) fn heal_because(&mut self, reason: String) {
        self.heal.get_or_insert(reason);
    }

    pub(super) fn add(&mut self, stage: Stage, sql: String) {
        self.steps.push(Step::new(stage, sql));
    }
}

pub fn plan(situation: &Situation) -> Result<TablePlan> {
    let Situation { old, new, .. } = *situation;
    let mut plan = TablePlan {
        layout: KnownLayout {
            changed_at: old.changed_at,
            attach_at: old.attach_at,
            gap: old.gap.filter(|&it| it != Gap::Open),
            has_own_rows: old.has_own_rows,
            is_unplaced: old.is_unplaced || rows::has_new_place(situation),
            ..KnownLayout::first_sight(new)
        },
        ..TablePlan::default()
    };
    indexes::drop_outdated(situation, &mut plan);
    ColumnPlanner::new(situation, &mut plan).run()?;
    indexes::owe_new(situation, &mut plan);
    rows::heal_unsent(situation, &mut plan);
    Ok(plan)
}

/// Restates the picture of one table as if it were an older one of `new`, which has replaced it.
/// Columns and checks go by their names. A column that `new` lacks gets a number below zero.
///
/// If both are of one partition tree, `names_now` has what the old one's columns are called by now.
pub fn rebase(
    old: &KnownLayout,
    old_oid: u32,
    names_now: Option<&ColumnNames>,
    new: &PublishedTable,
) -> KnownLayout {
    let number_of = |name: &String, before: i16| {
        let name = names_now.map_or(Some(name), |names| names.get(&before));
        let namesake = new.columns.iter().find(|it| Some(&it.name) == name);
        namesake.map_or(-before.abs(), |column| column.number)
    };
    let named = old.columns.iter().filter(|column| !column.name.is_empty());
    let columns = named.map(|column| KnownColumn {
        number: number_of(&column.name, column.number),
        former_names: Vec::new(),
        ..column.clone()
    });
    let mut layout = KnownLayout {
        columns: columns.collect(),
        is_unplaced: true,
        gap: old.gap,
        has_own_rows: old.has_own_rows,
        ..KnownLayout::first_sight(new)
    };
    layout.columns.sort_by_key(|column| column.number);
    let (Some(before), Some(shape)) = (&old.shape, &mut layout.shape) else {
        return layout;
    };
    let is_gone = |name: &String| new.shape.checks.iter().all(|check| check.name != *name);
    let gone = before.checks.iter().filter(|check| is_gone(&check.name));
    shape.checks.extend(gone.cloned());
    let now = shape.family.iter_mut().find(|it| it.oid == new.oid);
    if let Some((before, now)) = before.member(old_oid).zip(now) {
        (now.identity, now.indexes) = (before.identity, before.indexes.clone());
        for column in now.indexes.iter_mut().flat_map(|index| &mut index.key) {
            column.number = number_of(&column.name, column.number);
        }
        layout.owed = old.owed.clone();
    }
    layout
}

/// Gives the picture of a table the columns of `relative`, under the table's own numbers.
pub fn restate(old: &mut KnownLayout, names_now: &ColumnNames, relative: &PublishedTable) {
    let restated = names_now.iter().filter_map(|(&number, name)| {
        let column = relative.columns.iter().find(|it| it.name == *name)?;
        Some(KnownColumn {
            number,
            ..column.into()
        })
    });
    old.columns = restated.collect();
    old.last_number = names_now.keys().copied().fold(old.last_number, i16::max);
}
