//! A subscription's life: creating, altering, starting, stopping and dropping it.

use pgrx::PgLogLevel;

use super::{
    check_name, checks, migration, owned, publications, slots, to_change, transaction_end,
};
use crate::catalog::options::Format;
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::catalog::{self, conflicts, tombstones};
use crate::ddl::publication_sync;
use crate::error::{Result, failure};
use crate::mapping;
use crate::origin::ReplicationOrigin;
use crate::pg::backend::conninfo::check_connection_string;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::pg::{report, user};
use crate::problems::Problems;
use crate::provider::Capability;
use crate::shmem;

pub fn require_free_name(name: &str) -> Result<()> {
    check_name("subscription", name)?;
    match Subscription::by_name(name)? {
        Some(_) => Err(failure!(
            ERRCODE_DUPLICATE_OBJECT,
            "Choose another name.",
            "subscription \"{name}\" already exists"
        )),
        None => Ok(()),
    }
}

pub fn create(call: &mut Call) -> Result<Reply> {
    shmem::require_preload()?;
    catalog::require_matching_version()?;
    let name: String = call.get("name")?;
    require_free_name(&name)?;
    let (copy_data, create_slot) = (call.get("copy_data")?, call.get("create_slot")?);
    let mut subscription = Subscription {
        id: catalog::new_id(),
        owner_oid: user::current().into(),
        connection: Some(call.get("connection")?),
        publications: call.get("publications")?,
        enabled: call.get("enabled")?,
        slot_name: call
            .get::<Option<String>>("slot_name")?
            .unwrap_or_else(|| checks::default_slot_name(&name)),
        slot_state: if create_slot {
            SlotState::Wanted
        } else {
            SlotState::Given
        },
        skip_lsn: None,
        disabled_at_lsn: None,
        provider_wins_ties: false,
        options: super::options::read_options(call, None)?,
        name,
    };
    checks::check_publications(&subscription.publications)?;
    checks::check_slot_name(&subscription.slot_name)?;

    let mut problems = Problems::default();
    checks::check_here(&subscription, &mut problems)?;
    checks::check_capacity(subscription.enabled, &mut problems)?;
    let mut record = None;
    if let Some(mut provider) = problems.check(subscription.connect(Purpose::Check)) {
        record = Some(ProviderRecord::new(&provider));
        let status = checks::check_there(&mut subscription, &mut provider, &mut problems)?;
        if create_slot {
            checks::check_new_slot(
                &subscription.slot_name,
                &mut provider,
                &status,
                &mut problems,
            )?;
        } else {
            checks::check_given_slot(&mut subscription, &mut provider, &mut problems)?;
        }
        if !subscription.options.mapping.is_empty()
            && provider.has_publications(&subscription.publications)?
        {
            mapping::check(
                &subscription.options.mapping,
                &provider.picture(&subscription.publications)?,
            )?;
        }
        publication_sync::refresh(&subscription, &mut provider, copy_data, &mut problems)?;
        catalog::money::warn_of_decimals(&subscription, &mut provider)?;
    }
    problems.into_result(&subscription.name)?;
    subscription.save()?;
    checks::require_own_source(&subscription)?;
    tombstones::keep_triggers()?;
    if !copy_data {
        conflicts::take_over_present_rows(subscription.id)?;
    }
    record.map_or(Ok(()), |record| record.save(subscription.id))?;
    ReplicationOrigin::create(&subscription.origin_name())?;
    if !subscription.enabled && subscription.options.failover {
        slots::set_failover_at_commit(&subscription)?;
    }
    transaction_end::register(&subscription)?;
    Ok(Reply::Nothing)
}

/// The subscription with its processes stopped, as they left it.
pub fn stopped(call: &Call) -> Result<Subscription> {
    transaction_end::stop_workers(&to_change(call)?);
    owned(call)
}

