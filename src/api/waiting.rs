//! Waiting until the provider's commits are visible here.

use std::time::{Duration, Instant};

use super::{duration, named, transaction_end};
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::{self, held};
use crate::error::{Error, Report, Result, failure};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::{process, server, snapshot};
use crate::provider::{Provider, usual_patience};
use crate::shmem::{self, Shared, SharedState};

pub struct Wait<'a> {
    subscription: &'a Subscription,
    timeout: Duration,
    allow_quarantined: bool,
}

impl<'a> Wait<'a> {
    pub fn new(
        call: &Call,
        subscription: &'a Subscription,
        allow_quarantined: bool,
    ) -> Result<Self> {
        shmem::require_preload()?;
        if transaction_end::has_changed(subscription.id) {
            let (hint, name) = (
                "Commit first: its worker cannot see the change until then.",
                &subscription.name,
            );
            return Err(failure!(
                ERRCODE_ACTIVE_SQL_TRANSACTION,
                hint,
                "cannot wait for subscription \"{name}\" in the transaction that changed it"
            ));
        }
        let timeout = Duration::from_micros(duration(call, "timeout")? as u64);
        Ok(Wait {
            subscription,
            timeout,
            allow_quarantined,
        })
    }

    fn entry(&self) -> Option<Shared> {
        SharedState::find(server::database(), self.subscription.id)
    }

    /// Polls `done`, often at first. A subscription that is disabled will not get there, so that is
    /// an error at once.
    fn poll<T>(&self, since: Instant, mut done: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut looked_at: Option<Instant> = None;
        loop {
            if let Some(result) = done()? {
                return Ok(result);
            }
            if looked_at.is_none_or(|at| at.elapsed() > Duration::from_millis(100)) {
                looked_at = Some(Instant::now());
                let present = Subscription::named(&self.subscription.name)?;
                if !present.enabled || present.origin()?.is_none() {
                    return Err(self.explain(
                        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                        "cannot wait",
                    )?);
                }
            }
            if since.elapsed() >= self.timeout {
                return Err(self.explain(
                    pgrx::PgSqlErrorCode::ERRCODE_QUERY_CANCELED,
                    "timed out waiting",
                )?);
            }
            process::wait(
                (since.elapsed() / 50).clamp(Duration::from_millis(1), Duration::from_millis(20)),
                None,
            );
        }
    }

    /// Reads the view as the caller, so it tells no more than they may see.
    fn explain(&self, code: pgrx::PgSqlErrorCode, what: &str) -> Result<Error> {
        let name = &self.subscription.name;
        let sql = "SELECT json_build_array(state, error_message, error_hint) FROM inflow.subscriptions WHERE name = $1";
        let seen: Option<(String, Option<String>, Option<String>)> =
            catalog::with_safe_names(|| spi::query(sql, &[name], Plan::Once))?.pop();
        let (state, error, hint) = seen
            .map_or((String::new(), None, None), |(state, error, hint)| {
                (format!(", which is {state}"), error, hint)
            });
        let error = error.map_or(String::new(), |error| format!(": {error}"));
        let hint = hint.unwrap_or(
            "inflow.subscriptions and inflow.tables show how far it has come.".to_owned(),
        );
        Ok(Report::new(
            code,
            format!("{what} for subscription \"{name}\"{state}{error}"),
        )
        .hint(hint)
        .into())
    }

    /// Whether every table is ready and has the provider's schema, and the origin's position covers
    /// each copy. A migration must have its indexes too.
    fn is_past_copies(&self) -> Result<bool> {
        let (id, Some(origin)) = (self.subscription.id, self.subscription.origin()?) else {
            return Ok(false);
        };
        let sql = "SELECT NOT EXISTS (SELECT FROM inflow.subscription_table
                       WHERE subscription_id = $1 AND (state <> 'ready' OR copied_at_lsn > $2
                           OR remote_layout ?| '{owed, left_at}'))
                   AND NOT EXISTS (SELECT FROM inflow.subscription_error WHERE subscription_id = $1 AND table_id < 0)
                   AND NOT EXISTS (SELECT FROM inflow.migration WHERE subscription_id = $1 AND phase <> 'streaming')";
        catalog::value(sql, &[&id, &origin.progress(false)?])
    }

    fn reach(&self, since: Instant, position: Lsn) -> Result<()> {
        let (id, name) = (self.subscription.id, &self.subscription.name);
        self.poll(since, || {
            let streamed = self
                .entry()
                .is_some_and(|entry| entry.statistics().applied() >= Some(position));
            Ok((streamed && self.is_past_copies()?).then_some(()))
        })?;
        match if self.allow_quarantined {
            0
        } else {
            held::count_quarantined_before(id, position)?
        } {
            0 => Ok(()),
            count => {
                let hint = "See inflow.quarantine, and call inflow.replay_quarantined. To go on regardless, pass allow_quarantined => true.";
                Err(failure!(
                    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    hint,
                    "subscription \"{name}\" has caught up, but {count} transactions are held in quarantine"
                ))
            }
        }
    }

    fn reach_present(&self, since: Instant, position: Lsn) -> Result<()> {
        // The worker's answer shows that it is running, has read the catalog, and has seen any new
        // table.
        let shared = self.poll(since, || Ok(self.entry()))?;
        let ticket = shared.take_ticket();
        self.poll(since, || Ok(shared.has_served(ticket).then_some(())))?;
        self.reach(since, position)
    }

    pub fn until_current(&self, provider: &mut Provider) -> Result<()> {
        self.reach_present(Instant::now(), provider.position_after_commits()?)
    }
}

pub fn until_current(call: &mut Call) -> Result<Reply> {
    snapshot::released(call, || wait_until_current(call))
}

fn wait_until_current(call: &Call) -> Result<Reply> {
    let subscription = named(call)?;
    let (wait, since) = (
        Wait::new(call, &subscription, call.get("allow_quarantined")?)?,
        Instant::now(),
    );
    let patience = usual_patience()
        .unwrap_or(wait.timeout)
        .min(wait.timeout)
        .max(Duration::from_secs(1));
    let mut next_try = since;
    let position = wait.poll(since, || {
        if Instant::now() < next_try || !subscription.enabled {
            return Ok(None);
        }
        match subscription
            .connect_with_patience(Purpose::Wait, Some(patience))
            .and_then(|mut provider| provider.position_after_commits())
        {
            Ok(position) => Ok(Some(position)),
            // The provider may be starting, or come back in time.
            Err(error)
                if ErrorClass::of(error.sqlstate()) == ErrorClass::Connection
                    || error.sqlstate() == "57P01" =>
            {
                next_try = Instant::now() + Duration::from_millis(200);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    })?;
    wait.reach_present(since, position).map(|()| Reply::Nothing)
}

pub fn for_lsn(call: &mut Call) -> Result<Reply> {
    let subscription = named(call)?;
    let wait = Wait::new(call, &subscription, call.get("allow_quarantined")?)?;
    snapshot::released(call, || wait.reach(Instant::now(), call.get("lsn")?))?;
    Ok(Reply::Nothing)
}
