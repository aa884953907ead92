//! How far the copy of a table has come. The provider does not say how many rows are to come, and
//! its statistics may be old or missing.

use crate::pg::backend::server;
use crate::provider::publications::PublishedTable;
use crate::shmem::{SyncProgress, SyncSlot};

const PAGE_BYTES: u64 = pgrx::pg_sys::BLCKSZ as u64;
/// What a row takes in a table beside its values: its header and its line pointer.
const ROW_OVERHEAD: u64 = 28;

pub(super) struct Progress<'a> {
    slot: &'a SyncSlot,
    table_id: i64,
    began_at: i64,
    table_bytes: u64,
    /// The statistics' rows for each page, times the present pages, as the planner reckons.
    by_statistics: u64,
    rows: u64,
    bytes: u64,
}

impl<'a> Progress<'a> {
    pub(super) fn begin(
        slot: &'a SyncSlot,
        table_id: i64,
        remote: &PublishedTable,
        table_bytes: u64,
    ) -> Self {
        let density = remote.estimated_rows as f64 / remote.pages.max(1) as f64;
        let by_statistics = (density * (table_bytes / PAGE_BYTES) as f64) as u64;
        let progress = Progress {
            slot,
            table_id,
            began_at: server::now(),
            table_bytes,
            by_statistics,
            rows: 0,
            bytes: 0,
        };
        progress.show(false);
        progress
    }

    #[inline]
    pub(super) fn note_row(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes as u64;
    }

    pub(super) fn show(&self, is_indexing: bool) {
        let by_size = || self.table_bytes / (self.bytes / self.rows.max(1) + ROW_OVERHEAD);
        let is_credible = self.by_statistics > self.rows;
        self.slot.show(SyncProgress {
            table_id: self.table_id,
            rows_copied: self.rows,
            rows_expected: if is_credible {
                self.by_statistics
            } else {
                by_size().max(self.by_statistics)
            },
            began_at: self.began_at,
            is_indexing,
        });
    }
}
