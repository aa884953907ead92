//! Which local table each published one goes to.
//!
//! The provider's OID follows a table that is renamed. But where a table takes the name of one that
//! is gone, it goes to that one's local table, which may have views, grants and an inbox.

use rustc_hash::FxHashMap;

use crate::catalog::tables::Table;
use crate::provider::publications::PublishedTable;

/// For each published table, its place in `candidates`. Of two with one OID, the first counts.
pub fn pair(candidates: &[Table], published: &[PublishedTable]) -> Vec<Option<usize>> {
    let (mut by_oid, mut by_name) = (FxHashMap::default(), FxHashMap::default());
    for (place, table) in candidates.iter().enumerate().rev() {
        by_oid.insert(table.remote_oid, place);
        by_name.insert((&table.remote_schema, &table.remote_name), place);
    }
    let mut pairs: Vec<_> = published
        .iter()
        .map(|it| by_oid.get(&it.oid).copied())
        .collect();
    let mut is_taken = vec![false; candidates.len()];
    pairs
        .iter()
        .flatten()
        .for_each(|&place| is_taken[place] = true);
    // A partition stays with its own local table, which holds its place under the parent.
    let is_partition = |table: &Table| {
        let member = table.remote_layout.member(table.remote_oid);
        member.is_some_and(|member| member.link.is_some())
    };
    // Each move frees a table, whose name the next may have taken.
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (pair, remote) in pairs.iter_mut().zip(published) {
            let Some(&namesake) = by_name.get(&(&remote.schema, &remote.name)) else {
                continue;
            };
            if !is_taken[namesake] && pair.is_none_or(|own| !is_partition(&candidates[own])) {
                if let Some(own) = pair.replace(namesake) {
                    is_taken[own] = false;
                }
                (is_taken[namesake], has_moved) = (true, true);
            }
        }
    }
    pairs
}
