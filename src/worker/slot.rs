//! Making a subscription's slot, once, and making sure that it still holds all that we lack.

use super::{lineage, publications};
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{SlotState, Subscription};
use crate::catalog::tables;
use crate::crash_point;
use crate::error::{Error, Result, failure};
use crate::origin::ReplicationOrigin;
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::slot::{RELEASE_TIME, Slot, SlotKind, Snapshot};
use crate::provider::{Capability, Provider, ProviderStatus};

const WAY_OUT: &str = "Start over with inflow.restart_subscription, which makes a new slot and copies the tables again.";

fn unusable(subscription: &Subscription, problem: &str) -> Error {
    let slot = &subscription.slot_name;
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        WAY_OUT,
        "replication slot \"{slot}\" on the provider {problem}"
    )
}

pub fn name_is_taken(slot: &str) -> Error {
    let hint = "Choose another slot_name, or drop that slot if nothing uses it.";
    failure!(
        ERRCODE_DUPLICATE_OBJECT,
        hint,
        "replication slot \"{slot}\" already exists on the provider"
    )
}

/// Makes the slot, and leaves `provider` in the transaction that holds its snapshot.
pub fn create(
    subscription: &mut Subscription,
    origin: &ReplicationOrigin,
    provider: &mut Provider,
) -> Result<Snapshot> {
    // The new slot will never end it, and a copy would wait for its locks.
    if let Some(gid) = transaction(|| subscription.prepared())?.first() {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Run COMMIT PREPARED or ROLLBACK PREPARED for it, as the provider did for its own.",
            "cannot start over while prepared transaction \"{gid}\" is left from the old slot"
        ));
    }
    let name = subscription.slot_name.clone();
    let known = transaction(|| ProviderRecord::load_or_learn(subscription, provider))?;
    let record = ProviderRecord::new(provider);
    match (subscription.slot_state, provider.slot(&name)?) {
        (SlotState::Creating, Some(slot)) if slot.fits && known.slot_user == record.slot_user => {
            provider.released_slot(&name, RELEASE_TIME)?;
            provider.drop_slot(&name)?;
        }
        (_, Some(_)) => return Err(name_is_taken(&name)),
        (_, None) => {}
    }
    // The slot will survive a crash here, so the record that it is ours must be durable first.
    transaction(|| {
        subscription.set_slot_state(SlotState::Creating)?;
        record.save(subscription.id)?;
        if subscription.enabled {
            tables::begin_copying(subscription)
        } else {
            Ok(())
        }
    })?;
    server::flush_last_commit();
    crash_point::reached("before_slot");
    let kind = if subscription.options.failover {
        SlotKind::Failover
    } else {
        SlotKind::Lasting
    };
    let snapshot = super::awaiting_snapshot(|| provider.create_slot(&name, kind))?;
    crash_point::reached("after_slot");
    start_at(subscription, || origin.move_to(snapshot.lsn))?;
    crash_point::reached("after_slot_recorded");
    subscription.log(format_args!("has made slot \"{name}\" at {}", snapshot.lsn));
    Ok(snapshot)
}

fn start_at(
    subscription: &mut Subscription,
    set_origin: impl FnOnce() -> Result<()>,
) -> Result<()> {
    transaction(|| set_origin().and_then(|()| subscription.set_slot_state(SlotState::Ready)))?;
    server::flush_last_commit();
    Ok(())
}

/// The provider would skip silently to wherever the slot stands, so a slot that is not the one we
/// left is an error.
pub fn check(
    subscription: &mut Subscription,
    origin: &ReplicationOrigin,
    provider: &mut Provider,
) -> Result<(Slot, ProviderStatus, ProviderRecord)> {
    let name = subscription.slot_name.clone();
    let mut record = lineage::check(subscription, origin, provider)?;
    let slot = provider.released_slot(&name, RELEASE_TIME)?;
    let slot = slot.ok_or_else(|| unusable(subscription, "does not exist"))?;
    let confirmed = match slot.confirmed {
        _ if slot.invalidated => {
            return Err(unusable(
                subscription,
                "has been invalidated, and changes are lost",
            ));
        }
        Some(confirmed) if slot.fits => confirmed,
        _ => {
            return Err(unusable(
                subscription,
                "is no pgoutput slot of this database",
            ));
        }
    };
    if subscription.slot_state == SlotState::Given {
        start_at(subscription, || origin.advance(confirmed))?;
    }
    let (position, status) = (origin.progress(true)?, provider.status()?);
    if confirmed > position {
        let problem = format!(
            "has moved on to {confirmed}, while this database has its changes only up to {position}"
        );
        return Err(unusable(subscription, &problem));
    }
    record.slot_user = server::fingerprint();
    record
        .changes
        .retain(|it| !publications::is_past(it, &slot));
    transaction(|| record.save(subscription.id))?;
    if slot.two_phase && !subscription.options.two_phase {
        if !provider.has(Capability::TwoPhaseOff) {
            let hint = "Set two_phase => true. Before PostgreSQL 18, a slot cannot turn it off.";
            return Err(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                hint,
                "replication slot \"{name}\" has two_phase on"
            ));
        }
        provider.alter_slot(&name, "two_phase", false)?;
    }
    if slot.failover != subscription.options.failover {
        provider.alter_slot(&name, "failover", subscription.options.failover)?;
    }
    Ok((slot, status, record))
}
