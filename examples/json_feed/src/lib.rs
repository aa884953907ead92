//! A subscriber for a source that is not PostgreSQL, built on pg_inflow's Rust API.

#![deny(unsafe_code)]

mod feed;

use std::ffi::CString;
use std::time::Duration;

use pg_inflow::{ReplicationOrigin, Result, transaction};
use pgrx::bgworkers::{BackgroundWorker, BackgroundWorkerBuilder, BgWorkerStartTime};
use pgrx::prelude::*;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

pgrx::pg_module_magic!(name = c"json_feed");

const ORIGIN: &str = "json_feed";
static DATABASE: GucSetting<Option<CString>> =
    GucSetting::<Option<CString>>::new(Some(c"postgres"));
static PATH: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(Some(c"feed.jsonl"));

fn text(setting: &GucSetting<Option<CString>>) -> String {
    setting
        .get()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    for (name, about, setting) in [
        (
            c"json_feed.database",
            c"The database to write to.",
            &DATABASE,
        ),
        (
            c"json_feed.path",
            c"The file to read, from the data directory.",
            &PATH,
        ),
    ] {
        GucRegistry::define_string_guc(
            name,
            about,
            c"",
            setting,
            GucContext::Sighup,
            GucFlags::default(),
        );
    }
    BackgroundWorkerBuilder::new("json_feed")
        .set_library("json_feed")
        .set_function("json_feed_main")
        .set_start_time(BgWorkerStartTime::RecoveryFinished)
        .set_restart_time(Some(Duration::from_secs(1)))
        .enable_spi_access()
        .load();
}

pg_inflow::worker_functions! { json_feed_main => follow; }

fn follow(_argument: &str) -> Result<()> {
    BackgroundWorker::connect_worker_to_spi(Some(&text(&DATABASE)), None);
    let origin = transaction(|| ReplicationOrigin::find_or_create(ORIGIN))?;
    let session = origin.setup_session()?;
    let mut last_error = String::new();
    while BackgroundWorker::wait_latch(Some(Duration::from_millis(100))) {
        check_for_interrupts!();
        // A line that fails has not moved the origin, so it is simply tried again.
        let error = feed::apply_new_lines(&session, &text(&PATH)).err();
        let error = error.map(|error| error.to_string()).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            warning!("json_feed: {error}");
        }
        last_error = error;
    }
    Ok(())
}

/// How many bytes of the file have been applied.
#[pg_extern]
fn json_feed_position() -> i64 {
    let progress = ReplicationOrigin::get(ORIGIN).and_then(|origin| origin.progress(false));
    u64::from(progress.unwrap_or_else(|error| error.raise())) as i64
}
