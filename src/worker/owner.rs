//! Noticing that the subscription's owner may no longer do what it was allowed when we connected.

use pgrx::pg_sys::{InvalidOid, Oid};
use serde::Deserialize;

use crate::catalog;
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::pg::watch::Watch;

#[derive(PartialEq, Deserialize)]
struct Attributes {
    rolsuper: bool,
    rolcanlogin: bool,
}

pub(super) struct OwnerWatch {
    owner: Oid,
    watch: Watch,
    attributes: Option<Attributes>,
}

impl OwnerWatch {
    pub(super) fn new(owner: Oid) -> Result<Self> {
        // A watch hears of roles once it has any table.
        let watch = Watch::new();
        watch.add(InvalidOid);
        let sql = "SELECT rolsuper, rolcanlogin FROM pg_roles WHERE oid = $1";
        let attributes = transaction(|| catalog::first(sql, &[&owner]))?;
        Ok(OwnerWatch {
            owner,
            watch,
            attributes,
        })
    }

    /// Whether the worker must connect anew, here and to the provider. Between transactions.
    pub(super) fn has_changed(&mut self) -> Result<bool> {
        server::accept_invalidations();
        let mut has_changed = false;
        if !self.watch.is_quiet() {
            let before = std::mem::replace(self, Self::new(self.owner)?);
            has_changed = before.attributes != self.attributes;
        }
        // No later worker could connect to say so. It may also have happened while we connected.
        if !self.attributes.as_ref().is_some_and(|now| now.rolcanlogin) {
            return Err(failure!(
                ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION,
                "Give that role LOGIN, or the subscription another owner.",
                "the subscription's owner is not permitted to log in"
            ));
        }
        Ok(has_changed)
    }
}
