//! Subscriptions are in each database's own tables, which only a process of that database can read.
//! So after a start, a scout visits each one. From then on, SQL functions say what changes.

use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use super::{pin_settings, supervise};
use crate::catalog::subscription::Subscription;
use crate::catalog::{self, owners};
use crate::error::Result;
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::settings;
use crate::shmem::{self, LauncherState, SharedState};

/// Scouts go one at a time, so a lock in one database must not keep the others waiting for long.
const LOCK_TIMEOUT: &str = "1s";

struct Visit {
    database: Oid,
    failures: u64,
    due: Instant,
}

/// The launcher's list of the databases in which no scout has succeeded yet.
pub(super) struct Scouting {
    launcher: &'static LauncherState,
    waiting: Vec<Visit>,
    under_way: Option<(Visit, Child)>,
}

impl Scouting {
    pub(super) fn of_all_databases(launcher: &'static LauncherState) -> Result<Self> {
        let visit = |database| Visit {
            database,
            failures: 0,
            due: Instant::now(),
        };
        let databases = transaction(|| Ok(server::databases()))?;
        Ok(Scouting {
            launcher,
            waiting: databases.into_iter().map(visit).collect(),
            under_way: None,
        })
    }

    /// Sends the next scout if one is due. Returns when to call again, unless a scout exits first.
    pub(super) fn advance(&mut self) -> Result<Option<Duration>> {
        if let Some((visit, _)) = self.under_way.take_if(|(_, scout)| scout.has_exited())
            && !self.launcher.has_scouted(visit.database)
            && transaction(|| Ok(server::databases()))?.contains(&visit.database)
        {
            self.try_later(visit);
        }
        if self.under_way.is_some() {
            return Ok(None);
        }
        // Of those that are due, the newest database goes first. The oldest are the templates.
        let is_due = |visit: &Visit| visit.due <= Instant::now();
        if let Some(next) = self.waiting.iter().rposition(is_due) {
            let launch = Launch {
                kind: "pg_inflow scout",
                function: "inflow_scout_main",
                argument: &self.waiting[next].database.to_u32().to_string(),
            };
            let Some(scout) = self.launcher.launch_scout(|| launch.start()) else {
                return Ok(Some(super::launcher::NO_WORKER_RETRY));
            };
            self.under_way = Some((self.waiting.remove(next), scout));
            return Ok(None);
        }
        let next = self.waiting.iter().map(|visit| visit.due).min();
        Ok(next.map(|due| due.saturating_duration_since(Instant::now())))
    }

    /// It goes to the back of the line, so that it keeps no other database waiting.
    fn try_later(&mut self, mut visit: Visit) {
        visit.due = Instant::now() + settings::retry_delay(visit.failures);
        visit.failures += 1;
        self.waiting.insert(0, visit);
    }
}

pub fn main(argument: &str) -> Result<()> {
    let database: u32 = argument.parse().expect("the launcher wrote it");
    let (database, launcher) = (Oid::from(database), shmem::launcher()?);
    let visit = || {
        // Nothing would tell the launcher when a closed database is opened.
        process::connect_even_if_closed(database);
        pin_settings()?;
        process::pin_setting(c"lock_timeout", LOCK_TIMEOUT)?;
        if transaction(|| Ok(catalog::owner()))?.is_some() {
            register_subscriptions()?;
        }
        launcher.note_scouted(database);
        Ok(())
    };
    supervise(visit, move |report| {
        launcher.note_scout_failure(database, report)
    })
}

fn register_subscriptions() -> Result<()> {
    let found = transaction(|| {
        let found = Subscription::summaries()?;
        if catalog::require_matching_version().is_ok() {
            for subscription in &found {
                owners::record_if_missing(subscription.id(), subscription.owner())?;
            }
        }
        Ok(found)
    })?;
    for subscription in found.iter().filter(|found| found.is_at_home()) {
        let (database, id) = (server::database(), subscription.id());
        if SharedState::find(database, id).is_none() {
            SharedState::find_or_add(database, id, subscription.owner())?.announce_change();
        }
    }
    Ok(())
}
