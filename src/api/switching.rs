//! Taking over a built-in subscription, and handing one back.
//!
//! The position moves by renaming the replication origin. That is an ordinary change of a catalog
//! row, so it commits or rolls back with all the rest, and exactly one of the two subscribers is in
//! charge whatever happens.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::subscriptions::{require_free_name, stopped};
use super::{checks, transaction_end};
use crate::catalog::choice::Choice;
use crate::catalog::conflicts;
use crate::catalog::options::{Format, OnError, Options, OriginFilter};
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::catalog::tables::{self, TableState};
use crate::catalog::{self, held, run_as_user};
use crate::error::{Error, Result, failure};
use crate::origin::ReplicationOrigin;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::user::{self, LocalSettings};
use crate::pg::{compat, modify};
use crate::problems::Problems;
use crate::provider::Capability;
use crate::quote::{self, identifier, literal};
use crate::relmap;
use crate::{crash_point, shmem};

const THIS_ONE: &str = "FROM pg_subscription AS s
    WHERE subname = $1 AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// A row of `pg_subscription`. Columns that a version lacks have their defaults.
#[derive(Deserialize)]
struct BuiltIn {
    id: u32,
    owner: u32,
    subenabled: bool,
    subconninfo: String,
    subslotname: Option<String>,
    subpublications: Vec<String>,
    subbinary: bool,
    substream: serde_json::Value,
    subsynccommit: String,
    subskiplsn: Option<crate::Lsn>,
    subtwophasestate: Option<char>,
    subdisableonerr: Option<bool>,
    suborigin: Option<String>,
    subfailover: Option<bool>,
    subrunasowner: Option<bool>,
}

fn cannot(verb: &str, name: &str, problem: &str, hint: &str) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        hint,
        "cannot {verb} subscription \"{name}\": {problem}"
    )
}

fn rename_origin(from: &str, to: &str) -> Result<bool> {
    Ok(catalog::run(
        "UPDATE pg_replication_origin SET roname = $2 WHERE roname = $1",
        &[&from, &to],
    )? == 1)
}

impl BuiltIn {
    fn into_subscription(self, name: String) -> Result<Subscription> {
        let slot_name = self
            .subslotname
            .ok_or_else(|| cannot("adopt", &name, "it has no slot", "Set its slot_name first."))?;
        let options = Options {
            format: if self.subbinary {
                Format::Binary
            } else {
                Format::Auto
            },
            streaming: self.substream != false && self.substream != "f",
            two_phase: self.subtwophasestate.is_some_and(|state| state != 'd'),
            origin: self
                .suborigin
                .as_deref()
                .and_then(super::options::spelled)
                .unwrap_or(OriginFilter::Any),
            failover: self.subfailover == Some(true),
            run_as_owner: self.subrunasowner == Some(true),
            synchronous_commit: super::options::spelled(&self.subsynccommit)
                .expect("the server has checked it"),
            on_error: if self.subdisableonerr == Some(true) {
                OnError::Disable
            } else {
                OnError::Retry
            },
            ..Options::default()
        };
        Ok(Subscription {
            id: catalog::new_id(),
            owner_oid: self.owner,
            connection: Some(self.subconninfo),
            publications: self.subpublications,
            enabled: self.subenabled,
            // The built-in confirms stretches with no change without recording them, so its slot
            // may be ahead.
            slot_state: SlotState::Given,
            skip_lsn: self.subskiplsn.filter(|&lsn| lsn != crate::Lsn::ZERO),
            disabled_at_lsn: None,
            provider_wins_ties: false,
            name,
            slot_name,
            options,
        })
    }
}

