//! Sorting the rows that differ into updates, inserts and extra rows.

use std::collections::BTreeMap;

use crate::provider::rows::TextRow;

/// The stored columns as text, in the provider's order.
pub(super) type Values = Vec<Option<String>>;

#[derive(Default)]
pub(super) struct Plan {
    /// Our row, and the provider's.
    pub(super) different: Vec<(Values, Values)>,
    pub(super) missing: Vec<Values>,
    pub(super) extra: Vec<Values>,
}

impl Plan {
    /// Rows are paired by the key itself, since two keys may share a hash.
    pub(super) fn new(ours: Vec<TextRow>, theirs: Vec<TextRow>) -> Self {
        let mut by_key: BTreeMap<String, [Vec<(i64, Values)>; 2]> = BTreeMap::new();
        for (side, rows) in [ours, theirs].into_iter().enumerate() {
            for row in rows {
                by_key.entry(row.key).or_default()[side].push((row.hash, row.values));
            }
        }
        let mut plan = Plan::default();
        for [mut ours, mut theirs] in by_key.into_values() {
            // Rows that both sides have, as twins in a table with no key, are left alone.
            ours.retain(|(hash, _)| {
                let twin = theirs.iter().rposition(|(other, _)| other == hash);
                twin.map(|at| theirs.swap_remove(at)).is_none()
            });
            for (_, new) in theirs {
                match ours.pop() {
                    Some((_, old)) => plan.different.push((old, new)),
                    None => plan.missing.push(new),
                }
            }
            plan.extra.extend(ours.into_iter().map(|(_, old)| old));
        }
        plan
    }
}
