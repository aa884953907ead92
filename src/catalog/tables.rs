//! The tables of a subscription.

use pgrx::pg_sys::Oid;
use serde::{Deserialize, Serialize};

use super::message_store::MessageStore;
use super::subscription::{Choice, choices};
use super::{new_id, query, run, to_json};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::provider::publications::PublishedTable;

choices! {
    TableState {
        /// Its changes are ignored: the snapshot of its copy is yet to be taken.
        Pending,
        /// A tablesync worker may take it. From here on, its changes go to its backlog.
        Copying,
        /// Its rows are in. Its backlog is yet to be applied.
        Copied,
        Ready,
    }
}

/// The provider's table as it was when we last compared, so that `follow_schema` can tell what has
/// changed since.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownLayout {
    /// By number, with those that have vanished.
    pub columns: Vec<KnownColumn>,
    /// The highest column number in use then.
    pub last_number: i16,
    /// Changes when the table is rewritten.
    pub storage: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownColumn {
    pub number: i16,
    /// The local column's name. Empty for one that came and went before we saw it.
    pub name: String,
    pub former_names: Vec<String>,
    pub type_oid: u32,
    pub typmod: i32,
    pub not_null: bool,
    pub vanished: bool,
}

/// One attempt at following a table. Copying it again makes a new row with a new id, so that the
/// work of an earlier copy can never be taken for this one's.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Table {
    pub id: i64,
    pub local_oid: u32,
    pub remote_oid: u32,
    pub remote_schema: String,
    pub remote_name: String,
    pub remote_layout: KnownLayout,
    pub state: TableState,
    /// It has had a copy before, whose rows this one replaces.
    pub replace_rows: bool,
    /// The user's word on the rows that the provider lacks.
    pub delete_extra: Option<bool>,
    /// Its copy holds the transactions that committed before this.
    pub copied_at_lsn: Lsn,
    /// The provider's table had this OID and name at this point of its WAL.
    pub paired_at_lsn: Lsn,
    /// Before this, it followed a table with another OID.
    pub oid_changed_at_lsn: Lsn,
}

/// A table of the provider, as it was called at one point of its WAL.
#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub oid: u32,
    pub schema: &'a str,
    pub name: &'a str,
    pub lsn: Lsn,
}

impl<'a> From<&'a PublishedTable> for Sighting<'a> {
    fn from(remote: &'a PublishedTable) -> Self {
        Sighting {
            oid: remote.oid,
            schema: &remote.schema,
            name: &remote.name,
            lsn: remote.seen_at,
        }
    }
}

const SELECT: &str = "SELECT *, relation::oid::int8 AS local_oid FROM inflow.subscription_table WHERE subscription_id = $1";

pub fn load(subscription: i64) -> Result<Vec<Table>> {
    query(SELECT, &[&subscription])
}

pub fn load_one(subscription: i64, remote_oid: u32) -> Result<Option<Table>> {
    super::first(
        &format!("{SELECT} AND remote_oid = $2"),
        &[&subscription, &i64::from(remote_oid)],
    )
}

pub fn all_ready(subscription: i64) -> Result<bool> {
    let sql = "SELECT NOT EXISTS (SELECT FROM inflow.subscription_table WHERE subscription_id = $1 AND state <> 'ready')";
    super::value(sql, &[&subscription])
}

pub fn begin_copying(subscription: i64) -> Result<()> {
    let sql = "UPDATE inflow.subscription_table SET state = 'copying' WHERE subscription_id = $1 AND state = 'pending'";
    run(sql, &[&subscription]).map(drop)
}

pub fn delete_all(subscription: i64) -> Result<()> {
    load(subscription)?
        .iter()
        .try_for_each(|table| table.delete(subscription))
}

impl Table {
    pub fn local(&self) -> Oid {
        self.local_oid.into()
    }

    /// For messages.
    pub fn label(&self) -> String {
        format!("{}.{}", self.remote_schema, self.remote_name)
    }

    pub fn has_name_of(&self, remote: &PublishedTable) -> bool {
        self.remote_schema == remote.schema && self.remote_name == remote.name
    }

    /// This table, as the partner of the one that was seen.
    pub fn paired_with(self, seen: Sighting) -> Table {
        Table {
            remote_oid: seen.oid,
            remote_schema: seen.schema.to_owned(),
            remote_name: seen.name.to_owned(),
            paired_at_lsn: seen.lsn,
            oid_changed_at_lsn: if seen.oid == self.remote_oid {
                self.oid_changed_at_lsn
            } else {
                seen.lsn
            },
            ..self
        }
    }

