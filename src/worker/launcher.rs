//! Keeps a worker running for each subscription that has work, in every database.

use std::time::Duration;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::Assignment;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::backend::process::{self, Child, Launch};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::shmem::{self, Field, SharedState};
use crate::{catalog, settings};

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
        for entry in SharedState::in_use() {
            let key = (entry.database(), entry.id());
            let has_work = entry.get(Field::Changes) != entry.get(Field::IdleAt);
            if !has_work || entry.get(Field::Pid) != 0 || children.contains_key(&key) {
                continue;
            }
            match u64::try_from(entry.get(Field::NextLaunch) as i64 - server::now()) {
                Ok(wait) => sleep = sleep.min(Duration::from_micros(wait + 1)),
                Err(_) => match launch(entry)? {
                    Some(child) => drop(children.insert(key, child)),
                    None => sleep = sleep.min(NO_WORKER_RETRY),
                },
            }
        }
        process::wait(sleep, None);
    }
}

fn launch(entry: SharedState) -> Result<Option<Child>> {
    let (id, database, launches) = (entry.id(), entry.database(), entry.get(Field::Launches));
    if launches > 0 && !transaction(|| Ok(server::databases().contains(&database)))? {
        return Ok(None);
    }
    // The delay is set before the worker runs, so that it holds however the worker ends.
    entry.set(
        Field::NextLaunch,
        (server::now() + settings::retry_delay(launches).as_micros() as i64) as u64,
    );
    let child =
        Assignment(database.into(), id, None).start("pg_inflow worker", "inflow_worker_main");
    entry.set(Field::LacksWorker, child.is_none().into());
    entry.add(Field::Launches, child.is_some().into());
    Ok(child)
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
