//! A background worker that follows a publication into a history table, built on pg_inflow's Rust API.

#![deny(unsafe_code)]

mod history;

use std::ffi::{CStr, CString};
use std::time::Duration;

use pg_inflow::{ReplicationOrigin, Result, StreamOptions, transaction};
use pgrx::bgworkers::{BackgroundWorker, BackgroundWorkerBuilder};
use pgrx::prelude::*;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

pgrx::pg_module_magic!(name = c"row_history");

extension_sql!(
    "CREATE TABLE changes (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, xid bigint, commit_lsn pg_lsn, committed_at timestamptz,
        schema_name text, table_name text, operation text, old_row jsonb, new_row jsonb);
    SELECT pg_extension_config_dump('changes', '');
    SELECT pg_extension_config_dump('changes_id_seq', '');",
    name = "changes"
);

/// The name of the worker, of its origin, and of the provider's slot and publication.
const NAME: &str = "row_history";

type Setting = GucSetting<Option<CString>>;
static DATABASE: Setting = Setting::new(Some(c"postgres"));
static PROVIDER: Setting = Setting::new(None);

fn define(name: &'static CStr, about: &'static CStr, setting: &'static Setting) {
    let (context, flags) = (GucContext::Sighup, GucFlags::SUPERUSER_ONLY);
    GucRegistry::define_string_guc(name, about, c"", setting, context, flags);
}

fn text(setting: &Setting) -> String {
    setting.get().unwrap_or_default().to_string_lossy().into()
}

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    define(c"row_history.database", c"Where to write.", &DATABASE);
    define(c"row_history.provider", c"Where to connect.", &PROVIDER);
    BackgroundWorkerBuilder::new(NAME)
        .set_library(NAME)
        .set_function("row_history_main")
        .set_restart_time(Some(Duration::from_secs(2)))
        .enable_spi_access()
        .load();
}

pg_inflow::worker_functions! { row_history_main => main; }

/// An error ends the worker. The server starts it again, and the origin says where to go on.
fn main(_argument: &str) -> Result<()> {
    BackgroundWorker::connect_worker_to_spi(Some(&text(&DATABASE)), None);
    let origin = transaction(|| ReplicationOrigin::find_or_create(NAME))?;
    let session = origin.setup_session()?;
    let stream = StreamOptions::new(NAME, &[NAME]).connect(&text(&PROVIDER), session.progress())?;
    history::follow(stream, &session)
}
