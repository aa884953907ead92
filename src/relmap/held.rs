//! Whether the quarantine has changes for a table.

use crate::catalog::held;
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::error::{Result, failure};
use crate::protocol::pgoutput::{Change, Message};

/// The oldest quarantined transaction that has changes for the table.
pub fn first_held(subscription: &Subscription, table: &Table) -> Result<Option<i64>> {
    let is_partner = |oid| {
        oid == table.remote_oid
            || table.remote_layout.member(oid).is_some()
            || table.earlier_partners.iter().any(|it| it.oid == oid)
    };
    for entry in held::quarantined(subscription.id)? {
        let mut has_changes = false;
        MessageStore::Held.read(entry.id, |_, message| -> Result<()> {
            if let Message::Change(Change::Relation(relation)) = message {
                has_changes |= is_partner(relation.id);
            }
            Ok(())
        })?;
        if has_changes {
            return Ok(Some(entry.id));
        }
    }
    Ok(None)
}

/// A replay passes over what is older than the table's snapshot, which a copy that keeps rows does
/// not make up for.
pub fn require_none_held(subscription: &Subscription, table: &Table) -> Result<()> {
    let Some(id) = first_held(subscription, table)? else {
        return Ok(());
    };
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Mend the cause and call inflow.replay_quarantined, or inflow.discard_quarantined.",
        "cannot copy table \"{}\" again while quarantined transaction {id} has changes for it",
        table.label()
    ))
}
