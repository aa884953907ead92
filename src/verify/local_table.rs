//! Reading and locking a local table without standing in the worker's way.
//!
//! The hazard is a deadlock that the server cannot see. A transaction that the worker has prepared
//! keeps its locks until the worker commits it. If we queue behind that transaction, and the worker
//! behind us, nobody moves. So we wait briefly, let go of everything, and try again.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::{ERRCODE_LOCK_NOT_AVAILABLE, ERRCODE_T_R_DEADLOCK_DETECTED};
use pgrx::pg_sys::Oid;
use serde::de::DeserializeOwned;

use super::limit_setting;
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::{Result, failure};
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::{process, server};
use crate::pg::transaction;
use crate::pg::user::{Impersonation, LocalSettings};

/// About as long as one of the worker's groups takes.
const FIRST_TRY: Duration = Duration::from_millis(100);
/// Autovacuum gives way only to one who has waited for `deadlock_timeout`, by default a second.
const LONGEST_TRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) struct LocalTable {
    oid: Oid,
    partitioned: bool,
    /// Planning a query can run the table's expressions, so it runs as the role that writes to it.
    role: Oid,
}

impl LocalTable {
    pub(super) fn new(subscription: &Subscription, oid: Oid) -> Result<Self> {
        let sql = "SELECT json_build_array(relowner::int8, relkind = 'p')
                   FROM pg_class WHERE oid = $1";
        let missing = || crate::Error::UndefinedTable {
            table: oid.to_u32().to_string(),
        };
        let (owner, partitioned): (u32, bool) =
            catalog::first(sql, &[&oid])?.ok_or_else(missing)?;
        let role = if subscription.options.run_as_owner {
            subscription.owner()
        } else {
            owner.into()
        };
        Ok(LocalTable {
            oid,
            partitioned,
            role,
        })
    }

    /// Locks the table, and returns what names it without its children by inheritance.
    fn lock(&self, mode: &str) -> Result<String> {
        let only = if self.partitioned { "" } else { "ONLY " };
        loop {
            let name = catalog::table_name(self.oid)?;
            let _role = Impersonation::restricted(self.role);
            catalog::run_as_user(&format!("LOCK TABLE {only}{name} IN {mode} MODE"))?;
            // The name may have passed to another table while we waited.
            if catalog::table_name(self.oid)? == name {
                return Ok(format!("{only}{name}"));
            }
        }
    }

    /// `sql` is given what follows FROM. The rollback lets go of the table, which the worker may
    /// have to truncate or alter while we wait for it.
    pub(super) fn query<T: DeserializeOwned>(
        &self,
        condition: &str,
        sql: impl FnOnce(&str) -> String,
    ) -> Result<Vec<T>> {
        transaction::dry_run(|| {
            let sql = sql(&format!("{} WHERE {condition}", self.lock("ACCESS SHARE")?));
            let _role = Impersonation::restricted(self.role);
            catalog::with_safe_names(|| spi::query(&sql, &[], Plan::Once))
        })
    }
}

/// Keeps every writer out of all these tables, until the transaction ends.
pub(super) fn lock_against_writes(tables: &[LocalTable], timeout: Duration) -> Result<()> {
    let since = Instant::now();
    let left = || timeout.saturating_sub(since.elapsed());
    let mut patience = FIRST_TRY;
    loop {
        let mut awaited = tables[0].oid;
        let outcome = transaction::subtransaction(|| {
            let settings = LocalSettings::begin();
            for table in tables {
                awaited = table.oid;
                settings.set(c"lock_timeout", &limit_setting(patience.min(left())));
                table.lock("SHARE ROW EXCLUSIVE")?;
            }
            Ok(())
        });
        match outcome {
            Err(error)
                if error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE
                    || error.sqlstate() == ERRCODE_T_R_DEADLOCK_DETECTED => {}
            other => return other,
        }
        if left().is_zero() {
            return Err(failure!(
                ERRCODE_QUERY_CANCELED,
                "A transaction that has written to it is open or prepared. See pg_locks and \
                 pg_prepared_xacts.",
                "timed out waiting to lock table {} for a repair",
                catalog::table_name(awaited)?
            ));
        }
        process::wait(patience.min(left()), None);
        patience = LONGEST_TRY.min(patience * 2);
    }
}

/// Waits until those who follow this database have all that it has committed. A local write that the
/// other server has yet to get would look like a difference, and be undone here.
pub(super) fn await_subscribers(timeout: Duration) -> Result<()> {
    let (began, position) = (Instant::now(), server::flushed_wal());
    let sql = "SELECT slot_name FROM pg_replication_slots
               WHERE database = current_database() AND plugin = 'pgoutput' AND confirmed_flush_lsn < $1::pg_lsn";
    while let Some(slot) = catalog::first::<String>(sql, &[&position.to_string()])? {
        if began.elapsed() > timeout {
            return Err(failure!(
                ERRCODE_QUERY_CANCELED,
                "Nothing has been repaired. Get the other server's subscription going first.",
                "timed out waiting for the subscriber on slot \"{slot}\" to get this server's own writes"
            ));
        }
        process::wait(Duration::from_millis(50), None);
    }
    Ok(())
}
