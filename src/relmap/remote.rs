//! The provider's tables as the stream describes them, and which subscribed table each one is.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::text;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{Relation, RelationId, Tuple};

pub struct RemoteRelation {
    /// The message itself, to store ahead of changes that are kept for later.
    pub message: Vec<u8>,
    pub id: RelationId,
    pub schema: String,
    pub name: String,
    pub columns: Vec<RemoteColumn>,
}

pub struct RemoteColumn {
    pub name: String,
    pub in_key: bool,
    pub type_oid: u32,
    pub typmod: i32,
}

impl RemoteRelation {
    #[inline]
    pub fn check_width(&self, tuple: Tuple) -> Result<(), Malformed> {
        if tuple.width() == self.columns.len() {
            Ok(())
        } else {
            Err(Malformed::Invalid("a row does not fit its table"))
        }
    }
}

/// The layouts that are in force. They roll back with the local transaction, so that messages can
/// be applied again.
#[derive(Default)]
pub struct RemoteRelations {
    current: FxHashMap<RelationId, Rc<RemoteRelation>>,
    undo: Vec<(RelationId, Option<Rc<RemoteRelation>>)>,
}

impl RemoteRelations {
    /// Returns whether it is news.
    pub fn define(&mut self, message: &[u8], relation: Relation) -> bool {
        if self
            .current
            .get(&relation.id)
            .is_some_and(|known| known.message == message)
        {
            return false;
        }
        let name = |bytes| text::from_server(bytes).into_owned();
        let columns = relation.columns().map(|column| RemoteColumn {
            name: name(column.name),
            in_key: column.in_key,
            type_oid: column.type_oid,
            typmod: column.typmod,
        });
        let (schema, name) = (name(relation.schema), name(relation.name));
        let layout = RemoteRelation {
            message: message.to_vec(),
            id: relation.id,
            columns: columns.collect(),
            schema,
            name,
        };
        self.undo.push((
            relation.id,
            self.current.insert(relation.id, Rc::new(layout)),
        ));
        true
    }

    pub fn get(&self, id: RelationId) -> Result<&Rc<RemoteRelation>> {
        Ok(self.current.get(&id).ok_or(Malformed::Invalid(
            "a change names a table that was not described",
        ))?)
    }

    pub fn commit(&mut self) {
        self.undo.clear();
    }

    pub fn roll_back(&mut self) {
        for (id, before) in self.undo.drain(..).rev() {
            match before {
                Some(layout) => self.current.insert(id, layout),
                None => self.current.remove(&id),
            };
        }
    }
}

/// What to do with a table's change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Apply,
    Backlog,
    /// The table's copy holds it, or will.
    Ignore,
}

/// Where a table's copy and its stream meet: a transaction is in the copy exactly if it committed
/// before its snapshot.
#[inline]
pub fn disposal(state: TableState, copied_at: Lsn, commit: Lsn) -> Disposal {
    match state {
        TableState::Pending => Disposal::Ignore,
        _ if commit < copied_at => Disposal::Ignore,
        TableState::Copying | TableState::Copied => Disposal::Backlog,
        TableState::Ready => Disposal::Apply,
    }
}

#[derive(Default)]
pub struct Subscribed {
    pub all: Vec<Rc<Table>>,
    by_oid: FxHashMap<RelationId, Rc<Table>>,
    by_name: FxHashMap<(String, String), Rc<Table>>,
}

impl Subscribed {
    pub fn new(tables: Vec<Table>) -> Self {
        let all: Vec<Rc<Table>> = tables.into_iter().map(Rc::new).collect();
        let name = |table: &Rc<Table>| {
            (
                (table.remote_schema.clone(), table.remote_name.clone()),
                table.clone(),
            )
        };
        let by_oid = all
            .iter()
            .map(|table| (table.remote_oid, table.clone()))
            .collect();
        Subscribed {
            by_oid,
            by_name: all.iter().map(name).collect(),
            all,
        }
    }

    /// The OID follows a table that was renamed on the provider, and the name one that was made
    /// again.
    pub fn find(&self, oid: RelationId, schema: &str, name: &str) -> Option<&Rc<Table>> {
        self.by_oid
            .get(&oid)
            .or_else(|| self.by_name.get(&(schema.to_owned(), name.to_owned())))
    }

    pub fn of(&self, layout: &RemoteRelation) -> Option<&Rc<Table>> {
        self.find(layout.id, &layout.schema, &layout.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_and_the_stream_meet_with_no_gap_and_no_overlap() {
        let at = |state, commit: u64| disposal(state, 100.into(), commit.into());
        assert_eq!(
            [99, 100].map(|commit| at(TableState::Ready, commit)),
            [Disposal::Ignore, Disposal::Apply]
        );
        assert_eq!(
            [99, 100].map(|commit| at(TableState::Copied, commit)),
            [Disposal::Ignore, Disposal::Backlog]
        );
        assert_eq!(
            disposal(TableState::Copying, Lsn::ZERO, 1.into()),
            Disposal::Backlog
        );
        assert_eq!(at(TableState::Pending, 500), Disposal::Ignore);
    }
}
