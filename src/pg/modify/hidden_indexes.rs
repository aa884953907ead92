//! Keeps this session from reading through indexes that a load has left out, and that lack its rows.
//!
//! Other sessions cannot see those rows before the commit, by which time the indexes are complete.

use std::cell::{OnceCell, RefCell};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

use super::relcache;
use crate::error::{Result, failure};

thread_local! {
    /// A table is here once for each writer that loads it.
    static TABLES: RefCell<Vec<Oid>> = RefCell::default();
    static EARLIER_HOOK: OnceCell<pg_sys::get_relation_info_hook_type> = const { OnceCell::new() };
}

/// While it lasts, the planner knows of no index on its tables.
pub struct HiddenIndexes(Vec<Oid>);

impl HiddenIndexes {
    /// # Safety
    /// The tables must be locked.
    pub unsafe fn of(tables: Vec<Oid>) -> Self {
        // SAFETY: the hook is a static function, and the server never unloads a library.
        let install =
            || unsafe { (&raw mut pg_sys::get_relation_info_hook).replace(Some(on_planning)) };
        EARLIER_HOOK.with(|hook| _ = hook.get_or_init(install));
        TABLES.with_borrow_mut(|all| all.extend(&tables));
        let hidden = HiddenIndexes(tables);
        // SAFETY: by the caller's promise.
        unsafe { hidden.discard_plans() };
        hidden
    }

    /// Has cached plans made again. A rollback does that by itself, as it repeats the invalidation.
    ///
    /// # Safety
    /// The tables must still be locked.
    pub unsafe fn discard_plans(&self) {
        // SAFETY: by the caller's promise, the tables exist and there is a transaction.
        unsafe {
            for &table in &self.0 {
                pg_sys::CacheInvalidateRelcacheByRelid(table);
            }
            // The server reads its own invalidations only after a command that has written.
            pg_sys::GetCurrentCommandId(true);
            pg_sys::CommandCounterIncrement();
        }
    }
}

impl Drop for HiddenIndexes {
    fn drop(&mut self) {
        // The list may be gone already in a process that exits.
        let _ = TABLES.try_with(|all| {
            let mut all = all.borrow_mut();
            for table in &self.0 {
                if let Some(at) = all.iter().position(|other| other == table) {
                    all.swap_remove(at);
                }
            }
        });
    }
}

#[inline]
fn are_hidden(table: Oid) -> bool {
    TABLES.try_with(|all| all.borrow().contains(&table)) == Ok(true)
}

/// A writer's searches do not go through the planner, so they are refused.
///
/// # Safety
/// `table` must be open.
#[inline]
pub unsafe fn check_searchable(table: pg_sys::Relation) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        if !are_hidden((*table).rd_id) {
            return Ok(());
        }
        Err(failure!(
            ERRCODE_OBJECT_IN_USE,
            "Flush or finish that writer first.",
            "cannot find rows in table \"{}\" while another writer has put off its indexes",
            relcache::name_of(table)
        ))
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_planning(
    root: *mut pg_sys::PlannerInfo,
    table: Oid,
    is_parent: bool,
    rel: *mut pg_sys::RelOptInfo,
) {
    // SAFETY: the earlier hook gets the planner's own arguments, and a hook may change `rel`.
    unsafe {
        if let Some(earlier) = EARLIER_HOOK.with(|hook| hook.get().copied().flatten()) {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(root, table, is_parent, rel));
        }
        if are_hidden(table) {
            (*rel).indexlist = null_mut();
        }
    }
}
