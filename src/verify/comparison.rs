//! The looks at one table, and what they have shown.

use std::time::Duration;

use pgrx::PgLogLevel;
use rustc_hash::{FxHashMap, FxHashSet};

use super::local_table::LocalTable;
use super::{Verifier, columns};
use crate::catalog::tables::Table;
use crate::error::{Result, failure};
use crate::pg::report;
use crate::provider::Provider;
use crate::provider::mapped::Origin;
use crate::provider::publications::PublishedTable;
use crate::provider::rows::{Bucket, Group, RowQueries, TextRow};
use crate::quote;
use crate::relmap::{self, ExtraRows};

/// The sums of this many buckets take under a megabyte, and fit the default `work_mem`.
const BUCKETS: i64 = 1 << 14;
/// The mask that leaves a key's hash whole.
const WHOLE_HASH: i64 = -1;
/// A guess that keeps one answer to some tens of megabytes.
const ROWS_AT_ONCE: u64 = 250_000;
/// Suspects are held in memory, and past this many a new copy is the better cure.
const MOST_SUSPECTS: usize = 1_000_000;
/// A scan is work and no wait, so it may take this much beyond the timeout. Any disk is faster.
const SCAN_TIME_PER_PAGE: Duration = Duration::from_millis(10);
/// Lets the provider report its own `lock_timeout` before we give it up for silent.
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);
/// If we are the synchronous standby, the provider's commits wait for our lock. So we give them
/// only this long while we hold it.
const WAIT_UNDER_LOCK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Findings {
    pub compared: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

/// What one look saw of the rows whose keys have one hash.
#[derive(Clone, Copy, Default)]
struct Seen {
    here: Option<Group>,
    there: Option<Group>,
}

/// By the key's hash.
type Look = FxHashMap<i64, Seen>;

impl Seen {
    fn differs(&self) -> bool {
        let content = |group: Group| (group.count, group.content);
        self.here.map(content) != self.there.map(content)
    }

    fn is_unchanged_since(&self, before: &Seen) -> bool {
        let version = |group: Group| (group.count, group.content, group.versions);
        self.here.map(version) == before.here.map(version)
            && self.there.map(version) == before.there.map(version)
    }

    fn counts(&self) -> [u64; 2] {
        [self.here, self.there].map(|group| group.map_or(0, |group| group.count))
    }

    fn needs_writing(&self, extra_rows: &ExtraRows) -> bool {
        self.there.is_some() || *extra_rows == ExtraRows::Remove
    }
}

fn differences(here: Vec<(i64, Group)>, there: Vec<(i64, Group)>) -> Look {
    let mut look = Look::default();
    for (key, group) in here {
        look.entry(key).or_default().here = Some(group);
    }
    for (key, group) in there {
        look.entry(key).or_default().there = Some(group);
    }
    look.retain(|_, seen| seen.differs());
    look
}

pub(super) struct Comparison<'a> {
    table: &'a Table,
    remote: &'a PublishedTable,
    local: LocalTable,
    /// SQL for whether a local row is the subscription's.
    is_ours: String,
    here: RowQueries,
    there: RowQueries,
    /// How many rows the provider had at first.
    provider_rows: u64,
    /// Keys that differed at the last look, but perhaps only by a change in flight.
    suspects: Look,
    /// Keys that truly differ.
    confirmed: Look,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(
        verifier: &Verifier,
        table: &'a Table,
        remote: &'a PublishedTable,
    ) -> Result<Self> {
        let map = relmap::map_published(verifier.subscription, table, remote)?;
        let [here, there] =
            columns::queries(remote, &map, &verifier.provider, &verifier.time_zone)?;
        let columns = remote.columns.iter().enumerate();
        let computed = columns.filter(|it| matches!(remote.origin(it.0), Origin::Computed(_)));
        let computed = quote::list(computed, |it| format!("\"{}\"", it.1.name));
        if !computed.is_empty() {
            let notice = failure!(
                ERRCODE_SUCCESSFUL_COMPLETION,
                "inflow.resync_table computes them anew.",
                "the computed columns of table \"{}\" are left out of the comparison: {computed}",
                table.label()
            );
            report::ereport(PgLogLevel::NOTICE, notice);
        }
        Ok(Comparison {
            table,
            remote,
            local: LocalTable::new(verifier.subscription, table.local())?,
            is_ours: relmap::source_condition(&verifier.subscription.options),
            here,
            there,
            provider_rows: 0,
            suspects: Look::default(),
            confirmed: Look::default(),
        })
    }

    pub(super) fn table(&self) -> &'a Table {
        self.table
    }

    pub(super) fn remote(&self) -> &'a PublishedTable {
        self.remote
    }

    pub(super) fn local(&self) -> LocalTable {
        self.local
    }

    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub(super) fn needs_writing(&self, extra_rows: &ExtraRows) -> bool {
        let mut confirmed = self.confirmed.values();
        confirmed.any(|seen| seen.needs_writing(extra_rows))
    }

    /// Gives the provider the time to read the whole table.
    fn scan<T>(
        &self,
        verifier: &mut Verifier,
        read: impl FnOnce(&mut Provider, &str) -> Result<T>,
    ) -> Result<T> {
        let pages = u32::try_from(self.remote.pages).unwrap_or(u32::MAX);
        let patience = verifier.timeout + TIME_TO_ANSWER + SCAN_TIME_PER_PAGE * pages;
        let usual = verifier.provider.patience();
        verifier.provider.set_patience(Some(patience));
        let result = read(&mut verifier.provider, &self.remote.source());
        verifier.provider.set_patience(usual);
        result
    }

    /// The keys that differ, of those whose hash is among `wanted` under `mask`.
    fn look(&self, verifier: &mut Verifier, mask: i64, wanted: &[i64]) -> Result<Look> {
        let here = self
            .local
            .query(&self.is_ours, |it| self.here.groups(it, mask, wanted))?;
        verifier.await_committers(self.remote)?;
        let there = self.scan(verifier, |provider, source| {
            provider.query(&self.there.groups(source, mask, wanted))
        })?;
        Ok(differences(here, there))
    }

    pub(super) fn first_look(&mut self, verifier: &mut Verifier) -> Result<()> {
        let mask = BUCKETS - 1;
        let here: Vec<Bucket> = self
            .local
            .query(&self.is_ours, |it| self.here.buckets(it, mask))?;
        let there: Vec<Bucket> = self.scan(verifier, |provider, source| {
            provider.query(&self.there.buckets(source, mask))
        })?;
        self.provider_rows = there.iter().map(|bucket| bucket.count).sum();
        for batch in differing_buckets(here, there) {
            let look = self.look(verifier, mask, &batch)?;
            self.suspects.extend(look);
            if self.suspects.len() > MOST_SUSPECTS {
                return Err(failure!(
                    ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                    "Copy it again with inflow.resync_table.",
                    "more than {MOST_SUSPECTS} rows of \"{}\" differ",
                    self.table.label()
                ));
            }
        }
        Ok(())
    }

    /// The stream must have caught up since the last look.
    pub(super) fn look_again(&mut self, verifier: &mut Verifier) -> Result<()> {
        if !self.has_suspects() {
            return Ok(());
        }
        let before = std::mem::take(&mut self.suspects);
        let keys: Vec<i64> = before.keys().copied().collect();
        for (key, now) in self.look(verifier, WHOLE_HASH, &keys)? {
            if now.is_unchanged_since(&before[&key]) {
                self.confirmed.insert(key, now);
            } else {
                self.suspects.insert(key, now);
            }
        }
        Ok(())
    }

    /// With the table locked, finds the keys that can be repaired, and the provider's rows for
    /// them.
    pub(super) fn last_look(
        &mut self,
        verifier: &mut Verifier,
        extra_rows: &ExtraRows,
    ) -> Result<(Vec<i64>, Vec<TextRow>)> {
        let before = std::mem::take(&mut self.confirmed);
        let keys: Vec<i64> = before.keys().copied().collect();
        let groups = |queries: &RowQueries, source: &str| queries.groups(source, WHOLE_HASH, &keys);
        let here = self
            .local
            .query(&self.is_ours, |source| groups(&self.here, source))?;

        // A change that we have applied since the last look shows in the local row, unless that
        // row is missing. Then it shows in the provider's, once it is visible, and until then as
        // that row's `xmax`.
        let (table, limit) = (self.remote.oid, WAIT_UNDER_LOCK.min(verifier.timeout));
        let committer = verifier.provider.wait_for_committers(table, limit)?;
        let is_settled = |(key, now): &(i64, Seen)| {
            let may_be_changing = committer.is_some() && now.there.is_some_and(|it| it.has_xmax);
            now.is_unchanged_since(&before[key]) && !may_be_changing
        };
        let (confirmed, changed, repairable) = self.scan(verifier, |provider, source| {
            provider.in_one_snapshot(|provider| {
                let look = differences(here, provider.query(&groups(&self.there, source))?);
                let (confirmed, changed): (Look, Look) = look.into_iter().partition(is_settled);
                let to_write = confirmed.iter().filter(|it| it.1.needs_writing(extra_rows));
                let keys: Vec<i64> = to_write.map(|(key, _)| *key).collect();
                let rows = provider.query(&self.there.rows(source, &keys))?;
                Ok((confirmed, changed, (keys, rows)))
            })
        })?;
        self.confirmed = confirmed;
        self.suspects.extend(changed);
        Ok(repairable)
    }

    pub(super) fn local_rows(&self, keys: &[i64]) -> Result<Vec<TextRow>> {
        self.local
            .query(&self.is_ours, |source| self.here.rows(source, keys))
    }

    /// Rows that could not be judged do not count as compared.
    pub(super) fn findings(&self) -> Findings {
        let unjudged: u64 = self.suspects.values().map(|seen| seen.counts()[1]).sum();
        let mut findings = Findings {
            compared: self.provider_rows.saturating_sub(unjudged),
            ..Findings::default()
        };
        for [here, there] in self.confirmed.values().map(Seen::counts) {
            findings.missing += there.saturating_sub(here);
            findings.extra += here.saturating_sub(there);
            findings.different += u64::from(here == there);
        }
        findings
    }

    pub(super) fn warn_of_unjudged(&self) {
        if self.has_suspects() {
            let warning = failure!(
                ERRCODE_WARNING,
                "They are neither counted nor repaired. Verify it again when it is quieter, or \
                 call inflow.resync_table.",
                "{} rows of table \"{}\" kept changing, and may differ",
                self.suspects.len(),
                self.table.label()
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
    }
}

/// The numbers of the buckets that differ, in batches of about [`ROWS_AT_ONCE`] rows.
fn differing_buckets(here: Vec<Bucket>, there: Vec<Bucket>) -> Vec<Vec<i64>> {
    let [here, there] = [here, there].map(FxHashSet::from_iter);
    let mut differing: Vec<&Bucket> = here.symmetric_difference(&there).collect();
    differing.sort_unstable();
    let mut batches = Vec::new();
    let mut batch = Vec::new();
    let mut rows = 0;
    for sides in differing.chunk_by(|left, right| left.number == right.number) {
        batch.push(sides[0].number);
        rows += sides.iter().map(|side| side.count).max().unwrap_or(0);
        if rows >= ROWS_AT_ONCE {
            batches.push(std::mem::take(&mut batch));
            rows = 0;
        }
    }
    if !batch.is_empty() {
        batches.push(batch);
    }
    batches
}