pub fn adopt(call: &mut Call) -> Result<Reply> {
    shmem::require_preload()?;
    catalog::require_matching_version()?;
    let name: String = call.get("name")?;
    require_free_name(&name)?;
    let built_in: BuiltIn = catalog::first(
        &format!("SELECT s.*, oid::int8 AS id, subowner::int8 AS owner {THIS_ONE}"),
        &[&name],
    )?
    .ok_or_else(|| {
        failure!(
            ERRCODE_UNDEFINED_OBJECT,
            "pg_subscription lists them.",
            "built-in subscription \"{name}\" does not exist"
        )
    })?;
    let (id, quoted) = (Oid::from(built_in.id), identifier(&name));
    // This checks that it is the caller's, and keeps others from changing it.
    run_as_user(&format!("ALTER SUBSCRIPTION {quoted} DISABLE"))?;
    let mut subscription = built_in.into_subscription(name.clone())?;

    let (mut provider, mut problems) = (subscription.connect(Purpose::Check)?, Problems::default());
    // The built-in does without what its provider lacks, and says nothing.
    subscription.options.streaming &= provider.has(Capability::Streaming);
    if !provider.has(Capability::Binary) {
        subscription.options.format = Format::Auto;
    }
    checks::check_here(&subscription, &mut problems)?;
    checks::check_there(&mut subscription, &mut provider, &mut problems)?;
    checks::check_given_slot(&mut subscription, &mut provider, &mut problems)?;
    let sql = "SELECT json_build_array(srrelid::int8, srsubstate = 'r') FROM pg_subscription_rel WHERE srsubid = $1";
    let followed: Vec<(u32, bool)> = catalog::query(sql, &[&id])?;
    if followed.iter().any(|(_, ready)| !ready) {
        problems.add(cannot(
            "adopt",
            &name,
            "it is still copying a table",
            "Try again when pg_subscription_rel shows every table in state r.",
        ));
    }
    for remote in provider.published_tables(&subscription.publications)? {
        let local = modify::find_by_name(&remote.schema, &remote.name).ok();
        if followed.iter().any(|(oid, _)| local == Some((*oid).into())) {
            problems
                .check(relmap::validate_table(
                    &subscription,
                    &remote,
                    TableState::Ready,
                ))
                .map_or(Ok(()), |table| table.insert(subscription.id))?;
        }
    }
    problems.into_result(&name)?;

    // Under its new name, the origin is out of reach of the DROP, which stops the built-in's
    // workers.
    if !rename_origin(&format!("pg_{}", id.to_u32()), &subscription.origin_name())? {
        return Err(cannot(
            "adopt",
            &name,
            "it has no replication origin",
            "Let it run once, and try again.",
        ));
    }
    run_as_user(&format!(
        "ALTER SUBSCRIPTION {quoted} SET (slot_name = NONE)"
    ))?;
    run_as_user(&format!("DROP SUBSCRIPTION {quoted}"))?;
    if catalog::run(
        "SELECT FROM pg_prepared_xacts WHERE starts_with(gid, 'pg_gid_' || $1 || '_')",
        &[&id],
    )? > 0
    {
        return Err(cannot(
            "adopt",
            &name,
            "it has a prepared transaction",
            "Try again when the provider has finished it.",
        ));
    }
    crash_point::reached("in_adoption");
    subscription.save()?;
    conflicts::take_over_present_rows(subscription.id)?;
    ProviderRecord::new(&provider).save(subscription.id)?;
    transaction_end::register(&subscription).map(|()| Reply::Nothing)
}

