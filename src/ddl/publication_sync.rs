//! Which tables a subscription follows.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::apply::target;
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::ddl::create;
use crate::error::{Error, Report, Result, failure};
use crate::lsn::Lsn;
use crate::pg::modify::find_by_name;
use crate::pg::transaction;
use crate::pg::user::LocalSettings;
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::relmap::align;

/// Gathers what is wrong, to report all of it in one error.
#[derive(Default)]
pub struct Problems(Vec<Report>);

impl Problems {
    pub fn add(&mut self, error: Error) {
        self.0.push(error.into_report());
    }

    pub fn check<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }

    pub fn into_result(mut self, subscription: &str) -> Result<()> {
        const LISTED: usize = 50;
        if self.0.len() <= 1 {
            return self.0.pop().map_or(Ok(()), |report| Err(report.into()));
        }
        let mut lines: Vec<String> = self
            .0
            .iter()
            .take(LISTED)
            .map(|report| report.message.clone())
            .collect();
        lines.extend(
            (self.0.len() > LISTED).then(|| format!("... and {} more", self.0.len() - LISTED)),
        );
        let mut hints: Vec<&str> = Vec::new();
        for hint in self.0.iter().filter_map(|report| report.hint.as_deref()) {
            hints.extend((!hints.contains(&hint)).then_some(hint));
        }
        let same = self
            .0
            .iter()
            .all(|report| report.sqlstate == self.0[0].sqlstate);
        let sqlstate = if same {
            self.0[0].sqlstate
        } else {
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE.into()
        };
        let message = format!(
            "subscription \"{subscription}\" has {} problems, the first of which is: {}",
            self.0.len(),
            lines[0]
        );
        Err(Report::new(sqlstate, message)
            .detail(lines.join("\n"))
            .hint(hints.join("\n"))
            .into())
    }
}

/// Pairs each published table with the row that follows it, if any, and returns the rows that are
/// left over.
pub fn pair(
    mut known: Vec<Table>,
    published: &[PublishedTable],
) -> Result<(Vec<Option<Table>>, Vec<Table>)> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE oid = ANY ($1)";
    let existing: rustc_hash::FxHashSet<u32> = catalog::query(
        sql,
        &[&known
            .iter()
            .map(|table| table.local_oid.into())
            .collect::<Vec<i64>>()],
    )?
    .into_iter()
    .collect();
    let mut take = |wanted: &dyn Fn(&Table) -> bool| {
        known
            .iter()
            .position(|table| wanted(table) && existing.contains(&table.local_oid))
            .map(|at| known.swap_remove(at))
    };
    let mut pairs: Vec<Option<Table>> = published
        .iter()
        .map(|remote| take(&|table| table.remote_oid == remote.oid))
        .collect();
    for (pair, remote) in pairs
        .iter_mut()
        .zip(published)
        .filter(|(pair, _)| pair.is_none())
    {
        *pair = take(&|table| {
            (&table.remote_schema, &table.remote_name) == (&remote.schema, &remote.name)
        });
    }
    Ok((pairs, known))
}

/// A new row for a published table, if the local table can take its changes.
pub fn validate_table(
    subscription: &Subscription,
    remote: &PublishedTable,
    copy_data: bool,
) -> Result<Table> {
    let label = remote.label();
    if remote.columns_disagree {
        let hint = "Give it the same column list in each.";
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            hint,
            "the publications have different columns for table \"{label}\""
        ));
    }
    let local = find_by_name(&remote.schema, &remote.name).map_err(|_| {
        failure!(
            ERRCODE_UNDEFINED_TABLE,
            "Create it, or set create_tables => true.",
            "table \"{label}\" does not exist here"
        )
    })?;
    let table = Table {
        id: 0,
        local_oid: local.into(),
        remote_oid: remote.oid,
        remote_schema: remote.schema.clone(),
        remote_name: remote.name.clone(),
        remote_layout: align::first_sight(remote),
        state: if copy_data {
            TableState::Pending
        } else {
            TableState::Ready
        },
        replace_rows: false,
        copied_at_lsn: Lsn::ZERO,
    };
    let check = || {
        let writer = target::open_table(&subscription.options, &table)?;
        target::positions(
            writer.descriptor(),
            remote
                .columns
                .iter()
                .map(|column| Some(column.name.as_str())),
        )?;
        // A partition that cannot be written would otherwise show only when a row reaches it.
        let sql = "SELECT relid::text FROM pg_partition_tree($1) JOIN pg_class ON oid = relid WHERE relkind = 'f'";
        match if writer.traits().partitioned {
            catalog::first(sql, &[&local])?
        } else {
            None
        } {
            Some(table) => Err(Error::UnsupportedRelation {
                table,
                kind: "a foreign table",
            }),
            None => Ok(()),
        }
    };
    // Rolling back lets go of the table's lock. Thousands of them would fill the server's lock
    // table.
    transaction::dry_run(|| crate::apply::as_replica(subscription, check)).map(|()| table)
}

/// Makes the subscription's tables those that the publications hold now.
pub fn refresh(
    subscription: &Subscription,
    provider: &mut Provider,
    copy_data: bool,
    problems: &mut Problems,
) -> Result<()> {
    // New tables and columns take their bounds and defaults from the provider's text.
    let _exact = LocalSettings::exact_text();
    let published = provider.published_tables(&subscription.publications)?;
    let (pairs, gone) = pair(tables::load(subscription.id)?, &published)?;
    gone.iter()
        .try_for_each(|table| table.delete(subscription.id))?;
    for (known, remote) in pairs.into_iter().zip(&published) {
        match known {
            Some(table) if table.remote_oid == remote.oid => {}
            // The provider's table was made again, so what we know of its columns no longer holds.
            Some(table) => Table {
                remote_oid: remote.oid,
                remote_layout: align::first_sight(remote),
                ..table
            }
            .save_remote()?,
            None => {
                if subscription.options.create_tables {
                    create::table(provider, remote)?;
                }
                if subscription.options.follow_schema {
                    crate::ddl::follow::add_missing_columns(provider, remote)?;
                }
                problems
                    .check(validate_table(subscription, remote, copy_data))
                    .map_or(Ok(()), |table| table.insert(subscription.id))?;
            }
        }
    }
    Ok(())
}
