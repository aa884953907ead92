//! TRUNCATE, which needs no executor.

use super::executor::{self};
use super::relcache;
use crate::error::{Error, Result};
use crate::pg::user::Impersonation;
use crate::pg::{compat, memory, sys, transaction};
use pgrx::pg_sys::{self, Oid};
use std::ffi::c_int;
use std::ptr::null_mut;

/// Truncates `tables` and their partitions together, and nothing else.
pub fn truncate(tables: &[Oid], restart_identity: bool, as_table_owner: bool) -> Result<()> {
    const LOCK: c_int = pg_sys::AccessExclusiveLock as c_int;
    const NO_LOCK: c_int = pg_sys::NoLock as c_int;
    transaction::require_writable("truncate a table")?;
    // SAFETY: there is a transaction that may write. Each table is open and locked while it is
    // used, and is closed on every path that returns.
    memory::scratch(|| unsafe {
        let mut opened = Vec::<pg_sys::Relation>::new();
        let outcome = tables.iter().try_for_each(|&oid| {
            // Privileges are checked under a weak lock first, so that nobody can lock a table that
            // they may not truncate. It must go again: two who held it would wait for each other's.
            let mut partitioned = false;
            for lock in [pg_sys::AccessShareLock as c_int, LOCK] {
                let table = pg_sys::try_relation_open(oid, lock);
                if table.is_null() {
                    return Err(Error::UndefinedTable {
                        table: oid.to_u32().to_string(),
                    });
                }
                partitioned = relcache::is_partitioned(table);
                let allowed = relcache::check_writable(table).and_then(|()| {
                    let _user = if as_table_owner {
                        Impersonation::table_owner((*(*table).rd_rel).relowner)?
                    } else {
                        None
                    };
                    executor::check_access(table, pg_sys::ACL_TRUNCATE)
                });
                let keeps_lock = lock == LOCK;
                pg_sys::relation_close(table, if keeps_lock { NO_LOCK } else { lock });
                allowed?;
            }
            let members = if partitioned {
                memory::oids(sys::find_all_inheritors(oid, LOCK, null_mut()))
            } else {
                vec![oid]
            };
            members.into_iter().try_for_each(|member| {
                if opened.iter().all(|&table| (*table).rd_id != member) {
                    opened.push(pg_sys::relation_open(member, LOCK));
                }
                let table = opened[opened.len() - 1];
                pg_sys::CheckTableNotInUse(table, c"TRUNCATE".as_ptr());
                relcache::check_writable(table)
            })
        });
        let outcome = outcome.and_then(|()| {
            let oids = |wanted: &dyn Fn(pg_sys::Relation) -> bool| {
                memory::oid_list(
                    opened
                        .iter()
                        .filter(|&&table| wanted(table))
                        .map(|&table| (*table).rd_id),
                )
            };
            let decoded = pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as c_int;
            let logged = oids(&|table| {
                decoded
                    && (*(*table).rd_rel).relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT
            });
            let all = oids(&|_| true);
            let needs_one_owner = as_table_owner && !server_switches_users(&opened);
            let _user = if needs_one_owner {
                owner_for_triggers(&opened)?
            } else {
                None
            };
            if !opened.is_empty() {
                let list = memory::pointer_list(opened.iter().copied());
                transaction::with_snapshot(|| {
                    compat::truncate(
                        list,
                        all,
                        logged,
                        restart_identity,
                        as_table_owner && !needs_one_owner,
                    )
                });
                pg_sys::CommandCounterIncrement();
            }
            Ok(())
        });
        opened
            .into_iter()
            .for_each(|table| pg_sys::relation_close(table, pg_sys::NoLock as c_int));
        outcome
    })
}

/// The `tgtype` of each that would fire.
unsafe fn truncate_triggers(table: pg_sys::Relation) -> Vec<u32> {
    // SAFETY: the caller has the table open.
    let triggers = unsafe { relcache::firing_triggers(table) };
    let types = triggers.map(|trigger| u32::from(trigger.tgtype as u16));
    types
        .filter(|it| it & pg_sys::TRIGGER_TYPE_TRUNCATE != 0)
        .collect()
}

/// Whether the server can run each TRUNCATE trigger of these tables as its table's owner.
unsafe fn server_switches_users(tables: &[pg_sys::Relation]) -> bool {
    // SAFETY: the caller has the tables open.
    let mut types = tables
        .iter()
        .flat_map(|&table| unsafe { truncate_triggers(table) });
    types.all(|it| compat::runs_truncate_trigger_as_owner(it & pg_sys::TRIGGER_TYPE_BEFORE != 0))
}

/// Where the server does not switch, all TRUNCATE triggers run as one user. That can be their
/// tables' owner only if they share one.
unsafe fn owner_for_triggers(tables: &[pg_sys::Relation]) -> Result<Option<Impersonation>> {
    // SAFETY: the caller has the tables open.
    unsafe {
        let mut triggered = tables
            .iter()
            .filter(|&&table| !truncate_triggers(table).is_empty());
        let Some(&first) = triggered.next() else {
            return Ok(None);
        };
        let owner = (*(*first).rd_rel).relowner;
        if let Some(&other) = triggered.find(|&&table| (*(*table).rd_rel).relowner != owner) {
            let (first, other) = (relcache::name_of(first), relcache::name_of(other));
            let message = format!(
                "tables \"{first}\" and \"{other}\" have TRUNCATE triggers and different owners"
            );
            let report =
                crate::Report::new(pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED, message);
            return Err(report
                .hint("Before PostgreSQL 18, tables that are truncated together need one owner.")
                .into());
        }
        Impersonation::table_owner(owner)
    }
}
