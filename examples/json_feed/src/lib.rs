//! A subscriber for a source that is not PostgreSQL, built on pg_inflow's Rust API.

// The server finds a worker by its exported name, and Rust counts exporting as unsafe. Nothing else
// here is.
#![deny(unsafe_code)]

mod feed;

use std::ffi::CString;
use std::time::Duration;

use pg_inflow::{ReplicationOrigin, Result, transaction};
use pgrx::bgworkers::{
    BackgroundWorker, BackgroundWorkerBuilder, BgWorkerStartTime, SignalWakeFlags,
};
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

#[allow(unsafe_code)]
#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn json_feed_main(_argument: pg_sys::Datum) {
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGTERM);
    BackgroundWorker::connect_worker_to_spi(Some(&text(&DATABASE)), None);
    follow().unwrap_or_else(|error| error.raise());
}

fn follow() -> Result<()> {
    let origin = transaction(|| ReplicationOrigin::find_or_create(ORIGIN))?;
    let session = origin.setup_session()?;
    let mut last_error = String::new();
    while BackgroundWorker::wait_latch(Some(Duration::from_millis(100))) {
        // A line that fails has not moved the origin, so it is simply tried again.
        let error =
            feed::apply_new_lines(&session, &text(&PATH), BackgroundWorker::worker_continue).err();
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
