//! A picture of all that the publications hold, taken under one snapshot.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::definitions::{FIRST_USER_OID, Named, TypeDefinition, collation_name};
use super::publications::PublishedTable;
use super::shape::{Link, Member, Membership, Shape};
use super::{Capability, Provider};
use crate::error::{Result, failure};
use crate::error_class::ErrorClass;
use crate::protocol::Malformed;
use crate::quote::{self, literal};

/// The server lists published tables from its present catalog, whatever the snapshot, and can fail
/// on one that is dropped at that moment.
const TRIES: usize = 5;

pub struct Picture {
    /// Each has its `shape`.
    pub tables: Vec<PublishedTable>,
    /// Every type that their columns need, by OID.
    pub types: FxHashMap<u32, TypeDefinition>,
    /// The link of each partition in their trees, and of each other one that was asked for.
    pub links: FxHashMap<u32, Link>,
    /// The columns of each table that was asked for and is now published only through a relative.
    pub columns_of_relatives: FxHashMap<u32, ColumnNames>,
}

/// By number. The tables of a partition tree share their columns' names, but not their numbers.
pub type ColumnNames = BTreeMap<i16, String>;

/// What a picture is to show, although it may be published no longer.
#[derive(Default)]
pub struct Formerly {
    pub published: BTreeSet<u32>,
    pub partitions: BTreeSet<u32>,
}

#[derive(Deserialize)]
struct Details {
    oid: u32,
    /// Its OIDs, each after its parent.
    family: Vec<u32>,
    column_versions: Vec<(i16, u32)>,
    checks: Vec<Named>,
    memberships: Vec<MembershipRow>,
}

#[derive(Deserialize)]
struct MembershipRow {
    oid: u32,
    publication: u32,
    lacks_inserts: bool,
    lists_columns: bool,
    version: u32,
}

/// SQL for the key columns of the table `c`, from three vectors of the catalog.
fn key_columns(numbers: &str, collations: &str, opclasses: &str, options: &str) -> String {
    let collation = collation_name("k.collation_oid", "a.attcollation");
    format!(
        "ARRAY(SELECT json_build_object(
                 'number', k.number, 'name', coalesce(a.attname, ''), 'collation', {collation},
                 'opclass', (SELECT json_build_array(nspname, opcname)
                     FROM pg_opclass AS oc JOIN pg_namespace AS ocn ON ocn.oid = opcnamespace
                     WHERE oc.oid = k.opclass AND NOT opcdefault),
                 'options', coalesce(k.options, 0))
             FROM unnest({numbers}::int2[], {collations}::oid[], {opclasses}::oid[], {options}::int2[])
                 WITH ORDINALITY AS k (number, collation_oid, opclass, options, place)
             LEFT JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
             WHERE k.opclass IS NOT NULL ORDER BY k.place)"
    )
}

fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'::oid[]", quote::list(oids, |oid| oid.to_string()))
}

impl Provider {
    pub fn picture(&mut self, publications: &[String]) -> Result<Picture> {
        self.picture_with(publications, &Formerly::default())
    }

    /// The list of tables is later than the snapshot. So one that is detached or dropped meanwhile
    /// would seem to have only left the publications, and the picture is then taken again.
    pub fn picture_with(
        &mut self,
        publications: &[String],
        formerly: &Formerly,
    ) -> Result<Picture> {
        let mut tries = 1;
        loop {
            match self.in_one_snapshot(|provider| provider.read_picture(publications, formerly)) {
                Err(error)
                    if tries < TRIES
                        && ErrorClass::of(error.sqlstate()) != ErrorClass::Connection =>
                {
                    self.run("ROLLBACK")?;
                }
                Err(error) => return Err(error),
                Ok((picture, unlisted)) => {
                    if self.links(unlisted.keys().copied().collect())? == unlisted {
                        return Ok(picture);
                    }
                    if tries >= TRIES {
                        return Err(failure!(
                            ERRCODE_T_R_SERIALIZATION_FAILURE,
                            "It is tried again by itself.",
                            "the provider's partitions kept moving while its tables were listed"
                        ));
                    }
                }
            }
            tries += 1;
        }
    }

