//! Which tables a subscription follows.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use rustc_hash::FxHashSet;

use super::create;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Error, Report, Result};
use crate::pg::user::LocalSettings;
use crate::provider::Provider;
use crate::relmap::{align, pair, pair_by_local_name, validate_table};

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

/// Makes the subscription's tables those that the publications hold now.
pub fn refresh(
    subscription: &Subscription,
    provider: &mut Provider,
    copy_data: bool,
    problems: &mut Problems,
) -> Result<()> {
    // New tables and columns take their bounds and defaults from the provider's text.
    let _exact = LocalSettings::exact_text();
    let state = if copy_data {
        TableState::Pending
    } else {
        TableState::Ready
    };
    let published = provider.published_tables(&subscription.publications)?;
    let known = tables::load(subscription.id)?;
    let followed: FxHashSet<u32> = known.iter().map(|table| table.remote_oid).collect();
    // With `follow_schema` the worker renames our tables after the provider's. Until it has, their
    // names would mislead, so all but dropping tables is left to it.
    let is_renamed = |table: &Table| {
        published
            .iter()
            .any(|remote| remote.oid == table.remote_oid && !table.has_name_of(remote))
    };
    if subscription.options.follow_schema && known.iter().any(is_renamed) {
        let (_, gone) = pair(known, &published)?;
        return gone
            .iter()
            .try_for_each(|table| table.delete(subscription.id));
    }
    let (pairs, gone) = pair_by_local_name(known, &published)?;
    for table in &gone {
        table.delete(subscription.id)?;
    }
    // Rows are added last, since one may take an OID that another gives up.
    let mut added = Vec::new();
    for (known, remote) in pairs.into_iter().zip(&published) {
        let Some(table) = known else {
            added.push((remote, None));
            continue;
        };

        if table.remote_oid == remote.oid {
            if !table.has_name_of(remote) {
                table.paired_with(remote.into()).save_pairing()?;
            }
        } else if followed.contains(&remote.oid) {
            // It has the rows of one table and the name of another, which went elsewhere until now.
            table.delete(subscription.id)?;
            added.push((remote, Some(table)));
        } else {
            // The provider's table was made again, so what we know of its columns no longer holds.
            let remote_layout = align::first_sight(remote);

            Table {
                remote_layout,
                ..table.paired_with(remote.into())
            }
            .save_remote()?;
        }
    }
    for (remote, replaced) in added {
        if subscription.options.create_tables {
            create::table(provider, remote)?;
        }
        if subscription.options.follow_schema {
            super::follow::add_missing_columns(provider, remote)?;
        }
        if let Some(table) = problems.check(validate_table(subscription, remote, state)) {
            let replace_rows = replaced.is_some();
            Table {
                replace_rows,
                ..table
            }
            .insert(subscription.id)?;
        }
    }
    Ok(())
}