pub fn release(call: &mut Call) -> Result<Reply> {
    let subscription = stopped(call)?;
    super::migration::before_removal(&subscription, false)?;
    let (name, options, origin) = (
        &subscription.name,
        &subscription.options,
        subscription.home_origin()?,
    );
    let (tables, position) = (tables::load(subscription.id)?, origin.progress(true)?);
    let obstacles = [
        (
            !matches!(subscription.slot_state, SlotState::Ready | SlotState::Given),
            "it has no slot yet",
        ),
        (
            tables
                .iter()
                .any(|table| table.state != TableState::Ready || table.copied_at_lsn > position),
            "it is still copying a table",
        ),
        (
            held::total_bytes(subscription.id)? > 0,
            "it has transactions in quarantine, or waiting for their commit",
        ),
        (
            !subscription.prepared()?.is_empty(),
            "it has a prepared transaction",
        ),
    ];
    if let Some((_, problem)) = obstacles.iter().find(|obstacle| obstacle.0) {
        return Err(cannot(
            "release",
            name,
            problem,
            "Try again once it is current.",
        ));
    }
    if !options.mapping.is_empty() || options.conflict_handler.is_some() {
        let problem = "the built-in subscriber has no mapping and no conflict_handler";
        return Err(cannot(
            "release",
            name,
            problem,
            "Turn that option off first.",
        ));
    }
    let mut with = format!(
        "connect = false, slot_name = {}, binary = {}, streaming = {}, synchronous_commit = {}",
        literal(&subscription.slot_name),
        options.format == Format::Binary,
        options.streaming,
        literal(&options.synchronous_commit.word()),
    );
    for (wanted, option, least) in [
        (options.two_phase, "two_phase = true", 15),
        (
            options.on_error == OnError::Disable,
            "disable_on_error = true",
            15,
        ),
        (options.origin == OriginFilter::None, "origin = none", 16),
        // Before 16, that is all that the built-in does.
        (
            options.run_as_owner && compat::MAJOR >= 16,
            "run_as_owner = true",
            16,
        ),
        (options.failover, "failover = true", 17),
    ] {
        match (wanted, compat::MAJOR >= least) {
            (true, true) => with += &format!(", {option}"),
            (true, false) => {
                return Err(cannot(
                    "release",
                    name,
                    &format!("this version's built-in subscriber lacks {option}"),
                    "Turn that option off first.",
                ));
            }
            (false, _) => {}
        }
    }

    // The connection string goes in afterwards, as a parameter, so that no statement holds the
    // password.
    let (quoted, publications) = (
        identifier(name),
        quote::list(&subscription.publications, |name| identifier(name)),
    );
    let quiet = LocalSettings::begin();
    quiet.set(c"client_min_messages", c"error");
    run_as_user(&format!(
        "CREATE SUBSCRIPTION {quoted} CONNECTION 'password=none' PUBLICATION {publications} WITH ({with})"
    ))?;
    drop(quiet);
    let id = Oid::from(catalog::value::<u32>(
        &format!("SELECT oid::int8 {THIS_ONE}"),
        &[name],
    )?);
    catalog::run(
        "UPDATE pg_subscription SET subconninfo = $2 WHERE oid = $1",
        &[&id, &subscription.connection()?],
    )?;
    let relations: Vec<i64> = tables.iter().map(|table| table.local_oid.into()).collect();
    catalog::run(
        "INSERT INTO pg_subscription_rel SELECT $1, oid, 'r', NULL FROM pg_class WHERE oid = ANY ($2)",
        &[&id, &relations],
    )?;
    let pending_skip = subscription.skip_lsn.filter(|&lsn| lsn >= position);
    if let Some(lsn) = pending_skip.filter(|_| compat::MAJOR >= 15) {
        run_as_user(&format!("ALTER SUBSCRIPTION {quoted} SKIP (lsn = '{lsn}')"))?;
    }
    let built_in_origin = format!("pg_{}", id.to_u32());
    ReplicationOrigin::get(&built_in_origin)?.drop()?;
    rename_origin(origin.name(), &built_in_origin)?;
    if subscription.owner() != user::current() {
        run_as_user(&format!(
            "ALTER SUBSCRIPTION {quoted} OWNER TO {}",
            identifier(&user::name(subscription.owner()))
        ))?;
    }
    if subscription.enabled {
        run_as_user(&format!("ALTER SUBSCRIPTION {quoted} ENABLE"))?;
    }
    crash_point::reached("in_release");
    subscription.delete()?;
    transaction_end::unregister(&subscription);
    Ok(Reply::Nothing)
}
