//! The SQL functions. They read arguments, check rights, and call the layers below.
//! The files in `sql/` declare them.

mod checks;
mod failure;
mod inbox;
mod maintenance;
mod migration;
mod options;
mod origins;
mod publications;
mod restart;
mod schema;
mod secrets;
mod slots;
mod slow;
mod status;
mod subscriptions;
mod switching;
mod transaction_end;
mod verify;
mod waiting;

use crate::catalog::subscription::Subscription;
use crate::error::{Result, failure};
use crate::pg::backend::entry::sql_functions;
use crate::pg::backend::function::Call;
use crate::pg::backend::server;
use crate::quote::LONGEST_NAME;
use crate::{catalog, shmem};

sql_functions! {
    inflow_create_subscription => subscriptions::create, secret;
    inflow_alter_subscription => subscriptions::alter, secret;
    inflow_enable_subscription => subscriptions::enable;
    inflow_disable_subscription => subscriptions::disable;
    inflow_drop_subscription => subscriptions::drop;
    inflow_restart_subscription => restart::restart;
    inflow_subscription_connection => subscriptions::connection;
    inflow_refresh_subscription => maintenance::refresh;
    inflow_resync_table => maintenance::resync_table;
    inflow_skip_transaction => maintenance::skip_transaction;
    inflow_replay_quarantined => maintenance::replay_quarantined;
    inflow_discard_quarantined => maintenance::discard_quarantined;
    inflow_sync_sequences => verify::sync_sequences;
    inflow_verify => verify::verify;
    inflow_schema_diff => schema::diff;
    inflow_preflight => migration::preflight, secret;
    inflow_migrate => migration::migrate, secret;
    inflow_cut_over => migration::cut_over, secret;
    inflow_cut_back => migration::cut_back;
    inflow_finish_migration => migration::finish;
    inflow_wait_until_current => waiting::until_current;
    inflow_wait_for_lsn => waiting::for_lsn;
    inflow_adopt_subscription => switching::adopt;
    inflow_release_subscription => switching::release;
    inflow_worker_status => status::workers;
    inflow_worker_failure => failure::of_subscription;
    inflow_seal => secrets::seal, secret;
    inflow_unseal => secrets::unseal, secret;
    inflow_record_owner => secrets::record_owner;
    inflow_is_built_in_worker => secrets::is_built_in_worker;
    inflow_copy_status => status::copies;
    inflow_table_counts => status::table_counts;
    inflow_probe_findings => status::probe_findings;
    inflow_reset_counts => status::reset_counts;
    inflow_slow_because => slow::because;
    inflow_inbox_status => inbox::status;
    inflow_log_change => inbox::log_change;
    inflow_enable_inbox => inbox::enable;
    inflow_disable_inbox => inbox::disable;
    inflow_create_inbox => inbox::create;
    inflow_alter_inbox => inbox::alter;
    inflow_drop_inbox => inbox::drop;
    inflow_backfill_inbox => inbox::backfill;
    inflow_upgrade_inboxes => inbox::upgrade;
    inflow_grant_inbox => inbox::grant;
    inflow_claim_events => inbox::claim;
    inflow_ack_events => inbox::acknowledge;
    inflow_fail_event => inbox::fail;
    inflow_release_event => inbox::release;
    inflow_extend_lease => inbox::extend_lease;
    inflow_discard_dead_events => inbox::discard;
    inflow_requeue_dead_events => inbox::requeue;
    inflow_origin_create => origins::create;
    inflow_origin_find => origins::find;
    inflow_origin_drop => origins::drop;
    inflow_origin_advance => origins::advance;
    inflow_origin_progress => origins::progress;
    inflow_origin_session_setup => origins::session_setup;
    inflow_origin_session_reset => origins::session_reset;
    inflow_origin_session_progress => origins::session_progress;
    inflow_origin_transaction_setup => origins::transaction_setup;
}

fn check_name(what: &str, name: &str) -> Result<()> {
    let hint = format!("A name has 1 to {LONGEST_NAME} bytes.");
    match name.len() {
        0 => Err(failure!(
            ERRCODE_INVALID_NAME,
            hint,
            "the name of a {what} must not be empty"
        )),
        1..=LONGEST_NAME => Ok(()),
        _ => Err(failure!(
            ERRCODE_NAME_TOO_LONG,
            hint,
            "the {what} name \"{name:.LONGEST_NAME$}...\" is too long"
        )),
    }
}

/// The subscription that the argument `name` names, whoever owns it.
fn named(call: &Call) -> Result<Subscription> {
    catalog::require_matching_version()?;
    let name: String = call.get("name")?;
    check_name("subscription", &name)?;
    Subscription::named(&name)
}

/// The same, if it is the caller's own.
fn owned(call: &Call) -> Result<Subscription> {
    let subscription = named(call)?;
    if !server::acts_for(subscription.owner()) {
        let (hint, name) = (
            "Call this as its owner, or as a superuser.",
            &subscription.name,
        );
        return Err(failure!(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            hint,
            "must be owner of subscription \"{name}\""
        ));
    }
    Ok(subscription)
}

/// The same, locked, to be changed. Its worker hears of that when the transaction ends.
fn to_change(call: &Call) -> Result<Subscription> {
    Subscription::lock(owned(call)?.id)?;
    let subscription = owned(call)?;
    if shmem::require_preload().is_ok() {
        transaction_end::announce(&subscription);
    }
    Ok(subscription)
}

/// A duration in microseconds, which must be neither negative nor absurd.
fn duration(call: &Call, name: &str) -> Result<i64> {
    const CENTURY: i64 = 100 * 366 * 86_400_000_000;
    match call.get(name)? {
        micros @ 0..=CENTURY => Ok(micros),
        _ => Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Pass an interval from zero to 100 years.",
            "argument \"{name}\" is out of range"
        )),
    }
}

fn optional_duration(call: &Call, name: &str) -> Result<Option<i64>> {
    call.get::<Option<i64>>(name)?
        .map(|_| duration(call, name))
        .transpose()
}
