//! Updating rows that stand in each other's way.
//!
//! An update may need a unique value that another row has yet to give up, so that row goes first.
//! Rows that have swapped values can be updated in no order. One of them has to leave the table for
//! a moment, and comes back with the columns that only we have.

use rustc_hash::FxHashMap;

use crate::cell::Cell;
use crate::error::Result;
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

pub struct Update {
    pub old: FoundRow,
    pub new: ReplicatedRow,
}

impl Update {
    /// The row that holds a unique value which this one needs.
    pub fn obstacle(&self, writer: &mut RelationWriter) -> Result<Option<FoundRow>> {
        Ok(writer.find_conflicts(&self.new, Some(&self.old))?.pop())
    }

    fn whole_row(&self) -> Result<ReplicatedRow> {
        let mut row = self.old.to_row();
        for position in 0..row.descriptor().columns().len() {
            match self.new.get(position)? {
                Cell::Unsent => {}
                cell => _ = row.set(position, cell)?,
            }
        }
        Ok(row)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Untried,
    /// The rows that it waits for are being updated.
    Started,
    /// It has been deleted to break a cycle, and must be inserted again.
    Lifted,
    Blocked,
    Written,
}

/// Hands each update to `write` once nothing is in its way. Returns those for which that time never
/// comes, which without `may_lift` includes the cycles.
pub fn update_in_order(
    writer: &mut RelationWriter,
    updates: Vec<Update>,
    may_lift: bool,
    mut write: impl FnMut(&mut RelationWriter, &Update) -> Result<()>,
) -> Result<Vec<Update>> {
    let places = updates.iter().map(|update| update.old.place());
    let by_place: FxHashMap<_, usize> = places.zip(0..).collect();
    let mut states = vec![State::Untried; updates.len()];
    // A search in depth, with a stack of its own because a chain can be as long as the table.
    let mut stack: Vec<usize> = (0..updates.len()).collect();
    while let Some(&top) = stack.last() {
        if !matches!(states[top], State::Untried | State::Started) {
            stack.pop();
            continue;
        }
        states[top] = State::Started;
        let Some(other) = updates[top].obstacle(writer)? else {
            write(writer, &updates[top])?;
            states[top] = State::Written;
            continue;
        };
        match by_place.get(&other.place()) {
            Some(&next) if states[next] == State::Untried => stack.push(next),
            Some(&next) if states[next] == State::Started && may_lift => {
                // A trigger may keep the row.
                if writer.delete_found(&other)? && !still_stands(writer, &updates[top], &other)? {
                    states[next] = State::Lifted;
                } else {
                    states[top] = State::Blocked;
                }
            }
            _ => states[top] = State::Blocked,
        }
    }
    let mut blocked = Vec::new();
    for (update, state) in updates.into_iter().zip(states) {
        match state {
            // If its values are still taken, the index raises an error, which undoes the delete too.
            State::Lifted => writer.insert(&update.whole_row()?)?,
            State::Blocked => blocked.push(update),
            State::Untried | State::Started | State::Written => {}
        }
    }
    Ok(blocked)
}

fn still_stands(writer: &mut RelationWriter, update: &Update, other: &FoundRow) -> Result<bool> {
    let obstacles = writer.find_conflicts(&update.new, Some(&update.old))?;
    Ok(obstacles.iter().any(|row| row.is_same_row(other)))
}
