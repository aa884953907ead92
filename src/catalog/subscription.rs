//! A subscription's row.

use std::fmt::Display;
use std::time::Duration;

use pgrx::pg_sys::Oid;
use serde::{Deserialize, Serialize};

use super::choice::{Choice, choices};
use super::options::Options;
use super::provider_record::ProviderRecord;
use super::{first, query, run, to_json, value};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::origin::ReplicationOrigin;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::{log, server};
use crate::pg::transaction;
use crate::provider::{self, ConnectOptions, Provider};

choices! {
    /// What a connection to the provider is for, which shows in its `application_name`.
    Purpose { Stream, Check, Wait, Copy, Snapshot, Schema, Sequences, Probe, Migration }
    /// A slot is made once. The states before `Ready` let a worker tell its own unfinished work
    /// from another's slot.
    SlotState {
        /// The worker is to make it. One that exists is someone else's.
        Wanted,
        /// A worker began to make it. One that exists is ours, but its snapshot is lost.
        Creating,
        /// It exists, and the stream starts wherever it stands.
        Given,
        /// The origin holds the position, and the slot must not be ahead of that.
        Ready,
    }
}

/// Not `Debug`, so that the connection string cannot slip into a message.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: i64,
    pub name: String,
    pub owner_oid: u32,
    /// `None` if the stored one cannot be decrypted. Saving then leaves that as it is.
    #[serde(rename(deserialize = "unsealed_connection"))]
    pub connection: Option<String>,
    pub publications: Vec<String>,
    pub enabled: bool,
    pub slot_name: String,
    pub slot_state: SlotState,
    pub skip_lsn: Option<Lsn>,
    /// The origin's position while it is disabled, which a dump or `pg_upgrade` carries where an
    /// origin cannot go.
    pub disabled_at_lsn: Option<Lsn>,
    /// For `newest_wins`. Two servers that follow each other come to opposite values.
    pub provider_wins_ties: bool,
    #[serde(flatten)]
    pub options: Options,
}

/// What can be read of a subscription in every version of the catalog.
#[derive(Deserialize)]
pub struct Summary {
    id: i64,
    name: String,
    owner: u32,
    enabled: bool,
    is_at_home: bool,
}

impl Summary {
    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn owner(&self) -> Oid {
        self.owner.into()
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Whether this database holds its origin.
    pub fn is_at_home(&self) -> bool {
        self.is_at_home
    }
}

const SELECT: &str = "SELECT *, owning_role::int8 AS owner_oid,
    inflow.unseal(sealed_connection, inflow.sealing_key()) AS unsealed_connection FROM inflow.subscription_config";

impl Subscription {
    pub fn by_id(id: i64) -> Result<Option<Self>> {
        first(&format!("{SELECT} WHERE id = $1"), &[&id])
    }

    pub fn by_name(name: &str) -> Result<Option<Self>> {
        first(&format!("{SELECT} WHERE name = $1"), &[&name])
    }

    pub fn named(name: &str) -> Result<Self> {
        let hint = "inflow.subscriptions lists this database's subscriptions.";
        Self::by_name(name)?.ok_or_else(|| {
            failure!(
                ERRCODE_UNDEFINED_OBJECT,
                hint,
                "subscription \"{name}\" does not exist"
            )
        })
    }

    /// Keeps others from changing the subscription or its tables until the transaction ends.
    pub fn lock(id: i64) -> Result<()> {
        run(
            "SELECT FROM inflow.subscription_config WHERE id = $1 FOR UPDATE",
            &[&id],
        )
        .map(drop)
    }

    /// Those that are enabled come first.
    pub fn summaries() -> Result<Vec<Summary>> {
        query(
            "SELECT id, name, enabled, coalesce(owner::oid::int8, (to_jsonb(s) ->> 'owning_role')::int8) AS owner,
                 $1 || id IN (SELECT roname FROM pg_replication_origin) AS is_at_home
             FROM inflow.subscription_config AS s ORDER BY enabled DESC, name",
            &[&origin_prefix(server::database())],
        )
    }

    pub fn connection(&self) -> Result<&str> {
        self.connection.as_deref().ok_or_else(|| {
            failure!(
                ERRCODE_DATA_CORRUPTED,
                "Set it again with inflow.alter_subscription(name, connection => ...).",
                "the connection string of subscription \"{}\" cannot be decrypted",
                self.name
            )
        })
    }

    pub fn owner(&self) -> Oid {
        self.owner_oid.into()
    }

    /// Connects to the provider, which may take `wal_receiver_timeout` for each answer.
    pub fn connect(&self, purpose: Purpose) -> Result<Provider> {
        self.connect_with_patience(purpose, provider::usual_patience())
    }

    pub fn connect_with_patience(
        &self,
        purpose: Purpose,
        patience: Option<Duration>,
    ) -> Result<Provider> {
        let mut provider = self.connect_to_any(purpose, patience)?;
        transaction::ensure(|| {
            if let Some(record) = ProviderRecord::load(self.id)? {
                record.recognize(self, &mut provider)?;
            }
            Ok(())
        })?;
        Ok(provider)
    }

