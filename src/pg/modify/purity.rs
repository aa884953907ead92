//! Whether a table's expressions call code that might read or write tables.
//!
//! A function counts as harmless only where that is known: it is one of the server's own, and of a
//! kind that runs no query. For any other, neither label nor language is a guide. PostGIS's
//! `ST_Transform` is immutable and written in C, and reads a table. The input functions and
//! operator classes of the columns' types are trusted, or no table with an extension's type could
//! be fast.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, NodeTag, Oid, Relation};

use crate::pg::{compat, memory};

/// The server's volatile functions that are common in defaults, and that no table's rows affect.
const HARMLESS_VOLATILE: [&CStr; 8] = [
    c"clock_timestamp",
    c"gen_random_uuid",
    c"nextval",
    c"random",
    c"random_normal",
    c"timeofday",
    c"uuidv4",
    c"uuidv7",
];

/// # Safety
/// `table` must be open and locked.
pub unsafe fn table_calls_user_code(table: Relation) -> bool {
    // SAFETY: by the caller's promise. The stored expressions are parsed into the current context.
    unsafe {
        let row_type = (*table).rd_att;
        let mut trees = Vec::new();
        if let Some(constraints) = (*row_type).constr.as_ref() {
            let defaults = memory::slice(constraints.defval, constraints.num_defval)
                .iter()
                .map(|item| item.adbin);
            let checks = memory::slice(constraints.check, constraints.num_check)
                .iter()
                .map(|item| item.ccbin);
            trees.extend(
                defaults
                    .chain(checks)
                    .map(|tree| pg_sys::stringToNode(tree).cast::<Node>()),
            );
        }
        if (*(*table).rd_rel).relispartition {
            trees.push(crate::pg::sys::RelationGetPartitionQual(table).cast());
        }
        trees.into_iter().any(|tree| expression(tree, null_mut())) || row(row_type)
    }
}

/// # Safety
/// `tree` must be null, an expression or a list of them, of a table that is locked.
pub unsafe fn calls_user_code(tree: *mut Node) -> bool {
    // SAFETY: by the caller's promise.
    unsafe { expression(tree, null_mut()) }
}

fn is_built_in(oid: Oid) -> bool {
    oid.to_u32() < pg_sys::FirstNormalObjectId
}

unsafe fn row(row_type: pg_sys::TupleDesc) -> bool {
    // SAFETY: the caller holds `row_type`.
    unsafe {
        let mut attributes =
            (0..(*row_type).natts as usize).map(|index| compat::attribute(row_type, index));
        attributes.any(|attribute| !attribute.attisdropped && data_type(attribute.atttypid))
    }
}

/// Looks for domains, at any depth.
unsafe fn data_type(oid: Oid) -> bool {
    if is_built_in(oid) {
        return false;
    }
    // SAFETY: the type is one of a locked table. The domain's reference lives in the context that
    // it registers with.
    unsafe {
        pg_sys::check_stack_depth();
        match pg_sys::get_typtype(oid) as u8 {
            pg_sys::TYPTYPE_DOMAIN => {
                let domain = memory::zeroed::<pg_sys::DomainConstraintRef>();
                pg_sys::InitDomainConstraintRef(oid, domain, pg_sys::CurrentMemoryContext, false);
                let check = |cell: &pg_sys::ListCell| {
                    (*cell.ptr_value.cast::<pg_sys::DomainConstraintState>()).check_expr
                };
                memory::cells((*domain).constraints)
                    .iter()
                    .any(|cell| expression(check(cell).cast(), null_mut()))
                    || expression(pg_sys::get_typdefault(oid), null_mut())
                    || data_type(pg_sys::getBaseType(oid))
            }
            pg_sys::TYPTYPE_COMPOSITE => row(pg_sys::lookup_rowtype_tupdesc_copy(oid, -1)),
            pg_sys::TYPTYPE_RANGE => data_type(pg_sys::get_range_subtype(oid)),
            pg_sys::TYPTYPE_MULTIRANGE => data_type(pg_sys::get_multirange_range(oid)),
            _ => data_type(pg_sys::get_element_type(oid)),
        }
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn expression(node: *mut Node, context: *mut c_void) -> bool {
    // SAFETY: `node` is null or an expression, and is cast only to what its tag says.
    unsafe {
        if node.is_null() {
            return false;
        }
        let by_its_types = match (*node).type_ {
            NodeTag::T_CoerceToDomain | NodeTag::T_CoerceViaIO => data_type(pg_sys::exprType(node)),
            // Functions such as `to_json` and `json_populate_record` run the casts and checks of
            // the types that they are given. None of those is immutable.
            NodeTag::T_FuncExpr => {
                let call = &*node.cast::<pg_sys::FuncExpr>();
                let is_users =
                    |cell: &pg_sys::ListCell| !is_built_in(pg_sys::exprType(cell.ptr_value.cast()));
                pg_sys::func_volatile(call.funcid) as u8 != pg_sys::PROVOLATILE_IMMUTABLE
                    && memory::cells(call.args).iter().any(is_users)
            }
            _ => false,
        };
        by_its_types
            || pg_sys::check_functions_in_node(node, Some(function), context)
            || pg_sys::expression_tree_walker(node, Some(expression), context)
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn function(oid: Oid, _context: *mut c_void) -> bool {
    if !is_built_in(oid) {
        return true;
    }
    // SAFETY: one of the server's own functions cannot be dropped, so it has a name.
    unsafe {
        match pg_sys::func_volatile(oid) as u8 {
            pg_sys::PROVOLATILE_IMMUTABLE => false,
            // Those that run queries, such as `table_to_xml`, or that tell of the transaction, are
            // not marked as safe for parallel workers.
            pg_sys::PROVOLATILE_STABLE => {
                pg_sys::func_parallel(oid) as u8 != pg_sys::PROPARALLEL_SAFE
            }
            _ => !HARMLESS_VOLATILE.contains(&CStr::from_ptr(pg_sys::get_func_name(oid))),
        }
    }
}
