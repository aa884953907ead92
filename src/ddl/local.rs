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
             (SELECT oid::regclass::text FROM lineage ORDER BY height DESC, oid LIMIT 1) AS root,
             ARRAY(SELECT json_build_object(
                     'name', a.attname, 'table', {table}, 'not_null_in', {not_null_in}, 'type_oid', a.atttypid::int8,
                     'typmod', a.atttypmod, 'type_name', format_type(a.atttypid, a.atttypmod),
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

/// What keeps a column from changing its type: for each object the statement that drops it, and
/// its definition if it is a view. A view comes before those that it reads.
pub fn dependents(table: &str, column: &str) -> Result<Vec<(String, Option<String>)>> {
    let sql = "
        WITH RECURSIVE found (classid, objid, depth) AS (
            SELECT CASE WHEN r.rulename = '_RETURN' THEN 'pg_class'::regclass::oid ELSE d.classid END,
                CASE WHEN r.rulename = '_RETURN' THEN r.ev_class ELSE d.objid END, 0
            FROM pg_attribute AS a
            JOIN pg_depend AS d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
            LEFT JOIN pg_rewrite AS r ON (r.tableoid, r.oid) = (d.classid, d.objid)
            WHERE a.attname = $2::name AND a.attrelid IN (SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass))
                AND d.classid IN ('pg_rewrite'::regclass, 'pg_trigger'::regclass, 'pg_policy'::regclass, 'pg_proc'::regclass)
                AND NOT EXISTS (SELECT FROM pg_trigger AS t WHERE (t.tableoid, t.oid) = (d.classid, d.objid) AND t.tgparentid <> 0)
            UNION
            SELECT found.classid, r.ev_class, depth + 1
            FROM found JOIN pg_depend AS d ON (d.refclassid, d.refobjid) = (found.classid, found.objid)
            JOIN pg_rewrite AS r ON (r.tableoid, r.oid) = (d.classid, d.objid)
            WHERE found.classid = 'pg_class'::regclass AND r.rulename = '_RETURN' AND r.ev_class <> found.objid AND depth < 100
        )
        SELECT json_build_array(format('DROP %s %s', upper(type), identity),
            CASE WHEN classid = 'pg_class'::regclass THEN
                format('CREATE %s %s AS %s', upper(type), identity, pg_get_viewdef(objid)) END)
        FROM found, pg_identify_object(classid, objid, 0)
        GROUP BY classid, objid, type, identity ORDER BY max(depth) DESC, objid DESC";
    catalog::query(sql, &[&table, &column])
}
