//! Keeps what pgrx's SPI types point to through the rollback of a subtransaction.
//!
//! A closure can use an `SpiClient` from outside its subtransaction. Its results and cursors then
//! borrow that client, so Rust lets them outlive the closure, but the rollback would free them. No
//! bound on the closure could forbid that and still let it use a writer. So they are handed to the
//! level outside instead: rows stay readable, and a cursor stays as one that has failed.
//!
//! The server keeps its lists of both to itself. They are found through their memory contexts.

use std::cell::Cell;
use std::ffi::CStr;

use pgrx::pg_sys::{self, MemoryContext, SPITupleTable, SubTransactionId};

use super::events::{self, Event, Listener};
use super::memory;
use crate::error::Result;

thread_local! {
    /// The level that takes over, for the length of a rollback.
    static HEIR: Cell<Option<SubTransactionId>> = const { Cell::new(None) };
}

/// Whether a caller further up the stack is connected to SPI.
pub fn is_connected() -> bool {
    // SAFETY: no relation has an empty name, so this changes nothing.
    unsafe { pg_sys::SPI_unregister_relation(c"".as_ptr()) != pg_sys::SPI_ERROR_UNCONNECTED }
}

/// Runs `roll_back`, and gives `heir` the results and cursors of the levels that it ends.
pub fn keep_through(heir: SubTransactionId, roll_back: impl FnOnce()) {
    events::listen(Listener::SpiResults, on_event);
    HEIR.set(Some(heir));
    roll_back();
    HEIR.set(None);
}

/// The server announces a rollback after it has shut down the cursors, and before it frees anything.
fn on_event(event: Event) -> Result<()> {
    if let (Event::RolledBack(level), Some(heir)) = (event, HEIR.get()) {
        keep_tuple_tables(level, heir);
        keep_cursors(level, heir);
    }
    Ok(())
}

fn keep_tuple_tables(level: SubTransactionId, heir: SubTransactionId) {
    // SAFETY: a table is the first thing in its context, and contexts of the same sizes put that at
    // the same place in their first block. The table's own pointer to its context proves it.
    unsafe {
        let model = memory::new_context(pg_sys::CurrentMemoryContext);
        let first = pg_sys::MemoryContextAlloc(model, size_of::<SPITupleTable>());
        let offset = first.addr() - model.addr();
        pg_sys::MemoryContextDelete(model);
        for context in children(pg_sys::TopTransactionContext, c"SPI Proc")
            .flat_map(|connection| children(connection, c"SPI TupTable"))
        {
            let table = context.byte_add(offset).cast::<SPITupleTable>();
            if (*table).tuptabcxt == context && (*table).subid >= level {
                (*table).subid = heir;
            }
        }
    }
}

/// A cursor that SQL has named goes, as after any rollback, so that its name is free again. One
/// that is pinned belongs to a loop of PL/pgSQL.
fn keep_cursors(level: SubTransactionId, heir: SubTransactionId) {
    // SAFETY: a portal's context is identified by its name. The portal is left as the server leaves
    // one of an outer level that has failed in this one.
    unsafe {
        for context in children(pg_sys::TopMemoryContext, c"TopPortalContext")
            .flat_map(|top| children(top, c"PortalContext"))
        {
            if let Some(portal) = pg_sys::GetPortalByName((*context).ident).as_mut()
                && portal.createSubid == level
                && !portal.portalPinned
                && CStr::from_ptr(portal.name)
                    .to_bytes()
                    .starts_with(b"<unnamed portal ")
            {
                portal.status = pg_sys::PortalStatus::PORTAL_FAILED;
                (portal.createSubid, portal.activeSubid) = (heir, heir);
            }
        }
    }
}

/// # Safety
/// `parent` must be live, and lose no child while the result is in use.
unsafe fn children(parent: MemoryContext, name: &CStr) -> impl Iterator<Item = MemoryContext> {
    let present = |context: MemoryContext| (!context.is_null()).then_some(context);
    // SAFETY: by the caller's promise; each context has a name.
    unsafe {
        std::iter::successors(present((*parent).firstchild), move |&child| {
            present((*child).nextchild)
        })
        .filter(move |&child| CStr::from_ptr((*child).name) == name)
    }
}
