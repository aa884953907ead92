//! Replication slots on the provider, and starting the stream.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Capability, Provider};
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::Connection;
use crate::pg::backend::{process, server};
use crate::quote::{self, identifier, literal, replication_literal};

/// How long an earlier connection may take to let go of a slot, before a new one gives up.
pub const RELEASE_TIME: Duration = Duration::from_secs(2);
/// The same after we have stopped the slot's user. Its walsender may be in the middle of decoding.
#[cfg(feature = "extension")]
pub const STOPPING_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Slot {
    /// It is a `pgoutput` slot of the database that we are connected to.
    pub fits: bool,
    pub active: bool,
    pub invalidated: bool,
    pub confirmed: Option<Lsn>,
    pub restart: Option<Lsn>,
    pub two_phase: bool,
    pub failover: bool,
    /// As in `pg_replication_slots`, which has these from 13.
    pub wal_status: Option<String>,
    pub safe_wal_size: Option<i64>,
}

/// A view of the provider that holds exactly the transactions that committed before `lsn`. Other
/// connections can use it for as long as the one that made it keeps its transaction open.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub lsn: Lsn,
}

#[derive(Clone, Copy)]
pub enum SlotKind {
    Temporary,
    Lasting,
    /// It lasts, and the provider's standbys may keep a copy of it.
    Failover,
}

/// What a stream is to hold.
#[derive(Clone, Copy)]
pub struct StreamRequest<'a> {
    pub slot_name: &'a str,
    pub publications: &'a [String],
    /// The stream has the transactions that commit at or after this.
    pub start: Lsn,
    pub binary: bool,
    pub streaming: bool,
    pub two_phase: bool,
    /// Leaves out the changes that the provider has itself replicated from elsewhere.
    pub only_without_origin: bool,
    pub logical_messages: bool,
}

impl StreamRequest<'_> {
    /// The names and values of pgoutput's options.
    pub(super) fn plugin_options(&self) -> Vec<(&'static str, String)> {
        let version = if self.two_phase {
            3
        } else {
            1 + u8::from(self.streaming)
        };
        let names = quote::list(self.publications, |name| identifier(name));
        let mut options = vec![
            ("proto_version", version.to_string()),
            ("publication_names", names),
        ];
        for (is_wanted, name, value) in [
            (self.binary, "binary", "true"),
            (self.streaming, "streaming", "on"),
            (self.two_phase, "two_phase", "on"),
            (self.only_without_origin, "origin", "none"),
            (self.logical_messages, "messages", "true"),
        ] {
            options.extend(is_wanted.then(|| (name, value.to_owned())));
        }
        options
    }
}

impl Provider {
    pub fn slot(&mut self, name: &str) -> Result<Option<Slot>> {
        let sql = format!(
            "SELECT coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS fits, active,
                 coalesce(to_jsonb(s) ->> 'wal_status' = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL
                     OR to_jsonb(s) ->> 'conflicting' = 'true', false) AS invalidated,
                 confirmed_flush_lsn AS confirmed, restart_lsn AS restart,
                 to_jsonb(s) -> 'wal_status' AS wal_status, to_jsonb(s) -> 'safe_wal_size' AS safe_wal_size,
                 coalesce((to_jsonb(s) ->> 'two_phase')::bool, false) AS two_phase,
                 coalesce((to_jsonb(s) ->> 'failover')::bool, false) AS failover
             FROM pg_replication_slots AS s WHERE slot_name = {}",
            literal(name)
        );
        Ok(self.query(&sql)?.pop())
    }

    /// The slot once nobody uses it. An earlier connection of ours takes a moment to let go, so it
    /// is an error only if that takes longer than `limit`.
    pub fn released_slot(&mut self, name: &str, limit: Duration) -> Result<Option<Slot>> {
        let since = Instant::now();
        loop {
            let slot = self.slot(name)?;
            if !slot.as_ref().is_some_and(|slot| slot.active) {
                return Ok(slot);
            }
            if since.elapsed() >= limit {
                return Err(failure!(
                    ERRCODE_OBJECT_IN_USE,
                    "An earlier connection of ours ends by itself. If it is another subscriber, \
                     one of the two must stop.",
                    "replication slot \"{name}\" on the provider is in use"
                ));
            }
            process::wait(Duration::from_millis(10), None);
        }
    }

    /// Waits for the provider's running transactions, and leaves a transaction open.
    pub fn create_slot(&mut self, name: &str, kind: SlotKind) -> Result<Snapshot> {
        self.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
        let kind = match kind {
            SlotKind::Temporary => "TEMPORARY LOGICAL pgoutput USE_SNAPSHOT",
            SlotKind::Lasting => "LOGICAL pgoutput USE_SNAPSHOT",
            SlotKind::Failover => "LOGICAL pgoutput (SNAPSHOT 'use', FAILOVER)",
        };
        let [_, lsn, ..] = self.command_row::<4>(&format!(
            "CREATE_REPLICATION_SLOT {} {kind}",
            identifier(name)
        ))?;
        Ok(Snapshot {
            name: self.value("SELECT pg_export_snapshot()")?,
            lsn: lsn.parse()?,
        })
    }

    /// Only a slot gives a snapshot at an exact position. It is dropped at once, so that it holds
    /// no WAL.
    pub fn take_snapshot(&mut self) -> Result<Snapshot> {
        let name = format!("inflow_copy_{}", server::random());
        let snapshot = self.create_slot(&name, SlotKind::Temporary)?;
        self.drop_slot(&name)?;
        Ok(snapshot)
    }

    /// One that is in use is an error: a drop that waited would take it from its user at their next
    /// disconnection. One that does not exist is no error.
    pub fn drop_slot(&mut self, name: &str) -> Result<()> {
        let is_absent = |error: &Error| error.sqlstate() == "42704";
        self.run(&format!("DROP_REPLICATION_SLOT {}", identifier(name)))
            .or_else(|e| if is_absent(&e) { Ok(()) } else { Err(e) })
    }

    pub fn alter_slot(&mut self, name: &str, option: &str, on: bool) -> Result<()> {
        self.run(&format!(
            "ALTER_REPLICATION_SLOT {} ({option} {on})",
            identifier(name)
        ))
    }

    /// From here on, the connection carries the stream and nothing else.
    pub fn start_replication(mut self, request: &StreamRequest) -> Result<Connection> {
        for (is_wanted, capability) in [
            (request.binary, Capability::Binary),
            (request.streaming, Capability::Streaming),
            (request.logical_messages, Capability::LogicalMessages),
        ] {
            if is_wanted {
                self.require(capability)?;
            }
        }
        let option = |(name, value): &(_, String)| format!("{name} {}", replication_literal(value));
        let options = quote::list(&request.plugin_options(), option);
        let slot = identifier(request.slot_name);
        self.run(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {} ({options})",
            request.start
        ))?;
        Ok(self.connection)
    }
}
