//! Cutting the transactions that wait into shares that can be applied at once.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::apply::write_set::TableKeys;
use crate::apply::{TableCode, UserCode, keys};
use crate::catalog;
use crate::catalog::options::Options;
use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::modify;
use crate::pg::watch::Watch;
use crate::protocol::framing::{self, LENGTH_BYTES};
use crate::protocol::pgoutput::{Change, Message, RelationId, RowChange, SourceXact};
use crate::relmap::{RelMap, RelMapEntry, RemoteRelation};

/// Each process locks the tables of its share, and all take from one lock table.
const MOST_TABLES: usize = 64;

/// Whole transactions that follow each other, for one process and one commit.
pub(super) struct Share {
    pub(super) bytes: Range<usize>,
    pub(super) first: SourceXact,
    pub(super) relations: Vec<RelationId>,
}

pub(super) struct Terms<'a> {
    pub(super) options: &'a Options,
    pub(super) processes: usize,
    pub(super) share_bytes: usize,
    /// Otherwise a share is one transaction.
    pub(super) may_group: bool,
    /// Whether the transaction that committed here needs no special care.
    pub(super) admits: &'a dyn Fn(Lsn) -> bool,
}

#[derive(Deserialize)]
struct Facts {
    has_key: bool,
    /// The order of writes to different rows would show: in a local column that a sequence or a clock
    /// fills, or in an inbox's `order_by`.
    shows_order: bool,
}

const FAMILY: &str = "SELECT $1::int8 UNION SELECT relid::oid::int8 FROM pg_partition_tree($1)
    UNION SELECT relid::oid::int8 FROM pg_partition_ancestors($1)";

/// `$2` are the columns that the provider fills, and `$3` is the table's family. A domain may get a
/// default at any time, with no word to its tables, and a cast from text may read the clock.
const FACTS: &str = "
    SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = $1 AND (indisprimary OR indisreplident) AND indimmediate) AS has_key,
        EXISTS (SELECT FROM inflow.inbox_source WHERE relation::oid::int8 = ANY ($3) AND order_by IS NOT NULL)
        OR EXISTS (
            SELECT FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
            JOIN pg_type AS t ON t.oid = atttypid, CAST(adbin AS text) AS tree
            WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attname <> ALL ($2)
                AND (attidentity <> '' OR (typtype = 'd' AND tree IS NULL) OR tree ~ 'SQLVALUEFUNCTION|COERCEVIAIO' OR EXISTS (
                    SELECT FROM regexp_matches(tree, ':funcid ([0-9]+)', 'g') AS called JOIN pg_proc AS f ON f.oid = called[1]::oid
                    WHERE provolatile <> 'i' AND proname NOT IN ('random', 'gen_random_uuid', 'uuidv4')))
        ) AS shows_order";

/// What we know of one relation's table, until either side changes it.
struct Known {
    remote: Rc<RemoteRelation>,
    table: Rc<Table>,
    watch: Watch,
    /// `None` if none of its changes can be shared out.
    rules: Option<(TableKeys, TableCode, bool)>,
}

impl Known {
    fn read(
        relmap: &RelMap,
        entry: &RelMapEntry,
        table: &Rc<Table>,
        options: &Options,
    ) -> Result<Self> {
        let (local, watch) = (table.local(), Watch::new());
        watch.add(local);
        let family: Vec<i64> = catalog::query(FAMILY, &[&local])?;
        family
            .iter()
            .for_each(|&member| watch.add((member as u32).into()));
        let is_plain = table.state_for_stream() == TableState::Ready
            && !options.is_two_way(options.policy_of(table));
        let mut rules = None;
        if is_plain && let Some(traits) = modify::replica_traits(local) {
            let sent: Vec<String> = entry
                .local_names()
                .into_iter()
                .flatten()
                .map(str::to_owned)
                .collect();
            let facts = catalog::first::<Facts>(FACTS, &[&local, &sent, &family])?;
            if let Some(facts) = facts.filter(|it| !it.shows_order) {
                let code = TableCode::of(&traits, catalog::log_change()?);
                let keys = keys::read(local, keys::family(relmap, local)?, entry)?;
                let code = code.of_changes(false, options.has_policy() || traits.partitioned);
                rules = Some((keys.taking_binary(), code, facts.has_key));
            }
        }
        Ok(Known {
            remote: entry.remote().clone(),
            table: table.clone(),
            watch,
            rules,
        })
    }

