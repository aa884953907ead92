//! Reading a published table's rows, in a transaction that has the copy's snapshot.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::publications::PublishedTable;
use super::{Capability, Provider};
use crate::error::{Result, failure};
use crate::pg::backend::connection::{self, Received};
use crate::pg::backend::process;
use crate::quote::{self, identifier};

/// Pages of a table, or the same pages of each of its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Pages {
    pub first: u32,
    /// The page after the last. `None` goes on to the table's end.
    pub end: Option<u32>,
}

/// The size of each of a published table's files.
#[derive(Deserialize)]
pub struct Extent {
    pub oid: u32,
    pub pages: Vec<u32>,
    /// With the values that are stored out of line.
    pub bytes: u64,
}

/// Which of a table's rows to read.
pub enum Selection {
    All,
    Pages(Pages),
    /// Those with one of these keys, if they lie in these pages. A key has a literal for each column.
    Keys(Vec<Vec<String>>, Vec<Pages>),
}

const PAGE_BYTES: &str = "current_setting('block_size')::int";

impl Provider {
    /// Of the tables that have at least this many bytes.
    pub fn large_tables(&mut self, tables: &[u32], least_bytes: u64) -> Result<Vec<Extent>> {
        let (tables, tree) = (
            quote::list(tables, u32::to_string),
            self.partition_tree("t.oid"),
        );
        self.query(&format!(
            "SELECT t.oid::int8, array_agg(size / {PAGE_BYTES}) AS pages, sum(with_toast) AS bytes
             FROM unnest(ARRAY[{tables}]::oid[]) AS t (oid), LATERAL (SELECT DISTINCT unnest({tree})) AS c (oid),
                 pg_relation_size(c.oid) AS size, pg_table_size(c.oid) AS with_toast
             WHERE size > 0 GROUP BY t.oid HAVING sum(with_toast) >= {least_bytes}"
        ))
    }

    /// Locks a table against being rewritten, and returns its size. One that was rewritten since
    /// the snapshot would read as empty, so that is an error.
    pub fn lock_for_copy(&mut self, table: &PublishedTable) -> Result<u64> {
        let (size, was_rewritten): (u64, bool) = self.value(&format!(
            "SELECT json_build_array(coalesce(sum(pg_relation_size(c.oid)), 0),
                 coalesce(bool_or(relfilenode <> pg_relation_filenode(c.oid)), false))
             FROM pg_class AS c WHERE relkind = 'r' AND NOT EXISTS (SELECT FROM {source} AND false)
                 AND c.oid = ANY ({tree})",
            source = table.source(),
            tree = self.partition_tree(&format!("{}::oid", table.oid)),
        ))?;
        if was_rewritten {
            return Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                "The copy starts again by itself, with a new snapshot.",
                "table \"{}\" was rewritten on the provider",
                table.label()
            ));
        }
        self.require_present_names(table)?;
        Ok(size)
    }

    /// A statement finds a table and its columns by their present names, whatever its snapshot. If
    /// two have traded names since, it would read the wrong one.
    fn require_present_names(&mut self, table: &PublishedTable) -> Result<()> {
        let numbers = quote::list(&table.columns, |column| column.number.to_string());
        let present: Vec<Option<Vec<String>>> = self.query(&format!(
            "SELECT (pg_identify_object_as_address('pg_class'::regclass, {}::oid, number)).object_names
             FROM unnest(ARRAY[{numbers}]::int[]) AS number ORDER BY number",
            table.oid
        ))?;
        let expected = table.columns.iter().map(|column| {
            Some(vec![
                table.schema.clone(),
                table.name.clone(),
                column.name.clone(),
            ])
        });
        if expected.eq(present) {
            return Ok(());
        }
        Err(failure!(
            ERRCODE_T_R_SERIALIZATION_FAILURE,
            "The copy starts again by itself, with a new snapshot.",
            "table \"{}\" was altered on the provider",
            table.label()
        ))
    }

    /// Starts a `COPY` of a table that is locked.
    pub fn start_copy(
        &mut self,
        table: &PublishedTable,
        selection: &Selection,
        binary: bool,
    ) -> Result<()> {
        let columns = quote::list(&table.columns, |column| identifier(&column.name));
        let all = format!("SELECT {columns} FROM {}", table.source());
        let query = match selection {
            Selection::All => all,
            Selection::Pages(pages) if self.has(Capability::TidRangeScans) => {
                let end = pages.end.map(|end| format!(" AND ctid < '({end},0)'"));
                format!(
                    "{all} AND ctid >= '({},0)'{}",
                    pages.first,
                    end.unwrap_or_default()
                )
            }
            Selection::Pages(pages) => self.page_by_page(table, &all, *pages)?,
            Selection::Keys(keys, pages) => {
                let key = quote::list(&table.key, |name| identifier(name));
                let keys = quote::list(keys, |values| format!("({})", values.join(", ")));
                let range = |it: &Pages| {
                    let end = it.end.map_or(String::new(), |end| end.to_string());
                    format!("'[{},{end})'::int8range", it.first)
                };
                format!(
                    "{all} AND ({key}) IN ({keys})
                         AND (ctid::text::point)[0]::int8 <@ ANY (ARRAY[{}]::int8range[])",
                    quote::list(pages, range)
                )
            }
        };
        let format = if binary { "binary" } else { "text" };
        self.run(&format!("COPY ({query}) TO STDOUT (FORMAT {format})"))
    }

    /// An older provider would scan the whole table for a range of pages. But it can fetch each
    /// place that a page could have.
    fn page_by_page(&mut self, table: &PublishedTable, all: &str, pages: Pages) -> Result<String> {
        /// A row's header and its line pointer.
        const LEAST_ROW_BYTES: u32 = 28;
        let end = match pages.end {
            Some(end) => end,
            None => {
                let extents = self.large_tables(&[table.oid], 0)?.into_iter();
                extents.flat_map(|it| it.pages).max().unwrap_or(0)
            }
        };
        let page_bytes: u32 = self.value(&format!("SELECT {PAGE_BYTES}"))?;
        let places = quote::list(1..=page_bytes / LEAST_ROW_BYTES, |item| {
            format!("\"(P,{item})\"")
        });
        self.run("SET LOCAL enable_seqscan = off")?;
        Ok(format!(
            "SELECT inflow_rows.* FROM generate_series({}::int8, {end} - 1) AS inflow_page (number),
                 LATERAL ({all} AND ctid = ANY (replace('{{{places}}}', 'P', inflow_page.number::text)::tid[]) OFFSET 0)
                 AS inflow_rows",
            pages.first
        ))
    }

    /// Hands over the next rows of a `COPY`, each as a message. Returns false at its end.
    pub fn read_copy(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        const BYTES_AT_ONCE: usize = 256 << 10;
        let (since, mut bytes) = (Instant::now(), 0);
        process::check_interrupts();
        while bytes < BYTES_AT_ONCE {
            match self.connection.receive() {
                Received::Message(message) => {
                    each(message)?;
                    bytes += message.len();
                }
                Received::End => return Ok(false),
                Received::NothingYet if bytes > 0 => break,
                Received::NothingYet => match self.patience.filter(|&it| since.elapsed() > it) {
                    Some(patience) => return Err(connection::silent(patience)),
                    None => process::wait(Duration::from_secs(1), self.connection.socket()),
                },
            }
        }
        Ok(true)
    }
}
