//! Keeps a role that owns a subscription from being dropped.
//!
//! `DROP ROLE` cannot read another database's tables, so each subscription has a row in
//! `pg_shdepend`, as if its owner had a privilege on a part of the type `subscription_owner`. No
//! such privilege exists, so `REVOKE` and `DROP OWNED` leave the row alone.

use pgrx::pg_sys::Oid;

use super::{first, run, value};
use crate::error::Result;
use crate::pg::backend::dependency;

fn anchor() -> Result<Oid> {
    value::<u32>(
        "SELECT 'inflow.subscription_owner'::regtype::oid::int8",
        &[],
    )
    .map(Oid::from)
}

/// Part 0 would be the type itself.
fn part(subscription: i64) -> i32 {
    subscription.rem_euclid(i32::MAX.into()) as i32 + 1
}

/// A role that does not exist counts as none, since version 0.1.0 let an owner be dropped.
pub fn record(subscription: i64, owner: Option<Oid>) -> Result<()> {
    let exists = run("SELECT FROM pg_roles WHERE oid = $1", &[&owner])? > 0;
    dependency::set_role_of_type(anchor()?, part(subscription), owner.filter(|_| exists));
    Ok(())
}

/// `pg_upgrade` does not carry the rows over.
pub fn record_if_missing(subscription: i64, owner: Oid) -> Result<()> {
    let sql = "SELECT true FROM pg_shdepend JOIN pg_database AS d ON d.oid = dbid
               WHERE datname = current_database() AND classid = 'pg_type'::regclass AND (objid, objsubid) = ($1, $2)";
    if first::<bool>(sql, &[&anchor()?, &i64::from(part(subscription))])?.is_none() {
        record(subscription, Some(owner))?;
    }
    Ok(())
}
