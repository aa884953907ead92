//! Changing a subscription's publications, with no change lost that the stream has yet to bring.
//!
//! The provider decodes each change with the publications as they stood when it was made. So the
//! worker must know which ones the subscription had until the call.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::catalog::provider_record::{ProviderRecord, PublicationChange};
use crate::catalog::subscription::Subscription;
use crate::catalog::{errors, tables};
use crate::ddl::gaps::Earlier;
use crate::error::{Result, failure};
use crate::mapping;
use crate::provider::{Capability, Provider, Refusal};

/// Enough for the short transactions that a busy provider always has.
const OLDER_WRITERS_END_IN: Duration = Duration::from_secs(2);

/// A [`PublicationChange`] that has no position yet, since the worker may still be running.
pub struct PreparedChange {
    may_be_missing: Vec<String>,
    earlier: Vec<String>,
    has_removed: bool,
}

/// `None` if the list stays as it is.
pub fn earlier<'a>(before: &'a Subscription, after: &Subscription) -> Result<Option<Earlier<'a>>> {
    if before.publications == after.publications {
        return Ok(None);
    }
    let refusal = errors::standing_message(before.id)?.and_then(|it| Refusal::in_message(&it));
    Ok(Some(Earlier {
        publications: &before.publications,
        is_given_up: refusal == Some(Refusal::DifferentColumns),
    }))
}

/// Call it before the refresh. `None` if the stream needs no care, or if a new publication is
/// missing, which the caller's checks report.
pub fn prepare_change(
    before: &Earlier,
    after: &Subscription,
    provider: &mut Provider,
) -> Result<Option<PreparedChange>> {
    let present = provider.publication_names()?;
    if !after.publications.iter().all(|it| present.contains(it)) {
        return Ok(None);
    }
    let mut added = after.publications.clone();
    added.retain(|name| !before.publications.contains(name));
    let mut earlier = before.publications.to_vec();
    let mut has_removed = earlier.iter().any(|it| !after.publications.contains(it));
    let skips_missing = provider.has(Capability::SkipsMissingPublications);
    if has_removed {
        require_no_older_writer(&after.publications, provider)?;
    } else if added.is_empty() {
        return Ok(None);
    } else if !skips_missing {
        require_no_older_writer(&added, provider)?;
    }

    // If a name is gone, some changes may be beyond reach, and the refresh warns of their tables.
    let (left, gone): (Vec<_>, Vec<_>) =
        earlier.iter().cloned().partition(|it| present.contains(it));
    if !gone.is_empty() && skips_missing {
        // Each change is sent under whichever names there were, with a warning of the others.
        if keeps_columns(after, provider)? {
            earlier.extend(added.clone());
        }
        added.extend(gone);
    } else if left.is_empty() {
        // An older provider fails on a missing name, so these are asked for only if the new ones fail.
        has_removed = false;
    } else {
        earlier = left;
    }
    if before.is_given_up {
        // An older provider needs some publication for the time before the new ones existed. Those
        // that stay agree on their columns, and so does any one alone.
        has_removed = false;
        let stays = |it: &String| after.publications.contains(it);
        match before.publications.iter().any(stays) {
            true => earlier.retain(stays),
            false => earlier.truncate(1),
        }
    }
    Ok(Some(PreparedChange {
        may_be_missing: added,
        earlier,
        has_removed,
    }))
}

/// The provider refuses to send with publications that list different columns of one table.
fn keeps_columns(subscription: &Subscription, provider: &mut Provider) -> Result<bool> {
    let known = tables::load(subscription.id)?;
    let layouts: FxHashMap<_, _> = known
        .iter()
        .map(|it| (it.remote_oid, &it.remote_layout))
        .collect();
    let published = mapping::published_tables(subscription, provider)?;
    Ok(published.iter().all(|it| {
        layouts
            .get(&it.oid)
            .is_none_or(|layout| layout.has_columns_of(it))
    }))
}

/// Such a transaction commits after the call, but its changes are from before the publications
/// held their tables. The provider would leave them out, or fail on them for ever.
fn require_no_older_writer(publications: &[String], provider: &mut Provider) -> Result<()> {
    match provider.wait_for_older_writers(publications, OLDER_WRITERS_END_IN)? {
        None => Ok(()),
        Some(writer) => Err(failure!(
            ERRCODE_OBJECT_IN_USE,
            "Its changes could not be sent with the new publications. Try again when it has ended.",
            "{writer} on the provider began to write before the publications were last changed there"
        )),
    }
}

/// The worker must be stopped.
pub fn record_change(
    subscription: &Subscription,
    change: PreparedChange,
    provider: &mut Provider,
) -> Result<()> {
    let mut record = ProviderRecord::load_or_learn(subscription, provider)?;
    record.changes.push(PublicationChange {
        lsn: provider.position_after_commits()?,
        may_be_missing: change.may_be_missing,
        earlier: change.earlier,
        has_removed: change.has_removed,
    });
    record.save(subscription.id)
}
