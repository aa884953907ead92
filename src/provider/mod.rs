//! Asking the provider. Nothing is installed there, so all of this is stock SQL and replication
//! commands.

#![cfg_attr(not(feature = "extension"), allow(dead_code, unused_imports))]

#[cfg(feature = "extension")]
pub mod batches;
pub mod copy;
pub mod definitions;
pub mod identity;
pub mod mapped;
#[cfg(feature = "extension")]
pub mod picture;
pub mod publications;
mod refusal;
pub mod rows;
pub mod sequences;
pub mod shape;
pub mod slot;
pub mod types;
mod version;
mod writers;

use std::time::Duration;

pub use refusal::Refusal;
use serde::Deserialize;
use serde::de::DeserializeOwned;
pub use version::Capability;

use self::identity::Identity;
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::Connection;
use crate::pg::backend::{server, spi};
use crate::protocol::Malformed;
use crate::quote;

impl From<Malformed> for Error {
    fn from(problem: Malformed) -> Self {
        let hint = "The connection may be damaged. A subscription connects again by itself.";
        failure!(
            ERRCODE_PROTOCOL_VIOLATION,
            hint,
            "invalid data from the provider: {problem}"
        )
    }
}

/// The provider's own settings must change neither the values nor whether a long command ends. With
/// row security off, a policy that would hide rows is an error. Settings that a version lacks are
/// passed over.
const SESSION_SETTINGS: &str = "
    SELECT count(set_config(name, wanted, false)) AS applied, current_setting('server_version_num')::int / 10000 AS major,
        current_setting('server_encoding') AS encoding, pg_is_in_recovery() AS is_standby,
        (SELECT oid::int8 FROM pg_database WHERE datname = current_database()) AS database
    FROM pg_settings JOIN (VALUES
        ('DateStyle', 'ISO'), ('IntervalStyle', 'postgres'), ('extra_float_digits', '3'), ('row_security', 'off'),
        ('standard_conforming_strings', 'on'), ('statement_timeout', '0'), ('lock_timeout', '0'), ('jit', 'off'),
        ('idle_in_transaction_session_timeout', '0'), ('idle_session_timeout', '0'), ('transaction_timeout', '0'),
        ('default_transaction_isolation', 'read committed'), ('client_min_messages', 'warning'),
        ('lc_monetary', 'C'), ('lc_numeric', 'C'), ('lc_time', 'C'), ('TimeZone', 'UTC'), ('bytea_output', 'hex'),
        ('quote_all_identifiers', 'off'), ('search_path', ''), ('xmlbinary', 'base64'), ('xmloption', 'content'),
        ('array_nulls', 'on'), ('transform_null_equals', 'off'), ('default_transaction_read_only', 'off')
    ) AS fixed (name, wanted) USING (name)";

pub struct ConnectOptions<'a> {
    pub conninfo: &'a str,
    pub application_name: &'a str,
    /// The provider must ask for the password, so that the server's own rights are not borrowed.
    pub needs_password: bool,
    /// How long an answer may take.
    pub patience: Option<Duration>,
}

/// A replication connection, which takes SQL too.
pub struct Provider {
    connection: Connection,
    identity: Identity,
    encoding: String,
    patience: Option<Duration>,
}

/// What the provider says of itself.
#[derive(Deserialize)]
pub struct ProviderStatus {
    pub wal_level: String,
    pub free_slots: i64,
    /// Where its WAL ends.
    pub position: Lsn,
    /// Its commits may be waiting for us.
    pub has_synchronous_standbys: bool,
    /// One of those may be a connection with our name.
    pub may_list_us: bool,
    /// When the server started, as [`STARTED_AT`] gives it.
    pub started_at: i64,
}

/// It errs towards yes, since it takes a part of a name for the whole.
const MAY_LIST_US: &str = "(SELECT strpos(names, '*') > 0
    OR (names <> '' AND strpos(replace(names, '\"\"', '\"'), lower(current_setting('application_name'))) > 0)
    FROM lower(current_setting('synchronous_standby_names')) AS names)";

/// Where the WAL ends that the provider can decode.
const END_OF_WAL: &str = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

pub const STARTED_AT: &str = "(extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8";

pub fn usual_patience() -> Option<Duration> {
    server::timeout_setting(c"wal_receiver_timeout")
}

