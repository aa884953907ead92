//! Changing a subscription's slot from SQL. A copy of this database knows the slot by the same
//! name, so nothing is done to one that cannot be shown to be ours.

use pgrx::PgLogLevel;

use super::transaction_end;
use crate::catalog::provider_record::{Kinship, ProviderRecord};
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::crash_point;
use crate::error::{Error, Report, Result, failure};
use crate::pg::backend::server;
use crate::pg::report;
use crate::provider::slot::{STOPPING_TIME, Slot};
use crate::provider::{Provider, usual_patience};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// The subscription has no slot on this provider.
    Absent,
    Ours,
    /// It may be another's, for this reason.
    Doubtful(&'static str),
}

fn judge(
    subscription: &Subscription,
    provider: &mut Provider,
    slot: Option<Slot>,
) -> Result<Claim> {
    let (Some(slot), Some(origin)) = (slot, subscription.origin()?) else {
        return Ok(Claim::Absent);
    };
    let (kinship, is_user) = match ProviderRecord::load(subscription.id)? {
        Some(record) => (
            record.kinship(subscription.id, provider)?,
            record.slot_user == server::fingerprint(),
        ),
        None => (Kinship::Same, true),
    };
    let knows_position = subscription.slot_state == SlotState::Ready && kinship == Kinship::Same;
    Ok(if kinship == Kinship::Stranger || !slot.fits {
        Claim::Doubtful("it is not of the database that the subscription has followed")
    } else if !is_user {
        Claim::Doubtful("it was last used by the database of which this is a copy")
    } else if knows_position && slot.confirmed > Some(origin.progress(true)?) {
        Claim::Doubtful("someone else has used it or made it again")
    } else {
        Claim::Ours
    })
}

/// The subscription's workers must be stopped. A slot that seems ours but stays in use is an error.
fn claim(subscription: &Subscription, provider: &mut Provider) -> Result<Claim> {
    let name = &subscription.slot_name;
    let slot = provider.slot(name)?;
    let claim = judge(subscription, provider, slot)?;
    if claim != Claim::Ours {
        return Ok(claim);
    }
    let slot = provider.released_slot(name, STOPPING_TIME)?;
    judge(subscription, provider, slot)
}

/// Looks now, so that a provider that is away is an error of the call, and drops the slot just
/// before the commit.
pub fn drop_at_commit(subscription: &Subscription) -> Result<Claim> {
    if subscription.slot_state == SlotState::Wanted {
        return Ok(Claim::Absent);
    }
    let name = subscription.slot_name.clone();
    let mut provider = subscription
        .connect_to_any(Purpose::Check, usual_patience())
        .map_err(|error| not_dropped(&name, error))?;
    let claim = claim(subscription, &mut provider).map_err(|error| not_dropped(&name, error))?;
    match claim {
        Claim::Absent => {}
        Claim::Ours => transaction_end::before_commit(move || {
            crash_point::reached("before_slot_drop");
            let outcome = provider.drop_slot(&name);
            outcome.map_err(|error| not_dropped(&name, error))?;
            crash_point::reached("after_slot_drop");
            Ok(())
        }),
        Claim::Doubtful(reason) => {
            let warning = failure!(
                ERRCODE_WARNING,
                "If nothing uses it, drop it on the provider. It holds WAL until then.",
                "replication slot \"{name}\" stays, since {reason}"
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
    }
    Ok(claim)
}

fn not_dropped(slot: &str, error: Error) -> Error {
    let report = error.into_report();
    let message = format!(
        "could not drop replication slot \"{slot}\": {}",
        report.message
    );
    let hint = "Try again, or leave the slot by inflow.drop_subscription with drop_slot => false. \
                It holds WAL on the provider until it is dropped there.";
    Report { message, ..report }.hint(hint).into()
}

/// A name for a new slot, in place of one that must be left alone.
pub fn name_after(taken: &str) -> String {
    format!("{taken:.54}_{:08x}", server::random() as u32)
}

/// Gives the slot the subscription's `failover` just before the commit. A worker does that when it
/// connects, but a disabled subscription has none, and its provider may fail over meanwhile.
pub fn set_failover_at_commit(subscription: &Subscription) -> Result<()> {
    if !matches!(subscription.slot_state, SlotState::Ready | SlotState::Given) {
        return Ok(());
    }
    let mut provider = subscription.connect(Purpose::Check)?;
    let (name, wanted) = (&subscription.slot_name, subscription.options.failover);
    let differs = provider.slot(name)?.is_some_and(|it| it.failover != wanted);
    if differs && claim(subscription, &mut provider)? == Claim::Ours {
        let name = name.clone();
        transaction_end::before_commit(move || provider.alter_slot(&name, "failover", wanted));
    }
    Ok(())
}
