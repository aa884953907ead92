//! Opening a subscribed table as the subscription's worker would, from any process.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;

use super::AttrMap;
use crate::catalog::layout::KnownLayout;
use crate::catalog::options::Options;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::modify::find_by_name;
use crate::pg::user::{Impersonation, LocalSettings};
use crate::pg::{report, transaction};
use crate::provider::publications::PublishedTable;
use crate::settings;
use crate::writer::{RelationWriter, WriterOptions};

/// Runs `work` as a worker of this subscription would: as its owner, as a replica, and with none of
/// the caller's settings that change what a name or a value means.
pub fn as_replica<T>(subscription: &Subscription, work: impl FnOnce() -> T) -> T {
    let _owner = Impersonation::like_security_definer(subscription.owner());
    let settings = LocalSettings::exact_text();
    settings.set(c"session_replication_role", c"replica");
    settings.set(c"search_path", c"pg_catalog, pg_temp");
    work()
}

/// Becomes the role that writes to a table, for a statement that may run the table's code.
pub fn as_writer(subscription: &Subscription, owner: Oid) -> Result<Option<Impersonation>> {
    if subscription.options.run_as_owner {
        return Ok(None);
    }
    Impersonation::table_owner(owner)
}

/// The same, for a table whose owner is not at hand.
pub fn as_writer_of(subscription: &Subscription, table: Oid) -> Result<Option<Impersonation>> {
    // This runs for each row of some conflicts, so the owner is looked up only if it is needed.
    if subscription.options.run_as_owner {
        return Ok(None);
    }
    let sql = "SELECT relowner::int8 FROM pg_class WHERE oid = $1";
    as_writer(
        subscription,
        crate::catalog::value::<u32>(sql, &[&table])?.into(),
    )
}

pub fn writer_options(options: &Options) -> WriterOptions {
    WriterOptions::default()
        .as_table_owner(!options.run_as_owner)
        .shortcuts(settings::fast_paths())
}

/// Opens a subscribed table, if it is one whose rows can be kept in step with the origin.
pub fn open_table(options: &Options, table: &Table) -> Result<RelationWriter> {
    let writer = match writer_options(options).open(table.local()) {
        Err(Error::UndefinedTable { .. }) => Err(failure!(
            ERRCODE_UNDEFINED_TABLE,
            "Create it again, or take it out of the publication. Then call \
             inflow.refresh_subscription.",
            "the local table for \"{}\" has been dropped",
            table.label()
        )),
        other => other,
    }?;
    if writer.traits().unlogged {
        return Err(failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            "A crash would empty it. Use ALTER TABLE ... SET LOGGED.",
            "table \"{}\" is unlogged, or has an unlogged partition",
            table.label()
        ));
    }
    Ok(writer)
}

/// Pairs a subscribed table's columns with the provider's, and keeps no lock on it.
pub fn map_published(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<AttrMap> {
    let map = || {
        let writer = open_table(&subscription.options, table)?;
        AttrMap::for_published(remote, writer.descriptor())
    };
    transaction::dry_run(|| as_replica(subscription, map))
}

/// A new row for a published table, if the local table of that name can take its changes.
pub fn validate_table(
    subscription: &Subscription,
    remote: &PublishedTable,
    state: TableState,
) -> Result<Table> {
    let label = remote.label();
    if remote.columns_disagree {
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Give it the same column list in each.",
            "the publications have different columns for table \"{label}\""
        ));
    }
    let local = find_by_name(&remote.schema, &remote.name).map_err(|_| {
        failure!(
            ERRCODE_UNDEFINED_TABLE,
            "Create it, or set create_tables => true. If it has another name here, rename it.",
            "table \"{label}\" does not exist here"
        )
    })?;
    let mut remote_layout = KnownLayout::first_sight(remote);
    if subscription.options.create_indexes {
        remote_layout.owe_all_indexes(remote.oid);
    }
    let table = Table {
        id: 0,
        local_oid: local.into(),
        remote_oid: remote.oid,
        remote_schema: remote.schema.clone(),
        remote_name: remote.name.clone(),
        remote_layout,
        state,
        replace_rows: false,
        is_heal: false,
        delete_extra: None,
        copied_at_lsn: Lsn::ZERO,
        paired_at_lsn: remote.seen_at,
        oid_changed_at_lsn: Lsn::ZERO,
        earlier_partners: Vec::new(),
    };
    let check = || {
        let mut writer = open_table(&subscription.options, &table)?;
        let map = AttrMap::for_published(remote, writer.descriptor())?;
        Ok(state == TableState::Pending
            && !map.identifies_rows()
            && !super::has_no_rows(&subscription.options, &mut writer)?)
    };
    // Rolling back lets go of the table's lock. Thousands of them would fill the server's lock
    // table.
    let may_double_rows = transaction::dry_run(|| as_replica(subscription, check))?;
    if may_double_rows {
        let notice = failure!(
            ERRCODE_SUCCESSFUL_COMPLETION,
            "If they are the provider's, call inflow.resync_table, so that none is there twice.",
            "table \"{label}\" has rows already, and no key to tell them from those of its copy"
        );
        report::ereport(PgLogLevel::NOTICE, notice);
    }
    Ok(table)
}

/// Whether no trigger fires, other than the inbox's.
pub fn has_only_inbox_triggers(writer: &RelationWriter) -> Result<bool> {
    let log_change = crate::catalog::log_change()?;
    let mut functions = writer.traits().trigger_functions.iter();
    Ok(functions.all(|&function| function == log_change))
}
