//! A parallel apply worker's side of the rounds. It decides nothing, and records no error.

use std::rc::Rc;
use std::time::Duration;

use super::share::{self, Briefing, COMMIT};
use crate::apply::Applier;
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::origin::OriginSession;
use crate::pg::backend::dsm::Channel;
use crate::pg::backend::process;
use crate::pg::transaction::{self, transaction};
use crate::protocol::pgoutput::{Change, Message};
use crate::stream::apply_loop::OUT_OF_PLACE;
use crate::stream::lock_waits::LockWaits;

/// After this long without a share, what the worker has written is passed on to the statistics.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// `None` once the leader has left.
fn receive(channel: &mut Channel) -> Option<Vec<u8>> {
    loop {
        if let Some(message) = channel.try_receive().ok()? {
            return Some(message);
        }
        process::wait(IDLE_AFTER, None);
        if !transaction::is_active() {
            process::reload_settings();
            process::report_statistics(false);
        }
    }
}

fn take_in(applier: &mut Applier, briefing: Briefing) -> Result<()> {
    if let Some(types) = briefing.types {
        applier.note_binary_by_choice(Rc::new(types));
    }
    for (message, table) in briefing.relations {
        let Message::Change(Change::Relation(relation)) = Message::parse(&message)? else {
            return Err(OUT_OF_PLACE.into());
        };
        transaction(|| applier.relmap_mut().adopt(&message, relation, table))?;
    }
    Ok(())
}

/// Applies the shares that come through `channel`, until the leader leaves.
pub fn serve(
    subscription: &Subscription,
    session: &OriginSession,
    mut channel: Channel,
) -> Result<()> {
    let mut applier =
        transaction(|| Applier::new(subscription, session.origin().id(), Vec::new()))?;
    LockWaits::default().set_giving_way(true)?;
    let mut reply = String::from("ready");
    loop {
        process::report_activity(false, c"waiting for the leader");
        let briefing = channel
            .send(reply.as_bytes())
            .ok()
            .and_then(|()| receive(&mut channel));
        let Some((briefing, messages)) = briefing.and_then(|it| Some((it, receive(&mut channel)?)))
        else {
            return Ok(());
        };
        process::report_activity(true, c"applying changes");
        take_in(
            &mut applier,
            serde_json::from_slice(&briefing).expect("the leader wrote it"),
        )?;
        let mut word = None;
        let may_commit = || {
            word = receive(&mut channel);
            word.as_deref() == Some(COMMIT)
        };
        let outcome = share::apply(&mut applier, session, &messages, || {}, may_commit);
        if word.is_none() {
            receive(&mut channel);
        }
        reply = catalog::to_json(&outcome);
    }
}
