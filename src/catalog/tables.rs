//! The tables of a subscription.

use pgrx::pg_sys::Oid;
use serde::{Deserialize, Serialize};

use super::choice::{Choice, choices};
use super::layout::KnownLayout;
use super::message_store::MessageStore;
use super::subscription::Subscription;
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

/// One attempt at following a table. Copying it again makes a new row with a new id, so that the
/// work of an earlier copy can never be taken for this one's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// Its copy was not asked for, and makes up for changes that the stream does not have. Its
    /// backlog starts at once, and what it changes is as real as what the stream does.
    pub is_heal: bool,
    /// The user's word on the rows that the provider lacks.
    pub delete_extra: Option<bool>,
    /// Its copy holds the transactions that committed before this.
    pub copied_at_lsn: Lsn,
    /// The provider's table had this OID and name at this point of its WAL.
    pub paired_at_lsn: Lsn,
    /// Before this, it followed a table with another OID.
    pub oid_changed_at_lsn: Lsn,
    #[serde(default)]
    pub earlier_partners: Vec<EarlierPartner>,
}

/// A pairing that has ended. Changes from its time may still be on their way, or in quarantine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierPartner {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// The table itself, one of its partitions, or a table above it.
    pub local_oid: u32,
    pub until: Lsn,
}

/// A table that is made again every minute must not grow its row for ever.
const MOST_EARLIER_PARTNERS: usize = 1000;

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

/// Takes the tables for which [`Table::can_begin_copy`] holds.
pub fn begin_copying(subscription: &Subscription) -> Result<()> {
    let tables = load(subscription.id)?;
    let due = tables.iter().filter(|it| it.can_begin_copy());
    let ids: Vec<i64> = due.map(|it| it.id).collect();
    let sql = "UPDATE inflow.subscription_table SET state = 'copying' WHERE id = ANY ($1) AND state = 'pending'";
    run(sql, &[&ids]).map(drop)
}

/// Has a heal that is wanted remove no row.
pub fn keep_extra_rows(subscription: i64, local: Oid) -> Result<()> {
    let sql = "UPDATE inflow.subscription_table SET delete_extra = false WHERE subscription_id = $1 AND relation = $2 AND is_heal";
    run(sql, &[&subscription, &local]).map(drop)
}

/// Keeps a table's row from being deleted until the transaction ends. False if it is gone.
pub fn keep_row(id: i64) -> Result<bool> {
    let sql = "SELECT FROM inflow.subscription_table WHERE id = $1 FOR KEY SHARE";
    Ok(run(sql, &[&id])? == 1)
}

/// Takes the user's word that the tables are equal again.
pub fn acknowledge_gaps(subscription: i64) -> Result<()> {
    let sql = "UPDATE inflow.subscription_table SET remote_layout = remote_layout - 'gap'
               WHERE subscription_id = $1 AND remote_layout ->> 'gap' <> 'open'";
    run(sql, &[&subscription]).map(drop)
}

