//! The `inflow.*` settings.

use std::time::Duration;

use pgrx::GucContext::{Postmaster, Sighup};
use pgrx::{GucFlags, GucRegistry, GucSetting};

/// The most workers that copy for one subscription, for which shared memory has room.
pub const MOST_COPY_WORKERS: usize = 16;
/// The same for those that apply.
pub const MOST_APPLY_WORKERS: usize = 32;

static MAX_SUBSCRIPTIONS: GucSetting<i32> = GucSetting::<i32>::new(64);
static MAX_COPY_WORKERS: GucSetting<i32> = GucSetting::<i32>::new(2);
static COPY_RANGE_SIZE: GucSetting<i32> = GucSetting::<i32>::new(1 << 20);
static MAX_RETRY_INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(10_000);
static CONFLICT_RETENTION: GucSetting<i32> = GucSetting::<i32>::new(7 * 24 * 3600);
static TOMBSTONE_RETENTION: GucSetting<i32> = GucSetting::<i32>::new(7 * 24 * 3600);
static MAX_QUARANTINE_SIZE: GucSetting<i32> = GucSetting::<i32>::new(256 << 10);
static BATCH_THRESHOLD: GucSetting<i32> = GucSetting::<i32>::new(16 << 10);
static MAX_BATCH_WAL: GucSetting<i32> = GucSetting::<i32>::new(1 << 20);
static PROBE_INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(10_000);
static FAST_PATHS: GucSetting<bool> = GucSetting::<bool>::new(true);

/// A setting that needs a restart can be defined only while the library is preloaded.
pub fn define(preloading: bool) {
    let number = |name, about, setting, least, most, context, unit| {
        GucRegistry::define_int_guc(name, about, c"", setting, least, most, context, unit)
    };
    let plain = GucFlags::default();
    if preloading {
        let about = c"The most subscriptions, over all databases.";
        number(
            c"inflow.max_subscriptions",
            about,
            &MAX_SUBSCRIPTIONS,
            1,
            10_000,
            Postmaster,
            plain,
        );
    }
    let about = c"The most tables and ranges of tables that a subscription copies at once.";
    number(
        c"inflow.max_copy_workers",
        about,
        &MAX_COPY_WORKERS,
        1,
        MOST_COPY_WORKERS as i32,
        Sighup,
        plain,
    );
    let about = c"The least size of a range of a table that is copied and committed by itself.";
    number(
        c"inflow.copy_range_size",
        about,
        &COPY_RANGE_SIZE,
        8,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_KB,
    );
    let about = c"The longest wait before a subscription that failed tries again.";
    number(
        c"inflow.max_retry_interval",
        about,
        &MAX_RETRY_INTERVAL,
        10,
        3_600_000,
        Sighup,
        GucFlags::UNIT_MS,
    );
    let about = c"How long a conflict stays in inflow.conflicts.";
    number(
        c"inflow.conflict_retention",
        about,
        &CONFLICT_RETENTION,
        0,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_S,
    );
    let about = c"How long a two-way table remembers that a row was deleted.";
    number(
        c"inflow.tombstone_retention",
        about,
        &TOMBSTONE_RETENTION,
        0,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_S,
    );
    let about = c"The most that one subscription keeps in quarantine.";
    number(
        c"inflow.max_quarantine_size",
        about,
        &MAX_QUARANTINE_SIZE,
        1,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_KB,
    );
    let about =
        c"How much of the provider's WAL a subscription must be behind to catch up in batches.";
    number(
        c"inflow.batch_threshold",
        about,
        &BATCH_THRESHOLD,
        1,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_KB,
    );
    let about = c"The most WAL that one batch has the provider read. Zero turns batches off.";
    number(
        c"inflow.max_batch_wal",
        about,
        &MAX_BATCH_WAL,
        0,
        i32::MAX,
        Sighup,
        GucFlags::UNIT_KB,
    );
    let about = c"How often each subscription's provider is asked for its position. Zero leaves that to the apply worker.";
    number(
        c"inflow.probe_interval",
        about,
        &PROBE_INTERVAL,
        0,
        3_600_000,
        Sighup,
        GucFlags::UNIT_MS,
    );
    let about =
        c"Groups transactions, batches rows and takes other shortcuts. Turn it off for diagnosis.";
    GucRegistry::define_bool_guc(c"inflow.fast_paths", about, c"", &FAST_PATHS, Sighup, plain);
}

pub fn max_subscriptions() -> usize {
    MAX_SUBSCRIPTIONS.get() as usize
}

pub fn max_copy_workers() -> usize {
    MAX_COPY_WORKERS.get() as usize
}

pub fn copy_range_bytes() -> u64 {
    (COPY_RANGE_SIZE.get() as u64) << 10
}

pub fn conflict_retention() -> Duration {
    Duration::from_secs(CONFLICT_RETENTION.get() as u64)
}

pub fn tombstone_retention() -> Duration {
    Duration::from_secs(TOMBSTONE_RETENTION.get() as u64)
}

pub fn max_quarantine_bytes() -> u64 {
    (MAX_QUARANTINE_SIZE.get() as u64) << 10
}

pub fn batch_threshold_bytes() -> u64 {
    (BATCH_THRESHOLD.get() as u64) << 10
}

pub fn max_batch_wal_bytes() -> u64 {
    (MAX_BATCH_WAL.get() as u64) << 10
}

pub fn probe_interval() -> Option<Duration> {
    Some(Duration::from_millis(PROBE_INTERVAL.get() as u64)).filter(|it| !it.is_zero())
}

pub fn fast_paths() -> bool {
    FAST_PATHS.get()
}

/// How long to wait after this many failures in a row.
pub fn retry_delay(failures: u64) -> Duration {
    Duration::from_millis((50 << failures.min(20)).min(MAX_RETRY_INTERVAL.get() as u64))
}
