//! The rule of identity: which subscribed table a relation of the stream is. Tables are paired one
//! to one, and only here, in `published.rs` and in `ddl/plan/pairing.rs`.
//!
//! The provider's OID follows a table that is renamed there, and its name one that is made again.
//! The hazard is a rotation or a swap, where the two point at different tables, and rows of one
//! would land in the other. There we do what the built-in subscriber does, or stop.

use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::kin::are_kin;
use crate::catalog;
use crate::catalog::tables::{EarlierPartner, Sighting, Table, TableState};
use crate::error::{Error, failure};
use crate::protocol::pgoutput::RelationId;

#[derive(Debug, PartialEq)]
pub enum Pairing<'a> {
    Known(&'a Rc<Table>),
    /// It is this table's partner from now on, under a new name or with a new OID.
    Changed(&'a Rc<Table>),
    NotSubscribed,
    /// It cannot be told whether it is this table's partner.
    Ambiguous(&'a Rc<Table>),
}

pub struct SubscribedTables {
    all: Vec<Rc<Table>>,
    by_oid: FxHashMap<RelationId, Rc<Table>>,
    by_name: FxHashMap<(String, String), Rc<Table>>,
    by_local: FxHashMap<Oid, Rc<Table>>,
}

impl SubscribedTables {
    pub fn new(tables: Vec<Table>) -> Self {
        let all: Vec<Rc<Table>> = tables.into_iter().map(Rc::new).collect();
        let name = |table: &Table| (table.remote_schema.clone(), table.remote_name.clone());
        SubscribedTables {
            by_oid: all.iter().map(|t| (t.remote_oid, t.clone())).collect(),
            by_name: all.iter().map(|t| (name(t), t.clone())).collect(),
            by_local: all.iter().map(|t| (t.local(), t.clone())).collect(),
            all,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Table>> {
        self.all.iter()
    }

    pub fn in_state(&self, state: TableState) -> impl Iterator<Item = &Rc<Table>> {
        self.iter().filter(move |table| table.state == state)
    }

    pub fn with_oid(&self, oid: RelationId) -> Option<&Rc<Table>> {
        self.by_oid.get(&oid)
    }

    /// These tables, with `changed` in place of the one that has its id.
    pub(super) fn with(&self, changed: &Table) -> Self {
        let pick = |table: &Rc<Table>| {
            if table.id == changed.id {
                changed
            } else {
                table
            }
            .clone()
        };
        Self::new(self.iter().map(pick).collect())
    }

    pub fn with_name(&self, schema: &str, name: &str) -> Option<&Rc<Table>> {
        self.by_name.get(&(schema.to_owned(), name.to_owned()))
    }

    /// With `follow_schema`, which has paired the tables from a catalog that is newer than the
    /// change. A relation that it has not paired is gone by now.
    pub fn pair_as_followed(&self, seen: Sighting) -> Pairing<'_> {
        let namesake = self
            .with_name(seen.schema, seen.name)
            .filter(|table| seen.lsn < table.oid_changed_at_lsn);
        let was_partner = |table: &&Rc<Table>| {
            let mut partners = table.earlier_partners.iter();
            partners.any(|it| it.oid == seen.oid)
        };
        // A name may have been borrowed, so it counts for less than an OID that we know.
        namesake
            .filter(was_partner)
            .or(self
                .with_oid(seen.oid)
                .filter(|table| !is_understudy(seen, table)))
            .or(namesake)
            .map_or(Pairing::NotSubscribed, Pairing::Known)
    }

    /// For a relation that pairs with no table now: the one that took its changes at the time.
    pub fn earlier_partner_of(&self, seen: Sighting) -> Option<Table> {
        self.iter().find_map(|table| {
            let partner = table.earlier_partners.iter().find(|it| {
                (it.oid, &*it.schema, &*it.name) == (seen.oid, seen.schema, seen.name)
                    && seen.lsn < it.until
                    && are_kin(it.local_oid.into(), table.local())
            })?;
            Some(Table {
                local_oid: partner.local_oid,
                ..Table::clone(table)
            })
        })
    }

    /// `namesake` gives the local table that has the sighted name, which is where the built-in
    /// subscriber would write.
    pub fn pair(&self, seen: Sighting, namesake: impl FnOnce() -> Option<Oid>) -> Pairing<'_> {
        let by_oid = self.by_oid.get(&seen.oid);
        let by_name = self.with_name(seen.schema, seen.name);
        // The table that had this name then may have been subscribed since, under its new one.
        if let Some(table) = by_name.filter(|table| seen.lsn < table.oid_changed_at_lsn) {
            return Pairing::Known(table);
        }
        if by_name.is_none() && by_oid.is_some_and(|table| is_understudy(seen, table)) {
            return Pairing::NotSubscribed;
        }
        // A pairing that was made later than the change already allows for what happened between.
        let is_history = |table: &Table| seen.lsn < table.paired_at_lsn;
        if let Some(table) = by_oid.filter(|table| by_name == by_oid || is_history(table)) {
            return Pairing::Known(table);
        }
        let namesake = namesake();
        let by_namesake = namesake.and_then(|local| self.by_local.get(&local));
        if by_oid.is_none()
            && let Some(table) = by_name.or(by_namesake).filter(|table| is_history(table))
        {
            return Pairing::Known(table);
        }
        match (by_oid, by_name, by_namesake) {
            // It was renamed on both sides.
            (Some(table), _, Some(local)) if local.id == table.id => Pairing::Changed(table),
            // It was made again, or another has taken its place.
            (None, Some(table), Some(local)) if local.id == table.id => Pairing::Changed(table),
            (_, _, Some(other)) => Pairing::Ambiguous(other),
            // The name is that of a local table which is not subscribed, such as an archive.
            _ if namesake.is_some() => Pairing::NotSubscribed,
            (Some(_), Some(other), None) => Pairing::Ambiguous(other),
            (Some(table), None, None) | (None, Some(table), None) => Pairing::Changed(table),
            (None, None, None) => Pairing::NotSubscribed,
        }
    }
}

/// Whether the table's present partner was then yet to take the place of its earlier one.
fn is_understudy(seen: Sighting, table: &Table) -> bool {
    let is_seen = |schema: &str, name: &str| (schema, name) == (seen.schema, seen.name);
    let had_name = |it: &EarlierPartner| is_seen(&it.schema, &it.name);
    seen.lsn < table.oid_changed_at_lsn
        && !is_seen(&table.remote_schema, &table.remote_name)
        && !table.earlier_partners.iter().any(had_name)
}

/// The error for `Pairing::Ambiguous`.
pub fn ambiguity(seen: Sighting, table: &Table) -> Error {
    match catalog::table_name(table.local()) {
        Err(error) => error,
        Ok(local) => failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Tables were renamed on the provider. Give ours the same names, create any that are missing, and call inflow.refresh_subscription.",
            "the provider's table \"{}.{}\" is not the one that {local} has followed",
            seen.schema,
            seen.name
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lsn::Lsn;

    /// The provider's `a` has the OID 1 and goes to the local table 101, and `b` has 2 and 102.
    /// Both were paired at 50, and until 30 both followed other tables of their names.
    fn tables() -> SubscribedTables {
        let table = |(name, oid): (&str, u32)| Table {
            id: oid.into(),
            local_oid: 100 + oid,
            remote_oid: oid,
            remote_schema: "public".to_owned(),
            remote_name: name.to_owned(),
            remote_layout: Default::default(),
            state: TableState::Ready,
            replace_rows: false,
            is_heal: false,
            delete_extra: None,
            copied_at_lsn: Lsn::ZERO,
            paired_at_lsn: 50.into(),
            oid_changed_at_lsn: 30.into(),
            earlier_partners: Vec::new(),
        };
        SubscribedTables::new([("a", 1), ("b", 2)].map(table).into())
    }

    #[test]
    #[rustfmt::skip]
    fn a_relation_goes_to_one_table_or_to_none_or_stops_the_stream() {
        for (story, oid, name, lsn, namesake, expected) in [
            ("as ever", 1, "a", 60, Some(101), "known a"),
            ("renamed here", 1, "a", 60, None, "known a"),
            ("renamed there", 1, "c", 60, None, "changed a"),
            ("renamed on both sides", 1, "c", 60, Some(101), "changed a"),
            ("swapped on both sides", 1, "b", 60, Some(101), "changed a"),
            ("swapped there", 1, "b", 60, Some(102), "ambiguous b"),
            ("swapped there, and renamed here", 1, "b", 60, None, "ambiguous b"),
            ("made again", 3, "a", 60, Some(101), "changed a"),
            ("rotated out, with an archive here", 1, "c", 60, Some(103), "none"),
            ("rotated in on both sides", 3, "a", 60, Some(103), "none"),
            ("given a name that is taken here", 3, "c", 60, Some(101), "ambiguous a"),
            ("under a name that it had before", 1, "b", 40, Some(102), "known a"),
            ("an earlier table of the name", 3, "a", 40, Some(101), "known a"),
            ("the archive, while it was the live table", 2, "a", 20, Some(101), "known a"),
            ("before it took the place of another", 1, "c", 20, None, "none"),
            ("a stranger", 3, "c", 60, None, "none"),
        ] {
            let seen = Sighting { oid, schema: "public", name, lsn: lsn.into() };
            let found = match tables().pair(seen, || namesake.map(Oid::from)) {
                Pairing::Known(table) => format!("known {}", table.remote_name),
                Pairing::Changed(table) => format!("changed {}", table.remote_name),
                Pairing::Ambiguous(table) => format!("ambiguous {}", table.remote_name),
                Pairing::NotSubscribed => "none".to_owned(),
            };
            assert_eq!(found, expected, "{story}");
        }
    }
}
