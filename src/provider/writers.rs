//! Waiting for the provider's transactions that are under way.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{Capability, Provider};
use crate::error::Result;
use crate::pg::backend::process;
use crate::quote::{self, literal};

/// Reading `pg_locks` briefly stops the provider's lock manager, so the pause doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Deserialize, PartialEq)]
struct Writer {
    pid: i32,
    virtualtransaction: String,
}

impl Provider {
    /// A commit is decoded once it is flushed, but becomes visible only after the synchronous
    /// standbys have answered. No view tells every role which transactions are in between. They keep
    /// their locks until then, though, so they are among those that hold a write lock on the table.
    ///
    /// This leaves out those that are seen not to be committing. `COMMIT PREPARED` runs in a transaction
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
        let left = self.wait_for(limit, |provider| provider.possible_committers(table))?;
        Ok(left.map(|writer| writer.pid))
    }

    /// Waits for the transactions that got their id before the latest change of one of these
    /// publications did. If `limit` passes first, it names one.
    pub fn wait_for_older_writers(
        &mut self,
        publications: &[String],
        limit: Duration,
    ) -> Result<Option<String>> {
        let names = quote::list(publications, |name| literal(name));
        let by_schema = self.with_or(
            Capability::Filters,
            "UNION ALL SELECT pnpubid, xmin FROM pg_publication_namespace",
            "",
        );
        // A frozen row keeps its xmin, which in time seems to lie in the future.
        let sql = format!(
            "SELECT name FROM (
                 SELECT 'the transaction of process ' || pid, backend_xid, datname FROM pg_stat_activity
                 UNION ALL SELECT format('prepared transaction \"%s\"', gid), transaction, database FROM pg_prepared_xacts
             ) AS writers (name, id, datname)
             WHERE datname = current_database() AND age(id) > (
                 SELECT min(age(version)) FROM (
                     SELECT oid, xmin FROM pg_publication
                     UNION ALL SELECT prpubid, xmin FROM pg_publication_rel {by_schema}
                 ) AS parts (publication, version)
                 WHERE age(version) >= 0 AND publication IN (SELECT oid FROM pg_publication WHERE pubname IN ({names})))"
        );
        self.wait_for(limit, |provider| provider.query(&sql))
    }

    /// Waits until all that `list` gives at first are gone from it. Returns one that is not.
    fn wait_for<T: PartialEq>(
        &mut self,
        limit: Duration,
        list: impl Fn(&mut Self) -> Result<Vec<T>>,
    ) -> Result<Option<T>> {
        let since = Instant::now();
        let mut pause = FIRST_PAUSE;
        let mut awaited = list(self)?;
        while !awaited.is_empty() && since.elapsed() < limit {
            process::wait(pause, None);
            pause = LONGEST_PAUSE.min(pause * 2);
            let present = list(self)?;
            awaited.retain(|writer| present.contains(writer));
        }
        Ok(awaited.into_iter().next())
    }
}
