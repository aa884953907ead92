//! Pairing a subscription's tables with those that the provider's catalog shows as published.

use rustc_hash::FxHashSet;

use crate::catalog;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::pg::modify::find_by_name;
use crate::provider::publications::PublishedTable;

/// For each published table the row that follows it, if any, and then the rows that are left over.
pub type Pairs = (Vec<Option<Table>>, Vec<Table>);

/// As the stream pairs them: by the provider's OID, or else by its name.
pub fn pair(known: Vec<Table>, published: &[PublishedTable]) -> Result<Pairs> {
    pair_with(known, published, |_| None)
}

/// As a refresh pairs them anew. Like the built-in subscriber, it goes by the local table of the
/// same name wherever there is one.
pub fn pair_by_local_name(known: Vec<Table>, published: &[PublishedTable]) -> Result<Pairs> {
    pair_with(known, published, |remote| {
        find_by_name(&remote.schema, &remote.name)
            .ok()
            .map(u32::from)
    })
}

/// A published table for which `namesake` gives a local one is paired with that, or with none.
fn pair_with(
    known: Vec<Table>,
    published: &[PublishedTable],
    namesake: impl Fn(&PublishedTable) -> Option<u32>,
) -> Result<Pairs> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE oid = ANY ($1)";
    let locals: Vec<i64> = known.iter().map(|table| table.local_oid.into()).collect();
    let existing: FxHashSet<u32> = catalog::query(sql, &[&locals])?.into_iter().collect();
    let (mut free, dropped): (Vec<_>, Vec<_>) = known
        .into_iter()
        .partition(|table| existing.contains(&table.local_oid));

    type Test = fn(&Table, &PublishedTable, Option<u32>) -> bool;
    let tests: [Test; 3] = [
        |table, _, namesake| namesake == Some(table.local_oid),
        |table, remote, namesake| namesake.is_none() && table.remote_oid == remote.oid,
        |table, remote, namesake| namesake.is_none() && table.has_name_of(remote),
    ];
    let namesakes: Vec<_> = published.iter().map(namesake).collect();
    let mut pairs = vec![None; published.len()];
    for test in tests {
        for ((pair, remote), &namesake) in pairs.iter_mut().zip(published).zip(&namesakes) {
            if pair.is_none() {
                let place = free.iter().position(|table| test(table, remote, namesake));
                *pair = place.map(|place| free.swap_remove(place));
            }
        }
    }
    free.extend(dropped);
    Ok((pairs, free))
}
