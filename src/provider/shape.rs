//! What the provider's catalog says of a published table beyond its columns. It is stored, so that
//! the next look can tell what has happened since.

use serde::{Deserialize, Serialize};

use super::definitions::{Named, TypeDefinition};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The provider's version. An upgrade gives most objects new OIDs and row versions.
    pub major: u32,
    /// The partitioned tables above it, the table itself, and its partitions, each after its
    /// parent.
    pub family: Vec<Member>,
    /// Each column's number and the `xmin` of its catalog row, which any change of type renews.
    pub column_versions: Vec<(i16, u32)>,
    pub checks: Vec<Named>,
    /// What puts it in the publications.
    pub memberships: Vec<Membership>,
    pub publishes_deletes: bool,
    /// Its columns' types and their parts, except arrays and those that come with the server.
    pub types: Vec<TypeDefinition>,
    /// For a partition: its root's OID, and the names of that one's columns by their numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<(u32, Vec<(i16, String)>)>,
}

/// A row of the provider's catalog that publishes a table. A new row filter makes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub oid: u32,
    /// It has a row filter, or is overruled by a publication that sends the partitions through
    /// their root.
    pub is_filtered: bool,
    #[serde(default)]
    pub lacks_inserts: bool,
    #[serde(default)]
    pub lists_columns: bool,
    /// For a schema's tables: the `xmin` of the row that puts it in the schema, which is new if it
    /// has been away.
    #[serde(default)]
    pub version: u32,
}

