//! What the library installs in the postmaster when it is preloaded.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, ObjectAccessType, Oid};

use crate::error::Result;
use crate::pg::{compat, memory, plain, text};

pub enum Dropping {
    Database(Oid),
    Extension(String),
}

struct Hooks {
    words: usize,
    before_drop: fn(Dropping) -> Result<()>,
    previous_startup: pg_sys::shmem_startup_hook_type,
    previous_access: pg_sys::object_access_hook_type,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();
static SHARED: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());

pub fn is_being_preloaded() -> bool {
    plain::process_shared_preload_libraries_in_progress()
}

/// Asks for `words` of zeroed shared memory, and has `before_drop` called, which can refuse.
pub fn install(words: usize, before_drop: fn(Dropping) -> Result<()>) {
    assert!(is_being_preloaded());
    // SAFETY: this is the time for hooks, and each of ours calls the one that it replaces.
    unsafe {
        let (previous_startup, previous_access) =
            (pg_sys::shmem_startup_hook, pg_sys::object_access_hook);
        HOOKS.get_or_init(|| Hooks {
            words,
            before_drop,
            previous_startup,
            previous_access,
        });
        compat::when_shared_memory_is_requested(|| pg_sys::RequestAddinShmemSpace(shared_size()));
        pg_sys::shmem_startup_hook = Some(on_startup);
        pg_sys::object_access_hook = Some(on_access);
    }
}

fn hooks() -> &'static Hooks {
    HOOKS.get().expect("set before the hooks")
}

fn shared_size() -> usize {
    hooks().words * size_of::<AtomicU64>()
}

/// Empty if the library was not preloaded.
pub fn shared_memory() -> &'static [AtomicU64] {
    // SAFETY: the pointer is null, or to that many words, which stay mapped and are only used
    // atomically.
    unsafe {
        memory::slice(
            SHARED.load(Ordering::Relaxed),
            HOOKS.get().map_or(0, |hooks| hooks.words),
        )
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn on_startup() {
    let mut existed = false;
    // SAFETY: the postmaster runs this before it starts any process, so nobody else uses the memory
    // yet.
    unsafe {
        if let Some(previous) = hooks().previous_startup {
            guarded(|| previous());
        }
        let memory = pg_sys::ShmemInitStruct(c"pg_inflow".as_ptr(), shared_size(), &mut existed);
        if !existed {
            memory.cast::<u8>().write_bytes(0, shared_size());
        }
        SHARED.store(memory.cast(), Ordering::Relaxed);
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
            pg_sys::ExtensionRelationId => Dropping::Extension(
                text::from_server_c(pg_sys::get_extension_name(object)).unwrap_or_default(),
            ),
            _ => return,
        }
    };
    (hooks().before_drop)(dropping).unwrap_or_else(|error| error.raise());
}
