//! Comparing tables with the provider's while both are busy.
//!
//! First only a sum for each bucket of keys travels. For buckets that differ, the rows' hashes and
//! versions are read: here, then there. Then we wait until the stream has passed that moment, and
//! read both again. A row that has changed on neither side in between must be equal, so if it is
//! not, that is no change in flight. A row that has changed is looked at again, a few times.

mod repair;

use pgrx::pg_sys::{self, Oid};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::de::DeserializeOwned;

use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::modify::Descriptor;
use crate::pg::transaction;
use crate::pg::user::{EXACT_TEXT, Impersonation, LocalSettings};
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::quote::{self, identifier};
use crate::relmap::{self, AttrMap, as_replica};

const BUCKETS: i64 = 1 << 14;
/// Rows are listed this many at a time, and past the second figure a new copy is the better cure.
const ROWS_AT_ONCE: u64 = 250_000;
const MOST_SUSPECTS: usize = 1_000_000;
const ROUNDS: usize = 3;

/// Both sides print values alike under these, with [`EXACT_TEXT`].
const NEUTRAL: [(&std::ffi::CStr, &std::ffi::CStr); 4] = [
    (c"TimeZone", c"UTC"),
    (c"bytea_output", c"hex"),
    (c"row_security", c"off"),
    (c"jit", c"off"),
];

/// Types whose own hash tells apart all values that differ, on every version.
const HASHED_AS_THEY_ARE: [Oid; 9] = {
    use pg_sys::*;
    [
        BOOLOID,
        INT2OID,
        INT4OID,
        INT8OID,
        UUIDOID,
        DATEOID,
        TIMESTAMPOID,
        TIMESTAMPTZOID,
        BYTEAOID,
    ]
};

#[derive(Default)]
pub struct Findings {
    pub compared: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

/// The rows with one key hash: how many, the sum of their hashes, and the sum of their `xmin`s.
type Group = (u64, i64, i64);
/// By key hash. A key that has no rows is absent.
type Groups = FxHashMap<i64, Group>;

/// One side's SQL.
struct Side {
    source: String,
    key: String,
    row: String,
}

pub struct Comparison<'a> {
    pub table: &'a Table,
    remote: &'a PublishedTable,
    local_owner: Oid,
    here: Side,
    there: Side,
    /// The keys that differed when they were last read, with what each side had.
    suspects: FxHashMap<i64, [Option<Group>; 2]>,
    pub findings: Findings,
}

