//! What makes the library an extension: its magic block, its start-up, its workers' entry points
//! and its SQL.

use pgrx::pg_sys::Oid;

use crate::catalog::subscription::{self, Subscription};
use crate::error::{Result, failure};
use crate::pg::backend::hooks::{self, Dropping};
use crate::pg::backend::server;
use crate::pg::user;
use crate::worker::{self, launcher, scout};
use crate::{catalog, settings, shmem};

#[allow(
    unsafe_code,
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    reason = "what pgrx's macros make"
)]
mod module {
    pgrx::pg_module_magic!(name = c"pg_inflow");

    pgrx::extension_sql_file!("../sql/subscriptions.sql", name = "subscriptions");
    pgrx::extension_sql_file!(
        "../sql/inbox.sql",
        name = "inbox",
        requires = ["subscriptions"]
    );
    pgrx::extension_sql_file!("../sql/two_way.sql", name = "two_way", requires = ["inbox"]);
    pgrx::extension_sql_file!(
        "../sql/secrets.sql",
        name = "secrets",
        requires = ["two_way"]
    );
    pgrx::extension_sql_file!("../sql/dumps.sql", name = "dumps", requires = ["secrets"]);
    pgrx::extension_sql_file!("../sql/health.sql", name = "health", requires = ["dumps"]);
    pgrx::extension_sql_file!(
        "../sql/functions.sql",
        name = "functions",
        requires = ["health"]
    );

    #[pgrx::pg_guard]
    pub extern "C-unwind" fn _PG_init() {
        super::initialize();
    }
}

crate::worker_functions! {
    inflow_launcher_main => launcher::main;
    inflow_scout_main => scout::main;
    inflow_worker_main => worker::apply_main;
    inflow_parallel_main => worker::parallel::main;
    inflow_probe_main => worker::probe::main;
    inflow_copier_main => worker::tablesync_main;
}

fn initialize() {
    let preloading = hooks::is_being_preloaded();
    settings::define(preloading);
    if preloading {
        hooks::install(shmem::segment(), settings::max_subscriptions(), before_drop);
        launcher::register();
    }
}

fn before_drop(dropping: Dropping) -> Result<()> {
    match dropping {
        Dropping::Database(database) => refuse_to_orphan_slots(database, "the database"),
        Dropping::Extension(name) if name == "pg_inflow" => {
            refuse_to_orphan_slots(server::database(), "extension pg_inflow")
        }
        Dropping::Extension(_) => Ok(()),
        Dropping::Role(role) => refuse_to_drop_owner(role),
    }
}

/// The server would refuse too, as it does for other databases, but without naming the
/// subscription.
fn refuse_to_drop_owner(role: Oid) -> Result<()> {
    if catalog::owner().is_none() {
        return Ok(());
    }
    let summaries = Subscription::summaries()?;
    let Some(owned) = summaries.iter().find(|found| found.owner() == role) else {
        return Ok(());
    };
    Err(failure!(
        ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
        "Give it to another role with inflow.alter_subscription(name, owner => ...), or drop it.",
        "role \"{}\" cannot be dropped because it owns subscription \"{}\"",
        user::name(role),
        owned.name()
    ))
}

/// A slot that nobody reads would fill the provider's disk.
fn refuse_to_orphan_slots(database: Oid, what: &str) -> Result<()> {
    match subscription::count_in(database)? {
        0 => Ok(()),
        count => {
            let hint = "Drop them first with inflow.drop_subscription, in that database and in a transaction of their own.";
            Err(failure!(
                ERRCODE_OBJECT_IN_USE,
                hint,
                "cannot drop {what}, which has {count} pg_inflow subscription(s)"
            ))
        }
    }
}
