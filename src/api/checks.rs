//! Checking a subscription against both servers.

use pgrx::PgLogLevel;

use super::check_name;
use crate::catalog::options::{Format, OnConflict, OnError, OriginFilter};
use crate::catalog::subscription::{self, Subscription};
use crate::catalog::{self, held};
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::{compat, report};
use crate::problems::Problems;
use crate::provider::{Capability, Provider, ProviderStatus, STARTED_AT};
use crate::rules::{self};
use crate::shmem::SharedState;
use crate::worker::slot;

pub fn check_publications(names: &[String]) -> Result<()> {
    if names.is_empty() {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Name at least one.",
            "a subscription needs a publication"
        ));
    }
    for (place, name) in names.iter().enumerate() {
        check_name("publication", name)?;
        if names[..place].contains(name) {
            return Err(failure!(
                ERRCODE_DUPLICATE_OBJECT,
                "Name each once.",
                "publication name \"{name}\" used more than once"
            ));
        }
    }
    Ok(())
}

fn fits_a_slot_name(character: char) -> bool {
    matches!(character, 'a'..='z' | '0'..='9' | '_')
}

pub fn check_slot_name(name: &str) -> Result<()> {
    check_name("replication slot", name)?;
    if name.chars().all(fits_a_slot_name) {
        return Ok(());
    }
    let hint = "Use lower case letters, numbers and the underscore.";
    Err(failure!(
        ERRCODE_INVALID_NAME,
        hint,
        "replication slot name \"{name}\" contains an invalid character"
    ))
}

/// The subscription's name itself where a slot can have it. Otherwise what fits of it, and a hash
/// of the whole.
pub fn default_slot_name(name: &str) -> String {
    if name.chars().all(fits_a_slot_name) {
        return name.to_owned();
    }
    let plain: String = name
        .to_lowercase()
        .chars()
        .map(|c| if fits_a_slot_name(c) { c } else { '_' })
        .take(54)
        .collect();
    format!(
        "{plain}_{:08x}",
        server::stable_hash(name.as_bytes(), 0) as u32
    )
}

/// What this server must have for the subscription's owner and options.
pub fn check_here(subscription: &Subscription, problems: &mut Problems) -> Result<()> {
    let options = &subscription.options;
    let mut require = |met: bool, hint: &str, problem: &str| {
        if !met {
            problems.add(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                hint,
                "{problem}"
            ));
        }
    };
    require(
        options.policies().all(|it| it != OnConflict::NewestWins) || server::tracks_commit_times(),
        "Set track_commit_timestamp = on here, and restart the server.",
        "on_conflict => 'newest_wins' needs track_commit_timestamp",
    );
    require(
        !options.two_phase || !options.policies().any(|it| options.is_two_way(it)),
        "Turn two_phase off. The two servers would give a prepared transaction different times.",
        "two_phase cannot be used with origin => 'none' and on_conflict => 'newest_wins'",
    );
    require(
        !options.two_phase || server::number_setting(c"max_prepared_transactions") > 0,
        "Raise max_prepared_transactions here, and restart the server.",
        "two_phase needs max_prepared_transactions above 0",
    );
    require(
        options.format != Format::Binary
            || (options.on_error != OnError::Quarantine
                && held::quarantined(subscription.id)?.is_empty()),
        "Use format => 'auto'.",
        "format => 'binary' cannot be used with a quarantine, whose changes must stay readable",
    );
    require(
        options.format != Format::Binary || !options.mapping.has_expressions(),
        "Use format => 'auto'.",
        "format => 'binary' cannot be used with the expressions of a mapping",
    );
    let sql = "SELECT rolcanlogin AND has_database_privilege(oid, current_database(), 'CONNECT') FROM pg_roles WHERE oid = $1";
    require(
        catalog::first(sql, &[&subscription.owner()])? == Some(true),
        "Its worker connects as that role, which needs LOGIN and CONNECT.",
        "the subscription's owner cannot connect to this database",
    );
    Ok(())
}

/// Two subscriptions with one `source` would take each other's rows for their own. Call this once it is saved.
pub fn require_own_source(subscription: &Subscription) -> Result<()> {
    let sql = "SELECT subscription_id FROM inflow.subscription_table WHERE subscription_id <> $1
                   AND relation IN (SELECT relation FROM inflow.subscription_table WHERE subscription_id = $1) GROUP BY 1";
    let source = &subscription.options.mapping.source;
    for id in catalog::query::<i64>(sql, &[&subscription.id])? {
        if let Some(other) = Subscription::by_id(id)?
            .filter(|it| !source.is_empty() && it.options.mapping.source == *source)
        {
            let problem = format!(
                "subscription \"{}\" has that source, and one of the same tables",
                other.name
            );
            return Err(rules::invalid(
                "$.source",
                problem,
                "Give each subscription a value of its own.",
            ));
        }
    }
    Ok(())
}

