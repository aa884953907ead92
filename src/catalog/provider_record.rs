//! What a subscription remembers of its provider, in `subscription_config.provider_identity`.
//!
//! The apply worker writes it, and a SQL function only once it has stopped the worker.

use serde::{Deserialize, Serialize};

use super::subscription::Subscription;
use super::{first, money, run, tables, to_json};
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::provider::identity::Identity;
use crate::provider::{Capability, Provider};
use crate::quote;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ProviderRecord {
    pub identity: Identity,
    /// The [`server::fingerprint`] of the database that made the slot, or last streamed from it.
    pub slot_user: String,
    /// The provider's WAL was seen to end here, before our position. It will grow past that
    /// position again, with other contents, so this must be remembered.
    pub rewound_to: Option<Lsn>,
    /// When the server started that we last streamed from.
    pub started_at: Option<i64>,
    /// In order, for as long as the slot may decode WAL from before them.
    #[serde(rename = "additions")]
    pub changes: Vec<PublicationChange>,
}

/// A new list of publications, which may be younger than the subscription's position.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PublicationChange {
    /// The call was made here, when all of them existed.
    pub lsn: Lsn,
    /// Until then the provider may warn that it lacks these: the new ones, and those that were gone.
    #[serde(default)]
    pub may_be_missing: Vec<String>,
    /// The subscription's publications until then.
    pub earlier: Vec<String>,
    /// One of those was taken out. The rest may not have held its tables yet, so the stream must
    /// come here with the earlier ones.
    #[serde(default)]
    pub has_removed: bool,
}

/// How a server stands to the one that a subscription has followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kinship {
    Same,
    /// `pg_upgrade` has made it of that one.
    Upgraded,
    Stranger,
}

impl ProviderRecord {
    pub fn new(provider: &Provider) -> Self {
        ProviderRecord {
            identity: provider.identity().clone(),
            slot_user: server::fingerprint(),
            rewound_to: None,
            started_at: None,
            changes: Vec::new(),
        }
    }

    /// `None` for a subscription of version 0.1.0 that has not connected since.
    pub fn load(subscription: i64) -> Result<Option<Self>> {
        let sql = "SELECT provider_identity FROM inflow.subscription_config
                   WHERE id = $1 AND provider_identity IS NOT NULL";
        first(sql, &[&subscription])
    }

    /// With nothing stored, this provider is taken for the subscription's own.
    pub fn load_or_learn(subscription: &Subscription, provider: &mut Provider) -> Result<Self> {
        if let Some(record) = Self::load(subscription.id)? {
            return Ok(record);
        }
        money::check_stored(subscription, provider)?;
        Ok(Self::new(provider))
    }

    /// It takes no lock on the row if nothing has changed.
    pub fn save(&self, subscription: i64) -> Result<()> {
        let sql = "UPDATE inflow.subscription_config SET provider_identity = $2::jsonb
                   WHERE id = $1 AND provider_identity IS DISTINCT FROM $2::jsonb";
        run(sql, &[&subscription, &to_json(self)])?;
        Ok(())
    }

    pub fn kinship(&self, subscription: i64, provider: &mut Provider) -> Result<Kinship> {
        let (known, seen) = (&self.identity, provider.identity());
        if known.is_same_database(seen) {
            return Ok(Kinship::Same);
        }
        // pg_upgrade makes a new system identifier, and keeps the OIDs of databases and tables.
        let may_be_upgraded = Capability::SlotsOutliveUpgrade.is_in(known.major)
            && seen.major > known.major
            && seen.database == known.database;
        if may_be_upgraded && has_our_tables(subscription, provider)? {
            Ok(Kinship::Upgraded)
        } else {
            Ok(Kinship::Stranger)
        }
    }

    /// Like [`Self::kinship`], but a stranger is an error.
    pub fn recognize(
        &self,
        subscription: &Subscription,
        provider: &mut Provider,
    ) -> Result<Kinship> {
        match self.kinship(subscription.id, provider)? {
            Kinship::Stranger => Err(self.stranger(subscription, provider)),
            kinship => Ok(kinship),
        }
    }

    pub fn stranger(&self, subscription: &Subscription, provider: &Provider) -> Error {
        let (known, seen) = (&self.identity, provider.identity());
        failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Correct the connection with inflow.alter_subscription. To follow this provider, start \
             over with inflow.restart_subscription.",
            "the connection of subscription \"{}\" leads to another provider: database {} of \
             system {}, where it has followed database {} of system {}",
            subscription.name,
            seen.database,
            seen.system,
            known.database,
            known.system
        )
    }
}

/// Each of our tables that the provider has, by OID or by name, must agree in both.
fn has_our_tables(subscription: i64, provider: &mut Provider) -> Result<bool> {
    let ours = tables::load(subscription)?;
    if ours.is_empty() {
        return Ok(true);
    }
    let rows = quote::list(&ours, |table| {
        let name = quote::qualified(&table.remote_schema, &table.remote_name);
        format!("({}::oid, {})", table.remote_oid, quote::literal(&name))
    });
    provider.value(&format!(
        "SELECT coalesce(bool_and(to_regclass(name)::oid IS NOT DISTINCT FROM known), false)
         FROM (VALUES {rows}) AS ours (known, name)
         WHERE to_regclass(name) IS NOT NULL OR known IN (SELECT oid FROM pg_class)"
    ))
}
