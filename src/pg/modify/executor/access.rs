//! What a change needs to be granted: on the table, or else on each column that it uses.

use std::ffi::c_int;

use pgrx::pg_sys::{self, AclMode, AclResult::ACLCHECK_OK, Oid};

use super::{Executor, ROOT};
use crate::error::{Error, Result};
use crate::pg::modify::cells::Cells;
use crate::pg::modify::relcache;
use crate::pg::user;

/// A set of the server's `ACL_*` bits.
pub type Privileges = u32;
const PRIVILEGE_NAMES: [(Privileges, &str); 5] = [
    (pg_sys::ACL_INSERT, "INSERT"),
    (pg_sys::ACL_UPDATE, "UPDATE"),
    (pg_sys::ACL_DELETE, "DELETE"),
    (pg_sys::ACL_TRUNCATE, "TRUNCATE"),
    (pg_sys::ACL_SELECT, "SELECT"),
];

/// Privileges, each with the columns for which it is needed.
pub type Needs<'a> = &'a [(Privileges, Columns<'a>)];

#[derive(Clone, Copy)]
pub enum Columns<'a> {
    /// No column in particular, so a grant on any one will do.
    Any,
    All,
    Key,
    Sent(&'a Cells),
    At(&'a [usize]),
}

#[inline]
pub fn privileges_of(needs: Needs) -> Privileges {
    needs.iter().fold(0, |all, (privilege, _)| all | privilege)
}

impl Executor {
    /// Only grants on the whole table are remembered, since the next change may use other columns.
    #[cold]
    pub(super) unsafe fn authorize(&mut self, user: Oid, needs: Needs) -> Result<()> {
        if self.granted.0 != user {
            self.granted = (user, 0);
        }
        let on_table = needs
            .iter()
            .filter(|(privilege, columns)| !self.is_granted_on(*columns, *privilege, user))
            .fold(0, |all, (privilege, _)| all | privilege);
        // SAFETY: this level is current, so the table is open.
        unsafe { check_access(self.result_rels[ROOT].table, on_table)? };
        self.granted.1 |= on_table;
        Ok(())
    }

    /// Whether grants on these columns stand in for one on the table that is missing.
    fn is_granted_on(&self, columns: Columns, privilege: Privileges, user: Oid) -> bool {
        let (descriptor, mode) = (&self.rel_info.descriptor, privilege as AclMode);
        let (table, all) = (descriptor.oid(), descriptor.columns());
        // SAFETY: an executor is used only in a transaction, and has its table locked.
        if unsafe { pg_sys::pg_class_aclcheck(table, user, mode) } == ACLCHECK_OK {
            return false;
        }
        let is_granted = |position: usize| {
            let number = all[position].index as pg_sys::AttrNumber + 1;
            // SAFETY: as above.
            unsafe { pg_sys::pg_attribute_aclcheck(table, number, user, mode) == ACLCHECK_OK }
        };
        let is_used = |&position: &usize| match columns {
            Columns::Any => false,
            Columns::All => true,
            Columns::Key => self.key_columns.contains(&position),
            Columns::Sent(cells) => cells.is_sent(position) && !all[position].generated,
            Columns::At(positions) => positions.contains(&position),
        };
        (0..all.len()).any(is_granted) && (0..all.len()).filter(is_used).all(is_granted)
    }
}

/// Checks grants on the whole table, and that no policy applies.
///
/// # Safety
/// `table` must be open.
pub unsafe fn check_access(table: pg_sys::Relation, needs: Privileges) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        let (oid, user) = ((*table).rd_id, user::current());
        for (bit, privilege) in PRIVILEGE_NAMES {
            if needs & bit != 0
                && pg_sys::pg_class_aclcheck(oid, user, bit as AclMode) != ACLCHECK_OK
            {
                return Err(Error::PermissionDenied {
                    table: relcache::name_of(table),
                    privilege,
                });
            }
        }
        if pg_sys::check_enable_rls(oid, pg_sys::InvalidOid, true)
            == pg_sys::CheckEnableRlsResult::RLS_ENABLED as c_int
        {
            return Err(Error::RowSecurity {
                table: relcache::name_of(table),
                user: user::name(user),
            });
        }
    }
    Ok(())
}
