//! The background processes: one launcher for the server, and for each subscription a worker and
//! its copiers.

pub mod apply;
pub mod launcher;
pub mod slot;
mod supervisor;
pub mod tablesync;

use std::ffi::CStr;
use std::time::Duration;

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use serde::{Deserialize, Serialize};

use crate::catalog::errors::{self, ErrorReport};
use crate::catalog::subscription::{OnError, Subscription, word};
use crate::error::{Report, Result};
use crate::error_class::{self, Kind};
use crate::lsn::Lsn;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::report;
use crate::pg::transaction::transaction;
use crate::pg::user::EXACT_TEXT;
use crate::shmem::{Field, SharedState};
use crate::{catalog, provider};

/// What a worker or a copier is started with: the database, the subscription's id, and a snapshot
/// to copy under.
#[derive(Serialize, Deserialize)]
struct Assignment(u32, i64, Option<(String, Lsn)>);

impl Assignment {
    fn start(&self, kind: &str, function: &str) -> Option<Child> {
        Launch {
            kind,
            function,
            argument: &catalog::to_json(self),
        }
        .start()
    }

    fn read(argument: &str) -> Self {
        serde_json::from_str(argument).expect("the launcher wrote it")
    }

    fn entry(&self) -> Option<SharedState> {
        SharedState::find(Oid::from(self.0), self.1)
    }
}

/// A worker inherits these from the server, the database and the role. None of them may reach what
/// it applies.
const PINNED: [(&CStr, &CStr); 7] = [
    (c"session_replication_role", c"replica"),
    (c"search_path", c""),
    (c"default_transaction_isolation", c"read committed"),
    (c"default_transaction_read_only", c"off"),
    (c"statement_timeout", c"0"),
    (c"lock_timeout", c"0"),
    (c"transaction_timeout", c"0"),
];

/// Connects as the subscription's owner, and reads it. `None` if it is gone. Until the process
/// exits, whoever wants the subscription stopped must wait for it.
fn enter(entry: SharedState, id: i64) -> Result<Option<Subscription>> {
    process::connect(Some(entry.database()), Some(entry.owner()));
    for (name, value) in PINNED
        .into_iter()
        .chain(EXACT_TEXT)
        .filter(|(name, _)| server::setting(name).is_some())
    {
        process::pin_setting(name, &value.to_string_lossy())?;
    }
    transaction(|| {
        process::pin_setting(
            c"client_encoding",
            &server::setting(c"server_encoding").unwrap_or_default(),
        )?;
        Lock::Run(id).share_for_session();
        if catalog::owner().is_none() {
            return Ok(None);
        }
        catalog::require_matching_version()?;
        let subscription = Subscription::by_id(id)?;
        if let Some(subscription) = &subscription {
            process::pin_setting(
                c"synchronous_commit",
                &word(subscription.options.synchronous_commit),
            )?;
            process::pin_setting(c"application_name", &subscription.name)?;
        }
        Ok(subscription)
    })
}

/// For what may rightly take long, such as making a slot. It grows with each failure, so that all
/// work ends at last.
fn long_patience(entry: SharedState) -> Option<Duration> {
    provider::usual_patience().map(|usual| usual * (5 << entry.get(Field::Launches).min(10)))
}

/// Puts an error in the log and in the catalog. If the catalog cannot be written, the log says that
/// too.
fn record(entry: SharedState, name: &str, table_id: i64, trouble: &ErrorReport) {
    entry.add(Field::Errors, 1);
    let stored = transaction(|| {
        let table = trouble
            .relation
            .and_then(|table| catalog::table_name(table).ok())
            .map(|table| format!(", table {table}"));
        let place = [
            table,
            trouble.lsn.map(|lsn| format!(", transaction at {lsn}")),
        ]
        .map(Option::unwrap_or_default)
        .concat();
        let message = format!("subscription \"{name}\"{place}: {}", trouble.report.message);
        report::ereport(
            PgLogLevel::WARNING,
            Report {
                message,
                ..trouble.report.clone()
            }
            .into(),
        );
        errors::record(entry.id(), table_id, trouble)
    });
    stored.unwrap_or_else(|error| report::ereport(PgLogLevel::WARNING, error));
}

fn disable_if_asked(
    subscription: &Subscription,
    entry: SharedState,
    trouble: &ErrorReport,
) -> Result<()> {
    let lasting = matches!(
        error_class::kind(trouble.report.sqlstate),
        Kind::Setup | Kind::Data
    );
    if lasting && subscription.enabled && subscription.options.on_error == OnError::Disable {
        transaction(|| Subscription::disable_after_error(subscription.id))?;
        entry.announce_change();
    }
    Ok(())
}
