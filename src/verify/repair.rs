//! Making the rows that differ equal to the provider's.
//!
//! A row that both sides have is updated, since a delete could cascade, and would lose the columns
//! that only we have. An update may need a unique value that another row has yet to give up, so
//! that row goes first.

use pgrx::PgLogLevel;
use rustc_hash::FxHashMap;

use super::plan::{Plan, Values};
use crate::apply::timestamp;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::catalog::{self, conflicts};
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::pg::report;
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap, ExtraRows, as_replica};
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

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
            plan.extra.clear();
        }
        repair.run(plan)
    };
    let origin = subscription.home_origin()?;
    origin.attribute(Lsn::ZERO, timestamp(server::now())?, || {
        as_replica(subscription, write)
    })
}

/// An update that another row's unique value stands in the way of.
struct Waiting {
    old: FoundRow,
    new: Values,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Untried,
    /// The rows that it waits for are being updated.
    Started,
    /// It has been deleted to break a cycle, and must be inserted again.
    Lifted,
    Finished,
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
        self.overlay(ReplicatedRow::new(self.map.local()), values)
    }

    fn overlay(&self, mut row: ReplicatedRow, values: &Values) -> Result<ReplicatedRow> {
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
                extra.insert(self.identity(&found)?, index);
            }
        }
        let mut unpaired: Vec<Option<Values>> = plan.extra.drain(..).map(Some).collect();
        for new in std::mem::take(&mut plan.missing) {
            let index = match self.writer.find(&self.row(&new)?)? {
                Some(found) => extra.remove(&self.identity(&found)?),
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

    /// Tells apart any two rows that a unique index does.
    fn identity(&mut self, row: &FoundRow) -> Result<String> {
        self.writer.to_json(&row.to_row())
    }

    /// Updates the row, or else returns one that is in the way.
    fn try_update(&mut self, old: &FoundRow, new: &Values) -> Result<Option<FoundRow>> {
        let new = self.row(new)?;
        let in_the_way = self.writer.find_conflicts(&new, Some(old))?.pop();
        if in_the_way.is_none() && !self.writer.update_found(old, &new)? {
            self.passed_over += 1;
        }
        Ok(in_the_way)
    }

    fn update_all(&mut self, different: Vec<(Values, Values)>) -> Result<()> {
        let mut waiting = Vec::new();
        let mut by_identity = FxHashMap::default();
        for (old, new) in different {
            let Some(old) = self.writer.find(&self.row(&old)?)? else {
                self.passed_over += 1;
                continue;
            };
            if self.try_update(&old, &new)?.is_some() {
                by_identity.insert(self.identity(&old)?, waiting.len());
                let state = State::Untried;
                waiting.push(Waiting { old, new, state });
            }
        }
        if waiting.is_empty() {
            return Ok(());
        }
        let may_lift = self.has_no_trigger_but_the_inbox()?;
        // A search in depth, with a stack of its own because a chain can be as long as the table.
        let mut stack: Vec<usize> = (0..waiting.len()).collect();
        while let Some(&top) = stack.last() {
            if matches!(waiting[top].state, State::Lifted | State::Finished) {
                stack.pop();
                continue;
            }
            waiting[top].state = State::Started;
            let Some(other) = self.try_update(&waiting[top].old, &waiting[top].new)? else {
                waiting[top].state = State::Finished;
                continue;
            };
            match by_identity.get(&self.identity(&other)?) {
                Some(&next) if waiting[next].state == State::Untried => stack.push(next),
                Some(&next) if waiting[next].state == State::Started && may_lift => {
                    self.writer.delete_found(&other)?;
                    waiting[next].state = State::Lifted;
                }
                _ => {
                    self.blocked += 1;
                    waiting[top].state = State::Finished;
                }
            }
        }
        let mut lifted = waiting.iter().filter(|row| row.state == State::Lifted);
        lifted.try_for_each(|row| self.put_back(row))
    }

    /// Rows that have swapped unique values can be updated in no order, so one has to leave the
    /// table for a moment. That is harmless only if nothing acts on its delete.
    fn has_no_trigger_but_the_inbox(&self) -> Result<bool> {
        let sql = "SELECT 'inflow.log_change()'::regprocedure::oid::int8";
        let inbox: u32 = catalog::value(sql, &[])?;
        let mut functions = self.writer.traits().trigger_functions.iter();
        Ok(functions.all(|function| function.to_u32() == inbox))
    }

    /// It keeps the columns that only we have. If its values are still taken, the unique index
    /// raises an error, and that undoes the delete too.
    fn put_back(&mut self, lifted: &Waiting) -> Result<()> {
        let row = self.overlay(lifted.old.to_row(), &lifted.new)?;
        self.writer.insert(&row)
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
