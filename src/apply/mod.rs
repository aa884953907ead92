//! From the provider's changes to local rows.

pub mod applier;
mod backlog;
mod coalesce;
pub mod conflict;
mod table_batches;
pub mod target;

use pgrx::datum::TimestampWithTimeZone;

use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::user::{Impersonation, LocalSettings};
use crate::protocol::{Malformed, Micros};

pub fn timestamp(time: Micros) -> Result<TimestampWithTimeZone> {
    Ok(time
        .try_into()
        .map_err(|_| Malformed::Invalid("a commit time is out of range"))?)
}

/// Runs `work` as a worker of this subscription would: as its owner, as a replica, and with none of
/// the caller's settings that change what a name or a value means.
pub fn as_replica<T>(subscription: &Subscription, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _owner = Impersonation::like_security_definer(subscription.owner());
    let settings = LocalSettings::exact_text();
    settings.set(c"session_replication_role", c"replica");
    settings.set(c"search_path", c"pg_catalog, pg_temp");
    work()
}
