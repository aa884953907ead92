//! Which tables a subscription follows.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use super::create;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Error, Report, Result};
use crate::pg::user::LocalSettings;
use crate::provider::Provider;
use crate::relmap::{align, pair, validate_table};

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
                    .check(validate_table(subscription, remote, state))
                    .map_or(Ok(()), |table| table.insert(subscription.id))?;
            }
        }
    }
    Ok(())
}
