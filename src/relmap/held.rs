//! Whether the quarantine has changes for a table.

use crate::catalog::held;
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::error::{Result, failure};
use crate::protocol::pgoutput::{Change, Message};

/// A replay passes over what is older than the table's snapshot, which a copy that keeps rows does
/// not make up for.
pub fn require_none_held(subscription: &Subscription, table: &Table) -> Result<()> {
    let is_partner = |oid| {
        oid == table.remote_oid
            || table.remote_layout.member(oid).is_some()
            || table.earlier_partners.iter().any(|it| it.oid == oid)
    };
    for entry in held::quarantined(subscription.id)? {
        MessageStore::Held.read(entry.id, |_, message| match message {
            Message::Change(Change::Relation(relation)) if is_partner(relation.id) => {
                Err(failure!(
                    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "Mend the cause and call inflow.replay_quarantined, or inflow.discard_quarantined.",
                    "cannot copy table \"{}\" again while quarantined transaction {} has changes for it",
                    table.label(),
                    entry.id
                ))
            }
            _ => Ok(()),
        })?;
    }
    Ok(())
}
