//! Reading changes for what they touch, without applying them.

use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use crate::apply::keys::{self, family};
use crate::apply::write_set::{TableKeys, WriteSet, WriteSets};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::mapping::messages;
use crate::pg::backend::server;
use crate::pg::watch::Watch;
use crate::protocol::pgoutput::{Change, Message, RelationId};
use crate::receive::Spool;
use crate::relmap::{RelMap, RemoteRelation};

/// A table's keys, which hold until either side changes it.
struct Cached {
    remote: Rc<RemoteRelation>,
    watch: Watch,
    keys: TableKeys,
}

/// What one change touches.
#[derive(Default)]
pub(super) struct Touched {
    /// All that it names. A TRUNCATE may name several, and some that are not subscribed.
    pub(super) relations: Vec<Rc<RemoteRelation>>,
    /// One for each subscribed table.
    pub(super) write_sets: Vec<WriteSet>,
}

/// Hands over each change with the values that the mapping computes, and with none that it masks.
pub(super) fn read_finished(
    spool: &Spool,
    relmap: &mut RelMap,
    lsn: Lsn,
    mut each: impl FnMut(&mut RelMap, &[u8], Change) -> Result<()>,
) -> Result<()> {
    spool.read(|message, change| {
        if let Change::Row(id, _) = change
            && let Some(table) = relmap.entry(id, lsn)?.table()
            && let Some(finished) = messages::finish(message, table.local())?
            && let Message::Change(change) = Message::parse(&finished)?
        {
            return each(relmap, &finished, change);
        }
        each(relmap, message, change)
    })
}

#[derive(Default)]
pub(super) struct Scanner {
    cache: FxHashMap<Oid, Cached>,
}

impl Scanner {
    /// Takes a change of the transaction that committed at `lsn`, and leaves `relmap` as applying
    /// it would.
    pub(super) fn scan(
        &mut self,
        relmap: &mut RelMap,
        lsn: Lsn,
        message: &[u8],
        change: Change,
    ) -> Result<Touched> {
        let (ids, row): (Vec<RelationId>, _) = match change {
            Change::Relation(relation) => {
                relmap.define(message, relation);
                (Vec::new(), None)
            }
            Change::Row(id, row) => (vec![id], Some(row)),
            // A backlog describes only its own table.
            Change::Truncate { relations, .. } => (
                relations.filter(|&id| relmap.is_described(id)).collect(),
                None,
            ),
        };
        let mut touched = Touched::default();
        for id in ids {
            let entry = relmap.entry(id, lsn)?;
            touched.relations.push(entry.remote().clone());
            if let Some(table) = entry.table().map(|table| table.local()) {
                let keys = self.keys(relmap, id, lsn, table)?;
                touched.write_sets.push(keys.write_set(row));
            }
        }
        Ok(touched)
    }

    /// Whether a change is known to touch nothing of `held`. This leaves `relmap` as it is, so it
    /// cannot tell for a change that would teach it something.
    pub(super) fn is_apart(
        &mut self,
        relmap: &mut RelMap,
        lsn: Lsn,
        message: &[u8],
        change: Change,
        held: &WriteSets,
    ) -> Result<bool> {
        match change {
            Change::Relation(relation) => Ok(relmap.knows(message, relation)),
            Change::Row(id, row) if relmap.has_entry(id) => {
                match relmap.entry(id, lsn)?.table().map(|table| table.local()) {
                    Some(table) => Ok(!self.keys(relmap, id, lsn, table)?.meets(row, held)),
                    None => Ok(true),
                }
            }
            Change::Row(..) | Change::Truncate { .. } => Ok(false),
        }
    }

    fn keys(
        &mut self,
        relmap: &mut RelMap,
        id: RelationId,
        lsn: Lsn,
        table: Oid,
    ) -> Result<&TableKeys> {
        let remote = relmap.entry(id, lsn)?.remote().clone();
        let holds =
            |cached: &Cached| cached.watch.is_quiet() && cached.remote.message == remote.message;
        if !self.cache.get(&table).is_some_and(holds) {
            let watch = Watch::new();
            watch.add(table);
            server::partition_ancestors(table)
                .into_iter()
                .for_each(|above| watch.add(above));
            let cached = Cached {
                remote,
                keys: keys::read(table, family(relmap, table)?, relmap.entry(id, lsn)?)?,
                watch,
            };
            self.cache.insert(table, cached);
        }
        Ok(&self.cache[&table].keys)
    }
}