pub fn delete_all(subscription: i64) -> Result<()> {
    super::former_tables::forget_all(subscription)?;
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

    /// Whether `remote` has taken the place of the table that our rows came from. Without `follow_schema`,
    /// the stream may have met the new table already, but it leaves the picture of the old.
    pub fn is_remade_as(&self, remote: &PublishedTable, follows_schema: bool) -> bool {
        let layout = &self.remote_layout;
        self.remote_oid != remote.oid
            || (!follows_schema && layout.shape.is_some() && layout.member(remote.oid).is_none())
    }

    pub fn can_begin_copy(&self) -> bool {
        self.state == TableState::Pending && self.remote_layout.attach_at.is_none()
    }

    /// Whether changes are stored for it that it needs, whatever a later copy brings.
    pub fn has_backlog(&self) -> bool {
        match self.state {
            TableState::Pending | TableState::Copying => self.is_heal,
            TableState::Copied => true,
            TableState::Ready => false,
        }
    }

    /// Whether no copy or heal of it is due or under way.
    pub fn has_had_copy(&self) -> bool {
        matches!(self.state, TableState::Copied | TableState::Ready)
    }

    /// This table, as the partner of the one that was seen.
    pub fn paired_with(mut self, seen: Sighting) -> Table {
        let partner = (self.remote_oid, &*self.remote_schema, &*self.remote_name);
        if partner != (seen.oid, seen.schema, seen.name) {
            self.earlier_partners = self.partners_until(seen.lsn);
            if self.earlier_partners.len() > MOST_EARLIER_PARTNERS {
                self.earlier_partners.remove(0);
            }
        }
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

    /// All the partners that it has had, if the present pairing ends at `until`.
    pub fn partners_until(&self, until: Lsn) -> Vec<EarlierPartner> {
        let present = EarlierPartner {
            oid: self.remote_oid,
            schema: self.remote_schema.clone(),
            name: self.remote_name.clone(),
            local_oid: self.local_oid,
            until,
        };
        [self.earlier_partners.clone(), vec![present]].concat()
    }

    /// Stores it under a new id.
    pub fn insert(&self, subscription: i64) -> Result<()> {
        self.insert_as(subscription, new_id())
    }

    /// Stores it under a new id, which takes over what is left of the backlog of its present one.
    pub fn insert_with_backlog(&self, subscription: i64) -> Result<()> {
        let id = new_id();
        let sql = "UPDATE inflow.table_backlog SET table_id = $2 WHERE table_id = $1";
        run(sql, &[&self.id, &id])?;
        self.insert_as(subscription, id)
    }

    fn insert_as(&self, subscription: i64, id: i64) -> Result<()> {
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
        let copied_at = match self.state {
            _ if self.is_heal => self.copied_at_lsn,
            // One that comes back with no new copy still has the rows of its last.
            TableState::Ready => super::former_tables::copied_at(subscription, self)?,
            _ => Lsn::ZERO,
        };
        run(
            "INSERT INTO inflow.subscription_table (
                 id, subscription_id, relation, remote_oid, remote_schema, remote_name,
                 remote_layout, state, replace_rows, delete_extra, paired_at_lsn, oid_changed_at_lsn,
                 is_heal, copied_at_lsn, earlier_partners
             ) VALUES ($1, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12, $13, $14, $15::jsonb)",
            &[
                &id,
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
                &self.is_heal,
                &copied_at,
                &to_json(&self.earlier_partners),
            ],
        )?;
        super::former_tables::forget(subscription, self)
    }

    /// Stores the provider's OID and name. False if a refresh has stored later ones meanwhile.
    pub fn save_pairing(&self) -> Result<bool> {
        let changed = run(
            "UPDATE inflow.subscription_table AS t
             SET (remote_oid, remote_schema, remote_name, paired_at_lsn, oid_changed_at_lsn, earlier_partners)
                 = ($2, $3, $4, $5, $6, $7::jsonb)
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
                &to_json(&self.earlier_partners),
            ],
        )?;
        Ok(changed == 1)
    }

    /// Stores all that we know of the provider's table.
    pub fn save_remote(&self) -> Result<()> {
        self.save_pairing()?;
        self.save_layout()
    }

    pub fn save_layout(&self) -> Result<()> {
        let sql = "UPDATE inflow.subscription_table SET remote_layout = $2::jsonb WHERE id = $1";
        run(sql, &[&self.id, &to_json(&self.remote_layout)])?;
        Ok(())
    }

    pub fn delete(&self, subscription: i64) -> Result<()> {
        self.delete_row(subscription)?;
        MessageStore::Backlog.delete(self.id)
    }

    /// Leaves its backlog, for [`Table::insert_with_backlog`].
    pub fn delete_row(&self, subscription: i64) -> Result<()> {
        run(
            "DELETE FROM inflow.subscription_table WHERE id = $1",
            &[&self.id],
        )?;
        super::ranges::delete(self.id)?;
        super::errors::clear(subscription, self.id)
    }

    /// Has it copied again, in place of the rows that it has.
    pub fn copy_again(&self, subscription: i64, delete_extra: Option<bool>) -> Result<()> {
        self.delete(subscription)?;
        Table {
            state: TableState::Pending,
            replace_rows: true,
            is_heal: false,
            delete_extra,
            remote_layout: KnownLayout {
                has_own_rows: self.remote_layout.has_own_rows && delete_extra == Some(false),
                gap: None,
                ..self.remote_layout.clone()
            },
            ..self.clone()
        }
        .insert(subscription)
    }

    /// Has its rows made equal to the provider's. A copy that is under way starts again as what it
    /// was. The row must be locked.
    pub fn heal(&self, subscription: i64) -> Result<()> {
        let mut again = Table {
            state: TableState::Pending,
            ..self.clone()
        };
        if self.has_had_copy() {
            (again.is_heal, again.replace_rows, again.delete_extra) = (true, true, None);
        } else if again.is_heal {
            // The worker may be adding to the backlog under this id, so the id stays. No copy can
            // commit while the table is pending, which it is until the present batch has ended.
            self.delete_row(subscription)?;
            return again.insert_as(subscription, self.id);
        }
        match again.is_heal {
            true => self.delete_row(subscription)?,
            false => self.delete(subscription)?,
        }
        again.insert_with_backlog(subscription)
    }

    /// Its present row, locked, unless that now follows another table or has another picture.
    pub fn lock_if_unchanged(&self, subscription: i64) -> Result<Option<Table>> {
        let sql = format!("{SELECT} AND relation = $2 FOR UPDATE");
        let present: Option<Table> = super::first(&sql, &[&subscription, &self.local()])?;
        Ok(present.filter(|present| {
            (present.remote_oid, &present.remote_layout) == (self.remote_oid, &self.remote_layout)
        }))
    }

    /// As far as the stream's changes go, a heal has begun once it is wanted.
    #[inline]
    pub fn state_for_stream(&self) -> TableState {
        match self.state {
            TableState::Pending if self.is_heal => TableState::Copying,
            state => state,
        }
    }

    /// Its rows have had the changes before `lsn`. False if the row is gone.
    pub fn mark_caught_up(&self, lsn: Lsn) -> Result<bool> {
        let sql = "UPDATE inflow.subscription_table SET copied_at_lsn = $2 WHERE id = $1 AND state = 'copying'";
        Ok(run(sql, &[&self.id, &lsn])? == 1)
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

    /// Has its backlog applied with no heal before it. The row must be locked.
    pub fn forgo_heal(&self) -> Result<()> {
        let sql = "UPDATE inflow.subscription_table SET state = 'copied' WHERE id = $1";
        run(sql, &[&self.id]).map(drop)
    }

    /// False if the row is gone.
    pub fn mark_ready(&self) -> Result<bool> {
        Ok(run(
            "UPDATE inflow.subscription_table SET state = 'ready' WHERE id = $1",
            &[&self.id],
        )? == 1)
    }
}
