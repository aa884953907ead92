//! Logging the rows that join a partitioned table when a table is attached to it.

use pgrx::pg_sys::Oid;

use super::direct::{Direct, TRIGGERS, Trigger};
use super::sink::as_owner;
use crate::catalog;
use crate::error::Result;
use crate::pg::backend::row_change;
use crate::pg::backend::trigger::Operation;

/// Gives each row of `partition` an INSERT in the inboxes of `parent`.
pub fn log_rows(parent: Oid, partition: Oid) -> Result<()> {
    let sql = format!(
        "SELECT * FROM ({TRIGGERS}) AS t WHERE tgrelid = $1 AND tgtype & 4 <> 0 ORDER BY tgname"
    );
    let triggers: Vec<Trigger> = catalog::query(&sql, &[&parent])?;
    let sql =
        "SELECT relid::oid::int8 FROM pg_partition_tree($1) JOIN pg_class AS c ON c.oid = relid
               WHERE relkind = 'r'";
    for leaf in catalog::query::<u32>(sql, &[&partition])? {
        for trigger in &triggers {
            let (source, inbox) = trigger.source_and_inbox()?;
            // Turning a row into JSON may run casts.
            let _owner = as_owner(trigger.owner.into());
            let mut log = Direct::new(&source, inbox);
            row_change::scan(leaf.into(), Operation::Insert, |row| log.write(row))?;
            log.finish();
        }
    }
    Ok(())
}
