//! The server's memory contexts, lists and nodes.

use std::ffi::c_void;

use pgrx::pg_sys::{self, List, MemoryContext, NodeTag, Oid};

/// Makes a context current until it is dropped, also by unwinding.
pub struct Switched(MemoryContext);

impl Switched {
    /// # Safety
    /// `context`, and the one that is current now, must outlive the result.
    pub unsafe fn to(context: MemoryContext) -> Self {
        // SAFETY: by the caller's promise.
        Switched(unsafe { pg_sys::MemoryContextSwitchTo(context) })
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        // SAFETY: by the promise made to `to`.
        unsafe { pg_sys::CurrentMemoryContext = self.0 }
    }
}

pub fn current() -> MemoryContext {
    // SAFETY: copies a global.
    unsafe { pg_sys::CurrentMemoryContext }
}

/// # Safety
/// `parent` must be a live context.
pub unsafe fn new_context(parent: MemoryContext) -> MemoryContext {
    // SAFETY: the name is static, and the sizes are the server's defaults, for which it keeps spare
    // contexts.
    unsafe {
        pg_sys::AllocSetContextCreateInternal(parent, c"pg_inflow".as_ptr(), 0, 8 << 10, 8 << 20)
    }
}

/// Runs `work` in a context that is freed afterwards. If `work` raises an error, it is freed with
/// its parent.
pub fn scratch<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the context is deleted only after the previous one is current again.
    unsafe {
        let context = new_context(pg_sys::CurrentMemoryContext);
        let switched = Switched::to(context);
        let result = work();
        drop(switched);
        pg_sys::MemoryContextDelete(context);
        result
    }
}

/// A zeroed `T` in the current context.
pub fn zeroed<T>() -> *mut T {
    // SAFETY: palloc0 returns memory of this size, aligned for any C type, or raises an error.
    unsafe { pg_sys::palloc0(size_of::<T>()).cast() }
}

/// A zeroed node in the current context. `T` must be the struct that belongs to `tag`.
pub fn node<T>(tag: NodeTag) -> *mut T {
    const { assert!(size_of::<T>() >= size_of::<NodeTag>()) };
    let node = zeroed::<T>();
    // SAFETY: the memory is large enough, and every node starts with its tag.
    unsafe { node.cast::<NodeTag>().write(tag) };
    node
}

pub fn pointer_list<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: lappend stores the pointers without following them.
    items
        .into_iter()
        .fold(std::ptr::null_mut(), |list, item| unsafe {
            pg_sys::lappend(list, item.cast::<c_void>())
        })
}

pub fn oid_list(oids: impl IntoIterator<Item = Oid>) -> *mut List {
    // SAFETY: the list is one of OIDs from its start.
    oids.into_iter()
        .fold(std::ptr::null_mut(), |list, oid| unsafe {
            pg_sys::lappend_oid(list, oid)
        })
}

/// # Safety
/// `start` must be null or point to `length` items that stay unchanged for `'a`.
pub unsafe fn slice<'a, T>(start: *const T, length: impl TryInto<usize>) -> &'a [T] {
    match length.try_into() {
        // SAFETY: by the caller's promise.
        Ok(length) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, length) },
        _ => &[],
    }
}

/// # Safety
/// `list` must be null or a list that stays unchanged for `'a`.
pub unsafe fn cells<'a>(list: *const List) -> &'a [pg_sys::ListCell] {
    // SAFETY: by the caller's promise.
    unsafe {
        list.as_ref()
            .map_or(&[], |list| slice(list.elements, list.length))
    }
}

/// # Safety
/// `list` must be null or a list of OIDs.
pub unsafe fn oids(list: *const List) -> Vec<Oid> {
    // SAFETY: by the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.oid_value).collect() }
}

/// The bytes of a variable-length value, without its header.
///
/// # Safety
/// `value` must be such a value, and it and the current context must last for `'a`.
pub unsafe fn varlena_bytes<'a>(value: pg_sys::Datum) -> &'a [u8] {
    // SAFETY: by the caller's promise; a detoasted value is contiguous.
    unsafe {
        let mut value = value.cast_mut_ptr::<pg_sys::varlena>();
        if pgrx::varlena::varatt_is_1b_e(value) || pgrx::varlena::varatt_is_4b_c(value) {
            value = pg_sys::pg_detoast_datum_packed(value);
        }
        pgrx::varlena::varlena_to_byte_slice(value)
    }
}

/// A variable-length value with these bytes, in the current context.
pub fn varlena(bytes: &[u8]) -> pg_sys::Datum {
    let size = bytes.len() + pg_sys::VARHDRSZ;
    // SAFETY: palloc refuses sizes that a header cannot hold, and the copy fills what it returned.
    unsafe {
        let value = pg_sys::palloc(size).cast::<u8>();
        pgrx::varlena::set_varsize_4b(value.cast(), size as i32);
        value
            .add(pg_sys::VARHDRSZ)
            .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        value.into()
    }
}
