//! Telling the rows that a subscription wrote from those that others did.

use pgrx::pg_sys::{RepOriginId, TransactionId};

use crate::catalog::conflicts;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::modify::Authorship;

pub struct Authors {
    pub(super) subscription: Subscription,
    origin: RepOriginId,
    /// The last transaction found to be a copy, a replay or a repair of ours. Those commit without
    /// the origin, and the next row is likely to be of the same one.
    last_own: Option<TransactionId>,
    /// Rows that were committed before this time count as ours.
    took_over_at: i64,
}

impl Authors {
    pub fn load(subscription: &Subscription, origin: RepOriginId) -> Result<Self> {
        Ok(Authors {
            subscription: subscription.clone(),
            origin,
            last_own: None,
            took_over_at: conflicts::took_over_at(subscription.id)?.unwrap_or(i64::MIN),
        })
    }

    /// True without asking the catalog. A row with no commit time on record counts as ours.
    #[inline]
    pub(super) fn is_plainly_ours(&self, row: &Authorship) -> bool {
        row.commit_time
            .is_none_or(|time| i64::from(time) < self.took_over_at)
            || row.commit_origin == Some(self.origin)
            || self.last_own == Some(row.xmin)
    }

    /// `may_remember` says that all rows of that transaction are alike.
    pub(super) fn is_own_transaction(
        &mut self,
        xid: TransactionId,
        may_remember: bool,
    ) -> Result<bool> {
        let is_own = conflicts::is_own_transaction(self.subscription.id, xid)?;
        if is_own && may_remember {
            self.last_own = Some(xid);
        }
        Ok(is_own)
    }
}
