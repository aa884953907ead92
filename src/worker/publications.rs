//! Publications that do not exist at every position of the stream.
//!
//! The provider looks a publication up as of each change. If it was missing then, a provider before
//! 18 fails, and a later one warns and leaves the change out. Both stop us, since changes would be
//! lost. But one that was added to the subscription is not needed for what came before: an older
//! provider is asked for the earlier publications up to there, and a later one may warn. If one
//! was taken out, every provider is asked for the earlier ones, since it may alone have held a table.

use pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;

use crate::catalog::errors::ErrorReport;
use crate::catalog::provider_record::{ProviderRecord, PublicationChange};
use crate::error::{Error, Report, failure};
use crate::lsn::Lsn;
use crate::provider::slot::Slot;

/// The publications of which the provider may warn from `start` on, each for the changes before a
/// position. Once the stream is past the removal of one, any warning means that a change is lost.
pub(super) fn excused(record: &ProviderRecord, start: Lsn) -> Vec<(String, Lsn)> {
    let latest_first = record.changes.iter().rev();
    let changes = latest_first.take_while(|it| !it.has_removed || it.lsn > start);
    let names = changes.flat_map(|it| it.may_be_missing.iter().map(|name| (name.clone(), it.lsn)));
    names.collect()
}

/// Where the stream must go first from `start`, if a publication that it still needs was taken out.
pub(super) fn needed_detour(record: &ProviderRecord, start: Lsn) -> Option<PublicationChange> {
    let mut ahead = record.changes.iter().filter(|it| it.lsn > start);
    let is_needed = ahead.clone().any(|it| it.has_removed);
    ahead.next().filter(|_| is_needed).cloned()
}

/// Whether the slot will never again decode anything from before this change.
pub(super) fn is_past(change: &PublicationChange, slot: &Slot) -> bool {
    slot.restart >= Some(change.lsn)
}

/// The error gets the stream's position, so that it stands until the stream is past that.
pub(super) fn missing(cause: Report, position: Lsn) -> Box<ErrorReport> {
    let error = failure!(
        ERRCODE_UNDEFINED_OBJECT,
        "The provider cannot send what was written without it, even once it exists again. Start over \
         with inflow.restart_subscription.",
        "a publication did not exist on the provider when a change after {position} was made"
    );
    Box::new(ErrorReport {
        report: error.into_report().detail(cause.message),
        relation: None,
        row_key: None,
        lsn: Some(position),
    })
}

/// It keeps the provider's message, by which a change of publications knows of this stop.
pub(super) fn different_columns(cause: Report, position: Lsn) -> Box<ErrorReport> {
    let hint = "Mending a column list comes too late for the changes that were made. Take one of those \
        publications out with inflow.alter_subscription. If this error stays, start over with \
        inflow.restart_subscription.";
    let error = Report::new(ERRCODE_FEATURE_NOT_SUPPORTED, cause.message).hint(hint);
    Box::new(ErrorReport {
        lsn: Some(position),
        ..*Box::from(Error::from(error))
    })
}

/// For any other change that the provider cannot send, such as one on which a row filter fails.
pub(super) fn with_way_out(mut error: Box<ErrorReport>) -> Box<ErrorReport> {
    let hint = "The provider sends a change with the publications as they stood when it was made. If \
        one of those is the cause, mend it, and start over with inflow.restart_subscription.";
    error.report.hint.get_or_insert_with(|| hint.to_owned());
    error
}
