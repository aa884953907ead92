//! The background processes: one launcher for the server, and for each subscription an apply worker
//! with its parallel apply workers and its tablesync workers. Scouts and probes are short visits.

mod apply;
pub mod launcher;
pub mod lineage;
mod monitor;
mod owner;
pub mod parallel;
pub mod probe;
mod publications;
mod scheduler;
pub mod scout;
pub mod slot;
mod source;
mod strays;
mod tablesync;

use std::ffi::CStr;
use std::time::Duration;

use pgrx::PgSqlErrorCode;
use serde::{Deserialize, Serialize};

use crate::catalog::choice::Choice;
use crate::catalog::errors::{self, ErrorReport};
use crate::catalog::options::OnError;
use crate::catalog::subscription::{Subscription, Summary};
use crate::error::{Error, Report, Result};
use crate::error_class::ErrorClass;
use crate::pg::backend::dsm::Handle;
use crate::pg::backend::fatal;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::log;
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::pg::user::EXACT_TEXT;
use crate::provider::slot::Snapshot;
use crate::shmem::{Counter, Shared, SharedState};
use crate::{catalog, provider};

/// What a worker is started with. It travels as JSON in the 128 bytes of `bgw_extra`, hence the
/// short names.
#[derive(Serialize, Deserialize)]
struct Assignment {
    #[serde(rename = "d")]
    database: u32,
    #[serde(rename = "i")]
    subscription: i64,
    /// For a tablesync worker whose batch has one already.
    #[serde(rename = "s")]
    snapshot: Option<Snapshot>,
    #[serde(rename = "l")]
    leads: bool,
    /// For a parallel apply worker.
    #[serde(rename = "c", default, skip_serializing_if = "Option::is_none")]
    channel: Option<Handle>,
}

impl Assignment {
    fn new(shared: Shared) -> Self {
        Assignment {
            database: shared.database().into(),
            subscription: shared.id(),
            snapshot: None,
            leads: false,
            channel: None,
        }
    }

    fn start(&self, kind: &str, function: &str) -> Option<Child> {
        Launch {
            kind,
            function,
            argument: &catalog::to_json(self),
        }
        .start()
    }

    fn read(argument: &str) -> Self {
        serde_json::from_str(argument).expect("the process that started this one wrote it")
    }

