//! Moving local sequences up to the provider's, for a cut-over.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::{self, tables};
use crate::error::{Result, failure};
use crate::pg::backend::spi::{self, Plan};

use crate::quote;

/// A sequence that fills a column, as its identity or in its default.
#[derive(Deserialize)]
struct Feeder {
    table: u32,
    column: String,
    sequence: u32,
    name: String,
    readable: bool,
    /// `None` if it has never been used, or cannot be read.
    last_value: Option<i64>,
}

/// A published partition takes its identity from a table above it.
fn feeders_query(tables: impl Iterator<Item = u32>) -> String {
    let tables = quote::list(tables, |oid| oid.to_string());
    format!(
        "SELECT DISTINCT t.oid::int8 AS table, a.attname AS column, s.seqrelid::int8 AS sequence, s.seqrelid::regclass::text AS name,
             readable, CASE WHEN readable THEN pg_sequence_last_value(s.seqrelid) END AS last_value
         FROM unnest(ARRAY[{tables}]::oid[]) AS t (oid)
         JOIN pg_attribute AS a ON a.attrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_ancestors(t.oid)) || t.oid) AND a.attnum > 0
         JOIN pg_sequence AS s ON s.seqrelid IN (
             SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass
                 AND (refobjid, refobjsubid) = (a.attrelid, a.attnum)
             UNION ALL
             SELECT refobjid FROM pg_attrdef AS d JOIN pg_depend ON (classid, objid) = ('pg_attrdef'::regclass, d.oid)
             WHERE (d.adrelid, d.adnum) = (a.attrelid, a.attnum) AND refclassid = 'pg_class'::regclass)
         CROSS JOIN has_sequence_privilege(s.seqrelid, 'SELECT, USAGE') AS readable"
    )
}

/// Returns how many moved. None ever moves backward.
pub fn sync(subscription: &Subscription) -> Result<u64> {
    let tables = tables::load(subscription.id)?;
    let mut provider = subscription.connect(Purpose::Sequences)?;
    let remote: Vec<Feeder> =
        provider.query(&feeders_query(tables.iter().map(|table| table.remote_oid)))?;
    let local: Vec<Feeder> = catalog::as_owner(|| {
        spi::query(
            &feeders_query(tables.iter().map(|table| table.local_oid)),
            &[],
            Plan::Once,
        )
    })?;
    let mut moved = 0;
    for here in &local {
        let remote_oid = tables
            .iter()
            .find(|table| table.local_oid == here.table)
            .map(|table| table.remote_oid);
        for there in remote
            .iter()
            .filter(|there| Some(there.table) == remote_oid && there.column == here.column)
        {
            if !there.readable {
                let hint = "Grant SELECT on it there to the connection's role.";
                return Err(failure!(
                    ERRCODE_INSUFFICIENT_PRIVILEGE,
                    hint,
                    "permission denied for the provider's sequence {}",
                    there.name
                ));
            }
            // A sequence that has not been used yet would give its `last_value` itself next.
            let sql = format!(
                "SELECT setval(seqrelid, $2) FROM pg_sequence, {} AS now WHERE seqrelid = $1
                 AND (sign(seqincrement) * ($2::numeric - now.last_value) > 0 OR ($2 = now.last_value AND NOT now.is_called))",
                here.name
            );
            moved += catalog::with_safe_names(|| {
                spi::run(
                    &sql,
                    &[&Oid::from(here.sequence), &there.last_value],
                    Plan::Once,
                )
            })?;
        }
    }
    Ok(moved)
}
