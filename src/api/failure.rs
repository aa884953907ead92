//! Why an enabled subscription is not running, where no worker could write that to the catalog.

use crate::catalog::{self, errors};
use crate::error::{Error, Report, Result, failure};
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::shmem::{self, SharedState};

/// An error, and its time unless it is a lasting condition.
type Failure = (Report, Option<i64>);

fn lasting(error: Error) -> Option<Failure> {
    Some((error.into_report(), None))
}

fn no_free_worker() -> Option<Failure> {
    lasting(failure!(
        ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
        "Raise max_worker_processes and restart the server.",
        "no background worker is free"
    ))
}

fn find(id: i64) -> Result<Option<Failure>> {
    let launcher = match shmem::launcher() {
        Ok(launcher) => launcher,
        Err(error) => return Ok(lasting(error)),
    };
    if server::is_standby() {
        return Ok(lasting(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "The subscription starts here when this server is promoted. Until then, ask the primary.",
            "subscriptions do not run on a standby"
        )));
    }
    let timed = |(report, time)| (report, Some(time));
    Ok(match SharedState::find(server::database(), id) {
        Some(entry) if entry.lacks_worker() => no_free_worker(),
        // The error can quote a row, and anyone may call this.
        Some(entry) if server::acts_for(entry.owner()) || catalog::is_monitor()? => {
            entry.failure().get().map(timed)
        }
        Some(_) => None,
        None if SharedState::is_full() => lasting(shmem::too_many_subscriptions()),
        None if launcher.lacks_worker() => no_free_worker(),
        None => launcher.scout_failure(server::database()).map(timed),
    })
}

pub fn of_subscription(call: &mut Call) -> Result<Reply> {
    let row = |(report, time): Failure| {
        vec![
            Some(report.sqlstate.to_string()),
            Some(errors::storable(&report.message)),
            report.hint.as_deref().map(errors::storable),
            time.map(|time| time.to_string()),
        ]
    };
    Ok(Reply::Rows(
        find(call.get("id")?)?.into_iter().map(row).collect(),
    ))
}
