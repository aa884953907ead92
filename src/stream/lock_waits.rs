//! How long the apply worker waits for a lock. As a rule that is for ever, as for the built-in
//! subscriber. There are two exceptions.

use pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE;

use crate::error::{Report, Result};
use crate::pg::backend::{process, server};

/// The limits are this many times shorter and longer than `deadlock_timeout`: well before anybody
/// checks for a deadlock, and well after.
const MARGIN: u64 = 10;

#[derive(Default)]
pub(super) struct LockWaits {
    /// A transaction that we prepared holds its locks until we read its commit, so a wait for one
    /// of those, or for somebody who waits for one, would never end. The server cannot see that
    /// deadlock. A limit turns it into an error that shows.
    has_prepared: bool,
    is_giving_way: bool,
}

impl LockWaits {
    pub(super) fn set_has_prepared(&mut self, has_prepared: bool) -> Result<()> {
        self.has_prepared = has_prepared;
        self.apply()
    }

    /// A group holds the locks of transactions that the built-in subscriber would have committed,
    /// and so can close a deadlock that it would not. Giving up early makes the group the victim,
    /// and not the application.
    #[inline]
    pub(super) fn set_giving_way(&mut self, is_giving_way: bool) -> Result<()> {
        if std::mem::replace(&mut self.is_giving_way, is_giving_way) != is_giving_way {
            self.apply()?;
        }
        Ok(())
    }

    fn apply(&self) -> Result<()> {
        let deadlock_timeout = server::number_setting(c"deadlock_timeout");
        let milliseconds = if self.is_giving_way {
            deadlock_timeout.div_ceil(MARGIN)
        } else if self.has_prepared {
            (deadlock_timeout * MARGIN).min(i32::MAX as u64)
        } else {
            0
        };
        process::pin_setting(c"lock_timeout", &milliseconds.to_string())
    }

    pub(super) fn explain(&self, report: &mut Report) {
        if self.has_prepared && report.sqlstate == ERRCODE_LOCK_NOT_AVAILABLE {
            let hint = "The lock may be held by, or queued behind, a transaction that this \
                        subscription has prepared and can commit only later. Cancel what waits \
                        for that one, or end it by hand as the provider does; see \
                        pg_prepared_xacts.";
            report.hint = Some(hint.to_owned());
        }
    }
}