pub fn alter(call: &mut Call) -> Result<Reply> {
    let before = to_change(call)?;
    let mut after = before.clone();
    after.options = super::options::read_options(call, Some(&before.options))?;
    after.connection = call
        .get::<Option<String>>("connection")?
        .or(after.connection);
    let publications: Option<Vec<String>> = call.get("publications")?;
    let refreshes = publications.is_some();
    after.publications = publications.unwrap_or(after.publications);
    after.slot_name = call
        .get::<Option<String>>("slot_name")?
        .unwrap_or(after.slot_name);
    after.owner_oid = call.get::<Option<u32>>("owner")?.unwrap_or(after.owner_oid);
    after.name = call
        .get::<Option<String>>("new_name")?
        .unwrap_or(after.name);
    checks::check_publications(&after.publications)?;
    checks::check_slot_name(&after.slot_name)?;
    if after.name != before.name {
        require_free_name(&after.name)?;
    }
    if after.owner_oid != before.owner_oid
        && !crate::pg::compat::can_set_role(user::current(), after.owner())
    {
        let (hint, role) = (
            "A subscription can be given only to a role that you can become.",
            user::name(after.owner()),
        );
        return Err(failure!(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            hint,
            "must be able to SET ROLE \"{role}\""
        ));
    }
    check_connection_string(after.connection()?, !server::is_superuser(after.owner()))?;

    let mut problems = Problems::default();
    checks::check_here(&after, &mut problems)?;
    // A new connection alone is not tried, since the provider that it names may not be there yet.
    let demands =
        |of: &Subscription| (of.options.two_phase, of.options.origin, of.options.failover);
    let needs_newer =
        |of: &Subscription| (of.options.streaming, of.options.format == Format::Binary);
    let is_old = ProviderRecord::load(after.id)?
        .is_some_and(|it| !Capability::Streaming.is_in(it.identity.major));
    let remaps = after.options.mapping != before.options.mapping;
    super::migration::check_alteration(&before, &after)?;
    let asks_provider = refreshes
        || remaps
        || demands(&after) != demands(&before)
        || (is_old && needs_newer(&after) != needs_newer(&before));
    let mut provider = asks_provider
        .then(|| problems.check(after.connect(Purpose::Check)))
        .flatten();
    let mut change = None;
    if let Some(provider) = &mut provider {
        checks::check_there(&mut after, provider, &mut problems)?;
        let earlier = publications::earlier(&before, &after)?;
        if let Some(earlier) = &earlier {
            change = publications::prepare_change(earlier, &after, provider)?;
        }
        if before.options.two_phase
            && !after.options.two_phase
            && (!provider.has(Capability::TwoPhaseOff) || !before.prepared()?.is_empty())
        {
            let hint = "That needs PostgreSQL 18 on the provider, and no transaction that is still prepared.";
            problems.add(failure!(
                ERRCODE_FEATURE_NOT_SUPPORTED,
                hint,
                "cannot turn two_phase off for subscription \"{}\"",
                after.name
            ));
        }
        if remaps {
            stopped(call)?;
            crate::ddl::remap::run(&before, &after, provider, &mut problems)?;
        }
        if refreshes {
            let copy_data = call.get::<Option<bool>>("copy_data")?.unwrap_or(true);
            publication_sync::refresh_from(earlier, &after, provider, copy_data, &mut problems)?;
        }
    }
    problems.into_result(&after.name)?;
    if after != before {
        // A worker that has the old settings must not apply, or copy, anything after this commits.
        after.slot_state = stopped(call)?.slot_state;
        if after.slot_name != before.slot_name && after.slot_state == SlotState::Creating {
            let hint = "Try again when it is there.";
            return Err(failure!(
                ERRCODE_OBJECT_IN_USE,
                hint,
                "subscription \"{}\" is making its slot",
                after.name
            ));
        }
        if !after.options.follow_schema {
            crate::ddl::default_partition::require_none_waiting(&after)?;
        }
        after.save()?;
        checks::require_own_source(&after)?;
        tombstones::keep_triggers()?;
        if after.options.create_indexes && !before.options.create_indexes {
            crate::ddl::owed::owe_all_indexes(&after)?;
        }
        if let Some((change, provider)) = change.zip(provider.as_mut()) {
            publications::record_change(&after, change, provider)?;
        }
    }
    let enabled: Option<bool> = call.get("enabled")?;
    if after.options.failover != before.options.failover && !enabled.unwrap_or(after.enabled) {
        slots::set_failover_at_commit(&after)?;
    }
    match enabled {
        Some(true) => start(after),
        Some(false) => stop(after),
        None if after.owner_oid != before.owner_oid && after.origin()?.is_some() => {
            transaction_end::register(&after).map(|()| Reply::Nothing)
        }
        None => Ok(Reply::Nothing),
    }
}

