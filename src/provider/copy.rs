//! Reading a published table's rows, in a transaction that has the copy's snapshot.

use super::Provider;
use super::publications::PublishedTable;
use crate::error::{Result, failure};
use crate::quote::{self, identifier};

/// Ranges only need to meet, so a provider that was built with other pages is still read whole.
const PAGE_BYTES: u64 = 8192;

impl Provider {
    /// Locks a table against being rewritten, and returns its size. One that was rewritten since
    /// the snapshot would read as empty, so that is an error.
    pub fn lock_for_copy(&mut self, table: &PublishedTable) -> Result<u64> {
        let (size, was_rewritten): (u64, bool) = self.value(&format!(
            "SELECT json_build_array(coalesce(sum(pg_relation_size(c.oid)), 0),
                 coalesce(bool_or(relfilenode <> pg_relation_filenode(c.oid)), false))
             FROM pg_class AS c WHERE relkind = 'r' AND NOT EXISTS (SELECT FROM {source} AND false)
                 AND c.oid = ANY (
                     ARRAY(SELECT relid::oid FROM pg_partition_tree({oid}::oid)) || {oid}::oid)",
            source = table.source(),
            oid = table.oid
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

    /// Starts a `COPY` of the rows between two offsets in the table's file. `None` is its edge.
    pub fn start_copy(
        &mut self,
        table: &PublishedTable,
        from: Option<u64>,
        to: Option<u64>,
        binary: bool,
    ) -> Result<()> {
        let columns = quote::list(&table.columns, |column| identifier(&column.name));
        let mut query = format!("SELECT {columns} FROM {}", table.source());
        for (operator, offset) in [(">=", from), ("<", to)] {
            if let Some(offset) = offset {
                query += &format!(" AND ctid {operator} '({},0)'", offset / PAGE_BYTES);
            }
        }
        let format = if binary { "binary" } else { "text" };
        self.run(&format!("COPY ({query}) TO STDOUT (FORMAT {format})"))
    }
}
