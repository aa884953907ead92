//! The provider's tables as the stream describes them.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::pg::text;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{Relation, RelationId};

/// A Relation message, decoded. PostgreSQL calls it `LogicalRepRelation`.
pub struct RemoteRelation {
    /// The message itself, to store ahead of changes that are kept for later.
    pub message: Vec<u8>,
    pub id: RelationId,
    pub schema: String,
    pub name: String,
    pub has_full_identity: bool,
    pub columns: Vec<RemoteColumn>,
}

pub struct RemoteColumn {
    pub name: String,
    /// It is part of the replica identity.
    pub in_key: bool,
    pub type_oid: u32,
    pub typmod: i32,
}

impl RemoteRelation {
    pub(super) fn decode(message: &[u8], relation: Relation) -> Self {
        let name = |bytes| text::from_server(bytes).into_owned();
        let columns = relation.columns().map(|column| RemoteColumn {
            name: name(column.name),
            in_key: column.in_key,
            type_oid: column.type_oid,
            typmod: column.typmod,
        });
        RemoteRelation {
            message: message.to_vec(),
            id: relation.id,
            schema: name(relation.schema),
            name: name(relation.name),
            has_full_identity: relation.has_full_identity,
            columns: columns.collect(),
        }
    }

    /// For messages.
    pub fn label(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }
}

/// The descriptions that are in force. The provider sends each only once, so they roll back with
/// the local transaction: its messages can then be applied again as they were meant.
#[derive(Default)]
pub(super) struct RemoteRelations {
    current: FxHashMap<RelationId, Rc<RemoteRelation>>,
    undo: Vec<(RelationId, Option<Rc<RemoteRelation>>)>,
}

impl RemoteRelations {
    /// Whether this very message is the one in force.
    pub(super) fn knows(&self, message: &[u8], id: RelationId) -> bool {
        let known = self.current.get(&id);
        known.is_some_and(|known| known.message == message)
    }

    pub(super) fn define(&mut self, message: &[u8], relation: Relation) {
        let decoded = Rc::new(RemoteRelation::decode(message, relation));
        let before = self.current.insert(relation.id, decoded);
        self.undo.push((relation.id, before));
    }

    pub(super) fn get(&self, id: RelationId) -> Result<&Rc<RemoteRelation>> {
        let unknown = Malformed::Invalid("a change names a table that was not described");
        Ok(self.current.get(&id).ok_or(unknown)?)
    }

    pub(super) fn commit(&mut self) {
        self.undo.clear();
    }

    /// Returns whether there was anything to undo.
    pub(super) fn roll_back(&mut self) -> bool {
        let had_changed = !self.undo.is_empty();
        for (id, before) in self.undo.drain(..).rev() {
            match before {
                Some(relation) => self.current.insert(id, relation),
                None => self.current.remove(&id),
            };
        }
        had_changed
    }
}