    /// What a change touches. `None` if that cannot be told, or if it may touch anything.
    fn hashes(&self, change: RowChange) -> Option<Vec<u64>> {
        let (keys, code, has_key) = self.rules.as_ref()?;
        let is_known = match code.of_change(&change) {
            UserCode::Any => false,
            UserCode::OnlyInbox => *has_key,
            UserCode::None => *has_key || matches!(change, RowChange::Insert { .. }),
        };
        keys.hashes(change).filter(|_| is_known)
    }
}

#[derive(Default)]
pub(super) struct Planner {
    known: FxHashMap<RelationId, Known>,
    /// For each row and unique value of this round, the share that touches it.
    owners: FxHashMap<u64, usize>,
}

impl Planner {
    /// Needs a transaction. The shares start at the beginning of `whole`, and end before the first
    /// transaction that depends on an earlier share, or that only the serial path can take.
    pub(super) fn cut(
        &mut self,
        whole: &[u8],
        relmap: &RelMap,
        terms: &Terms,
    ) -> Result<Vec<Share>> {
        self.owners.clear();
        let mut shares: Vec<Share> = Vec::new();
        let (mut source, mut relations) = (SourceXact::default(), Vec::new());
        let (mut place, mut start, mut end) = (0, 0, 0);
        for message in framing::messages(whole) {
            let message = message?;
            end += LENGTH_BYTES + message.len();
            match Message::parse(message)? {
                Message::Begin(_, next) if (terms.admits)(next.lsn) => source = next,
                Message::Change(Change::Row(id, change)) if framing::pending(message).is_none() => {
                    let known = self.look_up(relmap, id, source.lsn, terms.options)?;
                    let Some(hashes) = known.and_then(|it| it.hashes(change)) else {
                        break;
                    };
                    if !relations.contains(&id) {
                        relations.push(id);
                    }
                    let is_anothers = |hash| *self.owners.entry(hash).or_insert(place) != place;
                    if relations.len() > MOST_TABLES || hashes.into_iter().any(is_anothers) {
                        break;
                    }
                }
                Message::Commit(_) => {
                    if shares.len() == place {
                        shares.push(Share {
                            bytes: start..start,
                            first: source,
                            relations: Vec::new(),
                        });
                    }
                    shares[place].bytes.end = end;
                    shares[place].relations.clone_from(&relations);
                    if !terms.may_group || end - start >= terms.share_bytes {
                        (place, start) = (place + 1, end);
                        relations.clear();
                    }
                    if place == terms.processes {
                        break;
                    }
                }
                Message::Remark(_) => {}
                _ => break,
            }
        }
        Ok(shares)
    }

    /// `None` unless the serial path has paired the relation, and would simply apply its changes.
    fn look_up(
        &mut self,
        relmap: &RelMap,
        id: RelationId,
        lsn: Lsn,
        options: &Options,
    ) -> Result<Option<&Known>> {
        let entry = relmap.known_entry(id);
        let Some((entry, table)) = entry.and_then(|it| Some((it, it.table()?))) else {
            return Ok(None);
        };
        let holds = |it: &Known| {
            it.watch.is_quiet()
                && Rc::ptr_eq(&it.remote, entry.remote())
                && Rc::ptr_eq(&it.table, table)
        };
        if !self.known.get(&id).is_some_and(holds) {
            self.known
                .insert(id, Known::read(relmap, entry, table, options)?);
        }
        Ok(self.known.get(&id).filter(|_| lsn >= table.copied_at_lsn))
    }
}
