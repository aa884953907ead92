//! A table that was followed once, and now joins a partitioned table that is published by its root.

use super::indexes::stands_for;
use super::ours::LocalTable;
use super::{Stage, Step, alter_column};
use crate::catalog::layout::KnownLayout;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::Shape;
use crate::quote::identifier;

/// Drops the constraints that `ours` has from its `old` picture, and that `root` lacks.
pub fn loosen(old: &KnownLayout, ours: &LocalTable, root: &PublishedTable) -> Vec<Step> {
    let Some(before) = &old.shape else {
        return Vec::new();
    };
    let mut steps = Vec::new();
    for local in ours
        .indexes
        .iter()
        .filter(|it| it.is_unique || it.is_exclusion)
    {
        let is_in = |shape: &Shape| {
            let mut indexes = shape.family.iter().flat_map(|it| &it.indexes);
            indexes.any(|index| stands_for(local, index))
        };
        if is_in(before) && !is_in(&root.shape) {
            steps.push(Step::new(Stage::DropConstraint, local.drop.clone()));
        }
    }
    for local in &ours.checks {
        let is_in = |shape: &Shape| shape.checks.iter().any(|it| it.name == local.name);
        if is_in(before) && !is_in(&root.shape) {
            let (table, name) = (&ours.name, identifier(&local.name));
            let sql = format!("ALTER TABLE {table} DROP CONSTRAINT {name}");
            steps.push(Step::new(Stage::DropConstraint, sql));
        }
    }
    for column in old.live_columns().filter(|it| it.not_null) {
        let still_is = root
            .columns
            .iter()
            .any(|it| it.name == column.name && it.not_null);
        if !still_is && ours.column(&column.name).is_some() {
            let sql = alter_column(&ours.name, &column.name, "DROP NOT NULL");
            steps.push(Step::new(Stage::AllowNulls, sql).optional());
        }
    }
    steps
}
