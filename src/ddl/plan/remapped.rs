//! The picture of a table whose mapping has changed.
//!
//! Our table has been given the columns of the new mapping. But the provider may have changed more
//! since the last look, and `follow_schema` must still find that, and nothing that the mapping did.

use super::fits::fits_in;
use super::ours::LocalTable;
use super::table::rebase;
use crate::catalog::layout::{Gap, KnownColumn, KnownLayout};
use crate::catalog::tables::Table;
use crate::provider::mapped::Origin;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::{Index, Member, Shape};
use crate::rules::Rule;

/// A table under the mapping that it had.
pub struct Earlier<'a> {
    pub table: &'a Table,
    pub rule: &'a Rule,
    /// `None` without `follow_schema`.
    pub ours: Option<&'a LocalTable>,
}

/// `fresh` is a first sight of `new`.
pub fn picture(earlier: &Earlier, fresh: KnownLayout, new: &PublishedTable) -> KnownLayout {
    let (old, old_oid) = (&earlier.table.remote_layout, earlier.table.remote_oid);
    let mut layout = KnownLayout {
        has_own_rows: old.has_own_rows,
        // That of a table whose heal removes rows ends with this heal.
        gap: old.gap.filter(|&it| it != Gap::Closed),
        kept_partitions: old.kept_partitions.clone(),
        ..fresh
    };
    let Some(ours) = earlier.ours else {
        return layout;
    };
    for (place, column) in layout.columns.iter_mut().enumerate() {
        if matches!(new.origin(place), Origin::Column(_)) {
            set_back(column, earlier, ours, new);
        }
    }
    let old = match old_oid == new.oid {
        true => old.clone(),
        false => rebase(old, old_oid, None, new),
    };
    KnownLayout {
        shape: old.shape.map(|it| restated(it, new)).or(layout.shape),
        storage: old.storage,
        is_unplaced: old.is_unplaced,
        owed: layout.owed.or(old.owed),
        ..layout
    }
}

/// Gives a column the type that ours was last made to fit.
fn set_back(column: &mut KnownColumn, earlier: &Earlier, ours: &LocalTable, new: &PublishedTable) {
    let old = earlier.table.remote_layout.live_columns();
    let mut plain = old.filter(|it| !earlier.rule.set.contains_key(&it.name));
    let is_same_table = earlier.table.remote_oid == new.oid;
    let by_name = plain.clone().find(|it| it.name == column.name);
    let by_number = plain.find(|it| is_same_table && it.number == column.number);
    if let Some(before) = by_name.or(by_number) {
        (column.type_oid, column.typmod) = (before.type_oid, before.typmod);
        column.not_null = before.not_null;
    } else if let Some(local) = ours.column(&column.name) {
        // It was masked, and so not followed. Its type may be the user's choice, so it only widens.
        let here = (local.type_oid.into(), local.typmod);
        let there = (column.type_oid.into(), column.typmod);
        if fits_in(here, there) && !fits_in(there, here) {
            (column.type_oid, column.typmod) = (local.type_oid, local.typmod);
        }
    }
}

/// An index or a check that the new mapping hides must not seem to have been dropped.
fn restated(mut shape: Shape, new: &PublishedTable) -> Shape {
    let (there, shown) = (&new.raw().shape, &new.shape);
    shape
        .checks
        .retain(|it| shown.checks.contains(it) || !there.checks.contains(it));
    for member in &mut shape.family {
        let indexes = std::mem::take(&mut member.indexes).into_iter();
        member.indexes = indexes
            .filter_map(|it| restated_index(it, member, new))
            .collect();
    }
    shape
}

fn restated_index(mut index: Index, member: &Member, new: &PublishedTable) -> Option<Index> {
    let find = |shape: &Shape| {
        let indexes = &shape.member(member.oid)?.indexes;
        indexes.iter().find(|it| it.oid == index.oid).cloned()
    };
    if find(&new.raw().shape).is_some() {
        return find(&new.shape).map(|now| Index {
            name: index.name,
            ..now
        });
    }
    // It is gone there, and ours is found by the names that its columns have now.
    for key in index.key.iter_mut().filter(|_| member.oid == new.oid) {
        if let Some(now) = new.columns.iter().find(|it| it.number == key.number) {
            key.name.clone_from(&now.name);
        }
    }
    Some(index)
}
