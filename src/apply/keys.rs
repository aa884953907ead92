//! Reading from the catalog by which columns a table's changes must keep their order.

use pgrx::pg_sys::{self, Oid};
use serde::Deserialize;

use crate::apply::write_set::{Key, KeyColumn, TableKeys, TextForm};
use crate::catalog;
use crate::error::Result;
use crate::pg::backend::server;
use crate::relmap::{RelMap, RelMapEntry, RemoteColumn};

#[derive(Deserialize)]
struct LocalColumn {
    name: String,
    base_type: u32,
    typmod: i32,
    is_domain: bool,
    /// Its collation tells apart all texts that differ.
    is_deterministic: bool,
    is_generated: bool,
}

const COLUMNS: &str = "
    SELECT attname AS name, coalesce(nullif(typbasetype, 0), t.oid)::int8 AS base_type,
        greatest(atttypmod, typtypmod) AS typmod, typtype = 'd' AS is_domain,
        coalesce(collisdeterministic, true) AS is_deterministic, attgenerated <> '' AS is_generated
    FROM pg_attribute JOIN pg_type AS t ON t.oid = atttypid
    LEFT JOIN pg_collation AS c ON c.oid = attcollation
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped";

/// A unique index or an exclusion constraint, of the table or of a partition.
#[derive(Deserialize)]
struct LocalIndex {
    /// `None` for what is not compared as a plain column is.
    columns: Vec<Option<String>>,
    nulls_are_equal: bool,
    /// Rows are found by it.
    is_key: bool,
}

const INDEXES: &str = "
    SELECT DISTINCT ARRAY(
            SELECT CASE WHEN NOT indisexclusion AND indcollation[n - 1] = attcollation THEN attname END
            FROM generate_series(1, indnkeyatts) AS n
            LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[n - 1]) ORDER BY n
        ) AS columns,
        to_jsonb(i) @> '{\"indnullsnotdistinct\": true}' AS nulls_are_equal,
        (indisprimary OR indisreplident) AND indimmediate AND indrelid = $1 AS is_key
    FROM pg_index AS i
    WHERE (indisunique OR indisexclusion)
        AND indrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1)) || $1)
    ORDER BY 1, 2, 3";

/// Whether values that differ on the provider differ here too, and are not rounded into one.
fn keeps_values_apart(local: &LocalColumn, remote: &RemoteColumn) -> bool {
    use pg_sys::*;
    let (ours, theirs) = (Oid::from(local.base_type), Oid::from(remote.type_oid));
    let is_integer = |data_type| [INT2OID, INT4OID, INT8OID].contains(&data_type);
    // The stream does not say what the provider's domain stands for.
    let are_both_domains = local.is_domain && remote.type_oid >= FirstNormalObjectId;
    [TEXTOID, VARCHAROID, BPCHAROID].contains(&ours)
        || (is_integer(theirs) && (is_integer(ours) || ours == NUMERICOID))
        || ((ours == theirs || are_both_domains) && [-1, remote.typmod].contains(&local.typmod))
}

/// `None` for a column that has to be left out of a hash.
fn text_form(column: &LocalColumn, remote: &RemoteColumn) -> Option<TextForm> {
    use pg_sys::*;
    match Oid::from(column.base_type) {
        _ if !column.is_deterministic || !keeps_values_apart(column, remote) => None,
        BOOLOID | INT2OID | INT4OID | INT8OID | OIDOID | UUIDOID | TEXTOID | VARCHAROID
        | NAMEOID | DATEOID | TIMEOID | TIMESTAMPOID | INETOID | CIDROID | MACADDROID => {
            Some(TextForm::Unique)
        }
        NUMERICOID => Some(TextForm::Numeric),
        BPCHAROID => Some(TextForm::BlankPadded),
        TIMESTAMPTZOID => Some(TextForm::TimestampTz),
        BYTEAOID => Some(TextForm::Bytea),
        _ => None,
    }
}

/// The table that a change to `table` counts for: the highest above it that is subscribed too, or that has an
/// inbox. A partition's rows may later be sent under that one's name, and its events are known by it.
pub fn family(relmap: &RelMap, table: Oid) -> Result<Oid> {
    let sql = "SELECT EXISTS (SELECT FROM inflow.inbox_source WHERE relation = $1::regclass)";
    for above in server::partition_ancestors(table).into_iter().rev() {
        if relmap.tables().iter().any(|it| it.local() == above) || catalog::value(sql, &[&above])? {
            return Ok(above);
        }
    }
    Ok(table)
}

/// `family` is the table that `table` counts as.
pub fn read(table: Oid, family: Oid, entry: &RelMapEntry) -> Result<TableKeys> {
    let columns: Vec<LocalColumn> = catalog::query(COLUMNS, &[&table])?;
    let indexes: Vec<LocalIndex> = catalog::query(INDEXES, &[&table])?;
    let names = entry.local_names();
    let local = |name: &str| columns.iter().find(|column| column.name == name);
    let index_of = |name: &str| names.iter().position(|sent| *sent == Some(name));
    let key = |mut wanted: Vec<&str>, nulls_are_equal| {
        wanted.sort_unstable();
        let column = |name: &str| {
            let index = index_of(name)?;
            Some(KeyColumn {
                local_name: name.to_owned(),
                index,
                form: text_form(local(name)?, &entry.remote().columns[index])?,
            })
        };
        Key {
            columns: wanted.into_iter().filter_map(column).collect(),
            nulls_are_equal,
        }
    };

    let in_identity = entry.remote().columns.iter().zip(&names);
    let identity: Vec<&str> = in_identity
        .filter_map(|(column, name)| name.filter(|_| column.in_key))
        .collect();
    // A local key within the provider's identity tells rows apart by itself, and is coarser.
    let is_within =
        |name: &Option<String>| name.as_deref().is_some_and(|it| identity.contains(&it));
    let has_own_key = indexes
        .iter()
        .any(|index| index.is_key && index.columns.iter().all(is_within));
    let mut keys = Vec::new();
    if !has_own_key && !identity.is_empty() {
        keys.push(key(identity.clone(), true));
    }
    // An index on local-only columns alone, such as a serial, takes no value from the provider.
    let is_local_only = |name: &Option<String>| {
        name.as_deref().is_some_and(|name| {
            index_of(name).is_none() && local(name).is_some_and(|column| !column.is_generated)
        })
    };
    for index in indexes
        .iter()
        .filter(|it| !it.columns.iter().all(is_local_only))
    {
        let plain = index.columns.iter().filter_map(Option::as_deref);
        keys.push(key(plain.collect(), index.nulls_are_equal));
    }
    Ok(TableKeys::new(family.into(), keys))
}
