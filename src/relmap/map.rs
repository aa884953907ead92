//! What each relation of a stream is here, kept from one transaction to the next.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::remote::RemoteRelations;
use super::{AttrMap, RemoteRelation, SubscribedTables, align};
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::protocol::pgoutput::{Relation, RelationId};
use crate::writer::RelationWriter;

/// One of the provider's tables, and the local one. PostgreSQL calls it `LogicalRepRelMapEntry`.
pub struct RelMapEntry {
    remote: Rc<RemoteRelation>,
    table: Option<Rc<Table>>,
    attr_map: Option<Rc<AttrMap>>,
    follows_schema: bool,
    is_new: bool,
    was_plain: bool,
}

impl RelMapEntry {
    pub fn remote(&self) -> &Rc<RemoteRelation> {
        &self.remote
    }

    /// `None` if it is not subscribed.
    pub fn table(&self) -> Option<&Rc<Table>> {
        self.table.as_ref()
    }

    /// With `follow_schema`, true once for a relation that is not as we last saw it in the
    /// provider's catalog.
    pub fn take_surprise(&mut self) -> bool {
        let is_explained = |table: &Rc<Table>| align::is_current(table, &self.remote);
        std::mem::take(&mut self.is_new)
            && self.follows_schema
            && self.remote.schema != "inflow"
            && !self.table.as_ref().is_some_and(is_explained)
    }

    /// Whether writing the table ran no code when it was last open. Only the lock that opening it
    /// takes makes that certain.
    pub fn was_plain(&self) -> bool {
        self.was_plain
    }

    /// The map of the columns, for the table as `writer` has just opened it.
    pub fn attr_map(&mut self, writer: &RelationWriter) -> Result<Rc<AttrMap>> {
        self.was_plain = writer.traits().is_plain();
        let local = writer.descriptor();
        if let Some(map) = self.attr_map.as_ref().filter(|map| map.local() == local) {
            return Ok(map.clone());
        }
        let names = match self.table.as_ref().filter(|_| self.follows_schema) {
            Some(table) => align::local_names(&table.remote_layout, &self.remote),
            None => align::same_names(&self.remote),
        };
        let map = Rc::new(AttrMap::for_stream(&self.remote, &names, local)?);
        Ok(self.attr_map.insert(map).clone())
    }
}

pub struct RelMap {
    tables: SubscribedTables,
    relations: RemoteRelations,
    /// Made at a relation's first change, since the provider also describes partitions that it
    /// sends no change for.
    entries: FxHashMap<RelationId, RelMapEntry>,
    follows_schema: bool,
}

impl RelMap {
    pub fn new(tables: Vec<Table>, follows_schema: bool) -> Self {
        RelMap {
            tables: SubscribedTables::new(tables),
            relations: RemoteRelations::default(),
            entries: FxHashMap::default(),
            follows_schema,
        }
    }

    pub fn tables(&self) -> &SubscribedTables {
        &self.tables
    }

    /// Call this between local transactions.
    pub fn set_tables(&mut self, tables: Vec<Table>) {
        self.tables = SubscribedTables::new(tables);
        self.entries.clear();
    }

    /// Whether a Relation message says nothing new.
    pub fn knows(&self, message: &[u8], relation: Relation) -> bool {
        self.relations.knows(message, relation.id)
    }

    pub fn define(&mut self, message: &[u8], relation: Relation) {
        if !self.knows(message, relation) {
            self.relations.define(message, relation);
            self.entries.remove(&relation.id);
        }
    }

    pub fn is_described(&self, id: RelationId) -> bool {
        self.relations.get(id).is_ok()
    }

    pub fn entry(&mut self, id: RelationId) -> Result<&mut RelMapEntry> {
        Ok(match self.entries.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let remote = self.relations.get(id)?.clone();
                let table = self.tables.find(id, &remote.schema, &remote.name);
                place.insert(RelMapEntry {
                    table: table.cloned(),
                    remote,
                    attr_map: None,
                    follows_schema: self.follows_schema,
                    is_new: true,
                    was_plain: false,
                })
            }
        })
    }

    pub fn commit(&mut self) {
        self.relations.commit();
    }

    /// Forgets the Relation messages since the last commit.
    pub fn roll_back(&mut self) {
        if self.relations.roll_back() {
            self.entries.clear();
        }
    }
}
