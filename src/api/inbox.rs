//! The inbox's functions.

use super::{check_name, optional_duration};
use crate::error::{Result, failure};
use crate::inbox::setup::{self, Attachment};
use crate::inbox::{self, Inbox, consume, log};
use crate::pg::backend::function::{Call, Reply};

const MOST_EVENTS: i64 = 100_000;

pub fn log_change(call: &mut Call) -> Result<Reply> {
    let hint = "Attach it to a table with inflow.enable_inbox.";
    let trigger = call.trigger().ok_or_else(|| {
        failure!(
            ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED,
            hint,
            "inflow.log_change must be called as a trigger"
        )
    })?;
    log::log_change(&trigger).map(|()| Reply::Nothing)
}

pub fn enable(call: &mut Call) -> Result<Reply> {
    let attachment = Attachment {
        operations: call.get("operations")?,
        columns: call.get("columns")?,
        initial_copy: call.get("initial_copy")?,
        local_changes: call.get("local_changes")?,
    };
    setup::attach(call.oid("relation")?, call.oid("inbox")?, attachment).map(|()| Reply::Nothing)
}

pub fn disable(call: &mut Call) -> Result<Reply> {
    setup::detach(call.oid("relation")?, call.oid("inbox")?).map(|()| Reply::Nothing)
}

pub fn create(call: &mut Call) -> Result<Reply> {
    let name: String = call.get("name")?;
    check_name("inbox", &name)?;
    setup::create(&name, call.get("max_attempts")?).map(|inbox| Reply::of(inbox.to_u32()))
}

pub fn grant(call: &mut Call) -> Result<Reply> {
    setup::grant(call.oid("inbox")?, call.oid("consumer")?).map(|()| Reply::Nothing)
}

pub fn claim(call: &mut Call) -> Result<Reply> {
    let (wanted, lease, inbox) = (
        call.get::<i64>("max_events")?,
        optional_duration(call, "lease")?,
        call.oid("inbox")?,
    );
    if !(0..=MOST_EVENTS).contains(&wanted) {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Claim 0 to {MOST_EVENTS} at a time."),
            "max_events is {wanted}"
        ));
    }
    inbox::claim::claim(call, inbox, wanted as usize, lease)
}

/// NULL counts as no event, which is what `array_agg` gives for an empty claim.
pub fn acknowledge(call: &mut Call) -> Result<Reply> {
    let ids = call.get::<Option<Vec<i64>>>("ids")?.unwrap_or_default();
    consume::acknowledge(&Inbox::open(call.oid("inbox")?)?, ids).map(Reply::of)
}

pub fn fail(call: &mut Call) -> Result<Reply> {
    let (id, error, retry_in) = (
        call.get("id")?,
        call.get::<String>("error")?,
        optional_duration(call, "retry_in")?,
    );
    consume::fail(&Inbox::open(call.oid("inbox")?)?, id, &error, retry_in).map(|()| Reply::Nothing)
}

pub fn requeue(call: &mut Call) -> Result<Reply> {
    consume::requeue(&Inbox::open(call.oid("inbox")?)?, call.get("ids")?).map(Reply::of)
}

pub fn status(_call: &mut Call) -> Result<Reply> {
    setup::status().map(Reply::Rows)
}
