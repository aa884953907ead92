//! Notices when the server says that cached knowledge of a table is out of date.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::{Rc, Weak};

use pgrx::pg_sys::SysCacheIdentifier::{AUTHMEMROLEMEM, AUTHOID, CONSTROID, NAMESPACEOID, PROCOID};
use pgrx::pg_sys::{self, Datum, Oid};
use rustc_hash::FxHashMap;

thread_local! {
    static REGISTERED: Cell<bool> = const { Cell::new(false) };
    static WATCHES: RefCell<FxHashMap<Oid, Vec<Weak<Cell<bool>>>>> = RefCell::default();
}

/// Quiet until one of its tables changes, or any role, function, constraint or schema. Add a table
/// before reading it.
pub struct Watch(Rc<Cell<bool>>);

impl Watch {
    pub fn new() -> Self {
        if !REGISTERED.replace(true) {
            // SAFETY: the callbacks are static functions, and the server never unloads a library.
            unsafe {
                pg_sys::CacheRegisterRelcacheCallback(Some(on_table_change), Datum::null());
                for catalog in [AUTHMEMROLEMEM, AUTHOID, CONSTROID, NAMESPACEOID, PROCOID] {
                    pg_sys::CacheRegisterSyscacheCallback(
                        catalog as c_int,
                        Some(on_other_change),
                        Datum::null(),
                    );
                }
            }
        }
        Watch(Rc::new(Cell::new(true)))
    }

    pub fn add(&self, table: Oid) {
        WATCHES.with_borrow_mut(|watches| {
            let watches = watches.entry(table).or_default();
            watches.retain(|watch| watch.strong_count() > 0);
            watches.push(Rc::downgrade(&self.0));
        });
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.0.get()
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_table_change(_argument: Datum, table: Oid) {
    alarm((table != pg_sys::InvalidOid).then_some(table));
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_other_change(_argument: Datum, _catalog: c_int, _hash: u32) {
    alarm(None);
}

fn alarm(table: Option<Oid>) {
    // The map may be gone already in a process that exits.
    let _ = WATCHES.try_with(|watches| {
        let mut watches = watches.borrow_mut();
        let affected = match table {
            Some(table) => watches.remove(&table).unwrap_or_default(),
            None => watches.drain().flat_map(|(_, watches)| watches).collect(),
        };
        affected
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|quiet| quiet.set(false));
    });
}
