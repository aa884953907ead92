//! Publications that do not exist at every position of the stream.
//!
//! The provider looks a publication up as of each change. If it was missing then, a provider before
//! 18 fails, and a later one warns and leaves the change out. Both stop us, since changes would be
//! lost. But one that was added to the subscription is not needed for what came before: an older
//! provider is asked for the earlier publications up to there, and a later one may warn.

use crate::catalog::errors::ErrorReport;
use crate::catalog::provider_record::{Addition, ProviderRecord};
use crate::catalog::subscription::Subscription;
use crate::error::{Report, Result, failure};
use crate::lsn::Lsn;
use crate::provider::slot::Slot;
use crate::provider::{Capability, Provider};

/// The publications of which the provider may warn.
pub(super) fn young(record: &ProviderRecord) -> Vec<String> {
    let added = record.additions.iter().flat_map(|it| it.added.keys());
    added.cloned().collect()
}

/// Where the stream must go first from `start`, if a publication that it still needs was taken out.
pub(super) fn needed_detour(record: &ProviderRecord, start: Lsn) -> Option<Addition> {
    let mut ahead = record.additions.iter().filter(|it| it.lsn > start);
    let is_needed = ahead.clone().any(|it| it.has_removed);
    ahead.next().filter(|_| is_needed).cloned()
}

/// Whether the slot will never again decode anything from before this addition.
pub(super) fn is_past(addition: &Addition, slot: &Slot) -> bool {
    slot.restart >= Some(addition.lsn)
}

/// A warning of a young publication is overlooked, so this looks whether it was made again.
pub(super) fn require_unchanged(
    subscription: &Subscription,
    record: &ProviderRecord,
    provider: &mut Provider,
) -> Result<()> {
    let present = provider.require_publications(&subscription.publications)?;
    if !provider.has(Capability::SkipsMissingPublications) {
        return Ok(());
    }
    for (name, oid) in &present {
        let mut latest_first = record.additions.iter().rev();
        let known = latest_first.find_map(|addition| addition.added.get(name));
        if known.is_some_and(|known| known != oid) {
            return Err(failure!(
                ERRCODE_UNDEFINED_OBJECT,
                WAY_OUT,
                "publication \"{name}\" was dropped and made again on the provider"
            ));
        }
    }
    Ok(())
}

const WAY_OUT: &str = "The provider cannot send what was written without it, even once it exists \
    again. Start over with inflow.restart_subscription.";

/// The error gets the stream's position, so that it stands until the stream is past that.
pub(super) fn missing(cause: Report, position: Lsn) -> Box<ErrorReport> {
    let error = failure!(
        ERRCODE_UNDEFINED_OBJECT,
        WAY_OUT,
        "a publication did not exist on the provider when a change after {position} was made"
    );
    Box::new(ErrorReport {
        report: error.into_report().detail(cause.message),
        relation: None,
        row_key: None,
        lsn: Some(position),
    })
}
