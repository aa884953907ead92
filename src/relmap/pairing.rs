//! Which subscribed table each of the provider's tables is.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog;
use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::protocol::pgoutput::RelationId;
use crate::provider::publications::PublishedTable;

pub struct SubscribedTables {
    all: Vec<Rc<Table>>,
    by_oid: FxHashMap<RelationId, Rc<Table>>,
    by_name: FxHashMap<(String, String), Rc<Table>>,
}

impl SubscribedTables {
    pub fn new(tables: Vec<Table>) -> Self {
        let all: Vec<Rc<Table>> = tables.into_iter().map(Rc::new).collect();
        let name = |table: &Table| (table.remote_schema.clone(), table.remote_name.clone());
        SubscribedTables {
            by_oid: all.iter().map(|t| (t.remote_oid, t.clone())).collect(),
            by_name: all.iter().map(|t| (name(t), t.clone())).collect(),
            all,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Table>> {
        self.all.iter()
    }

    pub fn in_state(&self, state: TableState) -> impl Iterator<Item = &Rc<Table>> {
        self.iter().filter(move |table| table.state == state)
    }

    /// The OID follows a table that was renamed on the provider, and the name one that was made
    /// again.
    pub fn find(&self, oid: RelationId, schema: &str, name: &str) -> Option<&Rc<Table>> {
        let by_name = || self.by_name.get(&(schema.to_owned(), name.to_owned()));
        self.by_oid.get(&oid).or_else(by_name)
    }
}

/// Pairs each published table with the row that follows it, if any, and returns the rows that are
/// left over.
pub fn pair(
    mut known: Vec<Table>,
    published: &[PublishedTable],
) -> Result<(Vec<Option<Table>>, Vec<Table>)> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE oid = ANY ($1)";
    let locals: Vec<i64> = known.iter().map(|table| table.local_oid.into()).collect();
    let existing: FxHashSet<u32> = catalog::query(sql, &[&locals])?.into_iter().collect();
    let mut take = |wanted: &dyn Fn(&Table) -> bool| {
        known
            .iter()
            .position(|table| wanted(table) && existing.contains(&table.local_oid))
            .map(|at| known.swap_remove(at))
    };
    let mut pairs: Vec<Option<Table>> = published
        .iter()
        .map(|remote| take(&|table| table.remote_oid == remote.oid))
        .collect();
    for (pair, remote) in pairs.iter_mut().zip(published) {
        if pair.is_none() {
            *pair = take(&|table| {
                table.remote_schema == remote.schema && table.remote_name == remote.name
            });
        }
    }
    Ok((pairs, known))
}
