//! Keeps a worker running for each subscription that has work, in every database.

use std::time::Duration;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::Assignment;
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::shmem::{self, Shared, SharedState};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const NO_WORKER_RETRY: Duration = Duration::from_secs(1);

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
    shmem::become_launcher();
    let mut unscanned = transaction(|| Ok(server::databases()))?;
    let mut scout: Option<Child> = None;
    let mut children: FxHashMap<(Oid, i64), Child> = FxHashMap::default();
    loop {
        process::reload_settings();
        let mut sleep = LONGEST_SLEEP;
        scout = scout.filter(|scout| !scout.has_exited());
        if let (None, Some(database)) = (&scout, unscanned.last()) {
            let argument = &database.to_u32().to_string();
            scout = Launch {
                kind: "pg_inflow scout",
                function: "inflow_scout_main",
                argument,
            }
            .start();
            unscanned.pop_if(|_| scout.is_some());
            sleep = NO_WORKER_RETRY;
        }
        children.retain(|_, child| !child.has_exited());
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
        process::wait(sleep, None);
    }
}

fn launch(shared: Shared) -> Result<Option<Child>> {
    let accepts_connections = || Ok(server::databases().contains(&shared.database()));
    if shared.launches() > 0 && !transaction(accepts_connections)? {
        return Ok(None);
    }
    let assignment = Assignment::new(shared, None);
    Ok(shared.launch(|| assignment.start("pg_inflow worker", "inflow_worker_main")))
}

/// Subscriptions are in each database's own tables, which only a process of that database can read.
/// So after a start, a scout visits each one. From then on, SQL functions say what changes.
pub fn scout(database: &str) -> Result<()> {
    process::connect(
        Some(
            database
                .parse::<u32>()
                .expect("the launcher wrote it")
                .into(),
        ),
        None,
    );
    transaction(|| {
        for (id, owner) in if catalog::owner().is_some() {
            Subscription::at_home()?
        } else {
            Vec::new()
        } {
            SharedState::find_or_add(server::database(), id, owner.into())?.announce_change();
        }
        Ok(())
    })
}
