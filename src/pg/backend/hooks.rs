//! What the library installs in the postmaster when it is preloaded.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, ObjectAccessType, Oid};

use super::shared_memory::Segment;
use crate::error::Result;
use crate::pg::{compat, plain, text};

pub enum Dropping {
    Database(Oid),
    Extension(String),
    Role(Oid),
}

struct Hooks {
    segment: &'static dyn Segment,
    entries: usize,
    before_drop: fn(Dropping) -> Result<()>,
    previous_startup: pg_sys::shmem_startup_hook_type,
    previous_access: pg_sys::object_access_hook_type,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

pub fn is_being_preloaded() -> bool {
    plain::process_shared_preload_libraries_in_progress()
}

/// Asks for `segment` with that many entries, and has `before_drop` called, which can refuse.
pub fn install(
    segment: &'static dyn Segment,
    entries: usize,
    before_drop: fn(Dropping) -> Result<()>,
) {
    assert!(is_being_preloaded());
    // SAFETY: this is the time for hooks, and each of ours calls the one that it replaces.
    unsafe {
        let (previous_startup, previous_access) =
            (pg_sys::shmem_startup_hook, pg_sys::object_access_hook);
        HOOKS.get_or_init(|| Hooks {
            segment,
            entries,
            before_drop,
            previous_startup,
            previous_access,
        });
        compat::when_shared_memory_is_requested(|| hooks().segment.request(hooks().entries));
        pg_sys::shmem_startup_hook = Some(on_startup);
        pg_sys::object_access_hook = Some(on_access);
    }
}

fn hooks() -> &'static Hooks {
    HOOKS.get().expect("set before the hooks")
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_startup() {
    // SAFETY: the postmaster runs this before it starts any process, so nobody else uses the memory
    // yet.
    unsafe {
        if let Some(previous) = hooks().previous_startup {
            guarded(|| previous());
        }
        hooks().segment.attach();
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    argument: *mut c_void,
) {
    // SAFETY: the arguments are passed on as they came. An extension that is being dropped still
    // has its name.
    let dropping = unsafe {
        if let Some(previous) = hooks().previous_access {
            guarded(|| previous(access, class, object, part, argument));
        }
        match class {
            _ if access != ObjectAccessType::OAT_DROP => return,
            pg_sys::DatabaseRelationId => Dropping::Database(object),
            pg_sys::AuthIdRelationId => Dropping::Role(object),
            pg_sys::ExtensionRelationId => Dropping::Extension(
                text::from_server_c(pg_sys::get_extension_name(object)).unwrap_or_default(),
            ),
            _ => return,
        }
    };
    (hooks().before_drop)(dropping).unwrap_or_else(|error| error.raise());
}
