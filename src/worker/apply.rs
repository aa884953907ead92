//! A subscription's worker: it makes the slot, and keeps a stream going.
//!
//! After an error that it cannot get past, it records the error and exits. The launcher starts it
//! again, with backoff.

use std::time::{Duration, Instant};

use super::supervisor::{Supervisor, show_provider};
use super::{Assignment, disable_if_asked, enter, long_patience, record, slot, tablesync};
use crate::catalog::errors::{self, ErrorReport, STREAM};
use crate::catalog::subscription::{SlotState, Subscription};
use crate::ddl;
use crate::error::Result;
use crate::pg::backend::process;
use crate::pg::report::catch;
use crate::pg::transaction::{self, transaction};
use crate::provider::{Provider, usual_patience};
use crate::shmem::{Field, SharedState};
use crate::stream::apply_loop::{ApplyLoop, Halt, RetryState};

/// How long an earlier connection of ours may take to let go of the slot before that counts as an
/// error.
const SLOT_RELEASE: Duration = Duration::from_secs(2);

pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some(entry) = assignment.entry().filter(|entry| entry.become_worker()) else {
        return Ok(());
    };
    let changes = entry.get(Field::Changes);
    let Some(mut subscription) = enter(entry, assignment.1)? else {
        entry.remove(assignment.1);
        return Ok(());
    };
    if subscription.owner() != entry.owner() {
        entry.set(Field::Owner, subscription.owner_oid.into());
        return Ok(());
    }
    let outcome = catch(|| run(&mut subscription, entry)).unwrap_or_else(|caught| {
        transaction::abandon();
        Err(transaction::decode_between_transactions(caught).into())
    });
    match outcome {
        Ok(()) if !subscription.enabled => entry.set(Field::IdleAt, changes),
        Ok(()) => {}
        Err(trouble) => {
            record(entry, &subscription.name, STREAM, &trouble);
            disable_if_asked(&subscription, entry, &trouble)?;
        }
    }
    Ok(())
}

/// Returns when the subscription is disabled or its settings have changed.
fn run(subscription: &mut Subscription, entry: SharedState) -> Result<(), Box<ErrorReport>> {
    let (origin, standing_error) =
        transaction(|| Ok((subscription.origin()?, errors::standing(subscription.id)?)))?;
    let needs_slot = matches!(
        subscription.slot_state,
        SlotState::Wanted | SlotState::Creating
    );
    subscription.enabled &= origin.is_some();
    let Some(origin) = origin else { return Ok(()) };
    entry.set(
        Field::Applied,
        entry
            .get(Field::Applied)
            .max(origin.progress(false)?.into()),
    );
    if !subscription.enabled && !needs_slot {
        return Ok(());
    }
    process::report_activity(true, c"connecting");
    let mut provider = Some(connect(subscription)?);
    if let Some(provider) = provider.as_mut().filter(|_| needs_slot) {
        provider.patience = long_patience(entry);
        let snapshot = slot::create(subscription, &origin, provider)?;
        provider.patience = usual_patience();
        if let Some(place) = entry.become_copier().filter(|_| subscription.enabled) {
            tablesync::lead(subscription, entry, place, &snapshot).inspect(|()| place.leave())?;
        }
        provider.run("COMMIT")?;
    }
    if !subscription.enabled {
        return Ok(transaction(|| errors::clear(subscription.id, STREAM))?);
    }
    let mut lessons = RetryState {
        standing_error,
        careful_until: standing_error.unwrap_or_default(),
        ..RetryState::default()
    };
    loop {
        let mut provider = provider.take().map_or_else(|| connect(subscription), Ok)?;
        let since = Instant::now();
        while provider
            .slot(&subscription.slot_name)?
            .is_some_and(|slot| slot.active)
            && since.elapsed() < SLOT_RELEASE
        {
            process::wait(Duration::from_millis(10), None);
        }
        let (slot, status) = slot::check(subscription, &origin, &mut provider)?;
        show_provider(entry, &status, Some(&slot));
        if subscription.options.follow_schema {
            lessons.schema_known_to = ddl::follow::catch_up(subscription)?;
        }
        let session = origin.setup_session()?;
        let stream = ApplyLoop::start(subscription, entry, &session, &mut lessons, provider)?;
        match Supervisor::new(stream, status.has_synchronous_standbys).run() {
            Ok(()) => return Ok(()),
            Err(Halt::Reconnect) => {}
            Err(Halt::Failed(trouble)) => return Err(trouble),
        }
    }
}

fn connect(subscription: &Subscription) -> Result<Provider> {
    let mut provider = Provider::connect(subscription, None, usual_patience())?;
    provider.require_publications(&subscription.publications)?;
    Ok(provider)
}
