//! Empties the tables of one TRUNCATE, by deleting their rows where truncating would be wrong.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;

use super::ApplyError;
use crate::catalog::options::Options;
use crate::catalog::tables::Table;
use crate::error::{Error, failure};
use crate::inbox::truncate::log_for_parents;
use crate::pg::transaction;
use crate::protocol::pgoutput::RelationId;
use crate::relmap;
use crate::shmem::RowCounts;

pub(super) struct Truncation<'a> {
    pub options: &'a Options,
    pub tables: Vec<(RelationId, Rc<Table>)>,
    /// The provider's statement also named a table whose changes are not applied now.
    pub is_partial: bool,
    pub restart_identity: bool,
}

impl Truncation<'_> {
    /// Returns the deletes to count for each table. `current` is kept at the table to blame an error on.
    pub fn run(
        &self,
        current: &mut Option<RelationId>,
    ) -> Result<Vec<(u32, RowCounts)>, ApplyError> {
        if !self.options.mapping.source.is_empty() {
            return self.for_each(current, |table| self.delete_own_rows(table));
        }
        // Its lock must go again: two workers that held it would wait for each other's.
        self.for_each(current, |table| {
            Ok(transaction::dry_run(|| {
                relmap::open_table(self.options, table).map(drop)
            })?)
        })?;
        if !self.tables.is_empty() && !self.truncate()? {
            self.for_each(current, |table| self.delete_all_rows(table))?;
        }
        Ok(Vec::new())
    }

    fn for_each<T>(
        &self,
        current: &mut Option<RelationId>,
        work: impl Fn(&Table) -> Result<T, ApplyError>,
    ) -> Result<Vec<T>, ApplyError> {
        let one = |(id, table): &(RelationId, Rc<Table>)| {
            *current = Some(*id);
            work(table)
        };
        self.tables.iter().map(one).collect()
    }

    /// False if a foreign key stands in the way, which may be that of a table that was left out.
    fn truncate(&self) -> Result<bool, ApplyError> {
        let tables: Vec<_> = self.tables.iter().map(|(_, table)| table.local()).collect();
        let truncate = || {
            log_for_parents(&tables)?;
            relmap::writer_options(self.options).truncate(&tables, self.restart_identity)
        };
        match transaction::subtransaction(truncate) {
            Ok(()) => Ok(true),
            // This is how the server says that a foreign key stands in the way.
            Err(error @ Error::Postgres(_))
                if error.sqlstate() == ERRCODE_FEATURE_NOT_SUPPORTED =>
            {
                match self.is_partial {
                    true => Ok(false),
                    false => Err(ApplyError::Refused(error)),
                }
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The table's other rows are those of other providers.
    fn delete_own_rows(&self, table: &Table) -> Result<(u32, RowCounts), ApplyError> {
        let mut writer = relmap::open_table(self.options, table)?;
        let counts = RowCounts {
            deletes: relmap::delete_rows(self.options, &mut writer)?,
            ..RowCounts::default()
        };
        writer.finish()?;
        Ok((table.local_oid, counts))
    }

    /// Foreign keys let tables be truncated only together, and one of them is being copied.
    fn delete_all_rows(&self, table: &Table) -> Result<(), ApplyError> {
        let mut writer = relmap::open_table(self.options, table)?;
        if !relmap::has_only_inbox_triggers(&writer)? {
            return Err(ApplyError::Other(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Deleting its rows instead would fire its triggers. Call inflow.resync_table for it too.",
                "cannot truncate table \"{}\" without a table that refers to it and is copied again",
                table.label()
            )));
        }
        writer.delete_all()?;
        Ok(())
    }
}
