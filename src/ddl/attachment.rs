//! Attaching one local table to its parent.

use pgrx::pg_sys::Oid;

use super::create::{self, Parent};
use super::plan::Stop;
use super::plan::ours::LocalTable;
use super::{default_partition, local, run};
use crate::catalog::subscription::Subscription;
use crate::catalog::{self, run_as_user};
use crate::error::{Error, Result};
use crate::error_class::ErrorClass;
use crate::inbox::joined;
use crate::pg::transaction::{dry_run, subtransaction};
use crate::provider::shape::Link;
use crate::quote::identifier;

/// Whether rows that join or leave `parent` are of interest to an inbox.
pub(super) fn has_inbox(parent: Oid) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1 AND tgfoid = $2)";
    catalog::value(sql, &[&parent, &catalog::log_change()?])
}

pub(super) fn empty(subscription: &Subscription, table: Oid) -> Result<()> {
    let sql = format!("DELETE FROM {}", catalog::table_name(table)?);
    let _role = crate::relmap::as_writer_of(subscription, table)?;
    run::statement(subscription, sql)
}

pub(super) struct Attachment<'a> {
    pub subscription: &'a Subscription,
    pub parent: &'a Parent,
    pub table: Oid,
    pub link: &'a Link,
    /// The provider's default partition holds none of the table's rows, so ours may give them up.
    pub may_split: bool,
}

