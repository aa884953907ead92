//! What each relation of a stream is here, kept from one transaction to the next.

use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::remote::RemoteRelations;
use super::{AttrMap, Pairing, RemoteRelation, SubscribedTables, align, ambiguity};
use crate::catalog::tables::{Sighting, Table};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::log;
use crate::pg::modify::find_by_name;
use crate::protocol::pgoutput::{Relation, RelationId};
use crate::writer::RelationWriter;

/// One of the provider's tables, and the local one. PostgreSQL calls it `LogicalRepRelMapEntry`.
pub struct RelMapEntry {
    remote: Rc<RemoteRelation>,
    table: Option<Rc<Table>>,
    relatives: Vec<Rc<Table>>,
    attr_map: Option<Rc<AttrMap>>,
    follows_schema: bool,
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

    /// With `follow_schema`, if it is not subscribed: its partitions and ancestors that are.
    pub fn relatives(&self) -> &[Rc<Table>] {
        &self.relatives
    }

    /// The local name for each of the provider's columns. `None` for one that is not stored.
    pub fn local_names(&self) -> Vec<Option<&str>> {
        // The picture says nothing of a table that another has replaced.
        let is_pictured =
            |table: &&Rc<Table>| self.follows_schema && table.remote_oid == self.remote.id;
        match self.table.as_ref().filter(is_pictured) {
            Some(table) => align::local_names(&table.remote_layout, &self.remote),
            None => align::same_names(&self.remote),
        }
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
        let map = Rc::new(AttrMap::for_stream(
            &self.remote,
            &self.local_names(),
            local,
        )?);
        Ok(self.attr_map.insert(map).clone())
    }
}

pub struct RelMap {
    tables: SubscribedTables,
    /// The tables as of the last commit, if the stream has changed a pairing since.
    committed_tables: Option<SubscribedTables>,
    relations: RemoteRelations,
    /// Made at a relation's first change, since the provider also describes partitions that it
    /// sends no change for.
    entries: FxHashMap<RelationId, RelMapEntry>,
    follows_schema: bool,
    lacks_description: bool,
}

impl RelMap {
    pub fn new(tables: Vec<Table>, follows_schema: bool) -> Self {
        RelMap {
            tables: SubscribedTables::new(tables),
            committed_tables: None,
            relations: RemoteRelations::default(),
            entries: FxHashMap::default(),
            follows_schema,
            lacks_description: false,
        }
    }

    pub fn note_undescribed(&mut self) {
        self.lacks_description = true;
    }

