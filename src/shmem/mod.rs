//! What the launcher, the workers and the SQL functions share in memory: an entry for each
//! subscription of the server. A crash loses all of it, so nothing here is needed to resume.

mod failure;
mod launcher;
mod pid_slot;
mod provider_view;
mod statistics;
mod sync_slot;
mod table_counts;

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

pub use failure::FailureSlot;
pub use launcher::LauncherState;
use pgrx::pg_sys::Oid;
pub use statistics::{Counter, Statistics, TextCause};
pub use sync_slot::{SyncProgress, SyncSlot};
pub use table_counts::{RowCounts, TableCounter, TableCounts};

use self::pid_slot::PidSlot;
use crate::error::{Error, Result, failure};
use crate::pg::backend::process::{self, Pid};
use crate::pg::backend::server;
use crate::pg::backend::shared_memory::{Segment, SharedMemory};
use crate::settings::{self, MOST_APPLY_WORKERS, MOST_COPY_WORKERS};

static MEMORY: SharedMemory<LauncherState, SharedState> = SharedMemory::new(c"pg_inflow");

pub fn segment() -> &'static dyn Segment {
    &MEMORY
}

pub fn launcher() -> Result<&'static LauncherState> {
    MEMORY.header().ok_or_else(|| {
        failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Add the line shared_preload_libraries = 'pg_inflow' to postgresql.conf, and restart \
             the server.",
            "subscriptions need pg_inflow to be preloaded"
        )
    })
}

pub fn require_preload() -> Result<()> {
    launcher().map(drop)
}

pub fn too_many_subscriptions() -> Error {
    failure!(
        ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
        "Raise inflow.max_subscriptions and restart the server.",
        "this server has {} subscriptions already",
        settings::max_subscriptions()
    )
}

fn wake_launcher() {
    if let Some(launcher) = MEMORY.header() {
        launcher.wake();
    }
}

/// A subscription's entry. Shared memory stays mapped for as long as a process lives.
pub type Shared = &'static SharedState;

#[derive(Default)]
pub struct SharedState {
    /// The subscription's id, or 0 while the entry is free.
    id: AtomicI64,
    database: AtomicU32,
    owner: AtomicU32,
    /// Goes up with each change to the subscription's catalog rows.
    generation: AtomicU64,
    /// The generation in which a worker found nothing to do. None is started until the next one.
    idle_generation: AtomicU64,
    worker: PidSlot,
    /// How often a worker was started since one last made progress.
    launches: AtomicU64,
    /// The earliest time for the next start, in microseconds since 2000.
    next_launch: AtomicI64,
    lacks_worker: AtomicBool,
    /// Whether the worker that was started last has come as far as to run our code.
    has_arrived: AtomicBool,
    /// It stands until one of the subscription's processes has connected and read the catalog.
    failure: FailureSlot,
    /// Those who wait for the subscription take a ticket, and the worker serves it once it has read
    /// the catalog and, with `follow_schema`, compared the schemas.
    tickets_taken: AtomicU64,
    tickets_served: AtomicU64,
    statistics: Statistics,
    sync_slots: [SyncSlot; MOST_COPY_WORKERS],
    parallel_workers: [PidSlot; MOST_APPLY_WORKERS - 1],
    table_counts: TableCounts,
}

impl SharedState {
    pub fn in_use() -> impl Iterator<Item = Shared> {
        MEMORY.entries().iter().filter(|entry| entry.id() != 0)
    }

    pub fn find(database: Oid, id: i64) -> Option<Shared> {
        Self::in_use().find(|entry| entry.id() == id && entry.database() == database)
    }

    /// No worker starts for a new entry until `announce_change`.
    pub fn find_or_add(database: Oid, id: i64, owner: Oid) -> Result<Shared> {
        require_preload()?;
        let add = || {
            let is_free = |entry: &Shared| entry.id() == 0 && entry.pids().next().is_none();
            let entry = MEMORY.entries().iter().find(is_free)?;
            entry.assign(database, id, owner);
            Some(entry)
        };
        MEMORY
            .exclusively(|| Self::find(database, id).or_else(add))
            .ok_or_else(too_many_subscriptions)
    }

    pub fn is_full() -> bool {
        Self::in_use().count() == MEMORY.entries().len()
    }

    fn assign(&self, database: Oid, id: i64, owner: Oid) {
        self.idle_generation.store(self.generation(), SeqCst);
        self.tickets_served
            .store(self.tickets_taken.load(SeqCst), SeqCst);
        self.lacks_worker.store(false, SeqCst);
        self.failure.clear();
        self.reset_backoff();
        self.statistics.reset();
        self.database.store(database.to_u32(), SeqCst);
        self.set_owner(owner);
        // Others look for an entry by its id and take no lock, so the id is written last.
        self.id.store(id, SeqCst);
    }

    /// Frees the entry, unless it has passed to another subscription meanwhile.
    pub fn remove(&self, id: i64) {
        let _ = self.id.compare_exchange(id, 0, SeqCst, SeqCst);
    }

