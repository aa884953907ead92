//! Keeps a worker running for each subscription that has work, in every database.

use std::time::Duration;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::Assignment;
use super::probe::Probing;
use super::scout::Scouting;
use crate::error::{Result, failure};
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::shmem::{self, Shared, SharedState};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);
pub(super) const NO_WORKER_RETRY: Duration = Duration::from_secs(1);

pub fn register() {
    Launch {
        kind: "pg_inflow launcher",
        function: "inflow_launcher_main",
        argument: "",
    }
    .keep_running();
}

pub fn main(_argument: &str) -> Result<()> {
    process::connect(None, None);
    let launcher = shmem::launcher()?;
    launcher.claim();
    let mut scouting = Scouting::of_all_databases(launcher)?;
    let mut children: FxHashMap<(Oid, i64), Child> = FxHashMap::default();
    let mut probing = Probing::default();
    loop {
        process::reload_settings();
        let mut sleep = scouting.advance()?.unwrap_or(LONGEST_SLEEP);
        for ((database, id), _) in children.extract_if(|_, child| child.has_exited()) {
            if let Some(shared) = SharedState::find(database, id) {
                check_arrival(shared);
            }
        }
        for shared in SharedState::in_use().filter(|shared| shared.needs_worker()) {
            let key = (shared.database(), shared.id());
            if children.contains_key(&key) {
                continue;
            }
            if let Some(wait) = shared.time_until_launch() {
                sleep = sleep.min(wait);
            } else if let Some(child) = launch(shared)? {
                children.insert(key, child);
            } else {
                sleep = sleep.min(NO_WORKER_RETRY);
            }
        }
        process::wait(
            probing.advance().map_or(sleep, |next| next.min(sleep)),
            None,
        );
    }
}

/// A worker that the postmaster could not fork has had no way to say so.
fn check_arrival(shared: Shared) {
    if !shared.has_arrived() {
        let error = failure!(
            ERRCODE_INSUFFICIENT_RESOURCES,
            "The server's log says why. The subscription tries again by itself.",
            "the server could not start a background worker"
        );
        shared.failure().set(&error.into_report());
    }
}

fn launch(shared: Shared) -> Result<Option<Child>> {
    let (database, id) = (shared.database(), shared.id());
    if shared.launches() > 0 && !transaction(|| Ok(server::databases()))?.contains(&database) {
        shared.remove(id);
        return Ok(None);
    }
    let assignment = Assignment::new(shared);
    Ok(shared.launch(|| assignment.start("pg_inflow worker", "inflow_worker_main")))
}