    /// Stores it under a new id.
    pub fn insert(&self, subscription: i64) -> Result<()> {
        let sql = "SELECT remote_schema || '.' || remote_name FROM inflow.subscription_table
                   WHERE relation = $2 AND subscription_id = $1";
        if let Some(other) = super::first::<String>(sql, &[&subscription, &self.local()])? {
            return Err(failure!(
                ERRCODE_DUPLICATE_OBJECT,
                "Tables were renamed on the provider. Give ours the same names, and call inflow.refresh_subscription.",
                "the local table for \"{}\" already follows the provider's \"{other}\"",
                self.label()
            ));
        }
        run(
            "INSERT INTO inflow.subscription_table (
                 id, subscription_id, relation, remote_oid, remote_schema, remote_name,
                 remote_layout, state, replace_rows, delete_extra, paired_at_lsn, oid_changed_at_lsn
             ) VALUES ($1, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12)",
            &[
                &new_id(),
                &subscription,
                &self.local(),
                &i64::from(self.remote_oid),
                &self.remote_schema,
                &self.remote_name,
                &to_json(&self.remote_layout),
                &self.state.word(),
                &self.replace_rows,
                &self.delete_extra,
                &self.paired_at_lsn,
                &self.oid_changed_at_lsn,
            ],
        )?;
        Ok(())
    }

    /// Stores the provider's OID and name. False if a refresh has stored later ones meanwhile.
    pub fn save_pairing(&self) -> Result<bool> {
        let changed = run(
            "UPDATE inflow.subscription_table AS t
             SET (remote_oid, remote_schema, remote_name, paired_at_lsn, oid_changed_at_lsn) = ($2, $3, $4, $5, $6)
             WHERE id = $1 AND paired_at_lsn <= $5 AND NOT EXISTS (
                 SELECT FROM inflow.subscription_table
                 WHERE (subscription_id, remote_oid) = (t.subscription_id, $2) AND id <> $1)",
            &[
                &self.id,
                &i64::from(self.remote_oid),
                &self.remote_schema,
                &self.remote_name,
                &self.paired_at_lsn,
                &self.oid_changed_at_lsn,
            ],
        )?;
        Ok(changed == 1)
    }

    /// Stores all that we know of the provider's table.
    pub fn save_remote(&self) -> Result<()> {
        self.save_pairing()?;
        let sql = "UPDATE inflow.subscription_table SET remote_layout = $2::jsonb WHERE id = $1";
        run(sql, &[&self.id, &to_json(&self.remote_layout)])?;
        Ok(())
    }

    pub fn delete(&self, subscription: i64) -> Result<()> {
        run(
            "DELETE FROM inflow.subscription_table WHERE id = $1",
            &[&self.id],
        )?;
        super::errors::clear(subscription, self.id)?;
        MessageStore::Backlog.delete(self.id)
    }

    /// Has it copied again, in place of the rows that it has.
    pub fn copy_again(&self, subscription: i64, delete_extra: Option<bool>) -> Result<()> {
        self.delete(subscription)?;
        Table {
            state: TableState::Pending,
            replace_rows: true,
            delete_extra,
            ..self.clone()
        }
        .insert(subscription)
    }

    pub fn is_in_state(&self, state: TableState) -> Result<bool> {
        Ok(run(
            "SELECT FROM inflow.subscription_table WHERE id = $1 AND state = $2",
            &[&self.id, &state.word()],
        )? == 1)
    }

    /// False if the row is gone, and the copy is no longer wanted.
    pub fn mark_copied(&self, lsn: Lsn, rows: u64) -> Result<bool> {
        let sql = "UPDATE inflow.subscription_table SET (state, copied_at_lsn, rows_copied) = ('copied', $2, $3)
                   WHERE id = $1 AND state = 'copying'";
        Ok(run(sql, &[&self.id, &lsn, &(rows as i64)])? == 1)
    }

    /// False if the row is gone.
    pub fn mark_ready(&self) -> Result<bool> {
        Ok(run(
            "UPDATE inflow.subscription_table SET state = 'ready' WHERE id = $1",
            &[&self.id],
        )? == 1)
    }
}
