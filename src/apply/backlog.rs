//! Where a table's copy and its stream meet, and the backlog that lets the other tables go on.
//!
//! A copy holds exactly the transactions that committed before its snapshot. The hazard is a change
//! that lands in both the copy and the stream, or in neither. So a table's changes are stored from
//! before its snapshot is taken, in the commits that move the position past them. Once the copy is
//! in, the stored ones from its snapshot on are applied, and the rest are dropped.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::catalog::message_store::MessageStore;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::protocol::framing;
use crate::protocol::pgoutput::SourceXact;
use crate::relmap::RemoteRelation;

/// What to do with a table's change. Mirrors `should_apply_changes_for_rel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Apply,
    Backlog,
    /// The table's copy holds it, or will.
    Ignore,
}

impl Disposal {
    #[inline]
    pub fn of(state: TableState, copied_at: Lsn, commit: Lsn) -> Self {
        match state {
            TableState::Pending => Disposal::Ignore,
            _ if commit < copied_at => Disposal::Ignore,
            TableState::Copying | TableState::Copied => Disposal::Backlog,
            TableState::Ready => Disposal::Apply,
        }
    }
}

/// Each part begins with its transaction and its Relation message, so it can be read alone.
#[derive(Default)]
struct Part {
    messages: Vec<u8>,
    source: Option<SourceXact>,
    relation: Option<Rc<RemoteRelation>>,
}

/// What one local transaction adds to the backlogs, by the id of the table.
#[derive(Default)]
pub struct Backlogs {
    parts: FxHashMap<i64, Part>,
    bytes: usize,
}

impl Backlogs {
    pub fn add(
        &mut self,
        table_id: i64,
        source: SourceXact,
        source_index: u64,
        relation: &Rc<RemoteRelation>,
        message: &[u8],
    ) -> Result<()> {
        let part = self.parts.entry(table_id).or_default();
        if part.source.replace(source) != Some(source) {
            framing::append(&mut part.messages, &source.encode());
        }
        let last = part.relation.replace(relation.clone());
        if last.is_none_or(|last| !Rc::ptr_eq(&last, relation)) {
            framing::append(&mut part.messages, &relation.message);
        }
        framing::append_change(&mut part.messages, source_index, message);
        self.bytes += message.len();
        if self.bytes >= MessageStore::PART_BYTES {
            self.write()?;
        }
        Ok(())
    }

    pub fn write(&mut self) -> Result<()> {
        for (table_id, part) in std::mem::take(self).parts {
            MessageStore::Backlog.append(table_id, &part.messages)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_and_the_stream_meet_with_no_gap_and_no_overlap() {
        for (state, copied_at, commit, expected) in [
            (TableState::Ready, 100, 99, Disposal::Ignore),
            (TableState::Ready, 100, 100, Disposal::Apply),
            (TableState::Copied, 100, 99, Disposal::Ignore),
            (TableState::Copied, 100, 100, Disposal::Backlog),
            (TableState::Copying, 0, 1, Disposal::Backlog),
            (TableState::Pending, 100, 500, Disposal::Ignore),
        ] {
            let disposal = Disposal::of(state, copied_at.into(), commit.into());
            assert_eq!(disposal, expected, "{state:?} {commit}");
        }
    }
}
