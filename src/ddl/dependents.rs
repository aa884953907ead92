//! What keeps a column of ours from changing its type.

use crate::catalog;
use crate::error::Result;

/// The statement that drops an object, and where we can say it, the one that makes it again.
pub type Dependent = (String, Option<String>);

/// SQL for the catalog's dependencies `d` on the column `$2` of the table `$1` and its partitions.
const ON_COLUMN: &str = "
    (SELECT d.* FROM pg_attribute AS a
     JOIN pg_depend AS d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
     WHERE a.attname = $2::name AND a.attrelid IN (SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass))
    ) AS d";

/// In the order in which they can be dropped. Those that the server makes anew for the new type are
/// blamed only if there are no others, since they are in the way only if they do not suit it.
pub fn of(table: &str, column: &str) -> Result<Vec<Dependent>> {
    let mut found = readers(table, column)?;
    found.extend(generated_columns(table, column)?);
    if found.is_empty() {
        found = constraints_and_indexes(table, column)?;
    }
    Ok(found)
}

/// Views, rules, triggers, policies and functions. A view comes before those that it reads.
fn readers(table: &str, column: &str) -> Result<Vec<Dependent>> {
    let sql = format!(
        "WITH RECURSIVE found (classid, objid, depth) AS (
            SELECT CASE WHEN r.rulename = '_RETURN' THEN 'pg_class'::regclass::oid ELSE d.classid END,
                CASE WHEN r.rulename = '_RETURN' THEN r.ev_class ELSE d.objid END, 0
            FROM {ON_COLUMN} LEFT JOIN pg_rewrite AS r ON (r.tableoid, r.oid) = (d.classid, d.objid)
            WHERE d.classid IN ('pg_rewrite'::regclass, 'pg_trigger'::regclass, 'pg_policy'::regclass, 'pg_proc'::regclass)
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
        GROUP BY classid, objid, type, identity ORDER BY max(depth) DESC, objid DESC"
    );
    catalog::query(&sql, &[&table, &column])
}

/// Before 15 such a column depends on the other itself, and from then on its expression does.
fn generated_columns(table: &str, column: &str) -> Result<Vec<Dependent>> {
    let sql = format!(
        "SELECT json_build_array(format('ALTER TABLE %s DROP COLUMN %I', adrelid::regclass, attname),
             format('ALTER TABLE %s ADD COLUMN %I %s GENERATED ALWAYS AS (%s) %s;', adrelid::regclass, attname,
                 format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid),
                 CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END))
         FROM pg_attrdef AS e JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
         WHERE adrelid = $1::regclass AND attgenerated <> '' AND attname <> $2::name AND EXISTS (
             SELECT FROM {ON_COLUMN}
             WHERE (d.classid, d.objid, d.objsubid) IN ((e.tableoid, e.oid, 0), ('pg_class'::regclass, adrelid, adnum)))
         ORDER BY attnum"
    );
    catalog::query(&sql, &[&table, &column])
}

fn constraints_and_indexes(table: &str, column: &str) -> Result<Vec<Dependent>> {
    let sql = format!(
        "WITH used AS (SELECT classid, objid FROM {ON_COLUMN})
         SELECT json_build_array(format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname),
             format('ALTER TABLE %s ADD CONSTRAINT %I %s;', conrelid::regclass, conname, pg_get_constraintdef(oid)))
         FROM pg_constraint
         WHERE (tableoid, oid) IN (TABLE used) AND contype IN ('c', 'f', 'x') AND conparentid = 0 AND coninhcount = 0
         UNION ALL
         SELECT json_build_array(format('DROP INDEX %s', c.oid::regclass), pg_get_indexdef(c.oid) || ';')
         FROM pg_index JOIN pg_class AS c ON c.oid = indexrelid
         WHERE (c.tableoid, c.oid) IN (TABLE used) AND NOT relispartition AND NOT indisexclusion
             AND (indexprs IS NOT NULL OR indpred IS NOT NULL)"
    );
    catalog::query(&sql, &[&table, &column])
}
