//! The tables that publications hold.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde::Deserialize;

use super::definitions::collation_name;
use super::mapped::Mapped;
use super::shape::Shape;
use super::{Capability, Provider};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::quote::{self, literal};

#[derive(Clone, Default, Deserialize)]
pub struct PublishedTable {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    /// The schemas and names of the tables that it `INHERITS` from, at any depth.
    pub inherits: Vec<(String, String)>,
    /// By number.
    pub columns: Vec<PublishedColumn>,
    /// The publications name different columns, which the provider refuses to stream.
    pub columns_disagree: bool,
    /// Each row that is published gets its delete published too.
    pub publishes_deletes: bool,
    /// The same for inserts and updates too.
    pub publishes_all_changes: bool,
    /// The OIDs of the publications that list it under its own name, with no row filter.
    pub unfiltered_in: Vec<u32>,
    /// The provider's own SQL, which only ever runs there.
    pub row_filter: Option<String>,
    /// The columns of the replica identity index, or else of the primary key.
    pub key: Vec<String>,
    pub last_number: i16,
    pub dropped_numbers: Vec<i16>,
    /// Changes when the table or one of its partitions is rewritten.
    pub storage: String,
    pub pages: u64,
    pub estimated_rows: u64,
    /// Where the provider's WAL ended when its catalog was read.
    pub seen_at: Lsn,
    /// Empty unless the table is part of a picture.
    #[serde(skip)]
    pub shape: Shape,
    /// If it has been restated in our terms.
    #[serde(skip)]
    pub mapped: Option<Rc<Mapped>>,
}

#[derive(Clone, Default, Deserialize)]
pub struct PublishedColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    pub is_generated: bool,
    /// False for a constraint that is NOT VALID.
    pub not_null: bool,
    /// The value, as text, of rows that are older than the column.
    pub value_in_older_rows: Option<String>,
    /// The schema and name of a collation that is not its type's.
    pub collation: Option<(String, String)>,
}

impl PublishedTable {
    /// For messages.
    pub fn label(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    /// What follows FROM to read the published rows, ending in a WHERE clause. Children by
    /// inheritance are published under their own names.
    pub fn source(&self) -> String {
        let only = if self.partitioned { "" } else { "ONLY " };
        let filter = self.row_filter.as_deref().unwrap_or("true");
        format!(
            "{only}{} WHERE ({filter})",
            quote::qualified(&self.raw().schema, &self.raw().name)
        )
    }
}

impl Provider {
    /// Of all that the database has.
    pub fn publication_names(&mut self) -> Result<BTreeSet<String>> {
        let sql = "SELECT pubname FROM pg_publication";
        Ok(self.query(sql)?.into_iter().collect())
    }

    pub fn has_publications(&mut self, names: &[String]) -> Result<bool> {
        let present = self.publication_names()?;
        Ok(names.iter().all(|name| present.contains(name)))
    }

    /// Fails unless all of these exist.
    pub fn require_publications(&mut self, names: &[String]) -> Result<()> {
        let present = self.publication_names()?;
        let mut missing = names.to_vec();
        missing.retain(|name| !present.contains(name));
        if missing.is_empty() {
            return Ok(());
        }
        let folded = |name: &str| name.trim().trim_matches('"').to_lowercase();
        let is_alike = |there: &&String| missing.iter().any(|name| folded(name) == folded(there));
        let alike = quote::list(present.iter().filter(is_alike), |name| {
            format!("\"{name}\"")
        });
        let hint = if alike.is_empty() {
            "Create it there with CREATE PUBLICATION, in the database that the connection names."
                .to_owned()
        } else {
            format!("The provider has {alike}. Names are taken as they are given, case and all.")
        };
        let missing = quote::list(&missing, |name| format!("\"{name}\""));
        Err(failure!(
            ERRCODE_UNDEFINED_OBJECT,
            hint,
            "publication {missing} does not exist on the provider"
        ))
    }

    /// A number that changes when a table joins or leaves the publications, or is made again.
    pub fn published_fingerprint(&mut self, publications: &[String]) -> Result<i64> {
        self.value(&format!(
            "SELECT coalesce(sum(hashtext(schemaname || '.' || tablename || '.' || c.oid)), 0)
             FROM pg_publication_tables JOIN pg_namespace AS n ON n.nspname = schemaname
             JOIN pg_class AS c ON (c.relnamespace, c.relname) = (n.oid, tablename) WHERE pubname IN ({})",
            quote::list(publications, |name| literal(name))
        ))
    }