impl Attachment<'_> {
    /// With `may_empty`, a heal follows that brings the table's rows back.
    pub fn run(&self, may_empty: bool) -> Result<()> {
        // Its rows join the parent, and only an insert tells the inbox so.
        if !(may_empty && has_inbox(self.parent.oid)?) {
            let outcome = subtransaction(|| self.attach());
            let is_for_rows = |it: &Error| ErrorClass::of(it.sqlstate()) == ErrorClass::Data;
            if !(may_empty && outcome.as_ref().is_err_and(is_for_rows)) {
                return outcome.map_err(|error| self.explain(error));
            }
        }
        empty(self.subscription, self.table)?;
        subtransaction(|| self.attach()).map_err(|error| self.explain(error))
    }

    fn attach(&self) -> Result<()> {
        let name = catalog::table_name(self.table)?;
        let attach = create::attach(self.parent, &name, self.link)?;
        let (parent, child) = (local::table(self.parent.oid)?, local::table(self.table)?);
        let _role = match parent.owner == child.owner {
            true => crate::relmap::as_writer(self.subscription, parent.owner.into())?,
            false => None,
        };
        let extra = child
            .columns
            .iter()
            .filter(|it| parent.column(&it.name).is_none());
        let fix: Vec<String> = extra
            .map(|it| format!("ALTER TABLE {name} DROP COLUMN {}", identifier(&it.name)))
            .collect();
        if !fix.is_empty() && !self.parent.by_inheritance {
            let problem = format!(
                "table {name} is now a partition of {}, which lacks some of its columns",
                parent.name
            );
            return Err(run::stop(Stop { problem, fix }, &[]));
        }
        for wanted in &parent.columns {
            let (column, data_type) = (identifier(&wanted.name), &wanted.type_name);
            let alter = |action: String| run_as_user(&format!("ALTER TABLE {name} {action}"));
            let own = child.column(&wanted.name);
            match own {
                None => alter(format!("ADD COLUMN {column} {data_type}"))?,
                Some(own) if own.type_name == *data_type => 0,
                Some(_) => alter(format!(
                    "ALTER {column} DROP DEFAULT, ALTER {column} TYPE {data_type} USING {column}::text::{data_type}"
                ))?,
            };
            if wanted.not_null_in.is_some() && own.is_none_or(|it| it.not_null_in.is_none()) {
                alter(format!("ALTER {column} SET NOT NULL"))?;
            }
        }
        self.conform_constraints(&parent, &child)?;
        match subtransaction(|| run_as_user(&attach)) {
            Err(error) if error.sqlstate() == pgrx::PgSqlErrorCode::ERRCODE_CHECK_VIOLATION => {
                self.split_default(&name, &attach, error)?;
            }
            outcome => outcome.and_then(|_| self.tell_inboxes())?,
        }
        self.subscription
            .log(format_args!("follows the schema: {attach}"));
        Ok(())
    }

    /// Call this once the table is attached, and while it has only the rows that it came with.
    fn tell_inboxes(&self) -> Result<()> {
        joined::log_rows(self.parent.oid, self.table)
    }

    /// A table can be attached only with its parent's checks, and with no other primary key.
    fn conform_constraints(&self, parent: &LocalTable, child: &LocalTable) -> Result<()> {
        let keys = parent.primary_key().zip(child.primary_key());
        if let Some((_, own)) = keys.filter(|(wanted, own)| wanted.key != own.key) {
            run_as_user(&own.drop)?;
        }
        let sql = "SELECT format('ALTER TABLE %s ADD CONSTRAINT %I %s', $2::regclass, conname, pg_get_constraintdef(oid))
                   FROM pg_constraint WHERE conrelid = $1 AND contype = 'c' AND NOT connoinherit
                       AND conname NOT IN (SELECT conname FROM pg_constraint WHERE conrelid = $2)";
        let missing: Vec<String> = catalog::query(sql, &[&self.parent.oid, &self.table])?;
        missing
            .iter()
            .try_for_each(|sql| run_as_user(sql).map(drop))
    }

    /// Moves the default partition's rows that now belong in the table. Both are detached
    /// meanwhile, so no trigger of the parent's takes that for a change.
    fn split_default(&self, name: &str, attach: &str, cause: Error) -> Result<()> {
        let Some(default_oid) = default_partition::of(self.parent.oid)? else {
            return Err(cause);
        };
        let (parent, default) = (&self.parent.name, catalog::table_name(default_oid)?);
        let detach = format!("ALTER TABLE {parent} DETACH PARTITION {default}");
        let condition: String = dry_run(|| {
            run_as_user(&detach)?;
            run_as_user(attach)?;
            catalog::value("SELECT pg_get_partition_constraintdef($1)", &[&self.table])
        })?;
        if !self.may_split {
            let problem = format!(
                "{default} has rows in the range of {name}, which the provider may still change there"
            );
            let fix = vec![detach];
            return Err(run::stop(Stop { problem, fix }, &[]));
        }
        let sql = "SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                   WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";
        let columns: String = catalog::value(sql, &[&self.table])?;
        let mut statements = vec![
            detach.clone(),
            // A table that comes with rows of its own may have these already.
            format!(
                "WITH moved AS (DELETE FROM {default} WHERE {condition} RETURNING {columns}) \
                 INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE TABLE moved ON CONFLICT DO NOTHING"
            ),
            attach.to_owned(),
            format!("ALTER TABLE {parent} ATTACH PARTITION {default} DEFAULT"),
        ];
        if let Some(other) = default_partition::other_feeder(self.subscription, default_oid)? {
            let problem = format!(
                "rows of {default} now belong in {name}, where subscription \"{other}\" will not find them until its provider has that partition too"
            );
            let fix = statements;
            return Err(run::stop(Stop { problem, fix }, &[]));
        }
        if has_inbox(self.parent.oid)? {
            run_as_user(&detach)?;
            run_as_user(attach)?;
            self.tell_inboxes()?;
            statements[0] = format!("ALTER TABLE {parent} DETACH PARTITION {name}");
        }
        statements
            .iter()
            .try_for_each(|sql| run_as_user(sql).map(drop))
    }

    /// A partition that the provider has dropped stays where its rows are not ours to remove, and
    /// can then be in the way of a new one.
    fn explain(&self, error: Error) -> Error {
        if error.sqlstate() != pgrx::PgSqlErrorCode::ERRCODE_INVALID_OBJECT_DEFINITION {
            return error;
        }
        let sql = "SELECT format('ALTER TABLE %s DETACH PARTITION %s', inhparent::regclass, inhrelid::regclass)
                   FROM pg_inherits JOIN pg_class AS c ON c.oid = inhrelid
                   WHERE inhparent = $1 AND strpos($2, '\"' || relname || '\"') > 0";
        let problem = error.to_string();
        match catalog::query::<String>(sql, &[&self.parent.oid, &problem]) {
            Ok(fix) if !fix.is_empty() => run::stop(Stop { problem, fix }, &[]),
            _ => error,
        }
    }
}