impl<'a> Comparison<'a> {
    pub fn new(
        subscription: &Subscription,
        provider: &Provider,
        table: &'a Table,
        remote: &'a PublishedTable,
    ) -> Result<Self> {
        let open = || {
            relmap::open_table(&subscription.options, table)
                .map(|w| (w.descriptor().clone(), w.traits().partitioned))
        };
        let (local, partitioned): (Descriptor, bool) =
            transaction::dry_run(|| as_replica(subscription, open))?;
        let map = AttrMap::for_published(remote, &local)?;
        let same_encoding =
            server::setting(c"server_encoding").as_deref() == Some(provider.encoding());
        let mut expressions = Vec::new();
        for (column, position) in remote.columns.iter().zip(map.positions()) {
            let (local, name) = (&local.columns()[position], identifier(&column.name));
            let (data_type, same_type) = (
                local.type_oid(),
                (local.type_oid().to_u32(), local.typmod()) == (column.type_oid, column.typmod),
            );
            let as_text = |value: &str| match same_encoding {
                true => format!("{value}::text COLLATE \"C\""),
                false => format!("convert_to({value}::text, 'UTF8')"),
            };
            expressions.push((
                &column.name,
                match () {
                    () if same_type && HASHED_AS_THEY_ARE.contains(&data_type) => {
                        [name.clone(), name]
                    }
                    // The provider reads its value as our type would, where it has that type.
                    () if !same_type && data_type.to_u32() < pg_sys::FirstGenbkiObjectId => {
                        let cast: String = catalog::value(
                            "SELECT format_type($1, $2::int)",
                            &[&data_type, &i64::from(local.typmod())],
                        )?;
                        [as_text(&name), as_text(&format!("{name}::text::{cast}"))]
                    }
                    () => [as_text(&name), as_text(&name)],
                },
            ));
        }
        let has_key = !remote.key.is_empty()
            && remote
                .key
                .iter()
                .all(|name| expressions.iter().any(|column| column.0 == name));
        let side = |which: usize, source: String| {
            let hash = |key_only: bool| {
                let chosen = expressions
                    .iter()
                    .filter(|(name, _)| !key_only || remote.key.contains(name));
                format!(
                    "hash_record_extended(ROW({}), 0)",
                    quote::list(chosen, |(_, sides)| sides[which].clone())
                )
            };
            // A record's hash is linear in its fields, so without the second one, rows could swap
            // values unnoticed.
            Side {
                source,
                key: hash(has_key),
                row: format!("hashint8({})", hash(false)),
            }
        };
        let only = if partitioned { "" } else { "ONLY " };
        Ok(Comparison {
            here: side(
                0,
                format!("{only}{} WHERE true", catalog::table_name(table.local())?),
            ),
            there: side(1, remote.source()),
            local_owner: match subscription.options.run_as_owner {
                true => subscription.owner(),
                false => catalog::value::<u32>(
                    "SELECT relowner::int8 FROM pg_class WHERE oid = $1",
                    &[&table.local()],
                )?
                .into(),
            },
            suspects: FxHashMap::default(),
            findings: Findings::default(),
            table,
            remote,
        })
    }

    fn query_here<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let _owner = Impersonation::restricted(self.local_owner);
        catalog::with_safe_names(|| spi::query(sql, &[], Plan::Once))
    }

    /// Runs a query here, and then there.
    fn ask<T: DeserializeOwned>(
        &self,
        provider: &mut Provider,
        sql: impl Fn(&Side) -> String,
    ) -> Result<[Vec<T>; 2]> {
        Ok([
            self.query_here(&sql(&self.here))?,
            provider.query(&sql(&self.there))?,
        ])
    }

    /// The groups whose key hash, cut down by `mask`, is among `wanted`.
    fn groups(&self, provider: &mut Provider, mask: i64, wanted: &[i64]) -> Result<[Groups; 2]> {
        let wanted = quote::list(wanted, |hash| hash.to_string());
        let sides: [Vec<(i64, Group)>; 2] = self.ask(provider, |Side { source, key, row }| {
            format!(
                "SELECT json_build_array({key}, json_build_array(count(*), sum({row}), sum(xmin::text::int8)))
                 FROM {source} AND {key} & {mask} = ANY ('{{{wanted}}}'::int8[]) GROUP BY {key}"
            )
        })?;
        Ok(sides.map(|side| side.into_iter().collect()))
    }

    fn first_look(&mut self, provider: &mut Provider) -> Result<()> {
        let sides: [Vec<(i64, u64, i64)>; 2] = self.ask(provider, |Side { source, key, row }| {
            format!(
                "SELECT json_build_array({key} & {0}, count(*), sum({row})) FROM {source} GROUP BY {key} & {0}",
                BUCKETS - 1
            )
        })?;
        self.findings.compared = sides[1].iter().map(|bucket| bucket.1).sum();
        let [here, there] = sides.map(|side| side.into_iter().collect::<FxHashSet<_>>());
        let mut differing: Vec<_> = here.symmetric_difference(&there).copied().collect();
        differing.sort_unstable();
        let mut batches: Vec<(Vec<i64>, u64)> = Vec::new();
        for sides in differing.chunk_by(|left, right| left.0 == right.0) {
            if batches.last().is_none_or(|batch| batch.1 >= ROWS_AT_ONCE) {
                batches.push((Vec::new(), 0));
            }
            let batch = batches.last_mut().expect("one was just added");
            batch.0.push(sides[0].0);
            batch.1 += sides.iter().map(|side| side.1).max().unwrap_or(0);
        }
        for (buckets, _) in batches {
            let [here, there] = self.groups(provider, BUCKETS - 1, &buckets)?;
            let seen = here
                .keys()
                .chain(there.keys())
                .map(|key| (*key, [here.get(key).copied(), there.get(key).copied()]));
            self.suspects
                .extend(seen.filter(|(_, sides)| differ(sides)));
            if self.suspects.len() > MOST_SUSPECTS {
                let (hint, name) = (
                    "Copy it again with inflow.resync_table.",
                    self.table.label(),
                );
                return Err(failure!(
                    ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                    hint,
                    "more than {MOST_SUSPECTS} rows of \"{name}\" differ"
                ));
            }
        }
        Ok(())
    }

    /// Counts the suspects that have not changed, and returns their keys. Those that have stay
    /// suspects if they differ.
    fn look_again(&mut self, provider: &mut Provider) -> Result<Vec<i64>> {
        let keys: Vec<i64> = self.suspects.keys().copied().collect();
        let [here, there] = if keys.is_empty() {
            Default::default()
        } else {
            self.groups(provider, -1, &keys)?
        };
        let mut confirmed = Vec::new();
        for (key, before) in std::mem::take(&mut self.suspects) {
            let now = [here.get(&key).copied(), there.get(&key).copied()];
            if now == before {
                let [here, there] = now.map(|group| group.map_or(0, |group| group.0));
                self.findings.missing += there.saturating_sub(here);
                self.findings.extra += here.saturating_sub(there);
                self.findings.different += u64::from(here == there);
                confirmed.push(key);
            } else if differ(&now) {
                self.suspects.insert(key, now);
            }
        }
        Ok(confirmed)
    }
}

