//! The phases up to `streaming`. The apply worker runs them between two connections of its stream,
//! so nothing writes to a table while its indexes are built.

use std::time::{Duration, Instant};

use super::schema::Scope;
use super::{Mover, OWN_RELATIONS, publication, switch};
use crate::catalog::errors::{self, MIGRATION};
use crate::catalog::migration::{Migration, Phase};
use crate::catalog::subscription::{Purpose, Subscription};
use crate::crash_point;
use crate::ddl::publication_sync;
use crate::error::{Error, Result};
use crate::pg::transaction::transaction;
use crate::problems::Problems;

/// How often the provider is asked for new tables.
const LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// After a failure the stream gets this long, and that doubles. It may be all that was missing.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What an apply worker knows of its migration.
pub struct Steps {
    phase: Phase,
    has_new_tables: bool,
    next_look: Instant,
    pause: Duration,
    next_try: Instant,
}

impl Steps {
    /// `None` for any other subscription.
    pub fn of(subscription: &Subscription) -> Result<Option<Self>> {
        let migration = transaction(|| Migration::load(subscription.id))?;
        Ok(migration.map(|migration| Steps {
            phase: migration.phase,
            has_new_tables: false,
            next_look: Instant::now(),
            pause: FIRST_PAUSE,
            next_try: Instant::now(),
        }))
    }

    /// Makes all that the slot and the copy need.
    pub fn begin(&mut self, subscription: &Subscription) -> Result<()> {
        if self.phase != Phase::Schema {
            return Ok(());
        }
        let mut mover = Mover::connect(subscription)?;
        // A table that has lost its key since the call is reported once the others stream.
        let (tables, _) = mover.give_identities()?;
        let theirs = mover.dump(&mover.there)?;
        if let (_, Some(failure)) = mover.restore(&theirs, Scope::BeforeRows)? {
            return Err(failure);
        }
        mover.publish(&tables, false)?;
        crash_point::reached("after_publication");
        let published = mover
            .there
            .session
            .published_tables(&subscription.publications)?;
        transaction(|| {
            let mut problems = Problems::default();
            publication_sync::refresh(subscription, &mut mover.there.session, true, &mut problems)?;
            problems.into_result(&subscription.name)
        })?;
        let rows: u64 = published.iter().map(|it| it.estimated_rows).sum();
        mover.set_state(&format!("expected_rows = {rows}, copy_began_at = now()"))?;
        self.enter(subscription, Phase::Copying)
    }

    fn enter(&mut self, subscription: &Subscription, phase: Phase) -> Result<()> {
        self.phase = phase;
        transaction(|| Migration::set_phase(subscription.id, phase))
    }

    /// Whether [`run`](Self::run) has work. `is_settled` says that the stream is past every copy, and
    /// `is_awaited` that somebody is waiting until all is current.
    pub fn is_due(
        &mut self,
        subscription: &Subscription,
        is_settled: bool,
        is_awaited: bool,
    ) -> Result<bool> {
        if self.phase == Phase::Streaming && (is_awaited || Instant::now() >= self.next_look) {
            self.next_look = Instant::now() + LOOK_INTERVAL;
            switch::settle_if_abandoned(subscription)?;
            self.look(subscription)?;
        }
        Ok(is_settled && self.has_work() && Instant::now() >= self.next_try)
    }

    pub fn has_work(&self) -> bool {
        self.has_new_tables || matches!(self.phase, Phase::Copying | Phase::Indexing)
    }

    fn look(&mut self, subscription: &Subscription) -> Result<()> {
        let state = transaction(|| super::require(subscription))?;
        let mut provider = subscription.connect(Purpose::Migration)?;
        let tables = publication::unpublished(&mut provider, &publication::name(subscription.id))?;
        self.has_new_tables = tables
            .iter()
            .any(|it| it.obstacle(state.set_replica_identity).is_none());
        if self.has_new_tables {
            // Whoever waits must know at once that there is more to come.
            return self.enter(subscription, Phase::Copying);
        }
        show(
            subscription,
            tables
                .first()
                .and_then(|it| it.obstacle(state.set_replica_identity)),
        )
    }

    /// An error is recorded, and the stream goes on until the next try.
    pub fn run(&mut self, subscription: &Subscription) -> Result<()> {
        let outcome =
            Mover::connect(subscription).and_then(|mut mover| match self.has_new_tables {
                true => self.take_in(&mut mover),
                false => self.index(&mut mover),
            });
        let Err(error) = outcome else {
            self.pause = FIRST_PAUSE;
            return Ok(());
        };
        subscription.log(format_args!("cannot go on with its migration: {error}"));
        self.next_try = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        show(subscription, Some(error))
    }

    /// `follow_schema` copies the tables once they are published, and attaches any that we could not.
    fn take_in(&mut self, mover: &mut Mover) -> Result<()> {
        let (tables, _) = mover.give_identities()?;
        let theirs = mover.dump(&mover.there)?;
        mover.restore(&theirs, Scope::BeforeRows)?;
        mover.publish(&tables, true)?;
        self.has_new_tables = false;
        self.enter(mover.subscription, Phase::Copying)
    }

    fn index(&mut self, mover: &mut Mover) -> Result<()> {
        self.enter(mover.subscription, Phase::Indexing)?;
        let theirs = mover.dump(&mover.there)?;
        if let (_, Some(failure)) = mover.restore(&theirs, Scope::AfterRows)? {
            return Err(failure);
        }
        // The others were analyzed after their copy.
        let tables: Vec<String> = mover.here.session.query(&format!(
            "SELECT name FROM {OWN_RELATIONS} AS c WHERE relkind IN ('r', 'p') AND (relhassubclass
                 OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indexprs IS NOT NULL)
                 OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid)
                 OR (pg_relation_size(c.oid) > 0 AND NOT EXISTS (SELECT FROM pg_statistic WHERE starelid = c.oid)))"
        ))?;
        for table in tables {
            mover.here.session.run(&format!("ANALYZE {table}"))?;
        }
        // Nobody may be told that all is current while a table that was made meanwhile is missing.
        self.look(mover.subscription)?;
        match self.has_new_tables {
            true => Ok(()),
            false => self.enter(mover.subscription, Phase::Streaming),
        }
    }
}

fn show(subscription: &Subscription, error: Option<Error>) -> Result<()> {
    transaction(|| match error {
        Some(error) => errors::record(subscription.id, MIGRATION, &Box::from(error)),
        None => errors::clear(subscription.id, MIGRATION),
    })
}
