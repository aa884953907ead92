//! Making a database read-only, and writable again.
//!
//! A session reads the database's settings once, as it starts. So those that began earlier must end.

use std::time::{Duration, Instant};

use super::Side;
use crate::error::{Result, failure};
use crate::pg::backend::process;
use crate::quote;

const SETTING: &str = "default_transaction_read_only";

/// Until the cut-over, only `operator` may write to the new database. Both names are SQL.
pub fn reserve(database: &str, operator: &str) -> [String; 2] {
    [
        format!("ALTER DATABASE {database} SET {SETTING} = on"),
        format!("ALTER ROLE {operator} IN DATABASE {database} SET {SETTING} = off"),
    ]
}

pub fn open_up(database: &str, operator: &str) -> [String; 2] {
    [
        format!("ALTER DATABASE {database} RESET {SETTING}"),
        format!("ALTER ROLE {operator} IN DATABASE {database} RESET {SETTING}"),
    ]
}

impl Side {
    /// Returns how many sessions it has ended. `spared` is a condition on `pg_stat_activity`.
    pub(super) fn freeze(&mut self, spared: &str, deadline: Instant) -> Result<usize> {
        let database = self.database()?;
        self.session
            .run(&format!("ALTER DATABASE {database} SET {SETTING} = on"))?;
        let pids = self.end_earlier_sessions(spared, deadline)?;
        let list = quote::list(&pids, i32::to_string);
        self.until_none(
            &format!("SELECT pid FROM pg_stat_activity WHERE pid = ANY ('{{{list}}}')"),
            deadline,
        )?;
        let sql = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()";
        match self.session.query::<String>(sql)?.first() {
            Some(gid) => Err(failure!(
                ERRCODE_OBJECT_IN_USE,
                "Its changes would stay behind. Run COMMIT PREPARED or ROLLBACK PREPARED for it first.",
                "transaction \"{gid}\" is prepared in database {database}"
            )),
            None => Ok(pids.len()),
        }
    }

    fn is_frozen(&mut self) -> Result<bool> {
        self.session.value(&format!(
            "SELECT EXISTS (SELECT FROM pg_db_role_setting JOIN pg_database AS d ON d.oid = setdatabase,
                     unnest(setconfig) AS setting
                 WHERE datname = current_database() AND setrole = 0
                     AND CASE split_part(setting, '=', 1) WHEN '{SETTING}' THEN split_part(setting, '=', 2)::bool END)"
        ))
    }

    /// Makes sure, for as long as this session lasts, that no other migration has frozen the database
    /// or is about to. Otherwise two successors would take writes, or our undoing would thaw its work.
    pub(super) fn claim(&mut self) -> Result<()> {
        let database = self.database()?;
        if !self
            .session
            .value::<bool>("SELECT pg_try_advisory_lock(hashtext('inflow.cut_over'), 0)")?
        {
            return Err(failure!(
                ERRCODE_OBJECT_IN_USE,
                "Wait for that call to end.",
                "another migration is cutting over from database {database}"
            ));
        }
        if self.is_frozen()? {
            return Err(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!(
                    "Another migration may have taken it over. If none has, run this there: \
                     SET {SETTING} = off; ALTER DATABASE {database} RESET {SETTING}"
                ),
                "cannot cut over from database {database}, which is read-only already"
            ));
        }
        Ok(())
    }

    /// Does nothing to a database that is writable.
    pub(super) fn thaw(&mut self, spared: &str, deadline: Instant) -> Result<()> {
        if self.is_frozen()? {
            let database = self.database()?;
            self.session
                .run(&format!("ALTER DATABASE {database} RESET {SETTING}"))?;
            self.end_earlier_sessions(spared, deadline)?;
        }
        Ok(())
    }

    pub(super) fn end_earlier_sessions(
        &mut self,
        spared: &str,
        deadline: Instant,
    ) -> Result<Vec<i32>> {
        let now: String = self.session.value("SELECT clock_timestamp()::text")?;
        // One that is starting may have read the settings, and not be listed yet. It holds this lock until it is.
        let starting = "SELECT pid FROM pg_locks WHERE classid = 'pg_database'::regclass AND mode = 'RowExclusiveLock'
            AND objid = (SELECT oid FROM pg_database WHERE datname = current_database())";
        let pids = quote::list(self.session.query::<i32>(starting)?, |pid| pid.to_string());
        self.until_none(
            &format!("{starting} AND pid = ANY ('{{{pids}}}')"),
            deadline,
        )?;
        // A role with few rights sees no more of another's session than its user and its database.
        self.session.query(&format!(
            "SELECT pid FROM (
                 SELECT pid FROM pg_stat_activity
                 WHERE datname = current_database() AND usesysid IS NOT NULL AND NOT ({spared})
                     AND coalesce(backend_type = 'client backend' AND backend_start <= {}, true)
                     AND pid NOT IN (SELECT pid FROM pg_stat_replication)
                 OFFSET 0
             ) AS earlier WHERE pg_terminate_backend(pid)",
            quote::literal(&now)
        ))
    }

    fn until_none(&mut self, pids: &str, deadline: Instant) -> Result<()> {
        while let Some(pid) = self.session.query::<i32>(pids)?.first() {
            if Instant::now() > deadline {
                return Err(failure!(
                    ERRCODE_QUERY_CANCELED,
                    "See pg_stat_activity there, or pass a longer timeout.",
                    "timed out waiting for process {pid} of {}",
                    self.session.connection().peer
                ));
            }
            process::wait(Duration::from_millis(2), None);
        }
        Ok(())
    }
}
