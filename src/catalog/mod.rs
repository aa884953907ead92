//! The extension's own tables. They are read and written as their owner, whoever the user is, so a
//! caller checks the user's rights first.

pub mod choice;
pub mod conflicts;
pub mod errors;
pub mod former_tables;
pub mod held;
pub mod layout;
pub mod message_store;
pub mod migration;
pub mod money;
pub mod options;
pub mod owners;
pub mod provider_record;
pub mod ranges;
pub mod sealing;
pub mod subscription;
pub mod tables;
pub mod tombstones;

use pgrx::pg_sys::Oid;
use serde::de::DeserializeOwned;

use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Parameter, Plan};
use crate::pg::user::{self, Impersonation, LocalSettings};

pub type Parameters<'a> = &'a [&'a dyn Parameter];

/// `None` if the extension is not installed in this database.
pub fn owner() -> Option<Oid> {
    server::owner_of_own_table(c"subscription_config")
}

/// Runs SQL that we wrote, as the current user, where no user's object can stand in for one of the
/// server's.
pub fn with_safe_names<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let settings = LocalSettings::begin();
    settings.set(c"search_path", c"pg_catalog, pg_temp");
    work()
}

pub fn as_owner<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let missing = || {
        failure!(
            ERRCODE_UNDEFINED_OBJECT,
            "Run CREATE EXTENSION pg_inflow.",
            "pg_inflow is not installed"
        )
    };
    let _owner = Impersonation::restricted(owner().ok_or_else(missing)?);
    with_safe_names(work)
}

/// Returns how many rows it changed.
pub fn run(sql: &str, parameters: Parameters) -> Result<u64> {
    as_owner(|| spi::run(sql, parameters, Plan::Keep))
}

/// See [`spi::decode`] for how a row becomes a `T`.
pub fn query<T: DeserializeOwned>(sql: &str, parameters: Parameters) -> Result<Vec<T>> {
    as_owner(|| spi::query(sql, parameters, Plan::Keep))
}

pub fn first<T: DeserializeOwned>(sql: &str, parameters: Parameters) -> Result<Option<T>> {
    Ok(query(sql, parameters)?.into_iter().next())
}

/// For a query that always gives a row.
pub fn value<T: DeserializeOwned>(sql: &str, parameters: Parameters) -> Result<T> {
    Ok(first(sql, parameters)?.expect("the query gives a row"))
}

/// Runs a statement as the current user.
pub fn run_as_user(sql: &str) -> Result<u64> {
    with_safe_names(|| spi::run(sql, &[], Plan::Once))
}

/// A positive id that needs no sequence, and so stays unique through a restore or a clone.
pub fn new_id() -> i64 {
    (server::random() >> 1).max(1) as i64
}

/// A table's qualified name, quoted where SQL needs it.
pub fn table_name(table: Oid) -> Result<String> {
    let name = first(
        "SELECT oid::regclass::text FROM pg_class WHERE oid = $1",
        &[&table],
    )?;
    name.ok_or_else(|| crate::Error::UndefinedTable {
        table: table.to_u32().to_string(),
    })
}

/// The inbox's trigger function.
pub fn log_change() -> Result<Oid> {
    value::<u32>("SELECT 'inflow.log_change'::regproc::oid::int8", &[]).map(Oid::from)
}

/// Whether the current user has the rights of `pg_monitor`, as far as statistics go.
pub fn is_monitor() -> Result<bool> {
    value(
        "SELECT pg_has_role($1, 'pg_read_all_stats', 'USAGE')",
        &[&user::current()],
    )
}

pub fn installed_version() -> Result<String> {
    value(
        "SELECT extversion FROM pg_extension WHERE extname = 'pg_inflow'",
        &[],
    )
}

/// The extension's version is that of the stored format. A library works only on the one that it
/// was built for.
pub fn require_matching_version() -> Result<()> {
    const LIBRARY: &str = env!("CARGO_PKG_VERSION");
    let installed = installed_version()?;
    if installed != LIBRARY {
        let hint = "Run ALTER EXTENSION pg_inflow UPDATE. If the library is the older one, restart the server.";
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            hint,
            "the pg_inflow library is version {LIBRARY}, but this database has version {installed}"
        ));
    }
    Ok(())
}

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("plain data has a JSON form")
}
