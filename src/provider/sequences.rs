//! The sequences that fill tables' columns, and where they stand. The queries run on both servers.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::Provider;
use crate::error::Result;
use crate::quote;

/// Each takes a lock, and a level of the parser's stack. This many are far from either's limit.
const READ_AT_ONCE: usize = 100;

/// A sequence that fills a column, as its identity or in its default.
#[derive(Deserialize)]
pub struct Feeder {
    pub table: u32,
    pub column: String,
    pub sequence: u32,
    /// As SQL.
    pub name: String,
    pub start: i64,
    pub increment: i64,
    pub min: i64,
    pub max: i64,
    pub cycles: bool,
    pub may_select: bool,
    pub may_use: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Position {
    pub last_value: i64,
    /// If false, `last_value` itself is given out next.
    pub is_called: bool,
}

const SEQUENCE: &str = "seqrelid::int8 AS sequence, seqrelid::regclass::text AS name, seqstart AS start,
    seqincrement AS increment, seqmin AS min, seqmax AS max, seqcycle AS cycles,
    has_sequence_privilege(seqrelid, 'SELECT') AS may_select, has_sequence_privilege(seqrelid, 'USAGE') AS may_use";

/// Every sequence of the application's, as a feeder of no table.
pub fn all_sequences_query() -> String {
    format!(
        "SELECT 0 AS table, '' AS column, {SEQUENCE} FROM pg_sequence JOIN pg_class AS c ON c.oid = seqrelid
         WHERE relpersistence <> 't' AND relnamespace::regnamespace::text <> 'inflow'"
    )
}

/// A partition takes its identity from a table above it.
pub fn feeders_query(tables: impl Iterator<Item = u32>) -> String {
    let tables = quote::list(tables, |oid| oid.to_string());
    format!(
        "SELECT DISTINCT t.oid::int8 AS table, a.attname AS column, {SEQUENCE}
         FROM unnest(ARRAY[{tables}]::oid[]) AS t (oid)
         JOIN pg_attribute AS a ON a.attnum > 0 AND a.attrelid = ANY (
             ARRAY(WITH RECURSIVE up (oid) AS (
                 SELECT t.oid UNION ALL
                 SELECT inhparent FROM up JOIN pg_class AS c ON c.oid = up.oid
                 JOIN pg_inherits ON inhrelid = up.oid WHERE c.relispartition
             ) TABLE up))
         JOIN pg_sequence ON seqrelid IN (
             SELECT objid FROM pg_depend
             WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass
                 AND (refobjid, refobjsubid) = (a.attrelid, a.attnum)
             UNION ALL
             SELECT refobjid FROM pg_attrdef AS d
             JOIN pg_depend ON (classid, objid) = ('pg_attrdef'::regclass, d.oid)
             WHERE (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
                 AND refclassid = 'pg_class'::regclass)"
    )
}

impl Provider {
    /// By the sequence's OID. Without SELECT, one that has not been called since it was last set
    /// shows nothing, and is left out.
    pub fn sequence_positions(&mut self, feeders: &[&Feeder]) -> Result<FxHashMap<u32, Position>> {
        let query = |feeder: &&Feeder| {
            let oid = feeder.sequence;
            if feeder.may_select {
                let name = &feeder.name;
                format!(
                    "SELECT json_build_array({oid}, json_build_array(last_value, is_called))
                     FROM {name}"
                )
            } else {
                format!(
                    "SELECT json_build_array({oid}, json_build_array(value, true))
                     FROM pg_sequence_last_value({oid}::oid) AS value WHERE value IS NOT NULL"
                )
            }
        };
        let mut positions = FxHashMap::default();
        for chunk in feeders.chunks(READ_AT_ONCE) {
            let queries: Vec<String> = chunk.iter().map(query).collect();
            positions.extend(self.query::<(u32, Position)>(&queries.join(" UNION ALL "))?);
        }
        Ok(positions)
    }
}
