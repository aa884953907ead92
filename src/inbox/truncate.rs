//! Logging a replicated TRUNCATE of partitions.
//!
//! A provider names the partitions, even if the whole table was truncated, so the trigger on the
//! partitioned table does not fire. If no partition is left out, we log its event. Otherwise a
//! TRUNCATE event would say too much, and each row that goes gets a DELETE.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::direct::{Direct, TRIGGERS, Trigger};
use super::sink::as_owner;
use crate::catalog;
use crate::error::Result;
use crate::pg::backend::row_change;
use crate::pg::backend::trigger::Operation;

/// A TRUNCATE trigger of an inbox, on a table above those that are truncated.
#[derive(Deserialize)]
struct Bypassed {
    #[serde(flatten)]
    trigger: Trigger,
    /// Its partitions that are truncated.
    leaves: Vec<u32>,
    is_whole: bool,
}

fn bypassed(tables: &[Oid]) -> Result<Vec<Bypassed>> {
    let tables: Vec<i64> = tables.iter().map(|oid| oid.to_u32().into()).collect();
    let sql = format!(
        "WITH gone AS (
            SELECT coalesce(relid::oid, named) FROM unnest($1::oid[]) AS named LEFT JOIN pg_partition_tree(named) ON true
        )
        SELECT *,
            ARRAY(SELECT relid::oid::int8 FROM pg_partition_tree(tgrelid) WHERE isleaf AND relid IN (TABLE gone)) AS leaves,
            NOT EXISTS (SELECT FROM pg_partition_tree(tgrelid) WHERE isleaf AND relid NOT IN (TABLE gone)) AS is_whole
        FROM ({TRIGGERS}) AS t
        WHERE tgrelid IN (SELECT pg_partition_ancestors(named) FROM unnest($1::oid[]) AS named EXCEPT TABLE gone)
            AND tgtype & 32 <> 0
        ORDER BY tgrelid, tgname"
    );
    catalog::query(&sql, &[&tables])
}

/// Must come right before `tables` are truncated, and be rolled back if they are not.
pub fn log_for_parents(tables: &[Oid]) -> Result<()> {
    for Bypassed {
        trigger,
        leaves,
        is_whole,
    } in bypassed(tables)?
    {
        let (source, inbox) = trigger.source_and_inbox()?;
        let leaves = || leaves.iter().map(|&leaf| Oid::from(leaf));
        // The events of local writers must come first.
        leaves().for_each(row_change::lock_for_truncate);
        // Turning a row into JSON may run casts.
        let _owner = as_owner(trigger.owner.into());
        if is_whole {
            let mut log = Direct::new(&source, inbox);
            row_change::truncation(trigger.lineage[0].into(), |change| log.write(change))?;
            log.finish();
            continue;
        }
        for leaf in leaves() {
            let mut log = Direct::new(&source, inbox);
            row_change::scan(leaf, Operation::Delete, |row| log.write(row))?;
            log.finish();
        }
    }
    Ok(())
}