    /// Connects even to a server that is not the provider that the subscription has followed.
    pub fn connect_to_any(&self, purpose: Purpose, patience: Option<Duration>) -> Result<Provider> {
        // The provider knows a synchronous standby by its name, so only the stream may go by ours.
        let application_name = match purpose {
            Purpose::Stream => self.name.clone(),
            other => format!("pg_inflow {} {}", other.word(), self.name),
        };
        Provider::connect(&ConnectOptions {
            conninfo: self.connection()?,
            application_name: &application_name,
            needs_password: transaction::ensure(|| Ok(!server::is_superuser(self.owner())))?,
            patience,
        })
    }

    /// Writes a line about this subscription to the server's log.
    pub fn log(&self, event: impl Display) {
        log::info(format!("subscription \"{}\" {event}", self.name));
    }

    pub fn origin_name(&self) -> String {
        format!("{}{}", origin_prefix(server::database()), self.id)
    }

    /// `None` for a subscription that came here by a restore, a clone or `pg_upgrade`.
    pub fn origin(&self) -> Result<Option<ReplicationOrigin>> {
        ReplicationOrigin::find(&self.origin_name())
    }

    pub fn home_origin(&self) -> Result<ReplicationOrigin> {
        let hint = "If it was disabled before the dump or upgrade, inflow.enable_subscription resumes it. Otherwise its \
                    position is unknown: start over with inflow.restart_subscription.";
        let name = &self.name;
        self.origin()?.ok_or_else(|| {
            failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                hint,
                "subscription \"{name}\" came here by a restore, a clone or pg_upgrade"
            )
        })
    }

    /// The name under which the provider's transaction `xid` is prepared here.
    pub fn gid(&self, xid: u32) -> String {
        format!("{}_{xid}", self.origin_name())
    }

    /// The names of its prepared transactions.
    pub fn prepared(&self) -> Result<Vec<String>> {
        query(
            "SELECT gid FROM pg_prepared_xacts WHERE starts_with(gid, $1 || '_')",
            &[&self.origin_name()],
        )
    }

    /// Another subscription that settles conflicts by the commit times of the rows that this one
    /// writes.
    pub fn reader_of_commit_times(&self) -> Result<Option<String>> {
        let sql = "
            SELECT other.name FROM inflow.subscription_config AS other
            JOIN inflow.subscription_table AS theirs ON theirs.subscription_id = other.id
            WHERE other.id <> $1 AND (other.on_conflict = 'newest_wins' OR other.mapping::text ~* 'newest_wins')
                AND coalesce(pg_partition_root(relation), relation) IN (
                    SELECT coalesce(pg_partition_root(relation), relation)
                    FROM inflow.subscription_table WHERE subscription_id = $1)
            ORDER BY 1 LIMIT 1";
        first(sql, &[&self.id])
    }

    /// Writes the whole row. The caller has locked it and read it since, or it is new.
    pub fn save(&self) -> Result<()> {
        const COLUMNS: &str = "name, owner, connection, publications, enabled, slot_name, slot_state, skip_lsn, \
            disabled_at_lsn, provider_wins_ties, create_tables, format, streaming, two_phase, origin, failover, \
            run_as_owner, synchronous_commit, group_transactions, on_conflict, on_error, follow_schema, create_indexes, \
            group_through, apply_workers, mapping, conflict_handler";
        let row = format!(
            "SELECT {COLUMNS} FROM jsonb_populate_record(NULL::inflow.subscription_config,
                 $2::jsonb || jsonb_build_object('owner', $2::jsonb ->> 'owner_oid'))"
        );
        let sql = format!(
            "INSERT INTO inflow.subscription_config (id, {COLUMNS}) SELECT $1, * FROM ({row}) AS row
             ON CONFLICT (id) DO UPDATE SET ({COLUMNS}) = ({row})"
        );
        run(&sql, &[&self.id, &to_json(self)]).map(drop)
    }

    pub fn set_slot_state(&mut self, state: SlotState) -> Result<()> {
        self.slot_state = state;
        run(
            "UPDATE inflow.subscription_config SET slot_state = $2 WHERE id = $1",
            &[&self.id, &state.word()],
        )
        .map(drop)
    }

    pub fn disable_after_error(id: i64) -> Result<()> {
        run(
            "UPDATE inflow.subscription_config SET enabled = false WHERE id = $1",
            &[&id],
        )
        .map(drop)
    }

    /// Removes it with all that it has stored. Its origin and slot are the caller's to remove.
    pub fn delete(&self) -> Result<()> {
        super::held::delete_all(self.id)?;
        super::tables::delete_all(self.id)?;
        for table in [
            "subscription_error",
            "conflict_log",
            "own_transaction",
            "migration",
        ] {
            run(
                &format!("DELETE FROM inflow.{table} WHERE subscription_id = $1"),
                &[&self.id],
            )?;
        }
        run(
            "DELETE FROM inflow.subscription_config WHERE id = $1",
            &[&self.id],
        )?;
        super::tombstones::keep_triggers()
    }
}

fn origin_prefix(database: Oid) -> String {
    format!("inflow_{}_", database.to_u32())
}

/// How many subscriptions a database has, as seen from any database of the server.
pub fn count_in(database: Oid) -> Result<i64> {
    let sql = "SELECT count(*) FROM pg_replication_origin WHERE roname ~ ('^' || $1 || '[0-9]+$')";
    Ok(
        super::with_safe_names(|| spi::query(sql, &[&origin_prefix(database)], Plan::Once))?
            .pop()
            .unwrap_or(0),
    )
}

pub fn origin_count() -> Result<i64> {
    value("SELECT count(*) FROM pg_replication_origin", &[])
}
