//! Finding the rows that a table has not had from the subscription. No heal may remove those,
//! whichever table of a partition tree they come to be under.

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use crate::catalog::subscription::Subscription;
use crate::catalog::{self, former_tables, tables};
use crate::error::Result;
use crate::pg::backend::server::partition_ancestors;
use crate::pg::transaction::dry_run;
use crate::relmap;

pub(super) fn has_rows(subscription: &Subscription, table: Oid) -> Result<bool> {
    let options = relmap::writer_options(&subscription.options);
    let has_none = || relmap::has_no_rows(&subscription.options, &mut options.open(table)?);
    Ok(!dry_run(|| relmap::as_replica(subscription, has_none))?)
}

/// Whether the table or one of its partitions has rows, and either has never been followed or had
/// rows before that.
pub(super) fn has_own_rows(subscription: &Subscription, table: Oid) -> Result<bool> {
    let known = [
        former_tables::load(subscription.id)?,
        tables::load(subscription.id)?,
    ];
    let had_rows: FxHashMap<Oid, bool> = known
        .iter()
        .flatten()
        .map(|it| (it.local(), it.remote_layout.has_own_rows))
        .collect();
    let sql = "SELECT oid::int8 FROM pg_class
               WHERE relkind = 'r' AND oid IN (SELECT $1 UNION SELECT relid FROM pg_partition_tree($1))";
    for leaf in catalog::query::<u32>(sql, &[&table])? {
        let lineage = [vec![leaf.into()], partition_ancestors(leaf.into())].concat();
        let is_own = lineage.iter().filter_map(|it| had_rows.get(it)).max();
        if is_own != Some(&false) && has_rows(subscription, leaf.into())? {
            return Ok(true);
        }
    }
    Ok(false)
}
