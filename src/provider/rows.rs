//! The queries that compare a table. Both servers run the same ones, each on its own columns.

use std::ffi::CStr;
use std::time::Duration;

use serde::Deserialize;

use super::publications::PublishedColumn;
use super::{Capability, Provider};
use crate::error::Result;
use crate::quote::{self, literal};

/// The rows whose keys have one hash.
#[derive(Clone, Copy, Deserialize)]
pub struct Group {
    pub count: u64,
    /// The sum of the rows' hashes.
    pub content: i64,
    /// The sum of their `xmin`s.
    pub versions: i64,
    /// Some transaction has locked or changed one of them, and may not have ended.
    pub has_xmax: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bucket {
    pub number: i64,
    pub count: u64,
    content: i64,
}

#[derive(Deserialize)]
pub struct TextRow {
    /// Unlike `values`, this and `hash` are equal for equal rows whatever each side's types are.
    pub key: String,
    pub hash: i64,
    pub values: Vec<Option<String>>,
}

pub struct ComparedColumn {
    /// An expression that has the same value on both sides if the column has.
    pub comparable: String,
    pub in_key: bool,
}

/// What the type's output function prints, which a cast to `text` does not always give.
pub fn printed(value: &str) -> String {
    format!("CASE WHEN {value} IS DISTINCT FROM NULL THEN format('%s', {value}) END")
}

/// In each method, `source` is what follows FROM, and ends in a WHERE clause.
pub struct RowQueries {
    key: String,
    key_hash: String,
    row_hash: String,
    values: String,
}

impl RowQueries {
    /// If no column is in the key, the whole row stands for it.
    /// A row's values are those of `read`, and `major` is the provider's version.
    pub fn new(columns: &[ComparedColumn], read: &[PublishedColumn], major: u32) -> Self {
        let has_key = columns.iter().any(|column| column.in_key);
        let key_columns = columns.iter().filter(|column| column.in_key || !has_key);
        let key = quote::list(key_columns, |column| column.comparable.clone());
        let row = quote::list(columns, |column| column.comparable.clone());
        let (key_hash, row_hash) = if Capability::RecordHashes.is_in(major) {
            // A record's hash is linear in its fields, so without the second hash, rows could swap
            // values and leave the sum as it was.
            (
                format!("hash_record_extended(ROW({key}), 0)"),
                format!("hashint8(hash_record_extended(ROW({row}), 0))"),
            )
        } else {
            (
                format!("('x' || md5(ROW({key})::text))::bit(64)::int8"),
                format!("('x' || md5(ROW({row})::text))::bit(32)::int4"),
            )
        };
        RowQueries {
            key_hash,
            row_hash,
            values: quote::list(read, |column| printed(&quote::identifier(&column.name))),
            key,
        }
    }

    /// Gives a [`Bucket`] for each value of the key's hash under `mask`.
    pub fn buckets(&self, source: &str, mask: i64) -> String {
        let (key, row) = (&self.key_hash, &self.row_hash);
        format!(
            "SELECT {key} & {mask} AS number, count(*), sum({row}) AS content
             FROM {source} GROUP BY 1"
        )
    }

    /// Gives each key's hash that is among `wanted` under `mask`, with its [`Group`].
    pub fn groups(&self, source: &str, mask: i64, wanted: &[i64]) -> String {
        let (key, row, wanted) = (&self.key_hash, &self.row_hash, array(wanted));
        format!(
            "SELECT json_build_array({key}, json_build_array(
                 count(*), sum({row}), sum(xmin::text::int8), bool_or(xmax <> '0'::xid)))
             FROM {source} AND {key} & {mask} = ANY ({wanted}) GROUP BY {key}"
        )
    }

    /// Gives a [`TextRow`] for each row whose key has one of these hashes.
    pub fn rows(&self, source: &str, wanted: &[i64]) -> String {
        format!(
            "SELECT ROW({})::text AS key, {} AS hash, ARRAY[{}]::text[] AS values
             FROM {source} AND {} = ANY ({})",
            self.key,
            self.row_hash,
            self.values,
            self.key_hash,
            array(wanted)
        )
    }
}

fn array(numbers: &[i64]) -> String {
    format!("'{{{}}}'::int8[]", quote::list(numbers, i64::to_string))
}

/// As a setting takes it. Zero would turn the limit off.
pub fn milliseconds(limit: Duration) -> String {
    limit.as_millis().clamp(1, i32::MAX as u128).to_string()
}

impl Provider {
    /// For the rest of the session. Settings that its version lacks are passed over.
    pub fn set_all(&mut self, settings: &[(&CStr, &CStr)]) -> Result<()> {
        let pairs = quote::list(settings, |(name, value)| {
            let [name, value] = [name, value].map(|text| literal(&text.to_string_lossy()));
            format!("({name}, {value})")
        });
        self.perform(&format!(
            "SELECT set_config(name, wanted, false) FROM (VALUES {pairs}) AS fixed (name, wanted)
             WHERE current_setting(name, true) IS NOT NULL"
        ))
    }

    /// Runs queries that must all see the same rows.
    pub fn in_one_snapshot<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
        let result = work(self)?;
        self.run("COMMIT")?;
        Ok(result)
    }
}