impl Provider {
    pub fn connect(options: &ConnectOptions) -> Result<Self> {
        #[derive(Deserialize)]
        struct Greeting {
            major: u32,
            encoding: String,
            is_standby: bool,
            database: u32,
        }
        let connection = Connection::open(
            options.conninfo,
            options.application_name,
            options.needs_password,
            options.patience,
        )?;
        let mut provider = Provider {
            connection,
            identity: Identity::default(),
            encoding: String::new(),
            patience: options.patience,
        };
        // The first statement runs under whatever timeout the provider has, so it is the shortest
        // possible.
        provider.run("SET statement_timeout = 0")?;
        let greeting: Greeting = provider.value(SESSION_SETTINGS)?;
        let [system, timeline, ..] = provider.command_row::<4>("IDENTIFY_SYSTEM")?;
        let no_number = |_| Malformed::Invalid("the system's identifier or timeline is no number");
        provider.identity = Identity {
            system: system.parse().map_err(no_number)?,
            timeline: timeline.parse().map_err(no_number)?,
            database: greeting.database,
            major: greeting.major,
            is_standby: greeting.is_standby,
        };
        provider.encoding = greeting.encoding;
        provider.require(Capability::Basics)?;
        Ok(provider)
    }

    pub fn encoding(&self) -> &str {
        &self.encoding
    }

    pub fn patience(&self) -> Option<Duration> {
        self.patience
    }

    pub fn set_patience(&mut self, patience: Option<Duration>) {
        self.patience = patience;
    }

    pub fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    pub fn wal_sender_timeout(&mut self) -> Result<Option<Duration>> {
        let sql = "SELECT setting::int8 FROM pg_settings WHERE name = 'wal_sender_timeout'";
        let timeout = Duration::from_millis(self.value(sql)?);
        Ok(Some(timeout).filter(|timeout| !timeout.is_zero()))
    }

    pub fn run(&mut self, command: &str) -> Result<()> {
        self.connection.run(command, 0, self.patience)?;
        Ok(())
    }

    /// The text of each column of a replication command's one row.
    fn command_row<const N: usize>(&mut self, command: &str) -> Result<[String; N]> {
        let row = self
            .connection
            .run(command, N, self.patience)?
            .pop()
            .ok_or(Malformed::Truncated)?;
        Ok(std::array::from_fn(|column| {
            String::from_utf8_lossy(row[column].as_deref().unwrap_or_default()).into_owned()
        }))
    }

    /// See [`spi::decode`] for how a row becomes a `T`.
    pub fn query<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        let rows = self.connection.run(&spi::as_json(sql), 1, self.patience)?;
        rows.iter()
            .map(|row| spi::decode(row[0].as_deref().unwrap_or_default()))
            .collect()
    }

    /// Runs a query for what its functions do.
    pub fn perform(&mut self, sql: &str) -> Result<()> {
        self.query::<serde::de::IgnoredAny>(sql).map(drop)
    }

    /// For a query that always gives a row.
    pub fn value<T: DeserializeOwned>(&mut self, sql: &str) -> Result<T> {
        Ok(self.query(sql)?.pop().ok_or(Malformed::Truncated)?)
    }

    pub fn status(&mut self) -> Result<ProviderStatus> {
        self.value(&format!(
            "SELECT current_setting('wal_level') AS wal_level, {STARTED_AT} AS started_at,
                 current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
                 {END_OF_WAL} AS position, {MAY_LIST_US} AS may_list_us,
                 current_setting('synchronous_standby_names') <> '' AS has_synchronous_standbys",
        ))
    }

    /// The ids of the transactions that are writing, or whose commits wait for a standby.
    pub fn writing_transactions(&mut self) -> Result<Vec<String>> {
        self.query(
            "SELECT transactionid::text FROM pg_locks
             WHERE locktype = 'transactionid' AND granted",
        )
    }

    /// Like `value`, but under the provider's own `lc_monetary` and not the one that we pin.
    pub fn value_in_own_locale<T: DeserializeOwned>(&mut self, sql: &str) -> Result<T> {
        self.run("BEGIN")?;
        self.run("SET LOCAL lc_monetary = DEFAULT")?;
        let value = self.value(sql)?;
        self.run("COMMIT")?;
        Ok(value)
    }

    /// A position that lies after every commit so far, and that the stream will soon reach.
    pub fn position_after_commits(&mut self) -> Result<Lsn> {
        // WAL that is not flushed may hold asynchronous commits, but it may also lie there for
        // long. Taking a transaction id puts a commit of our own after it, which has it flushed.
        self.value(
            "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                 WHEN pg_current_wal_insert_lsn() = pg_current_wal_flush_lsn() THEN pg_current_wal_flush_lsn()
                 ELSE (SELECT lsn FROM pg_current_wal_insert_lsn() AS lsn, txid_current() AS id WHERE id IS NOT NULL) END",
        )
    }

    /// Starts a transaction that sees what another connection's exported snapshot sees.
    pub fn begin_at(&mut self, snapshot: &str) -> Result<()> {
        // An older walsender takes only one statement at a time.
        self.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
        self.run(&format!(
            "SET TRANSACTION SNAPSHOT {}",
            quote::literal(snapshot)
        ))
    }
}
