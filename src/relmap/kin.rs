//! Tables that share rows, since one is a partition of the other. The provider may send those rows
//! under one name today and under the other tomorrow.

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::pg::backend::server::partition_ancestors;

pub(super) fn are_kin(a: Oid, b: Oid) -> bool {
    a == b || partition_ancestors(a).contains(&b) || partition_ancestors(b).contains(&a)
}

/// Finds among some tables one that shares rows with a given one.
pub struct Kin {
    /// By each one's local OID, its place among the tables.
    own: FxHashMap<Oid, usize>,
    /// The same by the OIDs of the partitioned tables above it.
    above: FxHashMap<Oid, usize>,
}

impl Kin {
    pub fn among(tables: &[Table]) -> Self {
        let locals = || tables.iter().map(Table::local).zip(0..);
        let above = |(table, place)| {
            let ancestors = partition_ancestors(table).into_iter();
            ancestors.map(move |ancestor| (ancestor, place))
        };
        Kin {
            own: locals().collect(),
            above: locals().flat_map(above).collect(),
        }
    }

    pub fn place_of(&self, table: Oid) -> Option<usize> {
        let lineage = [vec![table], partition_ancestors(table)].concat();
        let own = lineage.iter().find_map(|it| self.own.get(it));
        own.or(self.above.get(&table)).copied()
    }
}

/// Tells which tables have rows that the subscription brought, perhaps under another table's name.
pub struct FedBefore {
    kin: Kin,
    /// The provider's OIDs of the partitions that it published through their parents.
    partitions: FxHashSet<u32>,
}

impl FedBefore {
    /// `known` are the subscription's tables until now, and `gone` those that it gives up.
    pub fn new(known: &[Table], gone: &[Table]) -> Self {
        let below = known
            .iter()
            .filter_map(|table| Some(table.remote_layout.shape.as_ref()?.below(table.remote_oid)));
        FedBefore {
            kin: Kin::among(gone),
            partitions: below.flatten().map(|member| member.oid).collect(),
        }
    }

    pub fn has(&self, table: &Table) -> bool {
        self.partitions.contains(&table.remote_oid) || self.kin.place_of(table.local()).is_some()
    }

    /// Whether that goes for each of its partitions.
    pub fn has_all_of(&self, table: &Table) -> Result<bool> {
        let sql = "SELECT relid::oid::int8 FROM pg_partition_tree($1) WHERE isleaf";
        let leaves: Vec<u32> = catalog::query(sql, &[&table.local()])?;
        let is_fed = |&leaf: &u32| self.kin.place_of(leaf.into()).is_some();
        Ok(self.partitions.contains(&table.remote_oid) || leaves.iter().all(is_fed))
    }
}
