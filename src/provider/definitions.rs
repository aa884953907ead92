//! The provider's types, as data and never as SQL.

use serde::{Deserialize, Serialize};

use super::{Capability, Provider};
use crate::error::Result;
use crate::quote;

/// Objects below this come with the server, and have the same OID on every one.
pub const FIRST_USER_OID: u32 = 16384;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TypeDefinition {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// As `pg_type.typtype`.
    pub kind: char,
    /// For an array.
    pub element: Option<u32>,
    /// What a domain, a range or a multirange is made of, and otherwise zero.
    pub base: u32,
    pub base_typmod: i32,
    pub not_null: bool,
    pub checks: Vec<Named>,
    /// An enum's, in their order.
    pub labels: Vec<Named>,
    /// Each label's OID and `xmin`, which tells that it has had another name in between.
    #[serde(default)]
    pub label_versions: Vec<(u32, u32)>,
    /// A composite type's.
    pub fields: Vec<Field>,
    /// The highest number that a field has had.
    pub last_number: i16,
    /// The table whose row type it is.
    pub table: Option<u32>,
    /// For a range: the schema and name of its multirange.
    pub multirange: Option<(String, String)>,
    /// For a range: the schema and name of a collation that is not its subtype's.
    pub collation: Option<(String, String)>,
    /// It is a range with an ordering or a canonical function of its own.
    pub has_code: bool,
}

/// A label or a constraint. Its OID outlasts a change of its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub oid: u32,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
}

impl TypeDefinition {
    /// The types that it is made of.
    pub fn parts(&self) -> impl Iterator<Item = u32> {
        let fields = self.fields.iter().map(|field| field.type_oid);
        fields
            .chain(self.element)
            .chain((self.base != 0).then_some(self.base))
    }
}

/// SQL for the schema and name of a collation, unless it is `usual`.
pub(super) fn collation_name(oid: &str, usual: &str) -> String {
    format!(
        "(SELECT json_build_array(cn.nspname, co.collname)
          FROM pg_collation AS co JOIN pg_namespace AS cn ON cn.oid = co.collnamespace
          WHERE co.oid = {oid} AND co.oid IS DISTINCT FROM {usual})"
    )
}

impl Provider {
    /// These types, and those that they are made of.
    pub(super) fn type_definitions(
        &mut self,
        types: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<TypeDefinition>> {
        let types = quote::list(types, |oid| oid.to_string());
        let multirange = self.with_or(Capability::Multiranges, "r.rngmultitypid", "0");
        let base = format!(
            "coalesce((SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid),
                 (SELECT rngtypid FROM pg_range AS r WHERE {multirange} = t.oid), t.typbasetype)"
        );
        let collation = collation_name(
            "r.rngcollation",
            "(SELECT typcollation FROM pg_type WHERE oid = r.rngsubtype)",
        );
        self.query(&format!(
            "WITH RECURSIVE needed (oid) AS (
                 SELECT unnest(ARRAY[{types}]::oid[])
                 UNION
                 SELECT part FROM needed JOIN pg_type AS t ON t.oid = needed.oid, unnest(ARRAY[t.typelem, {base}] || ARRAY(
                     SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0)) AS part
             )
             SELECT t.oid::int8, n.nspname AS schema, t.typname AS name, t.typtype AS kind,
                 (SELECT e.oid::int8 FROM pg_type AS e WHERE e.oid = t.typelem AND e.typarray = t.oid) AS element,
                 {base}::int8 AS base, t.typtypmod AS base_typmod, t.typnotnull AS not_null,
                 ARRAY(SELECT json_build_array(oid::int8, conname) FROM pg_constraint
                     WHERE contypid = t.oid AND contype = 'c' ORDER BY oid) AS checks,
                 ARRAY(SELECT json_build_array(oid::int8, enumlabel) FROM pg_enum
                     WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
                 ARRAY(SELECT json_build_array(oid::int8, xmin::text::int8) FROM pg_enum
                     WHERE enumtypid = t.oid ORDER BY oid) AS label_versions,
                 ARRAY(SELECT json_build_array(attnum, attname, atttypid::int8, atttypmod) FROM pg_attribute
                     WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS fields,
                 coalesce((SELECT relnatts FROM pg_class WHERE oid = t.typrelid), 0) AS last_number,
                 (SELECT oid::int8 FROM pg_class WHERE oid = t.typrelid AND relkind <> 'c') AS table,
                 (SELECT json_build_array(mn.nspname, m.typname)
                     FROM pg_type AS m JOIN pg_namespace AS mn ON mn.oid = m.typnamespace
                     WHERE m.oid = {multirange}) AS multirange,
                 {collation} AS collation,
                 coalesce(r.rngcanonical <> 0 OR NOT (SELECT opcdefault FROM pg_opclass WHERE oid = r.rngsubopc), false) AS has_code
             FROM needed JOIN pg_type AS t ON t.oid = needed.oid JOIN pg_namespace AS n ON n.oid = t.typnamespace
             LEFT JOIN pg_range AS r ON r.rngtypid = t.oid"
        ))
    }
}
