//! Moving a whole database. A migration is a subscription with `follow_schema`, and the work around it.
//!
//! | File | Job |
//! |---|---|
//! | `preflight` | what would break, stay behind or differ |
//! | `steps` | the phases up to `streaming`, which the apply worker runs |
//! | `globals`, `publication` | roles and the database's settings; which tables are streamed |
//! | `programs`, `dump`, `plan`, `schema`, `diff`, `fixes` | the schema, by way of `pg_dump` |
//! | `switch` | the cut-over, the cut-back and the end |
//! | `freeze`, `leftovers`, `way_back` | their parts |
//!
//! Both databases are reached over a connection. So a step commits by itself even inside a SQL
//! function, and the same code serves either direction.

mod diff;
mod dump;
mod fixes;
pub mod freeze;
mod globals;
mod leftovers;
mod plan;
pub mod preflight;
mod programs;
pub mod publication;
mod schema;
pub mod steps;
pub mod switch;
pub mod way_back;

use std::time::Instant;

pub use self::diff::differences;
use crate::catalog;
use crate::catalog::migration::Migration;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::error::{Report, Result, failure};
use crate::pg::backend::server;
use crate::pg::transaction;
use crate::provider::{ConnectOptions, Provider, usual_patience};

/// For a session whose statements may hold a password.
const NO_STATEMENT_LOG: [(&std::ffi::CStr, &std::ffi::CStr); 3] = [
    (c"log_min_error_statement", c"panic"),
    (c"log_statement", c"none"),
    (c"log_min_duration_statement", c"-1"),
];

/// SQL for the application's relations: no system's, no extension's, and none that is temporary.
const OWN_RELATIONS: &str = "(
    SELECT c.oid, c.oid::regclass::text AS name, relkind, relpersistence, relreplident, relowner, reltablespace,
        relnamespace, relhassubclass, relispopulated
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND relpersistence <> 't' AND nspname !~ '^(pg_|inflow$|information_schema$)'
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')))";

/// One of the two databases.
pub struct Side {
    pub session: Provider,
    conninfo: String,
}

impl Side {
    /// This database, as the server's first superuser, whom `peer` authentication lets in.
    pub fn here() -> Result<Self> {
        let sql = "SELECT json_build_array(keyword, value) FROM (VALUES
                ('host', coalesce(nullif(btrim(split_part(current_setting('unix_socket_directories'), ',', 1)), ''), 'localhost')),
                ('port', current_setting('port')), ('dbname', current_database()::text),
                ('user', (SELECT rolname::text FROM pg_roles WHERE oid = 10))
            ) AS options (keyword, value)";
        let conninfo =
            programs::connection_string(&transaction::ensure(|| catalog::query(sql, &[]))?);
        let options = ConnectOptions {
            conninfo: &conninfo,
            application_name: "pg_inflow migration",
            needs_password: false,
            patience: usual_patience(),
        };
        let mut session = Provider::connect(&options).map_err(|error| {
            let cause = error.into_report();
            let message = cause.message.replace("the provider", "this database itself");
            Report { message, ..cause }.hint(format!(
                "pg_dump and pg_restore need that too. Let the server's account in with {conninfo}, by pg_hba.conf or \
                 its ~/.pgpass, and keep max_wal_senders above 1."
            ))
        })?;
        session.connection().peer = "this server";
        // As a replica, it sets off no event trigger of the application's.
        session.set_all(&[
            (c"session_replication_role", c"replica"),
            (c"check_function_bodies", c"off"),
        ])?;
        session.set_all(&NO_STATEMENT_LOG)?;
        Side::new(session, conninfo)
    }

    fn new(mut session: Provider, conninfo: String) -> Result<Self> {
        session.run("SET synchronous_commit = on")?;
        Ok(Side { session, conninfo })
    }

    /// Its name, as SQL.
    fn database(&mut self) -> Result<String> {
        self.session.value("SELECT quote_ident(current_database())")
    }
}

/// A migration's connections, for one piece of work.
pub struct Mover<'a> {
    subscription: &'a Subscription,
    here: Side,
    there: Side,
    /// When a program is to be given up.
    deadline: Option<Instant>,
}

impl<'a> Mover<'a> {
    fn connect(subscription: &'a Subscription) -> Result<Self> {
        // The provider's definitions run here with a superuser's rights.
        if !transaction::ensure(|| Ok(server::is_superuser(subscription.owner())))? {
            return Err(failure!(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                "Give it to one with inflow.alter_subscription(name, owner => ...).",
                "migration \"{}\" must belong to a superuser",
                subscription.name
            ));
        }
        let there = subscription.connect(Purpose::Migration)?;
        let mut here = Side::here()?;
        // Building an index or checking a foreign key may rightly take hours.
        here.session.set_patience(None);
        Ok(Mover {
            subscription,
            there: Side::new(there, subscription.connection()?.to_owned())?,
            here,
            deadline: None,
        })
    }

    fn state(&self) -> Result<Migration> {
        transaction::ensure(|| require(self.subscription))
    }

    fn set_state(&mut self, assignments: &str) -> Result<()> {
        let id = self.subscription.id;
        let sql = format!("UPDATE inflow.migration SET {assignments} WHERE subscription_id = {id}");
        self.here.session.run(&sql)
    }
}

pub fn require(subscription: &Subscription) -> Result<Migration> {
    Migration::load(subscription.id)?.ok_or_else(|| {
        failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            "inflow.migrations lists this database's migrations.",
            "subscription \"{}\" is not a migration",
            subscription.name
        )
    })
}
