//! Messages that are kept in a table, [framed](crate::protocol::framing) and in numbered parts.

use super::{as_owner, run, value};
use crate::error::{Error, Result};
use crate::pg::backend::process;
use crate::pg::backend::spi::{self, Plan};
use crate::protocol::framing;
use crate::protocol::pgoutput::Message;

#[derive(Clone, Copy)]
pub enum MessageStore {
    /// By the id of a table that is being copied.
    Backlog,
    /// By the id of a transaction that is held.
    Held,
}

impl MessageStore {
    /// A part is read back whole, so this bounds the memory that reading takes.
    pub const PART_BYTES: usize = 1 << 20;

    fn table_and_key(self) -> (&'static str, &'static str) {
        match self {
            MessageStore::Backlog => ("inflow.table_backlog", "table_id"),
            MessageStore::Held => ("inflow.held_messages", "transaction_id"),
        }
    }

    pub fn append(self, id: i64, messages: &[u8]) -> Result<()> {
        let (table, key) = self.table_and_key();
        let sql = format!(
            "INSERT INTO {table} SELECT $1, coalesce(max(part) + 1, 0), $2 FROM {table} WHERE {key} = $1"
        );
        run(&sql, &[&id, &messages]).map(drop)
    }

    /// Hands over each message in order, with its bytes. Only one part is in memory at a time.
    pub fn read<E: From<Error>>(
        self,
        id: i64,
        mut each: impl FnMut(&[u8], Message) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut number = 0;
        while self.read_part(id, number, &mut each)? {
            number += 1;
        }
        Ok(())
    }

    /// The same for one part. False if there is none with this number.
    pub fn read_part<E: From<Error>>(
        self,
        id: i64,
        number: i64,
        mut each: impl FnMut(&[u8], Message) -> Result<(), E>,
    ) -> Result<bool, E> {
        let (table, key) = self.table_and_key();
        let sql = format!("SELECT messages FROM {table} WHERE {key} = $1 AND part = $2");
        let Some(part) = as_owner(|| spi::first_column(&sql, &[&id, &number], Plan::Keep))?.pop()
        else {
            return Ok(false);
        };
        for bytes in framing::messages(&part) {
            process::check_interrupts();
            let bytes = bytes.map_err(Error::from)?;
            each(bytes, Message::parse(bytes).map_err(Error::from)?)?;
        }
        Ok(true)
    }

    pub fn bytes(self, id: i64) -> Result<u64> {
        let (table, key) = self.table_and_key();
        let sql =
            format!("SELECT coalesce(sum(length(messages)), 0) FROM {table} WHERE {key} = $1");
        value(&sql, &[&id])
    }

    pub fn delete(self, id: i64) -> Result<()> {
        let (table, key) = self.table_and_key();
        run(&format!("DELETE FROM {table} WHERE {key} = $1"), &[&id]).map(drop)
    }
}

/// The worker may add to a table's backlog just as a user removes the table.
pub fn delete_orphaned_backlogs() -> Result<()> {
    run("DELETE FROM inflow.table_backlog WHERE table_id NOT IN (SELECT id FROM inflow.subscription_table)", &[])
        .map(drop)
}
