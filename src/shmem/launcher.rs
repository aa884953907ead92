//! What the launcher shares with its scouts, and with those who ask why a subscription has no
//! worker.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::SeqCst};

use pgrx::pg_sys::Oid;

use super::failure::FailureSlot;
use super::pid_slot::PidSlot;
use crate::error::Report;
use crate::pg::backend::{process, server};

/// In microseconds. The launcher starts with the server, and a second after it has exited.
const LONGEST_ABSENCE: i64 = 3_000_000;

pub struct LauncherState {
    pid: PidSlot,
    /// When the server started or a launcher last exited, in microseconds since 2000.
    absent_since: AtomicI64,
    lacks_scout: AtomicBool,
    /// The database in which a scout has last done all its work.
    scouted: AtomicU32,
    /// The database in which a scout has last failed.
    failed_in: AtomicU32,
    failure: FailureSlot,
}

impl Default for LauncherState {
    fn default() -> Self {
        LauncherState {
            pid: PidSlot::default(),
            absent_since: server::now().into(),
            lacks_scout: AtomicBool::default(),
            scouted: AtomicU32::default(),
            failed_in: AtomicU32::default(),
            failure: FailureSlot::default(),
        }
    }
}

impl LauncherState {
    /// Makes this process the launcher until it exits.
    pub fn claim(&'static self) {
        if self.pid.claim() {
            process::at_exit(|| {
                self.absent_since.store(server::now(), SeqCst);
                self.pid.release();
            });
        }
    }

    pub(super) fn wake(&self) {
        self.pid.wake();
    }

    /// Whether a background worker is wanted to find subscriptions, and none can be had.
    pub fn lacks_worker(&self) -> bool {
        let absence = server::now() - self.absent_since.load(SeqCst);
        self.lacks_scout.load(SeqCst) || self.pid.pid().is_none() && absence > LONGEST_ABSENCE
    }

    /// Calls `start`, which gives `None` if the server has no background worker to spare.
    pub fn launch_scout<T>(&self, start: impl FnOnce() -> Option<T>) -> Option<T> {
        self.scouted.store(0, SeqCst);
        let started = start();
        self.lacks_scout.store(started.is_none(), SeqCst);
        started
    }

    pub fn note_scouted(&self, database: Oid) {
        self.scouted.store(database.to_u32(), SeqCst);
        let _ = self
            .failed_in
            .compare_exchange(database.to_u32(), 0, SeqCst, SeqCst);
    }

    pub fn has_scouted(&self, database: Oid) -> bool {
        self.scouted.load(SeqCst) == database.to_u32()
    }

    pub fn note_scout_failure(&self, database: Oid, report: &Report) {
        self.failure.set(report);
        self.failed_in.store(database.to_u32(), SeqCst);
    }

    pub fn scout_failure(&self, database: Oid) -> Option<(Report, i64)> {
        let failure = self.failure.get();
        failure.filter(|_| self.failed_in.load(SeqCst) == database.to_u32())
    }
}
