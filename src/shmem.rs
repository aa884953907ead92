//! What the launcher, the workers and the SQL functions share in memory: an entry for each
//! subscription of the server. All of it may be lost in a crash.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use pgrx::pg_sys::Oid;

use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::hooks::shared_memory;
use crate::pg::backend::process::{self, Pid};
use crate::settings::{self, MOST_COPY_WORKERS};

/// An entry's words. Times are microseconds since 2000, and 0 stands for none.
#[derive(Clone, Copy)]
pub enum Field {
    Id,
    Database,
    Owner,
    /// Counts changes to the subscription's catalog rows.
    Changes,
    /// The value of `Changes` at which a worker found nothing to do. Until that moves on, none is
    /// started.
    IdleAt,
    Pid,
    /// Starts since the last progress.
    Launches,
    NextLaunch,
    LacksWorker,
    Streaming,
    Received,
    Applied,
    ProviderLsn,
    /// One more than the bytes of WAL that the slot holds.
    Retained,
    /// The commit time of the oldest transaction that is known and not applied.
    BehindSince,
    Transactions,
    Inserts,
    Updates,
    Deletes,
    Conflicts,
    Errors,
    /// Count requests to compare the schema with the provider's, and how many have been served.
    SchemaAsked,
    SchemaDone,
    /// Where the words of the copiers begin.
    Copiers,
}

const COPIER_WORDS: usize = 4;
const ENTRY_WORDS: usize = Field::Copiers as usize + MOST_COPY_WORKERS * COPIER_WORDS;
const LAUNCHER_PID: usize = 0;
const ALLOCATION_LOCK: usize = 1;
const HEADER_WORDS: usize = 2;

pub fn words_needed() -> usize {
    HEADER_WORDS + settings::max_subscriptions() * ENTRY_WORDS
}

pub fn require_preload() -> Result<()> {
    if shared_memory().is_empty() {
        let hint = "Add the line shared_preload_libraries = 'pg_inflow' to postgresql.conf, and restart the server.";
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            hint,
            "subscriptions need pg_inflow to be preloaded"
        ));
    }
    Ok(())
}

pub fn become_launcher() {
    shared_memory()[LAUNCHER_PID].store(process::own_pid() as u64, SeqCst);
}

fn wake_launcher() {
    process::wake(shared_memory()[LAUNCHER_PID].load(SeqCst) as Pid);
}

/// Holds `word` for this process until it exits, and then calls `then`. False if another has it.
fn claim_for_life(word: &'static AtomicU64, then: impl FnOnce() + 'static) -> bool {
    let claimed = word
        .compare_exchange(0, process::own_pid() as u64, SeqCst, SeqCst)
        .is_ok();
    if claimed {
        process::at_exit(move || {
            word.store(0, SeqCst);
            then();
        });
    }
    claimed
}