    pub fn id(&self) -> i64 {
        self.id.load(SeqCst)
    }

    pub fn database(&self) -> Oid {
        self.database.load(SeqCst).into()
    }

    pub fn owner(&self) -> Oid {
        self.owner.load(SeqCst).into()
    }

    pub fn set_owner(&self, owner: Oid) {
        self.owner.store(owner.to_u32(), SeqCst);
    }

    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    pub fn table_counts(&self) -> &TableCounts {
        &self.table_counts
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    /// Has the worker read the catalog again, or has one started at once.
    pub fn announce_change(&self) {
        self.generation.fetch_add(1, SeqCst);
        self.launch_at_once();
        self.worker.wake();
        wake_launcher();
    }

    pub fn set_idle_in(&self, generation: u64) {
        self.idle_generation.store(generation, SeqCst);
    }

    /// Whether the subscription may have work, and has no worker.
    pub fn needs_worker(&self) -> bool {
        self.generation() != self.idle_generation.load(SeqCst) && self.worker.pid().is_none()
    }

    pub fn launches(&self) -> u64 {
        self.launches.load(SeqCst)
    }

    pub fn reset_backoff(&self) {
        self.launches.store(0, SeqCst);
    }

    pub fn launch_at_once(&self) {
        self.next_launch.store(0, SeqCst);
    }

    /// `None` once the next start is due.
    pub fn time_until_launch(&self) -> Option<Duration> {
        let micros = u64::try_from(self.next_launch.load(SeqCst) - server::now()).ok()?;
        Some(Duration::from_micros(micros + 1))
    }

    /// Calls `start`, which gives `None` if the server has no background worker to spare.
    pub fn launch<T>(&self, start: impl FnOnce() -> Option<T>) -> Option<T> {
        // The delay is set before the worker runs, so that it holds however the worker ends.
        let delay = settings::retry_delay(self.launches()).as_micros() as i64;
        self.next_launch.store(server::now() + delay, SeqCst);
        self.has_arrived.store(false, SeqCst);
        let started = start();
        self.lacks_worker.store(started.is_none(), SeqCst);
        self.launches.fetch_add(started.is_some().into(), SeqCst);
        started
    }

    pub fn lacks_worker(&self) -> bool {
        self.lacks_worker.load(SeqCst)
    }

    pub fn note_arrival(&self) {
        self.has_arrived.store(true, SeqCst);
    }

    pub fn has_arrived(&self) -> bool {
        self.has_arrived.load(SeqCst)
    }

    pub fn failure(&self) -> &FailureSlot {
        &self.failure
    }

    pub fn take_ticket(&self) -> u64 {
        let ticket = self.tickets_taken.fetch_add(1, SeqCst) + 1;
        self.worker.wake();
        ticket
    }

    pub fn has_served(&self, ticket: u64) -> bool {
        self.tickets_served.load(SeqCst) >= ticket
    }

    /// The latest ticket, unless it has been served.
    pub fn waiting_ticket(&self) -> Option<u64> {
        Some(self.tickets_taken.load(SeqCst)).filter(|&ticket| !self.has_served(ticket))
    }

    pub fn serve(&self, ticket: u64) {
        self.tickets_served.store(ticket, SeqCst);
    }

    pub fn worker_pid(&self) -> Option<Pid> {
        self.worker.pid()
    }

    /// Makes this process the subscription's apply worker until it exits. False if another is.
    pub fn become_worker(&'static self) -> bool {
        let claimed = self.worker.claim();
        if claimed {
            process::at_exit(|| {
                self.statistics.set_streaming(false);
                self.statistics.set_missing_workers(0);
                self.worker.release();
                wake_launcher();
            });
        }
        claimed
    }

    /// Makes this process one of its parallel apply workers until it exits. False if it has all that it can.
    pub fn become_parallel_worker(&'static self) -> bool {
        let Some(slot) = self.parallel_workers.iter().find(|slot| slot.claim()) else {
            return false;
        };
        process::at_exit(|| {
            slot.release();
            self.worker.wake();
        });
        true
    }

    pub fn parallel_pids(&self) -> impl Iterator<Item = Pid> {
        self.parallel_workers.iter().filter_map(PidSlot::pid)
    }

    /// Of all its processes.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        let syncing = self.sync_slots.iter().filter_map(SyncSlot::pid);
        syncing.chain(self.parallel_pids()).chain(self.worker.pid())
    }

    /// The slots of the processes that are copying tables.
    pub fn sync_slots(&self) -> impl Iterator<Item = &SyncSlot> {
        self.sync_slots.iter().filter(|slot| slot.pid().is_some())
    }

    /// Takes a slot in which to show a copy's progress, until `SyncSlot::release` or the exit.
    pub fn claim_sync_slot(&'static self) -> Option<&'static SyncSlot> {
        let slot = self.sync_slots.iter().find(|slot| slot.claim())?;
        process::at_exit(|| {
            slot.release();
            self.worker.wake();
        });
        Some(slot)
    }
}
