//! Reading a subscription's options, and checking them against both servers.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;

use super::check_name;
use crate::catalog::subscription::{
    self, Choice, Format, OnConflict, OnError, Options, OriginFilter, Subscription,
};
use crate::catalog::{self, held};
use crate::ddl::publication_sync::Problems;
use crate::error::{Result, failure};
use crate::pg::backend::function::Call;
use crate::pg::backend::server;
use crate::pg::{compat, report};
use crate::provider::{Capability, Provider, ProviderStatus, STARTED_AT};
use crate::quote;
use crate::rules::{self, Rules};
use crate::settings::MOST_APPLY_WORKERS;
use crate::shmem::SharedState;
use crate::worker::slot;

/// The choice that a word names. As in the server's settings, case does not matter, and `on` and
/// `off` have other spellings.
pub fn spelled<T: Choice>(given: &str) -> Option<T> {
    let given = given.to_ascii_lowercase();
    let word = match given.as_str() {
        "true" | "yes" | "1" => "on",
        "false" | "no" | "0" => "off",
        word => word,
    };
    T::ALL.iter().copied().find(|choice| choice.word() == word)
}

/// An option that is one of a few words. NULL keeps `present`, and without one is an error.
fn choice<T: Choice>(call: &Call, name: &str, present: Option<T>) -> Result<T> {
    if let (None, Some(present)) = (call.get::<Option<String>>(name)?, present) {
        return Ok(present);
    }
    one_of(name, &call.get::<String>(name)?)
}

/// An option that is a set of such words. It is kept in one order, with each word once.
fn choices<T: Choice>(call: &Call, name: &str, present: Option<Vec<T>>) -> Result<Vec<T>> {
    if let (None, Some(present)) = (call.get::<Option<Vec<String>>>(name)?, present) {
        return Ok(present);
    }
    let words: Vec<String> = call.get(name)?;
    let given = words.iter().map(|word| one_of(name, word));
    let given = given.collect::<Result<Vec<T>>>()?;
    let all = T::ALL.iter().copied();
    Ok(all.filter(|choice| given.contains(choice)).collect())
}

fn one_of<T: Choice>(name: &str, given: &str) -> Result<T> {
    spelled(given).ok_or_else(|| {
        let words = quote::list(T::ALL, |choice| format!("'{}'", choice.word()));
        failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Use one of {words}."),
            "invalid value for option \"{name}\": \"{given:.80}\""
        )
    })
}

/// An option that is on or off. NULL keeps `present`, and without one is an error.
fn flag(call: &Call, name: &str, present: Option<bool>) -> Result<bool> {
    match call.get::<Option<bool>>(name)?.or(present) {
        Some(value) => Ok(value),
        None => call.get(name),
    }
}

/// NULL keeps `present`, and `{}` is none.
fn mapping(call: &Call, name: &str, present: Option<Rules>) -> Result<Rules> {
    let Some(text) = call.get::<Option<String>>(name)? else {
        return Ok(present.unwrap_or_default());
    };
    let json = serde_json::from_str::<serde_json::Value>(&text);
    Rules::try_from(json.map_err(|error| {
        rules::invalid("$", error, "The manual's page on mapping has an example.")
    })?)
}

/// NULL keeps `present`, and `-` is none.
fn handler(call: &Call, name: &str, present: Option<Option<String>>) -> Result<Option<String>> {
    let function = match call.get::<Option<u32>>(name)? {
        None => return Ok(present.flatten()),
        Some(0) => return Ok(None),
        Some(oid) => Oid::from(oid),
    };
    let sql = "SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc
               WHERE oid = $1 AND oidvectortypes(proargtypes) = 'regclass, text, jsonb, jsonb' AND prorettype = 'jsonb'::regtype
                   AND prokind = 'f' AND NOT proretset";
    match catalog::first(sql, &[&function])? {
        None => Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "It must take (relation regclass, kind text, local_row jsonb, remote_row jsonb), and return jsonb.",
            "function {} cannot be a conflict_handler",
            catalog::value::<String>("SELECT $1::regprocedure::text", &[&function])?
        )),
        found => Ok(found),
    }
}

fn workers(call: &Call, name: &str, present: Option<i32>) -> Result<i32> {
    let count = match present {
        Some(present) => call.get::<Option<i32>>(name)?.unwrap_or(present),
        None => call.get(name)?,
    };
    if !(1..=MOST_APPLY_WORKERS as i32).contains(&count) {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Pass a number from 1 to {MOST_APPLY_WORKERS}."),
            "{count} is outside the valid range for {name}"
        ));
    }
    if count > 1 && !compat::SHARES_ORIGINS {
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Leave it at 1, or upgrade this server. The provider's version does not matter.",
            "{name} above 1 needs a subscriber of PostgreSQL 16 or later"
        ));
    }
    Ok(count)
}

pub fn read_options(call: &Call, present: Option<&Options>) -> Result<Options> {
    macro_rules! options {
        ($($name:ident: $read:ident),+) => {
            Options { $($name: $read(call, stringify!($name), present.cloned().map(|now| now.$name))?),+ }
        };
    }
    Ok(options!(
        create_tables: flag,
        format: choice,
        streaming: flag,
        two_phase: flag,
        origin: choice,
        failover: flag,
        run_as_owner: flag,
        synchronous_commit: choice,
        group_transactions: flag,
        on_conflict: choice,
        on_error: choice,
        follow_schema: flag,
        create_indexes: flag,
        group_through: choices,
        apply_workers: workers,
        mapping: mapping,
        conflict_handler: handler
    ))
}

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
