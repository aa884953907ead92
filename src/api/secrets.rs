//! What the triggers of `sql/secrets.sql` call.

use pgrx::pg_sys::Oid;

use crate::catalog::{owners, sealing};
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;

pub fn seal(call: &mut Call) -> Result<Reply> {
    let (plain, key): (String, String) = (call.get("plain")?, call.get("key")?);
    sealing::seal(&plain, &key).map(Reply::of)
}

pub fn unseal(call: &mut Call) -> Result<Reply> {
    let (sealed, key): (String, String) = (call.get("sealed")?, call.get("key")?);
    Ok(Reply::Value(sealing::unseal(&sealed, &key)))
}

pub fn record_owner(call: &mut Call) -> Result<Reply> {
    let owner = call.get::<Option<u32>>("owner")?.map(Oid::from);
    owners::record(call.get("id")?, owner).map(|()| Reply::Nothing)
}

pub fn is_built_in_worker(_call: &mut Call) -> Result<Reply> {
    Ok(Reply::of(server::is_built_in_worker()))
}
