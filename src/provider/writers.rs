//! The provider's transactions that we may have applied, though its own queries cannot see them.
//!
//! A commit is decoded once it is flushed, but becomes visible only after the synchronous standbys
//! have answered. No view tells every role which transactions are in between. They keep their locks
//! until they are visible, though, so they are among those that hold a write lock on the table.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::Provider;
use crate::error::Result;
use crate::pg::backend::process;

/// Reading `pg_locks` briefly stops the provider's lock manager, so the pause doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Deserialize, PartialEq)]
struct Writer {
    pid: i32,
    virtualtransaction: String,
}

impl Provider {
    /// Leaves out those that are seen not to be committing. `COMMIT PREPARED` runs in a transaction
    /// that has no lock but that on its own id, so those stand in for a prepared writer.
    fn possible_committers(&mut self, table: u32) -> Result<Vec<Writer>> {
        let tree = self.partition_tree(&format!("{table}::oid"));
        self.query(&format!(
            "WITH transactions AS (
                 SELECT pid, virtualtransaction, bool_and(granted) AS runs,
                     bool_and(locktype = 'virtualxid') AS has_no_locks,
                     bool_or(mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
                         AND database = (
                             SELECT oid FROM pg_database WHERE datname = current_database())
                         AND relation = ANY ({tree})) AS writes
                 FROM pg_locks GROUP BY pid, virtualtransaction
             )
             SELECT pid, virtualtransaction
             FROM transactions JOIN pg_stat_activity USING (pid)
             WHERE datname = current_database() AND runs
                 AND (backend_type = 'client backend' AND state LIKE 'idle%') IS NOT TRUE
                 AND (writes OR has_no_locks
                     AND EXISTS (SELECT FROM transactions WHERE writes AND pid IS NULL)
                     AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = pid))"
        ))
    }

    /// Waits until each change of the table that has been sent so far is visible on the provider.
    /// If `limit` passes first, it returns the pid of a process that may still be committing.
    pub fn wait_for_committers(&mut self, table: u32, limit: Duration) -> Result<Option<i32>> {
        let since = Instant::now();
        let mut pause = FIRST_PAUSE;
        let mut awaited = self.possible_committers(table)?;
        while !awaited.is_empty() && since.elapsed() < limit {
            process::wait(pause, None);
            pause = LONGEST_PAUSE.min(pause * 2);
            let present = self.possible_committers(table)?;
            awaited.retain(|writer| present.contains(writer));
        }
        Ok(awaited.first().map(|writer| writer.pid))
    }
}
