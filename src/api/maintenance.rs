//! Changing a subscription's course, and putting its tables right.

use pgrx::pg_sys::Oid;

use super::{owned, to_change, transaction_end};
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables;
use crate::catalog::{self, held};
use crate::ddl::publication_sync;
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::lock::Lock;
use crate::problems::Problems;
use crate::quarantine;
use crate::tablesync;

pub fn refresh(call: &mut Call) -> Result<Reply> {
    let subscription = to_change(call)?;
    let (mut provider, mut problems) = (subscription.connect(Purpose::Check)?, Problems::default());
    provider.require_publications(&subscription.publications)?;
    publication_sync::refresh(
        &subscription,
        &mut provider,
        call.get("copy_data")?,
        &mut problems,
    )?;
    problems.into_result(&subscription.name)?;
    catalog::tombstones::keep_triggers().map(|()| Reply::Nothing)
}

pub(super) fn not_subscribed(subscription: &Subscription, relation: Oid) -> Result<Error> {
    let (hint, table, name) = (
        "inflow.tables lists its tables.",
        catalog::table_name(relation)?,
        &subscription.name,
    );
    Ok(failure!(
        ERRCODE_UNDEFINED_OBJECT,
        hint,
        "table {table} is not part of subscription \"{name}\""
    ))
}

pub fn resync_table(call: &mut Call) -> Result<Reply> {
    let subscription = to_change(call)?;
    let relation = call.oid("relation")?;
    let tables = tables::load(subscription.id)?;
    let Some(table) = tables.iter().find(|table| table.local() == relation) else {
        return Err(not_subscribed(&subscription, relation)?);
    };
    // The copy can wait for a provider that is away, and checks again for itself.
    let published = match subscription.connect(Purpose::Check) {
        Ok(mut provider) => crate::mapping::published_tables(&subscription, &mut provider)?,
        Err(_) => Vec::new(),
    };
    let remote = published
        .iter()
        .find(|remote| remote.oid == table.remote_oid);
    tablesync::request_resync(&subscription, table, remote, call.get("delete_extra")?)?;
    transaction_end::log(
        &subscription,
        format!("will copy table \"{}\" again", table.label()),
    );
    Ok(Reply::Nothing)
}

pub fn skip_transaction(call: &mut Call) -> Result<Reply> {
    let (mut subscription, lsn) = (to_change(call)?, call.get::<Lsn>("lsn")?);
    let position = subscription.home_origin()?.progress(false)?;
    // A table's backlog holds transactions that the stream has passed.
    if lsn < position && tables::all_ready(subscription.id)? {
        let (hint, name) = (
            "Pass the error_lsn that inflow.subscriptions shows.",
            &subscription.name,
        );
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            hint,
            "subscription \"{name}\" is at {position}, and so past {lsn}"
        ));
    }
    subscription.skip_lsn = Some(lsn);
    subscription.save().map(|()| Reply::Nothing)
}

pub fn replay_quarantined(call: &mut Call) -> Result<Reply> {
    // The lock keeps a resync from taking its snapshot beside rows that have yet to commit.
    let subscription = to_change(call)?;
    catalog::money::require_readable(&subscription)?;
    quarantine::replay(&subscription).map(Reply::of)
}

pub fn discard_quarantined(call: &mut Call) -> Result<Reply> {
    let (subscription, id) = (owned(call)?, call.get::<i64>("id")?);
    transaction_end::announce(&subscription);
    Lock::Quarantine(subscription.id).take();
    if !held::is_quarantined(subscription.id, id)? {
        let (hint, name) = ("inflow.quarantine lists them.", &subscription.name);
        return Err(failure!(
            ERRCODE_UNDEFINED_OBJECT,
            hint,
            "subscription \"{name}\" has no quarantined transaction {id}"
        ));
    }
    held::delete(id).map(|()| Reply::Nothing)
}
