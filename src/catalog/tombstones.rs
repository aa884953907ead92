//! When local sessions wrote the rows of two-way tables. A row no longer tells that once it is deleted,
//! or its table rewritten.

use pgrx::pg_sys::Oid;

use super::{as_owner, first, query, run};
use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan, Time};
use crate::protocol::Micros;
use crate::settings;

/// Gives each two-way table the triggers that note its writes, and takes those from any other.
pub fn keep_triggers() -> Result<()> {
    let sql = "
        WITH wanted (oid) AS (
            SELECT DISTINCT c.oid FROM inflow.subscription_table AS t JOIN inflow.subscription_config AS s ON s.id = subscription_id,
            LATERAL (SELECT relation::oid UNION SELECT relid FROM pg_partition_tree(relation)) AS tree (oid) JOIN pg_class AS c USING (oid)
            WHERE s.origin = 'none' AND (s.on_conflict = 'newest_wins' OR s.mapping::text ~* 'newest_wins')
        ), present AS (SELECT tgrelid, tgname FROM pg_trigger WHERE tgfoid = 'inflow.note_writes'::regproc)
        SELECT format('CREATE TRIGGER %I AFTER %s ON %s REFERENCING %s TABLE AS written EXECUTE FUNCTION inflow.note_writes()',
            'inflow_note_' || operation, operation, oid::regclass, version)
        FROM wanted, (VALUES ('insert', 'NEW'), ('update', 'NEW'), ('delete', 'OLD')) AS kinds (operation, version)
        WHERE (oid, 'inflow_note_' || operation) NOT IN (TABLE present)
        UNION ALL
        SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM present WHERE tgrelid NOT IN (TABLE wanted)";
    let statements = query::<String>(sql, &[])?;
    let has_changed = !statements.is_empty();
    for statement in statements {
        as_owner(|| spi::run(&statement, &[], Plan::Once))?;
    }
    // A key of a type with no hash function would make the application's writes fail.
    let sql = "SELECT format('SELECT hash_record_extended(ROW(%s), 0)', string_agg(format('(NULL::%s).%I', tgrelid::regclass, name), ', '))
               FROM pg_trigger, inflow.tombstone_key(tgrelid) WHERE tgfoid = 'inflow.note_writes'::regproc GROUP BY tgrelid";
    for statement in query::<String>(sql, &[])?.iter().filter(|_| has_changed) {
        as_owner(|| spi::run(statement, &[], Plan::Once))?;
    }
    Ok(())
}

/// The names and types of the columns that the tombstones of this table go by. The types are SQL.
pub fn key_of(table: Oid) -> Result<Vec<(String, String)>> {
    query(
        "SELECT json_build_array(name, data_type) FROM inflow.tombstone_key($1)",
        &[&table],
    )
}

/// When a local session last wrote or deleted the row with this hash.
pub fn written_at(table: Oid, key_hash: i64) -> Result<Option<Micros>> {
    let sql = "SELECT ((extract(epoch FROM max(coalesce(pg_xact_commit_timestamp(xmin), noted_at))) - 946684800) * 1e6)::int8
               FROM inflow.tombstone WHERE (relation, key_hash) = (coalesce(pg_partition_root($1)::oid, $1), $2)";
    Ok(first(sql, &[&table, &key_hash])?.flatten())
}

/// Those from before this may be gone.
pub fn horizon() -> Micros {
    server::now() - settings::tombstone_retention().as_micros() as i64
}

/// Removes what is past its time, a bounded amount at once. Returns whether more may be left. A write
/// that is no delete is forgotten as soon as no older change can still come.
pub fn prune() -> Result<bool> {
    const AT_ONCE: i64 = 10_000;
    let sql = "DELETE FROM inflow.tombstone WHERE ctid = ANY (ARRAY(
                   (SELECT ctid FROM inflow.tombstone WHERE is_delete AND noted_at < $1 LIMIT $2)
                   UNION ALL
                   (SELECT ctid FROM inflow.tombstone WHERE NOT is_delete AND noted_at < (
                        SELECT greatest($1, CASE WHEN bool_and(state = 'streaming' AND quarantined = 0 AND lag IS NOT NULL)
                            THEN now() - max(lag) - interval '5 minutes' END)
                        FROM inflow.subscriptions WHERE origin = 'none')
                    LIMIT $2)))";
    Ok(run(sql, &[&Time(horizon()), &AT_ONCE])? >= AT_ONCE as u64)
}
