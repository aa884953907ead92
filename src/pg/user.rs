//! Running code as another role, and with other settings.

use std::ffi::{CStr, c_int};

use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::{self, GucAction, GucContext, GucSource, Oid};

use super::{compat, plain, text, transaction};
use crate::error::{Report, Result};

pub fn current() -> Oid {
    plain::GetUserId()
}

pub fn name(role: Oid) -> String {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and the result is null or a string.
    unsafe { text::from_server_c(pg_sys::GetUserNameFromId(role, true)) }
        .unwrap_or_else(|| role.to_u32().to_string())
}

/// Puts the previous role back when it is dropped, so that an error that is caught cannot keep the
/// other's rights.
pub struct Impersonation {
    previous: (Oid, c_int),
    _settings: Option<LocalSettings>,
}

impl Impersonation {
    /// Becomes `role`, with no check. Its code cannot change the role, or leave settings or
    /// deferred work behind.
    pub fn restricted(role: Oid) -> Self {
        Self::begin(
            role,
            pg_sys::SECURITY_RESTRICTED_OPERATION | pg_sys::SECURITY_LOCAL_USERID_CHANGE,
            true,
        )
    }

    /// Becomes `role`, with no check, as a SECURITY DEFINER function does.
    #[cfg(feature = "extension")]
    pub fn like_security_definer(role: Oid) -> Self {
        Self::begin(role, pg_sys::SECURITY_LOCAL_USERID_CHANGE, false)
    }

    /// Becomes a table's owner, as PostgreSQL 16's subscriber does: restricted, unless the owner
    /// could become us anyway.
    pub fn table_owner(owner: Oid) -> Result<Option<Self>> {
        let user = current();
        if owner == user {
            return Ok(None);
        }
        if !compat::can_set_role(user, owner) {
            let message = format!(
                "role \"{}\" cannot SET ROLE to \"{}\"",
                name(user),
                name(owner)
            );
            let hint = "Make the first a member of the second, which owns the table.";
            return Err(Report::new(ERRCODE_INSUFFICIENT_PRIVILEGE, message)
                .hint(hint)
                .into());
        }
        Ok(Some(if compat::can_set_role(owner, user) {
            Self::begin(owner, 0, false)
        } else {
            Self::restricted(owner)
        }))
    }

    fn begin(role: Oid, restrictions: u32, own_settings: bool) -> Self {
        let mut previous = (pg_sys::InvalidOid, 0);
        // SAFETY: reads and sets globals.
        unsafe {
            pg_sys::GetUserIdAndSecContext(&mut previous.0, &mut previous.1);
            pg_sys::SetUserIdAndSecContext(role, previous.1 | restrictions as c_int);
        }
        Impersonation {
            previous,
            _settings: own_settings.then(LocalSettings::begin),
        }
    }
}

impl Drop for Impersonation {
    fn drop(&mut self) {
        plain::SetUserIdAndSecContext(self.previous.0, self.previous.1)
    }
}

/// Under these, a value is read from text as it was written, by this server or by a provider. Under
/// others, `{NULL}` may be an array of a word, and a time's zone another of the same abbreviation.
pub const EXACT_TEXT: [(&CStr, &CStr); 6] = [
    (c"DateStyle", c"ISO"),
    (c"IntervalStyle", c"postgres"),
    (c"extra_float_digits", c"3"),
    (c"lc_monetary", c"C"),
    (c"array_nulls", c"on"),
    (c"xmloption", c"content"),
];

/// Settings that are changed while this lives are put back when it is dropped.
pub struct LocalSettings(c_int);

impl LocalSettings {
    pub fn begin() -> Self {
        LocalSettings(plain::NewGUCNestLevel())
    }

    /// Begins with [`EXACT_TEXT`].
    pub fn exact_text() -> Self {
        let settings = Self::begin();
        EXACT_TEXT
            .iter()
            .for_each(|(name, value)| settings.set(name, value));
        settings
    }

    pub fn set(&self, name: &CStr, value: &CStr) {
        let (context, source, action) = (
            GucContext::PGC_SUSET,
            GucSource::PGC_S_SESSION,
            GucAction::GUC_ACTION_SAVE,
        );
        // SAFETY: the server copies both strings.
        unsafe {
            pg_sys::set_config_option(
                name.as_ptr(),
                value.as_ptr(),
                context,
                source,
                action,
                true,
                0,
                false,
            )
        };
    }
}

impl Drop for LocalSettings {
    fn drop(&mut self) {
        // After an error, the rollback undoes them.
        if !std::thread::panicking() {
            // SAFETY: the level is one that NewGUCNestLevel returned, and scopes end in reverse
            // order.
            unsafe { pg_sys::AtEOXact_GUC(false, self.0) }
        }
    }
}
