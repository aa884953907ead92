//! The picture of a table whose mapping has changed.
//!
//! Our table has been given the columns of the new mapping. But the provider may have changed more
//! since the last look, and `follow_schema` must still find that, and nothing that the mapping did.

use super::table::rebase;
use crate::catalog::layout::{KnownColumn, KnownLayout};
use crate::catalog::tables::Table;
use crate::provider::mapped::Origin;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::{Index, Member, Shape};

/// No type has this OID, so the next plan compares our column with the provider's.
const UNKNOWN_TYPE: u32 = 0;

/// `fresh` is a first sight of `new`.
pub fn picture(
    earlier: &Table,
    fresh: KnownLayout,
    new: &PublishedTable,
    follows_schema: bool,
) -> KnownLayout {
    let old = &earlier.remote_layout;
    let mut layout = KnownLayout {
        has_own_rows: old.has_own_rows,
        gap: old.gap,
        kept_partitions: old.kept_partitions.clone(),
        ..fresh
    };
    if !follows_schema {
        return layout;
    }
    for (place, column) in layout.columns.iter_mut().enumerate() {
        if matches!(new.origin(place), Origin::Column(_)) {
            set_back(column, earlier, new);
        }
    }
    let old = match earlier.remote_oid == new.oid {
        true => old.clone(),
        false => rebase(old, earlier.remote_oid, None, new),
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
fn set_back(column: &mut KnownColumn, earlier: &Table, new: &PublishedTable) {
    let old = &earlier.remote_layout;
    let has_number =
        |it: &&KnownColumn| earlier.remote_oid == new.oid && it.number == column.number;
    let by_name = old.live_columns().find(|it| it.name == column.name);
    let before = by_name.or_else(|| old.live_columns().find(has_number));
    let version = |shape: &Shape, number| {
        let mut versions = shape.column_versions.iter();
        versions.find(|it| it.0 == number).map(|it| it.1)
    };
    let is_altered = |before: &KnownColumn| {
        let then = old.shape.as_ref().and_then(|it| version(it, before.number));
        then != version(&new.shape, column.number)
    };
    match before {
        Some(before) if is_altered(before) => {
            (column.type_oid, column.typmod) = (before.type_oid, before.typmod);
            column.not_null = before.not_null;
        }
        Some(before) if (before.type_oid, before.typmod) == (column.type_oid, column.typmod) => {}
        // It was omitted or computed, and so not followed.
        _ => column.type_oid = UNKNOWN_TYPE,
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
