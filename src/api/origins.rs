//! The origin functions. Unlike the server's own, they can be granted, and an abort never moves
//! an origin.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::origin::{OriginSession, ReplicationOrigin};
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::pg::user;

thread_local! {
    /// The server lets go of the origin at exit, when it is too late for us to.
    static SESSION: ManuallyDrop<RefCell<Option<OriginSession>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// A subscription's origin holds its position, so the grant for these functions does not reach it.
fn own_name(call: &Call) -> Result<String> {
    let name: String = call.get("name")?;
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_ours = name
        .strip_prefix("inflow_")
        .is_some_and(|rest| rest.split('_').all(is_number));
    let is_built_in = name
        .strip_prefix("pg_")
        .is_some_and(|rest| rest.split('_').all(is_number));
    if (is_ours || is_built_in) && !server::is_superuser(user::current()) {
        let hint = "Only a superuser may use such a name.";
        return Err(failure!(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            hint,
            "replication origin \"{name}\" is for a subscription"
        ));
    }
    Ok(name)
}

fn position(lsn: Lsn) -> Reply {
    Reply::Value((lsn != Lsn::ZERO).then(|| lsn.to_string()))
}

fn with_session<T>(work: impl FnOnce(&OriginSession) -> Result<T>) -> Result<T> {
    SESSION.with(|session| {
        session
            .borrow()
            .as_ref()
            .map_or(Err(Error::NoSessionOrigin), work)
    })
}

pub fn create(call: &mut Call) -> Result<Reply> {
    Ok(Reply::of(ReplicationOrigin::create(&own_name(call)?)?.id()))
}

pub fn find(call: &mut Call) -> Result<Reply> {
    Ok(Reply::Value(
        ReplicationOrigin::find(&call.get::<String>("name")?)?
            .map(|origin| origin.id().to_string()),
    ))
}

pub fn drop(call: &mut Call) -> Result<Reply> {
    ReplicationOrigin::get(&own_name(call)?)?
        .drop()
        .map(|()| Reply::Nothing)
}

pub fn advance(call: &mut Call) -> Result<Reply> {
    let (origin, lsn) = (ReplicationOrigin::get(&own_name(call)?)?, call.get("lsn")?);
    if call.get("allow_backward")? {
        origin.move_to(lsn)
    } else {
        origin.advance(lsn)
    }
    .map(|()| Reply::Nothing)
}

pub fn progress(call: &mut Call) -> Result<Reply> {
    ReplicationOrigin::get(&call.get::<String>("name")?)?
        .progress(call.get("flush")?)
        .map(position)
}

pub fn session_setup(call: &mut Call) -> Result<Reply> {
    let new = ReplicationOrigin::get(&own_name(call)?)?.setup_session()?;
    SESSION.with(|session| session.replace(Some(new)));
    Ok(Reply::Nothing)
}

pub fn session_reset(_call: &mut Call) -> Result<Reply> {
    SESSION
        .with(|session| session.take())
        .map(|_| Reply::Nothing)
        .ok_or(Error::NoSessionOrigin)
}

pub fn session_progress(call: &mut Call) -> Result<Reply> {
    with_session(|session| session.origin().progress(call.get("flush")?)).map(position)
}

pub fn transaction_setup(call: &mut Call) -> Result<Reply> {
    let (lsn, time) = (call.get("lsn")?, call.get::<i64>("committed_at")?);
    let time = time.try_into().map_err(|_| {
        failure!(
            ERRCODE_DATETIME_FIELD_OVERFLOW,
            "Pass a finite time.",
            "committed_at is out of range"
        )
    })?;
    // Outside a transaction block the rows are yet to come, in a later commit, so this one must not
    // move the origin.
    with_session(|session| {
        if server::in_transaction_block() {
            session.set_transaction_origin(lsn, time)
        } else {
            session.set_for_later(lsn, time)
        }
    })
    .map(|()| Reply::Nothing)
}