/// A table, or a member of a partitioned one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// For a partition.
    pub link: Option<Link>,
    /// For a partitioned table.
    pub partitioning: Option<Partitioning>,
    /// A rewrite or a TRUNCATE gives it a new one.
    pub file: u32,
    /// The OID of its TOAST table, or zero. Only a rewrite by ALTER TABLE replaces it.
    pub toast: u32,
    /// None of its changes are sent meanwhile.
    #[serde(default)]
    pub is_unlogged: bool,
    /// As `pg_class.relreplident`.
    pub identity: char,
    /// All of the published table's. Of the others', only the primary key and the identity.
    pub indexes: Vec<Index>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub parent: u32,
    /// The `xmin` of its row in `pg_inherits`, which is new if it was attached again.
    pub version: u32,
    /// `FOR VALUES …`, in the provider's words. It must be checked before it is used.
    pub bound: String,
    /// It was created as a partition, so it has never had a row that its parent lacked.
    pub is_from_birth: bool,
    /// `DETACH PARTITION … CONCURRENTLY` is under way, which has renewed `version` too.
    #[serde(default)]
    pub is_leaving: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partitioning {
    /// As `pg_partitioned_table.partstrat`.
    pub strategy: char,
    pub key: Vec<KeyColumn>,
    /// As `pg_get_partkeydef` has it. It is compared, and never run.
    pub text: String,
    /// It hashes values that hold OIDs, such as an enum's, or a mapping computes its key.
    pub places_rows_differently: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyColumn {
    /// Zero for an expression.
    pub number: i16,
    pub name: String,
    /// The schema and name of a collation that is not the column's.
    pub collation: Option<(String, String)>,
    /// The same for an operator class that is no default.
    pub opclass: Option<(String, String)>,
    /// As `pg_index.indoption`.
    pub options: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub oid: u32,
    pub name: String,
    pub method: String,
    pub key: Vec<KeyColumn>,
    pub include: Vec<String>,
    /// It has no expression, predicate or exclusion operator.
    pub is_plain: bool,
    pub is_unique: bool,
    pub is_exclusion: bool,
    pub is_primary: bool,
    pub is_identity: bool,
    pub is_constraint: bool,
    pub is_deferrable: bool,
    pub is_deferred: bool,
    pub nulls_not_distinct: bool,
    /// It is a part of an index of the partitioned table above.
    pub is_inherited: bool,
}

impl Membership {
    /// Whether the two differ at most in `publish`, which changes without a new row.
    pub fn is_like(&self, other: &Membership) -> bool {
        (self.oid, self.version, self.is_filtered) == (other.oid, other.version, other.is_filtered)
    }

    fn sends_each_insert(&self) -> bool {
        !self.is_filtered && !self.lacks_inserts
    }
}

impl Shape {
    pub fn has_memberships_of(&self, now: &Shape) -> bool {
        let mut pairs = self.memberships.iter().zip(&now.memberships);
        self.memberships.len() == now.memberships.len() && pairs.all(|(old, new)| old.is_like(new))
    }

    pub fn publishes_inserts(&self) -> bool {
        self.memberships.iter().any(|it| !it.lacks_inserts)
    }

    /// Whether `now` may publish inserts of a kind that was left out in this picture, or since.
    pub fn has_fewer_inserts_than(&self, now: &Shape) -> bool {
        let is_new = |it: &Membership| !it.lacks_inserts && !self.memberships.contains(it);
        let has_narrowed = |old: &Membership| {
            let mut present = now.memberships.iter();
            present.any(|it| it.oid == old.oid && !it.sends_each_insert())
        };
        let has_sent_all = |old: &Membership| old.sends_each_insert() && !has_narrowed(old);
        now.memberships.iter().any(is_new) && !self.memberships.iter().any(has_sent_all)
    }

    pub fn member(&self, oid: u32) -> Option<&Member> {
        self.family.iter().find(|member| member.oid == oid)
    }

    fn constraining(&self) -> impl Iterator<Item = &Index> {
        let indexes = self.family.iter().flat_map(|member| &member.indexes);
        indexes.filter(|index| index.constrains())
    }

    /// Whether each constraint of `now` has held since this picture.
    pub fn has_constraints_of(&self, now: &Shape) -> bool {
        self.constraining().eq(now.constraining())
            && (&self.checks, &self.column_versions) == (&now.checks, &now.column_versions)
    }

    /// Whether another unique index on the same columns has taken the place of one.
    pub fn has_unique_index_remade_in(&self, now: &Shape) -> bool {
        let is_remade = |member: &Member, old: &Index| {
            let indexes = now.member(member.oid).map_or(&[][..], |it| &it.indexes);
            let is_alike = |new: &Index| {
                let is_in_old = |it: &KeyColumn| old.key.iter().any(|old| old.number == it.number);
                new.constrains() && new.key.len() == old.key.len() && new.key.iter().all(is_in_old)
            };
            old.constrains()
                && indexes.iter().all(|new| new.oid != old.oid)
                && indexes.iter().any(is_alike)
        };
        self.family
            .iter()
            .any(|member| member.indexes.iter().any(|old| is_remade(member, old)))
    }

    /// The partitions below `oid`, at any depth.
    pub fn below(&self, oid: u32) -> &[Member] {
        let place = self.family.iter().position(|member| member.oid == oid);
        place.map_or(&[], |place| &self.family[place + 1..])
    }

    /// The tables above that one, and then itself.
    pub fn down_to(&self, oid: u32) -> &[Member] {
        &self.family[..self.family.len() - self.below(oid).len()]
    }
}

impl Member {
    /// The index by which the provider's changes name a row, if there is one.
    pub fn identity_index(&self) -> Option<&Index> {
        self.indexes.iter().find(|index| match self.identity {
            'd' => index.is_primary && !index.is_deferrable,
            'i' => index.is_identity,
            _ => false,
        })
    }

    pub fn primary_key(&self) -> Option<&Index> {
        self.indexes.iter().find(|index| index.is_primary)
    }
}

impl Index {
    pub fn names(&self) -> Vec<String> {
        self.key.iter().map(|column| column.name.clone()).collect()
    }

    /// Whether it can refuse a row.
    pub fn constrains(&self) -> bool {
        self.is_unique || self.is_exclusion
    }
}
