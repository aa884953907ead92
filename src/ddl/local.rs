//! Altering a local table, and saying what to run by hand where that fails.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::create;
use super::types::{self, Types};
use crate::catalog::{self, run_as_user};
use crate::error::{Error, Result, failure};
use crate::error_class::ErrorClass;
use crate::pg::report;
use crate::pg::transaction::subtransaction;
use crate::provider::publications::PublishedColumn;
use crate::quote::{identifier, literal};

#[derive(Deserialize)]
pub struct LocalColumn {
    name: String,
    type_oid: u32,
    typmod: i32,
    not_null: bool,
}

/// A local table, to be altered.
pub struct Local {
    oid: Oid,
    /// The table that takes changes to the columns: for a partition, its root.
    pub root: String,
}

impl Local {
    pub fn of(oid: Oid) -> Result<Local> {
        Ok(Local {
            oid,
            root: catalog::value("SELECT coalesce(pg_partition_root($1), $1)::text", &[&oid])?,
        })
    }

    pub fn column(&self, name: &str) -> Result<Option<LocalColumn>> {
        let sql = "SELECT attname AS name, atttypid::int8 AS type_oid, atttypmod AS typmod, attnotnull AS not_null
                   FROM pg_attribute WHERE attrelid = $1 AND attname = $2 AND NOT attisdropped";
        catalog::first(sql, &[&self.oid, &name])
    }

    pub fn alter(&self, action: &str) -> Result<()> {
        run(&format!("ALTER TABLE {} {action}", self.root))
    }

    /// The constant default stays, for the rows that the stream brings from before the column was
    /// there.
    pub fn add_column(&self, types: &Types, column: &PublishedColumn) -> Result<()> {
        let default = column
            .value_in_older_rows
            .as_ref()
            .map_or(String::new(), |value| {
                format!(
                    " DEFAULT {}{}",
                    literal(value),
                    if column.not_null { " NOT NULL" } else { "" }
                )
            });
        self.alter(&format!(
            "ADD COLUMN {}{default}",
            create::column_definition(types, column)?
        ))
    }

    pub fn allow_nulls(&self, name: &str) -> Result<()> {
        match self.column(name)?.filter(|column| column.not_null) {
            Some(column) => self.alter(&format!(
                "ALTER COLUMN {} DROP NOT NULL",
                identifier(&column.name)
            )),
            None => Ok(()),
        }
    }

    pub fn follow_type(&self, types: &Types, remote: &PublishedColumn) -> Result<()> {
        let Some(local) = self.column(&remote.name)? else {
            return Ok(());
        };
        let (here, there) = (
            (local.type_oid.into(), local.typmod),
            (types.local(remote.type_oid)?, remote.typmod),
        );
        if types::fits_in(there, here) {
            return Ok(());
        }
        let action = format!(
            "ALTER COLUMN {} TYPE {}",
            identifier(&remote.name),
            types.name(remote.type_oid, remote.typmod)?
        );
        if types::fits_in(here, there) {
            return self.alter(&action);
        }
        Err(cannot_follow(
            &format!(
                "column \"{}\" of {} has a new type, which could lose values",
                remote.name, self.root
            ),
            &format!("ALTER TABLE {} {action} USING ...", self.root),
        ))
    }
}

pub fn cannot_follow(problem: &str, statement: &str) -> Error {
    let hint = format!("Run this here, and the subscription goes on: {statement}");
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        hint,
        "cannot follow the provider's schema: {problem}; run {statement}"
    )
}

pub fn run(statement: &str) -> Result<()> {
    run_as_user_or_explain(statement)?;
    report::ereport(
        PgLogLevel::LOG,
        failure!(
            ERRCODE_SUCCESSFUL_COMPLETION,
            "follow_schema is on.",
            "pg_inflow ran: {statement}"
        ),
    );
    Ok(())
}

pub fn run_as_user_or_explain(statement: &str) -> Result<()> {
    subtransaction(|| run_as_user(statement))
        .map(drop)
        .map_err(|error| match ErrorClass::of(error.sqlstate()) {
            ErrorClass::Transient => error,
            _ => cannot_follow(&error.to_string(), statement),
        })
}