/// Whether this server has room for one more subscription.
pub fn check_capacity(enabled: bool, problems: &mut Problems) -> Result<()> {
    let (setting, capacity) = compat::origin_capacity();
    if subscription::origin_count()? >= capacity.into() {
        let hint = format!("Raise {setting} here, and restart the server.");
        problems.add(failure!(
            ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            hint,
            "no replication origin is free"
        ));
    }
    // Subscriptions that are between two tries need their place too.
    let waiting = SharedState::in_use().filter(|entry| entry.needs_worker());
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE backend_type NOT IN (
                   'client backend', 'walsender', 'autovacuum launcher', 'autovacuum worker', 'archiver', 'background writer',
                   'checkpointer', 'walwriter', 'walsummarizer', 'io worker', 'parallel worker', 'pg_inflow scout', 'pg_inflow copier',
                   'pg_inflow parallel worker', 'pg_inflow probe')";
    if enabled
        && catalog::value::<u64>(sql, &[])? + waiting.count() as u64
            >= server::number_setting(c"max_worker_processes")
    {
        let hint = "Raise max_worker_processes here, and restart the server.";
        problems.add(failure!(
            ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            hint,
            "no background worker is free"
        ));
    }
    Ok(())
}

/// What the provider must have. It also settles who wins a tie.
pub fn check_there(
    subscription: &mut Subscription,
    provider: &mut Provider,
    problems: &mut Problems,
) -> Result<ProviderStatus> {
    let options = &subscription.options;
    for (wanted, capability) in [
        (options.format == Format::Binary, Capability::Binary),
        (options.streaming, Capability::Streaming),
        (options.two_phase, Capability::TwoPhase),
        (
            options.origin == OriginFilter::None,
            Capability::OriginFilter,
        ),
        (options.failover, Capability::Failover),
    ] {
        if wanted {
            problems.check(provider.require(capability));
        }
    }
    if !provider.has(Capability::Truncate) && !options.follow_schema {
        let warning = failure!(
            ERRCODE_WARNING,
            "Set follow_schema => true, or call inflow.resync_table after each TRUNCATE.",
            "the provider runs PostgreSQL 10, which does not publish TRUNCATE"
        );
        report::ereport(PgLogLevel::WARNING, warning);
    }
    let status = provider.status()?;
    let level = &status.wal_level;
    if level != "logical" {
        let hint = "Set wal_level = logical there, and restart it.";
        problems.add(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            hint,
            "the provider's wal_level is {level}"
        ));
    }
    problems.check(provider.require_publications(&subscription.publications));
    // Servers that were cloned from one another share an identifier, but not the moment of their
    // start.
    let theirs = (
        provider.identity().system,
        provider.identity().database,
        status.started_at,
    );
    let started_at = catalog::value(&format!("SELECT {STARTED_AT}"), &[])?;
    let ours = (
        server::system_identifier(),
        server::database().to_u32(),
        started_at,
    );
    if theirs == ours {
        let hint = "Each change would be applied again, for ever. Name another database.";
        problems.add(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            hint,
            "the connection leads to this very database"
        ));
    }
    subscription.provider_wins_ties = theirs > ours;
    Ok(status)
}

pub fn check_new_slot(
    name: &str,
    provider: &mut Provider,
    status: &ProviderStatus,
    problems: &mut Problems,
) -> Result<()> {
    if provider.slot(name)?.is_some() {
        problems.add(slot::name_is_taken(name));
    } else if status.free_slots < 1 {
        let hint =
            "Raise max_replication_slots there and restart it, or drop a slot that nothing uses.";
        problems.add(failure!(
            ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            hint,
            "all replication slots of the provider are in use"
        ));
    }
    Ok(())
}

/// A slot that someone else has made. The subscription takes its `failover` from it.
pub fn check_given_slot(
    subscription: &mut Subscription,
    provider: &mut Provider,
    problems: &mut Problems,
) -> Result<()> {
    match provider.slot(&subscription.slot_name)? {
        Some(slot) if slot.fits => subscription.options.failover |= slot.failover,
        _ => {
            let (hint, name) = (
                "Make it there with pg_create_logical_replication_slot.",
                &subscription.slot_name,
            );
            problems.add(failure!(
                ERRCODE_UNDEFINED_OBJECT,
                hint,
                "the provider's database has no pgoutput slot \"{name}\""
            ));
        }
    }
    Ok(())
}
