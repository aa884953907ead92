//! Having the old database follow the new one, with its own built-in subscriber.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::{Mover, NO_STATEMENT_LOG, programs, publication};
use crate::error::{Report, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::conninfo::parse_connection_string;
use crate::pg::backend::process;
use crate::provider::slot::STOPPING_TIME;
use crate::provider::{Capability, Provider};
use crate::quote::{self, identifier, literal};

/// Of the publication and the slot here, and of the subscription there.
pub fn name(id: i64) -> String {
    format!("inflow_way_back_{id:x}")
}

/// Removes the part of the way back that is in the new database.
pub(super) fn remove_here(session: &mut Provider, id: i64) -> Result<()> {
    let name = name(id);
    if session.released_slot(&name, STOPPING_TIME)?.is_some() {
        session.drop_slot(&name)?;
    }
    session.run(&format!("DROP PUBLICATION IF EXISTS {}", identifier(&name)))
}

/// An older subscriber takes values as our settings print them, and would misread dates and floats.
fn with_exact_text(connection: &str) -> Result<String> {
    let mut options = parse_connection_string(connection)?;
    let settings = "-c datestyle=ISO -c intervalstyle=postgres -c extra_float_digits=3";
    programs::add_settings(&mut options, settings);
    Ok(programs::connection_string(&options))
}

impl Mover<'_> {
    /// An event trigger of the application's would write to the old database alone. It takes the
    /// superuser whom a way back needs anyway.
    pub(super) fn silence_old_triggers(&mut self) -> Result<()> {
        self.there
            .session
            .set_all(&[(c"session_replication_role", c"replica")])
    }

    /// The tables of the way back whose changes the old database passes over, as it does for one that was made again there.
    pub(super) fn lost_on_way_back(&mut self) -> Result<Vec<String>> {
        let name = literal(&name(self.subscription.id));
        let mut tables: Vec<String> = self.here.session.query(&format!(
            "SELECT prrelid::regclass::text FROM pg_publication_rel JOIN pg_publication AS p ON p.oid = prpubid WHERE pubname = {name}"
        ))?;
        let followed: FxHashSet<String> = FxHashSet::from_iter(self.there.session.query(&format!(
            "SELECT srrelid::regclass::text FROM pg_subscription_rel JOIN pg_subscription AS s ON s.oid = srsubid
             WHERE subname = {name} AND srsubstate = 'r'"
        ))?);
        tables.retain(|it| !followed.contains(it));
        Ok(tables)
    }

    /// Makes all of it, but does not start it. That proves the connection before any outage.
    pub(super) fn prepare_way_back(&mut self, connection: &str) -> Result<()> {
        let name = name(self.subscription.id);
        let (here, there) = (&mut self.here.session, &mut self.there.session);
        let tables = publication::unpublished(here, &name)?;
        let tables = quote::list(tables.iter().filter(|it| it.has_identity), |it| {
            format!("ONLY {}", it.name)
        });
        let list = if tables.is_empty() {
            tables
        } else {
            format!("FOR TABLE {tables}")
        };
        here.run(&format!("CREATE PUBLICATION {} {list}", identifier(&name)))?;
        here.perform(&format!(
            "SELECT pg_create_logical_replication_slot({}, 'pgoutput')::text",
            literal(&name)
        ))?;
        there.set_all(&NO_STATEMENT_LOG)?;
        let create = format!(
            "CREATE SUBSCRIPTION {0} CONNECTION {1} PUBLICATION {0}
             WITH (create_slot = false, copy_data = false, enabled = false{2})",
            identifier(&name),
            literal(&with_exact_text(connection)?),
            // As a table's owner, it would be refused where that is bound by row security.
            there.with_or(Capability::RunAsOwner, ", run_as_owner = true", "")
        );
        there.run(&create).map_err(|error| {
            let cause = error.into_report();
            let message = format!("cannot set up the way back: {}", cause.message.lines().next().unwrap_or_default());
            let hint = "fall_back says how the provider reaches this database, as a role with REPLICATION.";
            Report { message, ..cause }.hint(hint)
        })?;
        // It may have reached some other database, whose lack of the publication is only a warning.
        let subscribed: usize = there.value(&format!(
            "SELECT count(*) FROM pg_subscription_rel JOIN pg_subscription AS s ON s.oid = srsubid WHERE subname = {}",
            literal(&name)
        ))?;
        if subscribed == 0 && !list.is_empty() {
            return Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Check its host, port and dbname, as the provider sees them.",
                "fall_back does not lead to this database"
            ));
        }
        Ok(())
    }

    /// What we wrote before `position` came from the old database, and must not go back there.
    pub(super) fn start_way_back(&mut self, position: Lsn) -> Result<()> {
        self.silence_old_triggers()?;
        let (name, there) = (name(self.subscription.id), &mut self.there.session);
        there.perform(&format!(
            "SELECT pg_replication_origin_advance('pg_' || oid, '{position}')::text FROM pg_subscription
             WHERE subname = {} AND NOT subenabled
                 AND coalesce(pg_replication_origin_progress('pg_' || oid, false), '0/0') < '{position}'",
            literal(&name)
        ))?;
        there.run(&format!("ALTER SUBSCRIPTION {} ENABLE", identifier(&name)))
    }

    /// Waits until the old database has all that is committed here.
    pub(super) fn drain_way_back(&mut self, deadline: Instant) -> Result<()> {
        let (name, here) = (name(self.subscription.id), &mut self.here.session);
        let position = here.position_after_commits()?;
        loop {
            let Some(slot) = here.slot(&name)?.filter(|it| !it.invalidated) else {
                return Err(failure!(
                    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "The old database lacks changes for good. Call inflow.finish_migration, and migrate anew to go back.",
                    "the way back has lost its slot \"{name}\""
                ));
            };
            if slot.confirmed >= Some(position) {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(failure!(
                    ERRCODE_QUERY_CANCELED,
                    "The old server's log says what keeps it. If it is only behind, pass a longer timeout.",
                    "timed out waiting for the old database's subscription \"{name}\""
                ));
            }
            process::wait(Duration::from_millis(5), None);
        }
    }

    pub(super) fn remove_way_back(&mut self) -> Result<()> {
        let (name, there) = (name(self.subscription.id), &mut self.there.session);
        let exists = format!(
            "SELECT EXISTS (SELECT FROM pg_subscription WHERE subname = {})",
            literal(&name)
        );
        if there.value(&exists)? {
            let name = identifier(&name);
            there.run(&format!("ALTER SUBSCRIPTION {name} DISABLE"))?;
            there.run(&format!("ALTER SUBSCRIPTION {name} SET (slot_name = NONE)"))?;
            there.run(&format!("DROP SUBSCRIPTION {name}"))?;
        }
        remove_here(&mut self.here.session, self.subscription.id)?;
        self.set_state("has_way_back = false")
    }
}
