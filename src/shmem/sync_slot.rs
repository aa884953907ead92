//! Where a process shows how far the copy of a table has come.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};

use super::pid_slot::PidSlot;
use crate::pg::backend::process::{self, Pid};
use crate::pg::backend::server;

#[derive(Clone, Copy)]
pub struct SyncProgress {
    pub table_id: i64,
    pub rows_copied: u64,
    /// An estimate, for the whole table.
    pub rows_expected: u64,
    /// In microseconds since 2000.
    pub began_at: i64,
    /// All its rows have come.
    pub is_indexing: bool,
}

impl SyncProgress {
    /// Up to now, so that it falls while the copy stands still.
    pub fn rows_per_second(&self) -> u64 {
        (self.rows_copied as f64 * 1e6 / (server::now() - self.began_at).max(1) as f64) as u64
    }
}

#[derive(Default)]
pub struct SyncSlot {
    holder: PidSlot,
    /// 0 between two tables.
    table_id: AtomicI64,
    rows_copied: AtomicU64,
    rows_expected: AtomicU64,
    began_at: AtomicI64,
    is_indexing: AtomicBool,
}

impl SyncSlot {
    pub(super) fn pid(&self) -> Option<Pid> {
        self.holder.pid()
    }

    pub(super) fn claim(&self) -> bool {
        self.holder.claim()
    }

    /// Does nothing unless this process holds the slot.
    pub fn release(&self) {
        if self.pid() == Some(process::own_pid()) {
            self.clear();
            self.holder.release();
        }
    }

    pub fn show(&self, progress: SyncProgress) {
        self.rows_copied.store(progress.rows_copied, SeqCst);
        self.rows_expected.store(progress.rows_expected, SeqCst);
        self.began_at.store(progress.began_at, SeqCst);
        self.is_indexing.store(progress.is_indexing, SeqCst);
        self.table_id.store(progress.table_id, SeqCst);
    }

    pub fn clear(&self) {
        self.table_id.store(0, SeqCst);
    }

    pub fn progress(&self) -> Option<SyncProgress> {
        Some(SyncProgress {
            table_id: Some(self.table_id.load(SeqCst)).filter(|&id| id != 0)?,
            rows_copied: self.rows_copied.load(SeqCst),
            rows_expected: self.rows_expected.load(SeqCst),
            began_at: self.began_at.load(SeqCst),
            is_indexing: self.is_indexing.load(SeqCst),
        })
    }
}