fn differ(sides: &[Option<Group>; 2]) -> bool {
    sides[0].map(|(count, hash, _)| (count, hash)) != sides[1].map(|(count, hash, _)| (count, hash))
}

/// `catch_up` must return once all that the provider has committed is visible here.
pub fn run(
    subscription: &Subscription,
    provider: &mut Provider,
    comparisons: &mut [Comparison],
    repair: bool,
    mut catch_up: impl FnMut(&mut Provider) -> Result<()>,
) -> Result<()> {
    let settings = LocalSettings::begin();
    for (name, value) in NEUTRAL.into_iter().chain(EXACT_TEXT) {
        settings.set(name, value);
        provider.run(&format!(
            "SET {} = {}",
            name.to_string_lossy(),
            quote::literal(&value.to_string_lossy())
        ))?;
    }
    provider.set_patience(None);
    comparisons
        .iter_mut()
        .try_for_each(|comparison| comparison.first_look(provider))?;
    // A repair keeps the worker out of its tables until the commit, so it cannot wait for the
    // stream a second time.
    for _ in 0..if repair { 1 } else { ROUNDS } {
        if comparisons
            .iter()
            .all(|comparison| comparison.suspects.is_empty())
        {
            break;
        }
        catch_up(provider)?;
        let suspect = || {
            comparisons
                .iter()
                .filter(|comparison| !comparison.suspects.is_empty())
        };
        for comparison in suspect().filter(|_| repair) {
            let only = if comparison.here.source.starts_with("ONLY ") {
                "ONLY "
            } else {
                ""
            };
            let _owner = Impersonation::restricted(comparison.local_owner);
            catalog::run_as_user(&format!(
                "LOCK TABLE {only}{} IN SHARE ROW EXCLUSIVE MODE",
                catalog::table_name(comparison.table.local())?
            ))?;
        }
        for comparison in comparisons.iter_mut() {
            // A repair reads the provider twice, and both reads must see the same. Ours are locked,
            // so order is moot.
            provider.run(if repair {
                "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ"
            } else {
                "BEGIN READ ONLY"
            })?;
            let confirmed = comparison.look_again(provider)?;
            if repair && !confirmed.is_empty() {
                comparison.repair(subscription, provider, &confirmed)?;
            }
            provider.run("COMMIT")?;
        }
    }
    Ok(())
}
