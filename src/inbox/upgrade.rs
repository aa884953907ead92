//! Bringing an inbox of version 0.1.0 up to date. The extension's update does that, and so does the
//! first use of one that came later, from a dump.

use pgrx::pg_sys::Oid;

use super::{INBOXES, order, route};
use crate::catalog::{self, run_as_user};
use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::user::Impersonation;
use crate::quote::literal;

const LACKS_COLUMNS: &str =
    "NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1 AND attname = 'order_hash')";

pub fn all() -> Result<()> {
    let sql = format!("SELECT inbox::oid::int8 FROM ({INBOXES}) AS known");
    let inboxes: Vec<u32> = catalog::query(&sql, &[])?;
    inboxes.into_iter().try_for_each(|inbox| one(inbox.into()))
}

pub(super) fn one(inbox: Oid) -> Result<()> {
    let sql = format!(
        "SELECT relowner::int8 FROM ({INBOXES}) AS known JOIN pg_class ON oid = inbox WHERE oid = $1
             AND ({LACKS_COLUMNS} OR EXISTS (SELECT FROM inflow.inbox_source WHERE inbox = $1 AND has_old_key))"
    );
    let Some(owner) = catalog::first::<u32>(&sql, &[&inbox])? else {
        return Ok(());
    };
    let name = catalog::table_name(inbox)?;
    // Writers lock their table before its inbox, and none may be halfway through an event.
    for (_, table) in rekeyed_tables(inbox)? {
        catalog::as_owner(|| run_as_user(&format!("LOCK TABLE {table} IN SHARE MODE")))?;
    }
    catalog::as_owner(|| run_as_user(&format!("LOCK TABLE {name}")))?;
    // Another session may have done it all while this one waited.
    if catalog::value(&format!("SELECT {LACKS_COLUMNS}"), &[&inbox])? {
        catalog::as_owner(|| add_columns(&name).and_then(|()| share_sequence(&name)))?;
    }
    let rekeyed = rekeyed_tables(inbox)?;
    let sql = "UPDATE inflow.inbox_source SET has_old_key = false WHERE inbox = $1";
    catalog::run(sql, &[&inbox])?;
    server::invalidate(inbox);
    // Changing events fires the inbox's own triggers.
    let _owner = Impersonation::restricted(owner.into());
    run_as_user(&format!(
        "UPDATE {name} SET receipt = 0 WHERE hold = 'l' AND receipt IS NULL"
    ))?;
    catalog::with_safe_names(|| rekeyed.iter().try_for_each(|(id, _)| fence(&name, *id)))
}

fn add_columns(name: &str) -> Result<()> {
    run_as_user(&format!(
        "ALTER TABLE {name} ADD source_index bigint, ADD receipt bigint, ADD order_hash bigint, ADD old_order_hash bigint"
    ))?;
    for hash in ["order_hash", "old_order_hash"] {
        run_as_user(&format!(
            "CREATE INDEX ON {name} ({hash}, id) WHERE hold IS NOT NULL AND {hash} IS NOT NULL"
        ))?;
    }
    Ok(())
}

/// Events keep their ids, and new ones get greater ids than the inbox has ever given.
fn share_sequence(name: &str) -> Result<()> {
    const SHARED: &str = "inflow.event_inbox_id_seq";
    // Unlike setval, this keeps other sessions from drawing ids meanwhile.
    run_as_user(&format!("ALTER SEQUENCE {SHARED} CACHE 1"))?;
    run_as_user(&format!(
        "SELECT setval('{SHARED}', own) FROM pg_sequence_last_value(pg_get_serial_sequence({}, 'id')) AS own, {SHARED}
         WHERE own >= last_value",
        literal(name)
    ))?;
    run_as_user(&format!(
        "ALTER TABLE {name} ALTER id DROP IDENTITY IF EXISTS"
    ))?;
    run_as_user(&format!(
        "ALTER TABLE {name} ALTER id SET DEFAULT nextval('{SHARED}')"
    ))?;
    Ok(())
}

/// The attachments, and their tables, whose rows are known by something else than a primary key that
/// they have.
fn rekeyed_tables(inbox: Oid) -> Result<Vec<(u64, String)>> {
    let sql = "SELECT json_build_array(id, relation) FROM inflow.inbox_source WHERE inbox = $1 AND has_old_key AND EXISTS (
                   SELECT FROM pg_index AS i JOIN pg_class AS c ON c.oid = indrelid
                   WHERE (c.oid = relation OR c.oid IN (SELECT relid FROM pg_partition_tree(relation)))
                       AND indisprimary AND (NOT indimmediate OR (relreplident = 'i' AND NOT indisreplident)))";
    catalog::query(sql, &[&inbox])
}

/// New events of such a table have other hashes than the old ones of the same rows. So its last old
/// event takes its turn as a TRUNCATE does: after all earlier ones, and before all later ones. One
/// that is leased has had its turn, so the last that is not is taken too.
fn fence(name: &str, attachment: u64) -> Result<()> {
    let table = order::table_hash(route::token_of_attachment(attachment));
    let sql = format!(
        "UPDATE {name} SET (row_hash, old_row_hash) = ($1, NULL) WHERE row_hash BETWEEN $1 AND $2 AND id >= (
             SELECT coalesce(max(id), 0) FROM {name} WHERE row_hash BETWEEN $1 AND $2 AND hold IS DISTINCT FROM 'l')"
    );
    let rows = order::predecessors(table).swap_remove(0);
    spi::run(&sql, &[rows.start(), rows.end()], Plan::Once)?;
    Ok(())
}
