//! Making the rows that differ equal to the provider's.
//!
//! A row that both sides have is updated, since a delete could cascade, and would lose the columns
//! that only we have.

use pgrx::PgLogLevel;
use rustc_hash::FxHashMap;

use super::plan::{Plan, Values};
use crate::apply::timestamp;
use crate::apply::unique_order::{Update, update_in_order};
use crate::catalog::conflicts;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::pg::report;
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap, ExtraRows, as_replica};
use crate::writer::{RelationWriter, ReplicatedRow};

/// The table must be locked against writes.
pub(super) fn write(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
    mut plan: Plan,
    extra_rows: &ExtraRows,
) -> Result<()> {
    conflicts::mark_transaction_as_own(subscription.id)?;
    let write = || {
        let writer = relmap::open_table(&subscription.options, table)?;
        let mut repair = Repair {
            map: AttrMap::for_published(remote, writer.descriptor())?,
            writer,
            label: table.label(),
            blocked: 0,
            passed_over: 0,
        };
        if *extra_rows == ExtraRows::Remove {
            repair.pair_by_local_key(&mut plan)?;
        } else {
            // A row that differs in the rest of our key may be another source's.
            if repair.map.wider_local_key().is_some() {
                let (extra, missing): (Vec<_>, Vec<_>) = plan.different.drain(..).unzip();
                plan.extra.extend(extra);
                plan.missing.extend(missing);
                repair.pair_by_local_key(&mut plan)?;
            }
            plan.extra.clear();
        }
        repair.run(plan)
    };
    let origin = subscription.home_origin()?;
    origin.attribute(Lsn::ZERO, timestamp(server::now())?, || {
        as_replica(subscription, write)
    })
}

struct Repair {
    writer: RelationWriter,
    map: AttrMap,
    label: String,
    /// Rows that need a unique value of a row that stays.
    blocked: u64,
    /// Rows that a trigger kept, or had changed before their turn.
    passed_over: u64,
}

impl Repair {
    fn run(mut self, plan: Plan) -> Result<()> {
        let positions: Vec<usize> = self.map.positions().collect();
        self.writer.set_key_columns(&positions)?;
        // Extra rows go first, since they may hold unique values that others need.
        for old in &plan.extra {
            let deleted = self.writer.delete(&self.row(old)?)?;
            self.passed_over += u64::from(!deleted);
        }
        self.update_all(plan.different)?;
        for new in &plan.missing {
            let new = self.row(new)?;
            if self.writer.find_conflicts(&new, None)?.is_empty() {
                self.writer.insert(&new)?;
            } else {
                self.blocked += 1;
            }
        }
        self.warn(self.blocked, "other rows hold unique values that they need");
        self.warn(self.passed_over, "a trigger kept or changed them");
        self.writer.finish()
    }

    fn row(&self, values: &Values) -> Result<ReplicatedRow> {
        let mut row = ReplicatedRow::new(self.map.local());
        for (position, value) in self.map.positions().zip(values) {
            match value {
                Some(text) => row.set_str(position, text)?,
                None => row.set(position, Cell::Null)?,
            };
        }
        Ok(row)
    }

    /// A missing row and an extra one are one row if the local key says so, as when the provider
    /// has no key, or spells it `1.0` for our `1.00`. The writer must still have that key.
    fn pair_by_local_key(&mut self, plan: &mut Plan) -> Result<()> {
        let key = self.map.local().key();
        let is_stored = |column: &usize| self.map.positions().any(|stored| stored == *column);
        let both_kinds = !plan.extra.is_empty() && !plan.missing.is_empty();
        if !both_kinds || key.is_empty() || !key.iter().all(is_stored) {
            return Ok(());
        }
        let mut extra = FxHashMap::default();
        for (index, old) in plan.extra.iter().enumerate() {
            if let Some(found) = self.writer.find(&self.row(old)?)? {
                extra.insert(found.place(), index);
            }
        }
        let mut unpaired: Vec<Option<Values>> = plan.extra.drain(..).map(Some).collect();
        for new in std::mem::take(&mut plan.missing) {
            let index = match self.writer.find(&self.row(&new)?)? {
                Some(found) => extra.remove(&found.place()),
                None => None,
            };
            match index.and_then(|index| unpaired[index].take()) {
                Some(old) => plan.different.push((old, new)),
                None => plan.missing.push(new),
            }
        }
        plan.extra.extend(unpaired.into_iter().flatten());
        Ok(())
    }

    fn update_all(&mut self, different: Vec<(Values, Values)>) -> Result<()> {
        let mut passed_over = 0;
        let mut write = |writer: &mut RelationWriter, update: &Update| {
            passed_over += u64::from(!writer.update_found(&update.old, &update.new)?);
            Ok(())
        };
        let mut waiting = Vec::new();
        for (old, new) in different {
            let Some(old) = self.writer.find(&self.row(&old)?)? else {
                self.passed_over += 1;
                continue;
            };
            let new = self.row(&new)?;
            let update = Update { old, new };
            match update.obstacle(&mut self.writer)? {
                Some(_) => waiting.push(update),
                None => write(&mut self.writer, &update)?,
            }
        }
        // Taking a row out for a moment is harmless only if nothing acts on its delete.
        let may_lift = relmap::has_only_inbox_triggers(&self.writer)?;
        let blocked = update_in_order(&mut self.writer, waiting, may_lift, write)?;
        self.blocked += blocked.len() as u64;
        self.passed_over += passed_over;
        Ok(())
    }

    fn warn(&self, count: u64, reason: &str) {
        if count > 0 {
            let warning = failure!(
                ERRCODE_WARNING,
                "Change or delete what is in the way, and repair again.",
                "{count} rows of table \"{}\" were not repaired, because {reason}",
                self.label
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
    }
}
