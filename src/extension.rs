//! What makes the library an extension: its magic block, its start-up, its workers' entry points
//! and its SQL.

use crate::catalog::subscription;
use crate::error::{Result, failure};
use crate::pg::backend::entry::worker_functions;
use crate::pg::backend::hooks::{self, Dropping};
use crate::pg::backend::server;
use crate::worker::{apply, launcher, tablesync};
use crate::{settings, shmem};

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
    pgrx::extension_sql_file!(
        "../sql/functions.sql",
        name = "functions",
        requires = ["inbox"]
    );

    #[pgrx::pg_guard]
    pub extern "C-unwind" fn _PG_init() {
        super::initialize();
    }
}

worker_functions! {
    inflow_launcher_main => launcher::main;
    inflow_scout_main => launcher::scout;
    inflow_worker_main => apply::main;
    inflow_copier_main => tablesync::main;
}

fn initialize() {
    let preloading = hooks::is_being_preloaded();
    settings::define(preloading);
    if preloading {
        hooks::install(
            shmem::segment(),
            settings::max_subscriptions(),
            refuse_to_orphan_slots,
        );
        launcher::register();
    }
}

/// A slot that nobody reads would fill the provider's disk.
fn refuse_to_orphan_slots(dropping: Dropping) -> Result<()> {
    let (database, what) = match dropping {
        Dropping::Database(database) => (database, "the database"),
        Dropping::Extension(name) if name == "pg_inflow" => {
            (server::database(), "extension pg_inflow")
        }
        Dropping::Extension(_) => return Ok(()),
    };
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
