//! Reading a spooled transaction for what it touches, without applying it.

use std::rc::Rc;

use crate::apply::{WriteSet, WriteSetKey};
use crate::error::Result;
use crate::pg::backend::server;
use crate::protocol::pgoutput::{Change, RelationId};
use crate::receive::Spool;
use crate::relmap::{RelMap, RelMapEntry, RemoteRelation};

/// A change to one subscribed table, or for a TRUNCATE to several.
pub(super) struct ScannedChange<'a> {
    pub(super) message: &'a [u8],
    pub(super) change: Change<'a>,
    pub(super) relations: &'a [Rc<RemoteRelation>],
    pub(super) keys: &'a [WriteSetKey],
}

/// `None` for a table that is not subscribed.
fn write_set(subscription: i64, entry: &RelMapEntry) -> Option<WriteSet> {
    // The provider's OID survives a resync here, a dump and a rename.
    let oid = entry.table()?.remote_oid;
    let seed = server::stable_hash(&oid.to_be_bytes(), subscription as u64);
    let columns = entry.remote().columns.iter().enumerate();
    let identity = columns.filter_map(|(index, column)| column.in_key.then_some(index));
    Some(WriteSet::new(server::stable_hash, seed, identity.collect()))
}

/// Hands over each change to a subscribed table. It leaves `relmap` as applying them would.
pub(super) fn scan(
    subscription: i64,
    relmap: &mut RelMap,
    spool: &Spool,
    mut each: impl FnMut(ScannedChange) -> Result<()>,
) -> Result<()> {
    let mut relations = Vec::new();
    let mut keys = Vec::new();
    spool.read(|message, change| {
        let ids: Vec<RelationId> = match change {
            Change::Relation(relation) => {
                relmap.define(message, relation);
                return Ok(());
            }
            Change::Row(id, _) => vec![id],
            Change::Truncate { relations, .. } => relations.collect(),
        };
        relations.clear();
        keys.clear();
        for id in ids {
            let entry = relmap.entry(id)?;
            let Some(write_set) = write_set(subscription, entry) else {
                continue;
            };
            relations.push(entry.remote().clone());
            match change {
                Change::Row(_, row) => write_set.add_row(row, &mut keys),
                _ => write_set.add_truncate(&mut keys),
            }
        }
        if relations.is_empty() {
            return Ok(());
        }
        each(ScannedChange {
            message,
            change,
            relations: &relations,
            keys: &keys,
        })
    })
}
