//! The quarantine: setting a source transaction aside, so that the others can flow.
//!
//! A refused transaction is stored whole, in the commit that moves the position past it. The hazard
//! is that a later one overtakes it on the same row: an update would find no row, and the replay
//! would then insert the old values for good. So the write sets of all that is held are kept, and a
//! transaction that meets one of them is held too. A replay applies them in their order.

mod describe;
mod replay;
mod scan;

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_CONFIGURATION_LIMIT_EXCEEDED;
pub use replay::replay;
use rustc_hash::{FxHashMap, FxHashSet};

use self::describe::Summary;
use self::scan::scan;
use crate::catalog::held::{self, Reason};
use crate::catalog::message_store::MessageStore;
use crate::error::{Report, Result};
use crate::pg::backend::lock::Lock;
use crate::protocol::framing;
use crate::protocol::pgoutput::{RelationId, SourceXact};
use crate::receive::Spool;
use crate::relmap::{RelMap, RemoteRelation};
use crate::{crash_point, settings};

/// A part is read back whole, so this bounds the memory that a replay takes.
const PART_BYTES: usize = 1 << 20;
/// Enough that the cost of a statement no longer counts.
const KEYS_AT_ONCE: usize = 10_000;

/// The worker's view of what is held. It may know of more than there is, never of less.
pub struct Quarantine {
    subscription: i64,
    hashes: FxHashSet<i64>,
}

impl Quarantine {
    pub fn load(subscription: i64) -> Result<Self> {
        Ok(Quarantine {
            subscription,
            hashes: held::keys(subscription)?.collect(),
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.hashes.is_empty()
    }

    /// The entry that this transaction must wait behind. If there may be one, this waits for a
    /// replay that is under way, and keeps the next from starting until the local transaction ends.
    pub fn blocker(&self, relmap: &mut RelMap, spool: &Spool) -> Result<Option<i64>> {
        if self.is_empty() {
            return Ok(None);
        }
        let mut met = FxHashSet::default();
        scan(self.subscription, relmap, spool, |change| {
            let needed = change.keys.iter().filter(|key| key.needs);
            met.extend(needed.filter_map(|key| self.hashes.get(&key.hash)));
            Ok(())
        })?;
        // The spool is read again next, and its Relation messages with it.
        relmap.roll_back();
        if met.is_empty() {
            return Ok(None);
        }
        Lock::Quarantine(self.subscription).take();
        held::latest_with(met.into_iter().collect())
    }

    /// Stores a transaction whole, in the open local transaction.
    pub fn hold(
        &mut self,
        relmap: &mut RelMap,
        spool: &Spool,
        source: SourceXact,
        reason: Reason,
    ) -> Result<()> {
        // Until the provider commits a prepared transaction, its locks there keep others away.
        let is_prepared = matches!(reason, Reason::Prepared(_));
        if !is_prepared {
            self.require_room(spool.bytes(), &reason)?;
        }
        let id = held::insert(self.subscription, source, spool.bytes(), &reason)?;
        let mut described = FxHashMap::<RelationId, Rc<RemoteRelation>>::default();
        let mut part = Vec::new();
        let mut keys = Vec::new();
        let mut summary = Summary::default();
        scan(self.subscription, relmap, spool, |change| {
            for relation in change.relations {
                let last = described.insert(relation.id, relation.clone());
                if last.is_none_or(|last| !Rc::ptr_eq(&last, relation)) {
                    framing::append(&mut part, &relation.message);
                }
            }
            framing::append(&mut part, change.message);
            if part.len() >= PART_BYTES {
                MessageStore::Held.append(id, &std::mem::take(&mut part))?;
            }
            for key in change.keys.iter().filter(|key| key.holds && !is_prepared) {
                self.hashes.insert(key.hash);
                keys.push(key.hash);
            }
            if keys.len() >= KEYS_AT_ONCE {
                held::add_keys(id, std::mem::take(&mut keys))?;
            }
            summary.add(change.change, change.relations);
            Ok(())
        })?;
        MessageStore::Held.append(id, &part)?;
        held::add_keys(id, keys)?;
        held::set_summary(id, summary.count(), &summary.to_json())?;
        crash_point::reached("in_quarantine");
        Ok(())
    }

    fn require_room(&self, bytes: u64, reason: &Reason) -> Result<()> {
        let limit = settings::max_quarantine_bytes();
        if held::total_bytes(self.subscription)? + bytes <= limit {
            return Ok(());
        }
        let message = format!("the quarantine is full: it may hold {} kB", limit >> 10);
        let mut report = Report::new(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, message).hint(
            "Mend the cause and call inflow.replay_quarantined, or raise \
             inflow.max_quarantine_size.",
        );
        if let Reason::Failed(cause) = reason {
            report = report.detail(&cause.report.message);
        }
        Err(report.into())
    }
}
