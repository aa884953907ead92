//! Dependencies on roles, which `DROP ROLE` sees from any database.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

use crate::pg::transaction;

/// Makes one part of a type depend on `role` alone, as a grant would. The role stays locked until
/// the transaction ends.
pub fn set_role_of_type(data_type: Oid, part: i32, role: Option<Oid>) {
    assert!(transaction::is_active() && part != 0);
    let class = pg_sys::TypeRelationId;
    // SAFETY: there is a transaction. The server frees the list of roles, so it allocates it too.
    unsafe {
        pg_sys::deleteSharedDependencyRecordsFor(class, data_type, part);
        if let Some(role) = role {
            let roles = pg_sys::palloc(size_of::<Oid>()).cast::<Oid>();
            roles.write(role);
            let no_owner = Oid::INVALID;
            pg_sys::updateAclDependencies(
                class,
                data_type,
                part,
                no_owner,
                0,
                null_mut(),
                1,
                roles,
            );
        }
        pg_sys::CommandCounterIncrement();
    }
}
