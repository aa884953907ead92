//! Which tables a migration streams.
//!
//! The provider refuses updates and deletes of a published table with no replica identity. So the
//! publication lists its tables one by one, and partitions by themselves: a table that the
//! application makes later joins only once we have seen that it has one.

use std::time::Duration;

use pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE;
use serde::Deserialize;

use super::{Mover, OWN_RELATIONS};
use crate::error::{Error, Result, failure};
use crate::pg::backend::process;
use crate::provider::Provider;
use crate::quote::{identifier, literal};

/// The application queues behind our request for a lock, and may have a `lock_timeout` of its own.
const LOCK_TIMEOUT: &str = "50ms";
const PAUSE: Duration = Duration::from_millis(200);
const TRIES: usize = 25;

/// SQL for whether changes of the table `c` can name their row.
pub(super) const HAS_IDENTITY: &str = "(c.relreplident = 'f' OR EXISTS (
    SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END))";

/// SQL for whether the identity that the table `c` has, or would be given, holds a generated column.
/// No server sends that in a key. From 18 it refuses updates instead, even where the identity is `FULL`.
pub(super) const HAS_GENERATED_IDENTITY: &str = "EXISTS (
    SELECT FROM pg_attribute AS a WHERE attrelid = c.oid AND NOT attisdropped AND to_jsonb(a) ->> 'attgenerated' <> '' AND coalesce(
        (SELECT attnum = ANY (indkey) FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
            AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END),
        current_setting('server_version_num')::int >= 180000))";

#[derive(Deserialize)]
pub(super) struct Unpublished {
    /// As SQL.
    pub name: String,
    pub has_identity: bool,
    pub has_generated_identity: bool,
}

impl Unpublished {
    /// Why it cannot be published, if `may_set` says whether it may be given an identity.
    pub fn obstacle(&self, may_set: bool) -> Option<Error> {
        let table = &self.name;
        if self.has_generated_identity {
            return Some(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Give it a primary key or a replica identity index on other columns.",
                "table {table} has a generated column in its replica identity, and is not migrated until it has none"
            ));
        }
        (!self.has_identity && !may_set).then(|| lacks_identity(table))
    }
}

/// For a subscription's id.
pub fn name(id: i64) -> String {
    format!("inflow_migration_{id:x}")
}

pub(super) fn unpublished(session: &mut Provider, publication: &str) -> Result<Vec<Unpublished>> {
    session.query(&format!(
        "SELECT name, {HAS_IDENTITY} AS has_identity, {HAS_GENERATED_IDENTITY} AS has_generated_identity
         FROM {OWN_RELATIONS} AS c
         WHERE relkind = 'r' AND relpersistence = 'p' AND NOT EXISTS (
             SELECT FROM pg_publication_rel JOIN pg_publication AS p ON p.oid = prpubid
             WHERE pubname = {} AND prrelid = c.oid)
         ORDER BY name",
        literal(publication)
    ))
}

fn lacks_identity(table: &str) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format!(
            "Give it a primary key, or run this on the provider: ALTER TABLE {table} REPLICA IDENTITY FULL"
        ),
        "table {table} has no replica identity, and is not migrated until it has one"
    )
}

/// Runs statements on a table in one transaction, and never keeps others waiting for long.
fn politely(session: &mut Provider, table: &str, statements: &[String]) -> Result<()> {
    for _ in 0..TRIES {
        session.run("BEGIN")?;
        session.run(&format!("SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'"))?;
        match statements.iter().try_for_each(|sql| session.run(sql)) {
            Ok(()) => return session.run("COMMIT"),
            Err(error) if error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE => {
                session.run("ROLLBACK")?
            }
            Err(error) => return Err(error),
        }
        process::wait(PAUSE, None);
    }
    Err(failure!(
        ERRCODE_LOCK_NOT_AVAILABLE,
        "A long transaction or a VACUUM has it; see pg_locks there. It is tried again by itself.",
        "could not lock table {table} on the provider for a moment"
    ))
}

impl Mover<'_> {
    /// Returns the tables that can now be published, and an error for the first that cannot.
    pub(super) fn give_identities(&mut self) -> Result<(Vec<String>, Option<Error>)> {
        let may_set = self.state()?.set_replica_identity;
        let session = &mut self.there.session;
        let (mut ready, mut refusal) = (Vec::new(), None);
        for table in unpublished(session, &self::name(self.subscription.id))? {
            if let Some(obstacle) = table.obstacle(may_set) {
                refusal.get_or_insert(obstacle);
                continue;
            }
            let Unpublished {
                name, has_identity, ..
            } = table;
            if !has_identity {
                politely(
                    session,
                    &name,
                    &[format!("ALTER TABLE ONLY {name} REPLICA IDENTITY FULL")],
                )?;
            }
            ready.push(name);
        }
        Ok((ready, refusal))
    }

    pub(super) fn publish(&mut self, tables: &[String], has_slot: bool) -> Result<()> {
        let (session, name) = (&mut self.there.session, name(self.subscription.id));
        let exists = format!(
            "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = {})",
            literal(&name)
        );
        if !session.value::<bool>(&exists)? {
            session.run(&format!("CREATE PUBLICATION {}", identifier(&name)))?;
        }
        for table in tables {
            let add = format!(
                "ALTER PUBLICATION {} ADD TABLE ONLY {table}",
                identifier(&name)
            );
            if has_slot {
                // Most versions go on leaving out a table that a transaction was writing to when it joined.
                politely(
                    session,
                    table,
                    &[
                        format!("LOCK ONLY {table} IN SHARE ROW EXCLUSIVE MODE"),
                        add,
                    ],
                )?;
            } else {
                // This lock keeps out no reader or writer, and autovacuum gives way to it.
                session.run(&add)?;
            }
        }
        Ok(())
    }
}