    fn shared(&self) -> Option<Shared> {
        SharedState::find(self.database.into(), self.subscription)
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

fn pin_settings() -> Result<()> {
    for (name, value) in PINNED
        .into_iter()
        .chain(EXACT_TEXT)
        .filter(|(name, _)| server::setting(name).is_some())
    {
        process::pin_setting(name, &value.to_string_lossy())?;
    }
    Ok(())
}

pub fn apply_main(argument: &str) -> Result<()> {
    run_assigned(argument, apply::main)
}

pub fn tablesync_main(argument: &str) -> Result<()> {
    run_assigned(argument, tablesync::main)
}

/// An error that `main` could not record goes to the subscription's shared entry.
fn run_assigned(argument: &str, main: fn(&str) -> Result<()>) -> Result<()> {
    let assignment = Assignment::read(argument);
    if let Some(shared) = assignment.shared() {
        shared.note_arrival();
    }
    supervise(
        || main(argument),
        move |report| {
            if let Some(shared) = assignment.shared() {
                shared.failure().set(report);
            }
        },
    )
}

/// Has `record` called with the error that ends this process, unless it was asked to stop.
fn supervise(
    work: impl FnOnce() -> Result<()>,
    record: impl FnOnce(&Report) + 'static,
) -> Result<()> {
    fatal::run_worker(work, |mut report| {
        if report.sqlstate != PgSqlErrorCode::ERRCODE_ADMIN_SHUTDOWN {
            let usual = usual_hint(&report);
            report.hint.get_or_insert_with(|| usual.to_owned());
            record(&report);
        }
    })
}

/// The server gives no hint when it refuses a connection.
fn usual_hint(report: &Report) -> &'static str {
    match report.sqlstate.as_str() {
        "28000" | "42501" | "53300" => {
            "The subscription's owner needs LOGIN, and CONNECT on the database. \
             inflow.alter_subscription(name, owner => ...) chooses another."
        }
        "55000" => {
            "Check that the database allows connections. The subscription tries again by itself."
        }
        _ => "The server's log may say more. The subscription tries again by itself.",
    }
}

/// The view of version 0.1.0 knows only the errors that are in its table.
fn show_in_old_view(id: i64, mismatch: &Report) -> Result<()> {
    let is_waiting = |found: &Summary| found.id() == id && found.is_enabled();
    if catalog::installed_version()? == "0.1.0" && Subscription::summaries()?.iter().any(is_waiting)
    {
        errors::record(
            id,
            errors::STREAM,
            &Box::from(Error::from(mismatch.clone())),
        )?;
    }
    Ok(())
}

/// Connects as the subscription's owner, and reads it. `None` if it is gone. Until the process
/// exits, whoever wants the subscription stopped must wait for it.
fn enter(shared: Shared, id: i64) -> Result<Option<Subscription>> {
    process::connect(Some(shared.database()), Some(shared.owner()));
    pin_settings()?;
    let is_installed = transaction(|| {
        pin_encoding()?;
        Lock::Run(id).share_for_session();
        Ok(catalog::owner().is_some())
    })?;
    if !is_installed {
        return Ok(None);
    }
    if let Err(mismatch) = transaction(catalog::require_matching_version) {
        let mismatch = mismatch.into_report();
        transaction(|| show_in_old_view(id, &mismatch))?;
        return Err(mismatch.into());
    }
    transaction(|| {
        let subscription = Subscription::by_id(id)?;
        if let Some(subscription) = &subscription {
            process::pin_setting(
                c"synchronous_commit",
                &subscription.options.synchronous_commit.word(),
            )?;
            process::pin_setting(c"application_name", &subscription.name)?;
        }
        shared.failure().clear();
        Ok(subscription)
    })
}

/// For what may rightly take long, such as making a slot. It grows with each failure, so that all
/// work ends at last.
fn long_patience(shared: Shared) -> Option<Duration> {
    provider::usual_patience().map(|usual| usual * (5 << shared.launches().min(10)))
}

/// Puts an error in the log and in the catalog, and disables the subscription if `on_error` says
/// so.
fn report_error(
    subscription: &Subscription,
    shared: Shared,
    table_id: i64,
    error: &ErrorReport,
) -> Result<()> {
    shared.statistics().add(Counter::Errors, 1);
    let disables = subscription.enabled
        && subscription.options.on_error == OnError::Disable
        && ErrorClass::of(error.report.sqlstate).is_lasting();
    let is_recorded = transaction(|| {
        let mut message = format!("subscription \"{}\"", subscription.name);
        if let Some(table) = error
            .relation
            .and_then(|table| catalog::table_name(table).ok())
        {
            message += &format!(", table {table}");
        }
        if let Some(lsn) = error.lsn {
            message += &format!(", transaction at {lsn}");
        }
        message += &format!(": {}", error.report.message);
        log::error(&Report {
            message,
            ..error.report.clone()
        });
        if disables {
            // Whoever locks both a subscription and a table of it does so in this order.
            Subscription::lock(subscription.id)?;
        }
        // A copy may fail just as its table's row is replaced, and nothing would clear that error.
        if table_id > errors::STREAM && !catalog::tables::keep_row(table_id)? {
            return Ok(false);
        }
        errors::record(subscription.id, table_id, error)?;
        if disables {
            Subscription::disable_after_error(subscription.id)?;
        }
        Ok(true)
    })?;
    if disables && is_recorded {
        subscription.log("has been disabled because of that error");
        shared.announce_change();
    }
    Ok(())
}

/// Making a slot waits for the provider's open transactions. `inflow.health` looks for these words.
fn awaiting_snapshot<T>(make_slot: impl FnOnce() -> Result<T>) -> Result<T> {
    process::report_activity(true, c"waiting for a snapshot");
    let outcome = make_slot();
    process::report_activity(true, c"copying");
    outcome
}

/// Needs a transaction.
fn pin_encoding() -> Result<()> {
    process::pin_setting(c"client_encoding", &server::encoding())
}
