//! What it takes to make a provider's table here: its types, keys and partitions, as data and never
//! as SQL.

use serde::Deserialize;

use super::Provider;
use crate::error::Result;
use crate::quote;

#[derive(Deserialize)]
pub struct TypeDefinition {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// As `pg_type.typtype`.
    pub kind: char,
    /// For an array.
    pub element: Option<u32>,
    /// For a domain.
    pub base: u32,
    pub base_typmod: i32,
    pub not_null: bool,
    pub labels: Vec<String>,
    /// A composite type's names, types and modifiers.
    pub fields: Vec<(String, u32, i32)>,
}

/// A table, or a member of a partitioned one.
#[derive(Deserialize)]
pub struct TableDefinition {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub parent: Option<u32>,
    /// `FOR VALUES …`, in the provider's words. It must be checked before it is used.
    pub bound: Option<String>,
    /// As `pg_partitioned_table.partstrat`.
    pub strategy: Option<char>,
    /// `None` for an expression.
    pub partition_key: Vec<Option<String>>,
    /// As `pg_class.relreplident`.
    pub identity: char,
    pub primary_key: Vec<String>,
    pub identity_index: Vec<String>,
}

impl Provider {
    /// These types, and those that they are made of.
    pub fn type_definitions(
        &mut self,
        types: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<TypeDefinition>> {
        let types = quote::list(types, |oid| oid.to_string());
        self.query(&format!(
            "WITH RECURSIVE needed (oid) AS (
                 SELECT unnest(ARRAY[{types}]::oid[])
                 UNION
                 SELECT part FROM needed JOIN pg_type AS t USING (oid), unnest(ARRAY[t.typelem, t.typbasetype] || ARRAY(
                     SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0)) AS part
             )
             SELECT t.oid::int8, n.nspname AS schema, t.typname AS name, t.typtype AS kind,
                 (SELECT e.oid::int8 FROM pg_type AS e WHERE e.oid = t.typelem AND e.typarray = t.oid) AS element,
                 t.typbasetype::int8 AS base, t.typtypmod AS base_typmod, t.typnotnull AS not_null,
                 ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
                 ARRAY(SELECT json_build_array(attname, atttypid::int8, atttypmod) FROM pg_attribute
                     WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS fields
             FROM needed JOIN pg_type AS t USING (oid) JOIN pg_namespace AS n ON n.oid = t.typnamespace"
        ))
    }

    /// The table with the partitioned tables above it and the partitions below it, each after its
    /// parent.
    pub fn table_definitions(&mut self, table: u32) -> Result<Vec<TableDefinition>> {
        let index_columns = |condition: &str| {
            format!(
                "ARRAY(SELECT a.attname FROM pg_index AS i, unnest(i.indkey) WITH ORDINALITY AS k (number, place)
                     JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
                     WHERE i.indrelid = c.oid AND k.place <= i.indnkeyatts AND {condition} ORDER BY k.place)"
            )
        };
        let (primary_key, identity_index) = (
            index_columns("i.indisprimary"),
            index_columns("i.indisreplident"),
        );
        self.query(&format!(
            "SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relreplident AS identity,
                 (SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid AND c.relispartition) AS parent,
                 pg_get_expr(c.relpartbound, c.oid) AS bound, p.partstrat AS strategy,
                 ARRAY(SELECT a.attname FROM unnest(p.partattrs) WITH ORDINALITY AS k (number, place)
                     LEFT JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number) ORDER BY k.place) AS partition_key,
                 {primary_key} AS primary_key, {identity_index} AS identity_index
             FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
             LEFT JOIN pg_partitioned_table AS p ON p.partrelid = c.oid
             WHERE c.oid IN (SELECT {table}::oid UNION SELECT relid FROM pg_partition_tree({table}::oid)
                 UNION SELECT relid FROM pg_partition_ancestors({table}::oid))
             ORDER BY (SELECT count(*) FROM pg_partition_ancestors(c.oid)), c.oid"
        ))
    }
}