#[derive(Clone, Copy)]
pub struct SharedState(&'static [AtomicU64]);

impl SharedState {
    fn all() -> impl Iterator<Item = SharedState> {
        shared_memory()
            .get(HEADER_WORDS..)
            .unwrap_or_default()
            .chunks_exact(ENTRY_WORDS)
            .map(SharedState)
    }

    pub fn in_use() -> impl Iterator<Item = SharedState> {
        SharedState::all().filter(|entry| entry.id() != 0)
    }

    pub fn find(database: Oid, id: i64) -> Option<SharedState> {
        SharedState::all().find(|entry| entry.id() == id && entry.database() == database)
    }

    /// No worker starts for a new entry until `announce_change`.
    pub fn find_or_add(database: Oid, id: i64, owner: Oid) -> Result<SharedState> {
        require_preload()?;
        // Nothing under this lock can fail or wait.
        let lock = &shared_memory()[ALLOCATION_LOCK];
        while lock.swap(1, SeqCst) == 1 {
            std::thread::yield_now();
        }
        let entry = SharedState::find(database, id).or_else(|| {
            let free = SharedState::all()
                .find(|entry| entry.id() == 0 && entry.pids().next().is_none())?;
            free.0.iter().for_each(|word| word.store(0, SeqCst));
            free.set(Field::Database, database.to_u32().into());
            free.set(Field::Owner, owner.to_u32().into());
            free.set(Field::Id, id as u64);
            Some(free)
        });
        lock.store(0, SeqCst);
        entry.ok_or_else(|| {
            let (hint, limit) = (
                "Raise inflow.max_subscriptions and restart the server.",
                settings::max_subscriptions(),
            );
            failure!(
                ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
                hint,
                "this server has {limit} subscriptions already"
            )
        })
    }

    pub fn remove(self, id: i64) {
        let _ = self.0[Field::Id as usize].compare_exchange(id as u64, 0, SeqCst, SeqCst);
    }

    #[inline]
    pub fn get(self, field: Field) -> u64 {
        self.0[field as usize].load(SeqCst)
    }

    #[inline]
    pub fn set(self, field: Field, value: u64) {
        self.0[field as usize].store(value, SeqCst);
    }

    /// Returns the new value.
    pub fn add(self, field: Field, amount: u64) -> u64 {
        self.0[field as usize].fetch_add(amount, SeqCst) + amount
    }

    pub fn lsn(self, field: Field) -> Lsn {
        self.get(field).into()
    }

    pub fn id(self) -> i64 {
        self.get(Field::Id) as i64
    }

    pub fn database(self) -> Oid {
        (self.get(Field::Database) as u32).into()
    }

    pub fn owner(self) -> Oid {
        (self.get(Field::Owner) as u32).into()
    }

    /// Has the worker read the catalog again, or has one started at once.
    pub fn announce_change(self) {
        self.add(Field::Changes, 1);
        self.set(Field::NextLaunch, 0);
        self.wake_worker();
        wake_launcher();
    }

    pub fn wake_worker(self) {
        process::wake(self.get(Field::Pid) as Pid);
    }

    pub fn become_worker(self) -> bool {
        claim_for_life(&self.0[Field::Pid as usize], move || {
            self.set(Field::Streaming, 0);
            wake_launcher();
        })
    }

    /// Of the worker and the copiers.
    pub fn pids(self) -> impl Iterator<Item = Pid> {
        let pids = self
            .copiers()
            .map(|copier| copier.0[0].load(SeqCst))
            .chain([self.get(Field::Pid)]);
        pids.filter(|&pid| pid != 0).map(|pid| pid as Pid)
    }

    pub fn copiers(self) -> impl Iterator<Item = SyncSlot> {
        self.copier_places()
            .filter(|copier| copier.0[0].load(SeqCst) != 0)
    }

    fn copier_places(self) -> impl Iterator<Item = SyncSlot> {
        self.0[Field::Copiers as usize..]
            .chunks_exact(COPIER_WORDS)
            .map(SyncSlot)
    }

    /// A place to show a copy's progress. It is given up by `SyncSlot::leave`, or at exit.
    pub fn become_copier(self) -> Option<SyncSlot> {
        let pid = process::own_pid() as u64;
        let copier = self
            .copier_places()
            .find(|copier| copier.0[0].compare_exchange(0, pid, SeqCst, SeqCst).is_ok())?;
        process::at_exit(move || {
            copier.leave();
            self.wake_worker();
        });
        Some(copier)
    }
}

/// The pid, then the table's id, the rows copied and the rows expected.
#[derive(Clone, Copy)]
pub struct SyncSlot(&'static [AtomicU64]);

impl SyncSlot {
    pub fn show(self, table_id: i64, copied: u64, expected: u64) {
        self.0[1..]
            .iter()
            .zip([table_id as u64, copied, expected])
            .for_each(|(word, value)| word.store(value, SeqCst));
    }

    pub fn progress(self) -> [u64; 3] {
        [1, 2, 3].map(|word| self.0[word].load(SeqCst))
    }

    pub fn leave(self) {
        if self.0[0].load(SeqCst) == process::own_pid() as u64 {
            self.0.iter().rev().for_each(|word| word.store(0, SeqCst));
        }
    }
}
