//! Telling when two relations of the stream reach the same local rows.
//!
//! Each relation's changes may wait in a queue of its own, where those of another would overtake
//! them. That happens if the provider puts one table in another's place, or attaches one to another.

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::pg::backend::server;
use crate::protocol::pgoutput::RelationId;

#[derive(Default)]
pub(super) struct Writers {
    /// Which relation each local table was last written for.
    last: FxHashMap<Oid, RelationId>,
    /// The partitioned tables above each of those, and above any.
    ancestors_of: FxHashMap<Oid, Vec<Oid>>,
    ancestors: FxHashSet<Oid>,
}

impl Writers {
    /// Notes that `table` is about to be written for `relation`, and returns whether earlier changes
    /// to its rows may still wait elsewhere.
    pub(super) fn may_be_overtaken(&mut self, table: Oid, relation: RelationId) -> bool {
        let above = self.ancestors_of.entry(table).or_insert_with(|| {
            let above = server::partition_ancestors(table);
            self.ancestors.extend(&above);
            above
        });
        let is_nested = self.ancestors.contains(&table)
            || above
                .iter()
                .any(|ancestor| self.last.contains_key(ancestor));
        let previous = self.last.insert(table, relation);
        is_nested || previous.is_some_and(|other| other != relation)
    }
}
