//! Reading our own catalog for the planner.

use pgrx::pg_sys::Oid;

use super::plan::ours::LocalTable;
use crate::catalog;
use crate::error::{Error, Result};

/// SQL for the table `$1` and those above it, by inheritance or as partitioned tables.
const LINEAGE: &str = "
    WITH RECURSIVE lineage (oid, height) AS (
        SELECT $1, 0 UNION ALL
        SELECT inhparent, height + 1 FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
    )";

/// The topmost table above this one, or itself. It takes no lock.
pub fn root(table: Oid) -> Result<u32> {
    let sql = format!("{LINEAGE} SELECT oid::int8 FROM lineage ORDER BY height DESC, oid LIMIT 1");
    catalog::value(&sql, &[&table])
}

/// It takes no lock on the table.
pub fn table(oid: Oid) -> Result<LocalTable> {
    let topmost_with_column = |condition: &str| {
        format!(
            "(SELECT l.oid::regclass::text FROM lineage AS l JOIN pg_attribute AS m ON (m.attrelid, m.attname) = (l.oid, a.attname)
              WHERE {condition} ORDER BY height DESC LIMIT 1)"
        )
    };
    let (table, not_null_in) = (
        topmost_with_column("true"),
        topmost_with_column("m.attnotnull"),
    );
    let sql = format!(
        "{LINEAGE}
         SELECT c.oid::regclass::text AS name, c.relowner::int8 AS owner, c.relispartition AS is_partition,
             c.relkind = 'p' AS is_partitioned, c.relreplident AS identity,
             EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND confrelid IN (SELECT oid FROM lineage)) AS is_referenced,
             (SELECT oid::regclass::text FROM lineage ORDER BY height DESC, oid LIMIT 1) AS root,
             ARRAY(SELECT json_build_object(
                     'name', a.attname, 'table', {table}, 'not_null_in', {not_null_in}, 'type_oid', a.atttypid::int8,
                     'typmod', a.atttypmod, 'type_name', format_type(a.atttypid, a.atttypmod),
                     'type_that_takes_nulls', (
                         WITH RECURSIVE down (oid, typmod, is_strict, depth) AS (
                             SELECT a.atttypid, a.atttypmod, false, 0 UNION ALL
                             SELECT typbasetype, typtypmod, is_strict OR (typnotnull AND typdefault IS NULL), depth + 1
                             FROM down JOIN pg_type AS t ON t.oid = down.oid WHERE typtype = 'd'
                         ) SELECT format_type(oid, typmod) FROM down WHERE is_strict ORDER BY depth DESC LIMIT 1),
                     'has_default', a.atthasdef OR a.attidentity <> '',
                     'value_in_older_rows', array_to_string(a.attmissingval, ''))
                 FROM pg_attribute AS a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
                 ORDER BY a.attnum) AS columns,
             ARRAY(SELECT json_build_object(
                     'name', x.relname, 'schema', n.nspname, 'method', (SELECT amname FROM pg_am WHERE oid = x.relam),
                     'drop', coalesce(
                         (SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)
                          FROM pg_constraint WHERE (conrelid, conindid) = (top.indrelid, top.indexrelid) AND contype IN ('p', 'u', 'x')),
                         format('DROP INDEX %s', top.indexrelid::regclass)),
                     'key', ARRAY(SELECT a.attname FROM unnest(i.indkey) WITH ORDINALITY AS k (number, place)
                         JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
                         WHERE k.place <= i.indnkeyatts ORDER BY k.place),
                     'is_plain', i.indexprs IS NULL AND i.indpred IS NULL AND NOT i.indisexclusion,
                     'is_unique', i.indisunique, 'is_exclusion', i.indisexclusion, 'is_primary', i.indisprimary,
                     'is_identity', i.indisreplident, 'is_deferrable', NOT i.indimmediate)
                 FROM pg_index AS i JOIN pg_class AS x ON x.oid = i.indexrelid
                 JOIN pg_index AS top ON top.indexrelid = coalesce(pg_partition_root(x.oid), x.oid)
                 WHERE i.indrelid = c.oid ORDER BY x.oid) AS indexes,
             ARRAY(SELECT json_build_object('name', own.conname, 'table', (
                     SELECT l.oid::regclass::text FROM lineage AS l
                     JOIN pg_constraint AS m ON (m.conrelid, m.conname) = (l.oid, own.conname) ORDER BY height DESC LIMIT 1))
                 FROM pg_constraint AS own WHERE own.conrelid = c.oid AND own.contype = 'c' ORDER BY own.oid) AS checks
         FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace WHERE c.oid = $1"
    );
    catalog::first(&sql, &[&oid])?.ok_or_else(|| Error::UndefinedTable {
        table: oid.to_u32().to_string(),
    })
}

/// Its schema and name, unless it has been dropped.
pub fn name(table: Oid) -> Result<Option<(String, String)>> {
    let sql = "SELECT json_build_array(nspname, relname)
               FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace WHERE c.oid = $1";
    catalog::first(sql, &[&table])
}

/// The relation of this name, of whatever kind. It takes no lock, and needs no privilege.
pub fn find(schema: &str, name: &str) -> Result<Option<Oid>> {
    let sql = "SELECT c.oid::int8 FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
               WHERE (nspname, relname) = ($1::name, $2::name)";
    Ok(catalog::first::<u32>(sql, &[&schema, &name])?.map(Oid::from))
}
