//! Asking for changes through the provider's SQL functions, a stretch of WAL at a time.

use serde::Deserialize;

use super::slot::StreamRequest;
use super::{END_OF_WAL, MAY_LIST_US, Provider};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::Notices;
use crate::pg::backend::copy_out::CopyOut;
use crate::pg::backend::server;
use crate::quote::{self, literal};

/// While a batch waits to be read, it keeps a snapshot and a temporary file on the provider. This
/// many milliseconds end that, should we be blocked.
const LONGEST_STALL: u32 = 60_000;

/// How things stand on the provider after a batch.
#[derive(Clone, Copy, Deserialize)]
pub struct Outlook {
    /// All that committed before this has been sent.
    pub reached: Lsn,
    /// The next batch will read the WAL from here.
    pub restart: Lsn,
    pub end_of_wal: Lsn,
    pub may_list_us: bool,
}

/// The commands for one temporary copy of a slot.
pub struct BatchCommands {
    slot: String,
    copy: String,
    options: String,
}

impl BatchCommands {
    fn outlook(&self) -> String {
        format!(
            "SELECT confirmed_flush_lsn AS reached, restart_lsn AS restart, {END_OF_WAL} AS end_of_wal,
                 {MAY_LIST_US} AS may_list_us
             FROM pg_replication_slots WHERE slot_name = {}",
            self.copy
        )
    }

    /// Moves the real slot.
    pub fn advance(&self, to: Lsn) -> String {
        format!("SELECT pg_replication_slot_advance({}, '{to}')", self.slot)
    }

    /// Two copies in binary, of one column: the messages up to `end`, and the [`Outlook`] as JSON.
    pub fn batch(&self, end: Lsn) -> String {
        format!(
            "COPY (SELECT data FROM pg_logical_slot_get_binary_changes({}, '{end}', NULL, {}))
                 TO STDOUT (FORMAT binary);
             COPY (SELECT to_json(o)::text FROM ({}) AS o) TO STDOUT (FORMAT binary)",
            self.copy,
            self.options,
            self.outlook()
        )
    }
}

impl Provider {
    pub fn into_copy_out(self) -> CopyOut {
        CopyOut::new(self.connection)
    }

    /// Moves the request's slot to its start, which must be flushed here. Then it makes a copy of the
    /// slot, which ends with the connection.
    pub fn start_batches(
        mut self,
        request: &StreamRequest,
    ) -> Result<(CopyOut, Notices, BatchCommands, Outlook)> {
        let option = |(name, value): &(_, String)| format!("'{name}', {}", literal(value));
        let commands = BatchCommands {
            slot: literal(request.slot_name),
            copy: literal(&format!("inflow_batch_{}", server::random())),
            options: quote::list(&request.plugin_options(), option),
        };
        let (slot, copy, start) = (&commands.slot, &commands.copy, request.start);
        // The slot may be behind our origin, and what lies between must not come again.
        self.query::<Lsn>(&format!(
            "SELECT (pg_replication_slot_advance(slot_name, '{start}')).end_lsn FROM pg_replication_slots
             WHERE slot_name = {slot} AND confirmed_flush_lsn < '{start}'"
        ))?;
        self.query::<Lsn>(&format!(
            "SELECT lsn FROM pg_copy_logical_replication_slot({slot}, {copy}, true)"
        ))?;
        self.run(&format!("SET tcp_user_timeout = {LONGEST_STALL}"))?;
        let outlook: Outlook = self.value(&commands.outlook())?;
        if outlook.reached != start {
            return Err(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "The stream is used instead.",
                "the copy of the slot is at {}, and not at {start}",
                outlook.reached
            ));
        }
        let notices = self.connection.listen_closely();
        Ok((self.into_copy_out(), notices, commands, outlook))
    }
}
