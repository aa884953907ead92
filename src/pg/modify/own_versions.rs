//! Where the last version is of each row that this transaction has written more than once.
//!
//! No version of a row can be pruned while the transaction that wrote it is open. So an index search
//! walks all of them, and N updates of one row would take time in N². The TIDs here outlast
//! savepoints and writers. Each is only a guess, which is checked against the row.

use std::cell::RefCell;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::tid_cache::Tid;

/// About a megabyte. With more rows in turn than this, each has few versions for the work done.
const MOST_ROWS: usize = 50_000;

thread_local! {
    /// By the physical table, and the hash of the row's key.
    static LAST: RefCell<FxHashMap<(Oid, u32), Tid>> = RefCell::default();
}

pub fn note(table: Oid, hash: u32, tid: Tid) {
    LAST.with_borrow_mut(|last| {
        if last.len() == MOST_ROWS {
            last.clear();
        }
        last.insert((table, hash), tid);
    });
}

/// Most transactions write no row twice, and then `hash` is not called.
#[inline]
pub fn guess(table: Oid, hash: impl FnOnce() -> u32) -> Option<Tid> {
    if LAST.with_borrow(FxHashMap::is_empty) {
        return None;
    }
    let key = (table, hash());
    LAST.with_borrow(|last| last.get(&key).copied())
}

/// For the end of a transaction.
pub fn forget() {
    // A process that exits may have dropped its thread-locals before it aborts.
    let _ = LAST.try_with(|last| last.borrow_mut().clear());
}
