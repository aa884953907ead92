//! Whether a table's expressions call code that might read or write tables.
//!
//! A function's own label is no guide, since many that read tables are declared immutable. The
//! server's functions and those written in C count as harmless, and all others as not.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, Oid, Relation};

use crate::pg::{compat, memory};

const C_LANGUAGE: Oid = Oid::from_u32(13);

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
/// `index` must be open.
pub unsafe fn index_calls_user_code(index: Relation) -> bool {
    // SAFETY: by the caller's promise.
    unsafe {
        expression(
            pg_sys::RelationGetIndexExpressions(index).cast(),
            null_mut(),
        ) || expression(pg_sys::RelationGetIndexPredicate(index).cast(), null_mut())
    }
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
    if oid.to_u32() < pg_sys::FirstNormalObjectId {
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
        !node.is_null()
            && (pg_sys::check_functions_in_node(node, Some(function), context)
                || ((*node).type_ == pg_sys::NodeTag::T_CoerceToDomain
                    && data_type(pg_sys::exprType(node)))
                || pg_sys::expression_tree_walker(node, Some(expression), context))
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn function(oid: Oid, _context: *mut c_void) -> bool {
    if oid.to_u32() < pg_sys::FirstNormalObjectId {
        return false;
    }
    // SAFETY: the catalog's row is read before it is released.
    unsafe {
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::PROCOID as c_int, oid.into());
        if row.is_null() {
            return true;
        }
        let language = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row)).prolang;
        pg_sys::ReleaseSysCache(row);
        language != C_LANGUAGE
    }
}