    /// A provider that runs pg_inflow too has its own tables in `FOR ALL TABLES`. Those are left
    /// out.
    pub fn published_tables(&mut self, publications: &[String]) -> Result<Vec<PublishedTable>> {
        let names = quote::list(publications, |name| literal(name));
        let (columns, filter) = if self.has(Capability::Filters) {
            ("t.attnames", "t.rowfilter")
        } else {
            ("NULL::name[]", "NULL::text")
        };
        let sent = match self.has(Capability::GeneratedColumns) {
            true => "true",
            false => self.with_or(Capability::StoredColumns, "a.attgenerated = ''", "true"),
        };
        let is_generated = self.with_or(Capability::StoredColumns, "a.attgenerated <> ''", "false");
        let value_in_older_rows = self.with_or(
            Capability::MissingValues,
            "(SELECT array_to_string(m.attmissingval, '') FROM pg_attribute AS m
              WHERE m.attrelid = ANY (leaves.oids) AND m.attname = a.attname AND m.atthasmissing LIMIT 1)",
            "NULL",
        );
        let collation = collation_name(
            "a.attcollation",
            "(SELECT typcollation FROM pg_type WHERE oid = a.atttypid)",
        );
        let (key_width, tree) = (self.key_width(), self.partition_tree("c.oid"));
        // `pg_partition_ancestors` would not keep to the snapshot, and could list a partition beside
        // its parent while it is being detached.
        self.query(&format!(
            "WITH listed AS (
                 SELECT c.oid, {columns} AS attnames, {filter} AS rowfilter, p.oid AS publication, p.pubdelete,
                     p.pubinsert AND p.pubupdate AND p.pubdelete AS has_all
                 FROM pg_publication_tables AS t JOIN pg_publication AS p USING (pubname)
                 JOIN pg_namespace AS n ON n.nspname = t.schemaname
                 JOIN pg_class AS c ON (c.relnamespace, c.relname) = (n.oid, t.tablename)
                 WHERE t.pubname IN ({names}) AND NOT (p.puballtables AND t.schemaname = 'inflow')
             ), published AS (
                 SELECT oid, min(attnames) AS attnames, count(DISTINCT attnames) > 1 AS columns_disagree,
                     bool_and(pubdelete) OR bool_or(pubdelete AND rowfilter IS NULL) AS publishes_deletes,
                     bool_and(has_all) AS publishes_all_changes,
                     coalesce(array_agg(publication::int8) FILTER (WHERE rowfilter IS NULL), '{{}}') AS unfiltered_in,
                     CASE WHEN bool_and(rowfilter IS NOT NULL) THEN string_agg('(' || rowfilter || ')', ' OR ') END AS row_filter
                 FROM listed GROUP BY oid
             )
             SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relkind = 'p' AS partitioned,
                 p.columns_disagree, p.publishes_deletes, p.publishes_all_changes, p.unfiltered_in, p.row_filter, c.relnatts AS last_number,
                 (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                     ELSE pg_current_wal_insert_lsn() END) AS seen_at,
                 coalesce(leaves.storage, '') AS storage, coalesce(leaves.pages, 0) AS pages,
                 coalesce(leaves.estimated_rows, 0) AS estimated_rows,
                 ARRAY(WITH RECURSIVE above (oid) AS (
                         SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid AND NOT c.relispartition
                         UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid
                     ) SELECT (SELECT json_build_array(nspname, relname)
                         FROM pg_class AS a JOIN pg_namespace AS s ON s.oid = relnamespace WHERE a.oid = above.oid)
                     FROM above) AS inherits,
                 ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attisdropped) AS dropped_numbers,
                 ARRAY(SELECT a.attname FROM (
                         SELECT indkey, {key_width} AS width FROM pg_index AS i WHERE indrelid = c.oid AND (indisreplident OR indisprimary)
                         ORDER BY indisreplident DESC LIMIT 1
                     ) AS i, unnest(i.indkey) WITH ORDINALITY AS k (number, place)
                     JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
                     WHERE k.place <= i.width ORDER BY k.place) AS key,
                 ARRAY(SELECT json_build_object(
                         'number', a.attnum, 'name', a.attname, 'type_oid', a.atttypid::int8, 'typmod', a.atttypmod,
                         'is_generated', {is_generated},
                         'not_null', a.attnotnull AND NOT EXISTS (
                             SELECT FROM pg_constraint
                             WHERE conrelid = c.oid AND contype = 'n' AND conkey[1] = a.attnum AND NOT convalidated),
                         'value_in_older_rows', {value_in_older_rows},
                         'collation', {collation})
                     FROM pg_attribute AS a
                     WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND {sent}
                         AND coalesce(a.attname = ANY (p.attnames), true)
                     ORDER BY a.attnum) AS columns
             FROM published AS p JOIN pg_class AS c ON c.oid = p.oid JOIN pg_namespace AS n ON n.oid = c.relnamespace
             CROSS JOIN LATERAL (
                 SELECT array_agg(l.oid) AS oids, sum(l.relfilenode::int8)::text AS storage, sum(l.relpages)::int8 AS pages,
                     sum(greatest(l.reltuples, 0))::int8 AS estimated_rows
                 FROM pg_class AS l WHERE l.relkind = 'r' AND l.oid = ANY (
                     CASE WHEN c.relkind = 'p' THEN {tree} ELSE ARRAY[c.oid] END)
             ) AS leaves
             WHERE NOT c.relispartition OR NOT EXISTS (
                 WITH RECURSIVE above (oid) AS (
                     SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid
                     UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid
                 ) SELECT FROM above WHERE oid IN (SELECT oid FROM listed))
             ORDER BY 2, 3"
        ))
    }
}