    /// For a connection that is in a snapshot already, which must not end.
    pub fn picture_in_snapshot(&mut self, publications: &[String]) -> Result<Picture> {
        Ok(self.read_picture(publications, &Formerly::default())?.0)
    }

    /// Also returns the links of the partitions that are in no published tree.
    fn read_picture(
        &mut self,
        publications: &[String],
        formerly: &Formerly,
    ) -> Result<(Picture, FxHashMap<u32, Link>)> {
        let mut tables = self.published_tables(publications)?;
        let published = oid_array(tables.iter().map(|table| table.oid));
        let details = self.details(&published, publications)?;
        let relatives: BTreeSet<u32> = details.iter().flat_map(|it| it.family.clone()).collect();
        let members = self.members(&oid_array(relatives), &published)?;
        // That text comes from the present catalog too.
        if members
            .iter()
            .flat_map(|it| &it.partitioning)
            .any(|it| it.text.is_empty())
        {
            return Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                "It is tried again by itself.",
                "a partitioned table was dropped while the provider's tables were listed"
            ));
        }
        let members: FxHashMap<u32, Member> = members.into_iter().map(|it| (it.oid, it)).collect();
        let mut details: FxHashMap<u32, Details> =
            details.into_iter().map(|it| (it.oid, it)).collect();
        let columns = tables.iter().flat_map(|table| &table.columns);
        let types =
            self.type_definitions(columns.map(|it| it.type_oid).collect::<BTreeSet<_>>())?;
        let types = types.into_iter().map(|it| (it.oid, it)).collect();
        let root_of = |it: &Details| it.family.first().copied().filter(|root| *root != it.oid);
        let roots = self.column_names(details.values().filter_map(root_of).collect())?;
        for table in &mut tables {
            let missing = || Malformed::Invalid("a published table is not in the catalog");
            let details = details.remove(&table.oid).ok_or_else(missing)?;
            let family = details.family.iter().map(|oid| members.get(oid).cloned());
            let membership = |row: &MembershipRow| Membership {
                oid: row.oid,
                is_filtered: !table.unfiltered_in.contains(&row.publication),
                lacks_inserts: row.lacks_inserts,
                lists_columns: row.lists_columns,
                version: row.version,
            };
            table.shape = Shape {
                major: self.identity.major,
                root: root_of(&details)
                    .and_then(|oid| Some((oid, roots.get(&oid)?.clone().into_iter().collect()))),
                family: family.collect::<Option<_>>().ok_or_else(missing)?,
                column_versions: details.column_versions,
                checks: details.checks,
                memberships: details.memberships.iter().map(membership).collect(),
                publishes_deletes: table.publishes_deletes,
                types: types_of(table, &types),
            };
        }
        let strays = formerly.partitions.iter().copied();
        let unlisted = self.links(strays.filter(|it| !members.contains_key(it)).collect())?;
        let listed: BTreeSet<u32> = tables.iter().map(|it| it.oid).collect();
        let relatives = formerly.published.difference(&listed).copied();
        let columns_of_relatives =
            self.column_names(relatives.filter(|it| members.contains_key(it)).collect())?;
        let links = members
            .into_iter()
            .filter_map(|(oid, it)| Some((oid, it.link?)));
        let picture = Picture {
            tables,
            types,
            links: links.chain(unlisted.clone()).collect(),
            columns_of_relatives,
        };
        Ok((picture, unlisted))
    }

    fn column_names(&mut self, tables: BTreeSet<u32>) -> Result<FxHashMap<u32, ColumnNames>> {
        if tables.is_empty() {
            return Ok(FxHashMap::default());
        }
        let names: Vec<(u32, Vec<(i16, String)>)> = self.query(&format!(
            "SELECT json_build_array(attrelid::int8, json_agg(json_build_array(attnum, attname))) FROM pg_attribute
             WHERE attrelid = ANY ({}) AND attnum > 0 AND NOT attisdropped GROUP BY attrelid",
            oid_array(tables)
        ))?;
        let by_number = |(oid, names)| (oid, ColumnNames::from_iter(names));
        Ok(names.into_iter().map(by_number).collect())
    }

    fn details(&mut self, tables: &str, publications: &[String]) -> Result<Vec<Details>> {
        let names = quote::list(publications, |name| literal(name));
        let (lists_columns, by_schema) = if self.has(Capability::Filters) {
            (
                "r.prattrs IS NOT NULL",
                "UNION SELECT s.oid, pnpubid, false, d.xmin::text::int8
                 FROM pg_class AS c JOIN pg_publication_namespace AS s ON pnnspid = c.relnamespace
                 JOIN pg_depend AS d ON (d.classid, d.objid, d.refclassid) = (c.tableoid, c.oid, 'pg_namespace'::regclass)
                 WHERE c.oid = ANY (above.oids) AND pnpubid IN (SELECT oid FROM ours)",
            )
        } else {
            ("false", "")
        };
        self.query(&format!(
            "WITH ours AS (SELECT oid, puballtables, pubinsert FROM pg_publication WHERE pubname IN ({names}))
             SELECT t.oid::int8, (above.oids || below.oids)::int8[] AS family,
                 ARRAY(SELECT json_build_array(attnum, xmin::text::int8) FROM pg_attribute
                     WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS column_versions,
                 ARRAY(SELECT json_build_array(oid::int8, conname) FROM pg_constraint
                     WHERE conrelid = t.oid AND contype = 'c' ORDER BY oid) AS checks,
                 ARRAY(SELECT json_build_array(m.oid::int8, publication::int8, NOT pubinsert, lists_columns, version) FROM (
                         SELECT oid, oid, false, 0 FROM ours WHERE puballtables
                         UNION SELECT r.oid, prpubid, {lists_columns}, 0 FROM pg_publication_rel AS r
                         WHERE prrelid = ANY (above.oids) AND prpubid IN (SELECT oid FROM ours)
                         {by_schema}
                     ) AS m (oid, publication, lists_columns, version)
                     JOIN ours ON ours.oid = publication ORDER BY m.oid, version) AS memberships
             FROM unnest({tables}) AS t (oid), LATERAL (
                 WITH RECURSIVE up (oid, depth) AS (
                     SELECT t.oid, 0 UNION ALL
                     SELECT inhparent, depth - 1 FROM up JOIN pg_class AS c ON c.oid = up.oid
                     JOIN pg_inherits ON inhrelid = up.oid WHERE c.relispartition
                 ) SELECT array_agg(oid ORDER BY depth) AS oids FROM up
             ) AS above, LATERAL (
                 WITH RECURSIVE down (oid, depth) AS (
                     SELECT t.oid, 0 UNION ALL
                     SELECT inhrelid, depth + 1 FROM down JOIN pg_class AS c ON c.oid = down.oid
                     JOIN pg_inherits ON inhparent = down.oid WHERE c.relkind = 'p'
                 ) SELECT array_agg(oid ORDER BY depth, oid) AS oids FROM down WHERE depth > 0
             ) AS below"
        ))
    }

    /// SQL for the [`Link`] of the table `c`. Attaching a table updates the catalog rows of all its
    /// columns, and never those of its system columns. With no OID, `pg_get_expr` takes no lock.
    fn link(&self) -> String {
        let is_leaving = self.with_or(
            Capability::DetachConcurrently,
            "h.inhdetachpending",
            "false",
        );
        format!(
            "(SELECT json_build_object(
                 'parent', h.inhparent::int8, 'version', h.xmin::text::int8, 'bound', pg_get_expr(c.relpartbound, 0),
                 'is_leaving', {is_leaving},
                 'is_from_birth', EXISTS (
                     SELECT FROM pg_attribute AS a JOIN pg_attribute AS s ON (s.attrelid, s.attnum) = (c.oid, -1)
                     WHERE a.attrelid = c.oid AND a.attnum > 0 AND a.xmin = s.xmin AND a.cmin = s.cmin))
             FROM pg_inherits AS h WHERE h.inhrelid = c.oid AND c.relispartition)"
        )
    }

    fn members(&mut self, members: &str, published: &str) -> Result<Vec<Member>> {
        let partition_key = key_columns("p.partattrs", "p.partcollation", "p.partclass", "NULL");
        let index_key = key_columns("i.indkey", "i.indcollation", "i.indclass", "i.indoption");
        let nulls_not_distinct = self.with_or(
            Capability::NullsNotDistinct,
            "i.indnullsnotdistinct",
            "false",
        );
        let (key_width, link) = (self.key_width(), self.link());
        self.query(&format!(
            "SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relreplident AS identity,
                 c.relfilenode::int8 AS file, c.reltoastrelid::int8 AS toast, c.relpersistence = 'u' AS is_unlogged, {link} AS link,
                 (SELECT json_build_object(
                         'strategy', p.partstrat, 'key', {partition_key}, 'text', coalesce(pg_get_partkeydef(c.oid), ''),
                         'places_rows_differently', p.partstrat = 'h' AND EXISTS (
                             SELECT FROM unnest(p.partattrs::int2[], p.partclass::oid[]) AS k (number, opclass)
                             JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
                             JOIN pg_opclass AS oc ON oc.oid = k.opclass JOIN pg_type AS taken ON taken.oid = oc.opcintype
                             WHERE taken.typtype = 'p' AND a.atttypid >= {FIRST_USER_OID}))
                     FROM pg_partitioned_table AS p WHERE p.partrelid = c.oid) AS partitioning,
                 ARRAY(SELECT json_build_object(
                         'oid', x.oid::int8, 'name', x.relname, 'method', (SELECT amname FROM pg_am WHERE oid = x.relam),
                         'key', {index_key},
                         'include', ARRAY(SELECT a.attname FROM unnest(i.indkey) WITH ORDINALITY AS k (number, place)
                             JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (c.oid, k.number)
                             WHERE k.place > {key_width} ORDER BY k.place),
                         'is_plain', i.indexprs IS NULL AND i.indpred IS NULL AND NOT i.indisexclusion,
                         'is_unique', i.indisunique, 'is_exclusion', i.indisexclusion, 'is_primary', i.indisprimary,
                         'is_identity', i.indisreplident, 'is_constraint', con.oid IS NOT NULL,
                         'is_deferrable', NOT i.indimmediate, 'is_deferred', coalesce(con.condeferred, false),
                         'nulls_not_distinct', {nulls_not_distinct}, 'is_inherited', x.relispartition)
                     FROM pg_index AS i JOIN pg_class AS x ON x.oid = i.indexrelid
                     LEFT JOIN pg_constraint AS con ON (con.conrelid, con.conindid) = (c.oid, x.oid) AND con.contype IN ('p', 'u', 'x')
                     WHERE i.indrelid = c.oid AND i.indisvalid AND (i.indisprimary OR i.indisreplident OR c.oid = ANY ({published}))
                     ORDER BY x.oid) AS indexes
             FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace WHERE c.oid = ANY ({members})"
        ))
    }

    /// Those of these tables that are partitions now.
    fn links(&mut self, tables: Vec<u32>) -> Result<FxHashMap<u32, Link>> {
        if tables.is_empty() {
            return Ok(FxHashMap::default());
        }
        let link = self.link();
        let links: Vec<(u32, Link)> = self.query(&format!(
            "SELECT json_build_array(c.oid::int8, {link}) FROM pg_class AS c
             WHERE c.oid = ANY ({}) AND c.relispartition",
            oid_array(tables)
        ))?;
        Ok(links.into_iter().collect())
    }
}

fn types_of(table: &PublishedTable, all: &FxHashMap<u32, TypeDefinition>) -> Vec<TypeDefinition> {
    let mut due: Vec<u32> = table.columns.iter().map(|it| it.type_oid).collect();
    let mut reached = BTreeSet::new();
    while let Some(oid) = due.pop() {
        if oid >= FIRST_USER_OID && reached.insert(oid) {
            due.extend(all.get(&oid).into_iter().flat_map(TypeDefinition::parts));
        }
    }
    let reached = reached.iter().filter_map(|oid| all.get(oid));
    reached.filter(|it| it.element.is_none()).cloned().collect()
}