    /// Whether changes have come for a table that only a new connection would describe.
    pub fn lacks_description(&self) -> bool {
        self.lacks_description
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

    /// Whether a relation has had a change since it was described, so that `entry` changes nothing.
    pub fn has_entry(&self, id: RelationId) -> bool {
        self.entries.contains_key(&id)
    }

    /// With `follow_schema`, the relation if this is its first change and it is not as we last saw
    /// it in the provider's catalog.
    pub fn surprise(&self, id: RelationId) -> Result<Option<&RemoteRelation>> {
        if !self.follows_schema || self.entries.contains_key(&id) {
            return Ok(None);
        }
        let remote = self.relations.get(id)?;
        let known = self.tables.with_oid(id);
        let is_expected =
            remote.schema == "inflow" || known.is_some_and(|it| align::is_current(it, remote));
        Ok((!is_expected).then_some(remote))
    }

    /// With `follow_schema`, whether this shows a subscribed table other than as we last saw it.
    pub fn is_altered(&self, message: &[u8], relation: Relation) -> bool {
        let remote = || RemoteRelation::decode(message, relation);
        let table = self.followed(relation.id);
        table.is_some_and(|table| !align::is_current(table, &remote()))
    }

    /// For a change of the transaction that committed at `lsn`.
    pub fn entry(&mut self, id: RelationId, lsn: Lsn) -> Result<&mut RelMapEntry> {
        if !self.entries.contains_key(&id) {
            let remote = self.relations.get(id)?.clone();
            let table = self.pair(&remote, lsn)?;
            let relatives = match table {
                None => self.family_of(id),
                Some(_) => Vec::new(),
            };
            self.add_entry(remote, table, relatives);
        }
        Ok(self.entries.get_mut(&id).expect("it was just added"))
    }

    fn add_entry(
        &mut self,
        remote: Rc<RemoteRelation>,
        table: Option<Rc<Table>>,
        relatives: Vec<Rc<Table>>,
    ) {
        let entry = RelMapEntry {
            table,
            relatives,
            remote,
            attr_map: None,
            follows_schema: self.follows_schema,
            was_plain: false,
        };
        self.entries.insert(entry.remote.id, entry);
    }

    /// The entry of a relation that has had a change since it was described.
    pub fn known_entry(&self, id: RelationId) -> Option<&RelMapEntry> {
        self.entries.get(&id)
    }

    /// Takes over a pairing that another process has made. Call this between local transactions.
    pub fn adopt(&mut self, message: &[u8], relation: Relation, table: Table) -> Result<()> {
        self.define(message, relation);
        self.commit();
        let remote = self.relations.get(relation.id)?.clone();
        self.add_entry(remote, Some(Rc::new(table)), Vec::new());
        Ok(())
    }

    /// With `follow_schema`, the subscribed tables that share rows with a relation.
    pub fn family_of(&self, id: RelationId) -> Vec<Rc<Table>> {
        let tables = self.tables.iter().filter(|_| self.follows_schema);
        let family = tables.filter(|it| it.remote_layout.member(id).is_some());
        family.cloned().collect()
    }

    /// The local table of a relation, or before its first change the likely one. This needs no
    /// transaction.
    pub fn local(&self, id: RelationId) -> Option<Oid> {
        let by_name = || {
            let remote = self.relations.get(id).ok()?;
            self.tables.with_name(&remote.schema, &remote.name)
        };
        let table = match self.entries.get(&id) {
            Some(entry) => entry.table(),
            None => self.tables.with_oid(id).or_else(by_name),
        };
        table.map(|table| table.local())
    }

    /// With `follow_schema`, the table that is paired with this OID.
    pub fn followed(&self, id: RelationId) -> Option<&Rc<Table>> {
        self.tables.with_oid(id).filter(|_| self.follows_schema)
    }

    fn pair(&mut self, remote: &RemoteRelation, lsn: Lsn) -> Result<Option<Rc<Table>>> {
        let seen = Sighting {
            oid: remote.id,
            schema: &remote.schema,
            name: &remote.name,
            lsn,
        };
        let namesake = || find_by_name(seen.schema, seen.name).ok();
        let pairing = if self.follows_schema {
            self.tables.pair_as_followed(seen)
        } else {
            self.tables.pair(seen, namesake)
        };
        let changed = match pairing {
            Pairing::Known(table) => return Ok(Some(table.clone())),
            Pairing::NotSubscribed if self.follows_schema => return Ok(None),
            Pairing::NotSubscribed => return Ok(self.tables.earlier_partner_of(seen).map(Rc::new)),
            Pairing::Ambiguous(other) => return Err(ambiguity(seen, other)),
            Pairing::Changed(table) => Table::clone(table).paired_with(seen),
        };
        let tables = self.tables.with(&changed);
        let before = std::mem::replace(&mut self.tables, tables);
        self.committed_tables.get_or_insert(before);
        Ok(Some(Rc::new(changed)))
    }

    /// The pairings that have changed since the last commit.
    pub fn new_pairings(&self) -> NewPairings {
        let committed = self
            .committed_tables
            .iter()
            .flat_map(SubscribedTables::iter);
        let pairs = committed.cloned().zip(self.tables.iter().cloned());
        NewPairings(pairs.filter(|(before, now)| before != now).collect())
    }

    pub fn commit(&mut self) {
        self.relations.commit();
        self.committed_tables = None;
    }

    /// Forgets the Relation messages and the pairings since the last commit.
    pub fn roll_back(&mut self) {
        if self.relations.roll_back() || self.committed_tables.is_some() {
            self.entries.clear();
        }
        if let Some(tables) = self.committed_tables.take() {
            self.tables = tables;
        }
    }
}

/// Tables as they were, and as they are with their new partners.
#[derive(Default)]
pub struct NewPairings(Vec<(Rc<Table>, Rc<Table>)>);

impl NewPairings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn save(&self) -> Result<()> {
        for (before, now) in &self.0 {
            if now.save_pairing()? {
                log::info(format!(
                    "pg_inflow now applies the provider's table \"{}\" (OID {}) where it applied \"{}\" (OID {})",
                    now.label(),
                    now.remote_oid,
                    before.label(),
                    before.remote_oid
                ));
            }
        }
        Ok(())
    }
}
