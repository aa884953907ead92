//! The inbox's functions.

use std::rc::Rc;

use super::{check_name, duration, optional_duration};
use crate::error::{Result, failure};
use crate::inbox::attach::{self, Attachment};
use crate::inbox::consume::{self, Claimed};
use crate::inbox::{self, Inbox, dead, log, setup};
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
        order_by: call.get("order_by")?,
    };
    attach::attach(call.oid("relation")?, call.oid("inbox")?, &attachment).map(|()| Reply::Nothing)
}

pub fn disable(call: &mut Call) -> Result<Reply> {
    attach::detach(call.oid("relation")?, call.oid("inbox")?).map(|()| Reply::Nothing)
}

pub fn create(call: &mut Call) -> Result<Reply> {
    let name: String = call.get("name")?;
    check_name("inbox", &name)?;
    setup::create(&name, call.get("max_attempts")?).map(|inbox| Reply::of(inbox.to_u32()))
}

pub fn alter(call: &mut Call) -> Result<Reply> {
    setup::alter(call.oid("inbox")?, call.get("max_attempts")?).map(|()| Reply::Nothing)
}

pub fn drop(call: &mut Call) -> Result<Reply> {
    setup::drop(call.oid("inbox")?).map(|()| Reply::Nothing)
}

pub fn backfill(call: &mut Call) -> Result<Reply> {
    inbox::backfill::backfill(call.oid("relation")?, call.oid("inbox")?).map(Reply::of)
}

pub fn upgrade(_call: &mut Call) -> Result<Reply> {
    inbox::upgrade::all().map(|()| Reply::Nothing)
}

pub fn grant(call: &mut Call) -> Result<Reply> {
    setup::grant(call.oid("inbox")?, call.oid("consumer")?).map(|()| Reply::Nothing)
}

pub fn claim(call: &mut Call) -> Result<Reply> {
    let (wanted, lease) = (call.get("max_events")?, optional_duration(call, "lease")?);
    if !(0..=MOST_EVENTS).contains(&wanted) {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Claim 0 to {MOST_EVENTS} at a time."),
            "max_events is {wanted}"
        ));
    }
    let inbox = open(call)?;
    inbox::claim::claim(&inbox, wanted as usize, lease, &mut call.result_set()?)?;
    Ok(Reply::Nothing)
}

fn open(call: &Call) -> Result<Rc<Inbox>> {
    Inbox::open(call.oid("inbox")?)
}

fn claimed(call: &Call) -> Result<Claimed> {
    Ok(Claimed {
        id: call.get("id")?,
        receipt: call.get("receipt")?,
    })
}

/// NULL counts as no event, which is what `array_agg` gives for an empty claim.
pub fn acknowledge(call: &mut Call) -> Result<Reply> {
    let ids = call.get::<Option<Vec<i64>>>("ids")?.unwrap_or_default();
    let receipts: Option<Vec<Option<i64>>> = call.get("receipts")?;
    let receipts = receipts.unwrap_or_else(|| vec![None; ids.len()]);
    if receipts.len() != ids.len() {
        return Err(failure!(
            ERRCODE_ARRAY_ELEMENT_ERROR,
            "Pass each event's receipt, in the order of the ids.",
            "there are {} ids, but {} receipts",
            ids.len(),
            receipts.len()
        ));
    }
    let pairs = ids.into_iter().zip(receipts);
    let events: Vec<Claimed> = pairs.map(|(id, receipt)| Claimed { id, receipt }).collect();
    consume::acknowledge(&*open(call)?, &events).map(Reply::of)
}

pub fn fail(call: &mut Call) -> Result<Reply> {
    let error: String = call.get("error")?;
    let (event, retry_in) = (claimed(call)?, optional_duration(call, "retry_in")?);
    consume::fail(&*open(call)?, event, &error, retry_in).map(|()| Reply::Nothing)
}

pub fn release(call: &mut Call) -> Result<Reply> {
    let (event, retry_in) = (claimed(call)?, duration(call, "retry_in")?);
    consume::release(&*open(call)?, event, retry_in).map(Reply::of)
}

pub fn extend_lease(call: &mut Call) -> Result<Reply> {
    let (id, receipt) = (call.get("id")?, call.get("receipt")?);
    consume::extend_lease(&*open(call)?, id, receipt, duration(call, "lease")?).map(Reply::of)
}

pub fn requeue(call: &mut Call) -> Result<Reply> {
    dead::requeue(&*open(call)?, call.get("ids")?).map(Reply::of)
}

pub fn discard(call: &mut Call) -> Result<Reply> {
    dead::discard(&*open(call)?, call.get("ids")?).map(Reply::of)
}

pub fn status(_call: &mut Call) -> Result<Reply> {
    setup::status().map(Reply::Rows)
}
