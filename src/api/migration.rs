//! Moving a whole database.

use std::time::Duration;

use pgrx::PgLogLevel;

use super::subscriptions::require_free_name;
use super::{checks, duration, named, transaction_end};
use crate::catalog::migration::{Migration, Phase};
use crate::catalog::options::Options;
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::catalog::{self, run_as_user};
use crate::error::{Result, failure};
use crate::migrate::preflight::{self, Finding};
use crate::migrate::switch::{self, Request, StepTaken};
use crate::migrate::{self, freeze, publication};
use crate::origin::ReplicationOrigin;
use crate::pg::backend::conninfo::check_connection_string;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::{report, transaction, user};
use crate::problems::Problems;
use crate::provider::{ConnectOptions, Provider, usual_patience};
use crate::{quote, shmem};

pub fn preflight(call: &mut Call) -> Result<Reply> {
    catalog::require_matching_version()?;
    let publications: Option<Vec<String>> = call.get("publications")?;
    publications
        .as_deref()
        .map_or(Ok(()), checks::check_publications)?;
    let mut provider = Provider::connect(&ConnectOptions {
        conninfo: &call.get::<String>("connection")?,
        application_name: "pg_inflow preflight",
        needs_password: !server::is_superuser(user::current()),
        patience: usual_patience(),
    })?;
    let row = |it: Finding| {
        let severity = if it.is_error { "error" } else { "warning" };
        [severity.to_owned(), it.kind, it.object, it.problem, it.fix]
            .map(Some)
            .to_vec()
    };
    let findings = preflight::run(&mut provider, publications.as_deref())?;
    Ok(Reply::Rows(findings.into_iter().map(row).collect()))
}

fn require_superuser() -> Result<()> {
    if server::is_superuser(user::current()) {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_INSUFFICIENT_PRIVILEGE,
        "A migration creates roles, and objects that belong to them.",
        "must be superuser to migrate a database"
    ))
}

fn this_database() -> Result<String> {
    catalog::value("SELECT quote_ident(current_database())", &[])
}

pub fn migrate(call: &mut Call) -> Result<Reply> {
    require_superuser()?;
    shmem::require_preload()?;
    catalog::require_matching_version()?;
    let (name, id): (String, _) = (call.get("name")?, catalog::new_id());
    require_free_name(&name)?;
    let sql =
        "SELECT name FROM inflow.migration JOIN inflow.subscription_config ON id = subscription_id";
    if let Some(other) = catalog::first::<String>(sql, &[])? {
        return Err(failure!(
            ERRCODE_OBJECT_IN_USE,
            "End that one with inflow.finish_migration first.",
            "this database has migration \"{other}\" already"
        ));
    }
    let mut subscription = Subscription {
        id,
        owner_oid: user::current().into(),
        connection: Some(call.get("connection")?),
        // The worker makes it, so that a rollback leaves nothing on the provider.
        publications: Vec::new(),
        enabled: true,
        slot_name: checks::default_slot_name(&name),
        slot_state: SlotState::Wanted,
        skip_lsn: None,
        disabled_at_lsn: None,
        provider_wins_ties: false,
        options: Options {
            create_tables: true,
            follow_schema: true,
            // A table's owner may be bound by row security.
            run_as_owner: true,
            ..Options::default()
        },
        name,
    };
    let (mut provider, mut problems) = (subscription.connect(Purpose::Check)?, Problems::default());
    let set_replica_identity = call.get("set_replica_identity")?;
    checks::check_capacity(true, &mut problems)?;
    let status = checks::check_there(&mut subscription, &mut provider, &mut problems)?;
    checks::check_new_slot(
        &subscription.slot_name,
        &mut provider,
        &status,
        &mut problems,
    )?;
    let findings = preflight::run(&mut provider, None)?;
    let roles = findings.iter().filter(|it| it.kind == "missing_role");
    let roles = quote::list(roles, |it| quote::identifier(&it.object));
    preflight::note_errors(findings, set_replica_identity, &mut problems);
    problems.into_result(&subscription.name)?;
    if !roles.is_empty() {
        let notice = failure!(
            ERRCODE_SUCCESSFUL_COMPLETION,
            "Set their passwords with ALTER ROLE before the cut-over.",
            "roles are created without their passwords: {roles}"
        );
        report::ereport(PgLogLevel::NOTICE, notice);
    }
    subscription.publications.push(publication::name(id));
    subscription.save()?;
    Migration::insert(id, set_replica_identity)?;
    ProviderRecord::new(&provider).save(id)?;
    ReplicationOrigin::create(&subscription.origin_name())?;
    for sql in freeze::reserve(&this_database()?, &switch::operator(&subscription)?) {
        run_as_user(&sql)?;
    }
    transaction_end::register(&subscription).map(|()| Reply::Nothing)
}