pub fn enable(call: &mut Call) -> Result<Reply> {
    start(to_change(call)?)
}

fn start(mut subscription: Subscription) -> Result<Reply> {
    shmem::require_preload()?;
    migration::refuse_after_cut_over(&subscription)?;
    // One that was disabled before a dump or an upgrade knows its position. If another copy of it
    // has used the slot since, the worker finds the slot ahead of that position, and refuses.
    if let (None, Some(position)) = (subscription.origin()?, subscription.disabled_at_lsn) {
        ReplicationOrigin::create(&subscription.origin_name())?.advance(position)?;
        conflicts::take_over_present_rows(subscription.id)?;
    }
    subscription.home_origin()?;
    (subscription.enabled, subscription.disabled_at_lsn) = (true, None);
    subscription.save()?;
    transaction_end::register(&subscription)?;
    Ok(Reply::Nothing)
}

pub fn disable(call: &mut Call) -> Result<Reply> {
    stop(stopped(call)?)
}

fn stop(mut subscription: Subscription) -> Result<Reply> {
    transaction_end::stop_workers(&subscription);
    if let Some(origin) = subscription.origin()? {
        // A dump holds no prepared transaction, so with one the position would not be the whole
        // truth.
        let is_whole =
            subscription.slot_state == SlotState::Ready && subscription.prepared()?.is_empty();
        subscription.disabled_at_lsn = Some(origin.progress(true)?).filter(|_| is_whole);
    }
    subscription.enabled = false;
    subscription.save().map(|()| Reply::Nothing)
}

pub fn warn_of_prepared(subscription: &Subscription) -> Result<()> {
    for gid in subscription.prepared()? {
        let hint = "It holds its locks until you run COMMIT PREPARED or ROLLBACK PREPARED.";
        report::ereport(
            PgLogLevel::WARNING,
            failure!(
                ERRCODE_WARNING,
                hint,
                "prepared transaction \"{gid}\" is left behind"
            ),
        );
    }
    Ok(())
}

pub fn drop(call: &mut Call) -> Result<Reply> {
    catalog::require_matching_version()?;
    let (drop_slot, if_exists): (bool, bool) = (call.get("drop_slot")?, call.get("if_exists")?);
    if if_exists && Subscription::by_name(&call.get::<String>("name")?)?.is_none() {
        return Ok(Reply::Nothing);
    }
    migration::before_removal(&owned(call)?, !drop_slot)?;
    let subscription = stopped(call)?;
    match subscription.origin()? {
        Some(origin) => {
            if drop_slot {
                slots::drop_at_commit(&subscription)?;
            }
            // A rollback would not bring back its progress.
            transaction_end::before_commit(move || origin.drop());
        }
        None => {
            let (hint, slot) = (
                "If no other database uses it, drop it on the provider.",
                &subscription.slot_name,
            );
            let notice = failure!(
                ERRCODE_SUCCESSFUL_COMPLETION,
                hint,
                "replication slot \"{slot}\" stays, since the subscription was made elsewhere"
            );
            report::ereport(PgLogLevel::NOTICE, notice);
        }
    }
    warn_of_prepared(&subscription)?;
    subscription.delete()?;
    transaction_end::unregister(&subscription);
    Ok(Reply::Nothing)
}

pub fn connection(call: &mut Call) -> Result<Reply> {
    Ok(Reply::of(owned(call)?.connection()?))
}