/// Its steps commit over connections of their own, which would wait for the caller's writes.
fn to_switch(call: &Call) -> Result<Subscription> {
    require_superuser()?;
    let subscription = named(call)?;
    migrate::require(&subscription)?;
    if transaction::has_id() {
        return Err(failure!(
            ERRCODE_ACTIVE_SQL_TRANSACTION,
            "Call it by itself. No rollback undoes it.",
            "cannot switch or finish migration \"{}\" in a transaction that has written",
            subscription.name
        ));
    }
    Ok(subscription)
}

fn request(call: &Call) -> Result<Request> {
    Ok(Request {
        timeout: Duration::from_micros(duration(call, "timeout")? as u64),
        accept: call.get("accept")?,
    })
}

/// The caller's session is the one that is not ended, and so has the database's old setting.
fn reply(steps: Vec<StepTaken>, is_read_only: bool) -> Result<Reply> {
    spi::run(
        &format!("SET default_transaction_read_only = {is_read_only}"),
        &[],
        Plan::Once,
    )?;
    let row = |it: StepTaken| {
        let duration = format!("{} microseconds", it.duration.as_micros());
        [it.name.to_owned(), duration, it.detail].map(Some).to_vec()
    };
    Ok(Reply::Rows(steps.into_iter().map(row).collect()))
}

pub fn cut_over(call: &mut Call) -> Result<Reply> {
    let (subscription, fall_back) = (to_switch(call)?, call.get::<Option<String>>("fall_back")?);
    fall_back
        .as_ref()
        .map_or(Ok(()), |it| check_connection_string(it, false))?;
    reply(
        switch::cut_over(&subscription, &request(call)?, fall_back.as_deref())?,
        false,
    )
}

pub fn cut_back(call: &mut Call) -> Result<Reply> {
    reply(switch::cut_back(&to_switch(call)?, &request(call)?)?, true)
}

pub fn finish(call: &mut Call) -> Result<Reply> {
    switch::finish(&to_switch(call)?).map(|()| Reply::Nothing)
}

/// It would overwrite the live rows with those of the old database, or start from a slot that is gone.
pub(super) fn refuse_after_cut_over(subscription: &Subscription) -> Result<()> {
    if Migration::load(subscription.id)?.is_some_and(|it| it.phase.is_after_cut_over()) {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "End it with inflow.finish_migration.",
            "migration \"{}\" has been cut over",
            subscription.name
        ));
    }
    Ok(())
}

/// For a subscription that is about to go. With `is_provider_gone`, a migration ends on this side alone.
pub(super) fn before_removal(subscription: &Subscription, is_provider_gone: bool) -> Result<()> {
    let Some(migration) = Migration::load(subscription.id)? else {
        return Ok(());
    };
    if !is_provider_gone && subscription.origin()?.is_some() {
        return Err(failure!(
            ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
            "Call inflow.finish_migration. If the provider is gone for good, call inflow.drop_subscription with \
             drop_slot => false.",
            "subscription \"{}\" belongs to a migration",
            subscription.name
        ));
    }
    if migration.has_way_back && subscription.origin()?.is_some() {
        switch::abandon_way_back(subscription)?;
    }
    if migration.phase != Phase::CutBack {
        for sql in freeze::open_up(&this_database()?, &switch::operator(subscription)?) {
            run_as_user(&sql)?;
        }
    }
    Ok(())
}

/// A cut-over would pass with tables that no longer follow, or with two roles that may write here.
pub(super) fn check_alteration(before: &Subscription, after: &Subscription) -> Result<()> {
    let Some(migration) = Migration::load(after.id)? else {
        return Ok(());
    };
    // With these, a heal spares the rows that the provider no longer has.
    let keeps_rows = after.options.on_conflict.expects_local_writes();
    let fixed = [
        ("on_conflict", keeps_rows),
        ("origin", after.options.origin != before.options.origin),
        ("conflict_handler", after.options.conflict_handler.is_some()),
        ("mapping", after.options.mapping != before.options.mapping),
        ("publications", after.publications != before.publications),
        (
            "follow_schema",
            after.options.follow_schema != before.options.follow_schema,
        ),
        (
            "create_tables",
            after.options.create_tables != before.options.create_tables,
        ),
    ];
    if let Some((option, _)) = fixed.iter().find(|it| it.1) {
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Use create_subscription for a copy that differs.",
            "cannot change {option} of migration \"{}\"",
            after.name
        ));
    }
    if after.owner_oid != before.owner_oid && !migration.phase.is_after_cut_over() {
        let database = this_database()?;
        let [_, end_exemption] = freeze::open_up(&database, &switch::operator(before)?);
        let [_, exempt] = freeze::reserve(&database, &switch::operator(after)?);
        run_as_user(&end_exemption)?;
        run_as_user(&exempt)?;
    }
    Ok(())
}
