//! Setting source transactions aside, and applying them later.
//!
//! What a transaction touches is known by hashes: one for each row, one for having touched a table,
//! and one for having truncated it. A later transaction that meets one of them waits too. A
//! collision only makes it wait needlessly.

use std::rc::Rc;

use pgrx::PgLogLevel;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value, json};

use crate::apply::applier::Applier;
use crate::apply::as_replica;
use crate::apply::timestamp;
use crate::catalog::held::{self, Reason};
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::{self, conflicts, tables};
use crate::cell::Cell;
use crate::error::{Error, Report, Result, failure};
use crate::error_class;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::{process, server};
use crate::pg::{report, text, transaction};
use crate::protocol::pgoutput::{Change, Message, RelationId, RowChange, SourceXact, Tuple};
use crate::protocol::{Malformed, framing};
use crate::receive::spool::Spool;
use crate::relmap::remote::{RemoteRelation, RemoteRelations, Subscribed};
use crate::{crash_point, settings};

/// `inflow.quarantine` shows this much of a transaction. All of it is stored.
const SHOWN_CHANGES: u64 = 1000;
const SHOWN_BYTES: usize = 1000;
const PART_BYTES: usize = 1 << 20;
const KEYS_AT_ONCE: usize = 10_000;

/// What a change means for other transactions.
#[derive(Clone, Copy)]
struct WriteSetKey {
    hash: i64,
    /// Later transactions that need this hash must wait for this one.
    holds: bool,
    /// This one must wait for earlier ones that hold it.
    needs: bool,
}

/// Reads the changes of subscribed tables, each with its claims. It leaves `layouts` as the
/// transaction does.
struct WriteSet<'a> {
    subscription: i64,
    tables: &'a Subscribed,
    layouts: &'a mut RemoteRelations,
}

impl WriteSet<'_> {
    fn scan(
        &mut self,
        spool: &mut Spool,
        mut each: impl FnMut(&[u8], Change, &[Rc<RemoteRelation>], &[WriteSetKey]) -> Result<()>,
    ) -> Result<()> {
        let (mut touched, mut claims) = (Vec::new(), Vec::new());
        spool.read(|message, change| {
            touched.clear();
            claims.clear();
            match change {
                Change::Relation(relation) => drop(self.layouts.define(message, relation)),
                Change::Row(id, row) => self.add(id, Some(row), &mut touched, &mut claims)?,
                Change::Truncate { mut relations, .. } => {
                    relations.try_for_each(|id| self.add(id, None, &mut touched, &mut claims))?
                }
            }
            if touched.is_empty() {
                Ok(())
            } else {
                each(message, change, &touched, &claims)
            }
        })
    }

    fn add(
        &self,
        id: RelationId,
        row: Option<RowChange>,
        touched: &mut Vec<Rc<RemoteRelation>>,
        claims: &mut Vec<WriteSetKey>,
    ) -> Result<()> {
        let layout = self.layouts.get(id)?;
        let Some(table) = self.tables.of(layout) else {
            return Ok(());
        };
        touched.push(layout.clone());
        // The provider's OID survives a resync here, a dump and a rename.
        let seed = server::stable_hash(&table.remote_oid.to_be_bytes(), self.subscription as u64);
        let [any_row, truncation] = [1, 2].map(|kind| seed.wrapping_add(kind) as i64);
        claims.push(WriteSetKey {
            hash: any_row,
            holds: true,
            needs: row.is_none(),
        });
        claims.push(WriteSetKey {
            hash: truncation,
            holds: row.is_none(),
            needs: true,
        });
        if let Some(row) = row.filter(|_| layout.columns.iter().any(|column| column.in_key)) {
            let hash = |tuple: Tuple| {
                // A value that an update did not send is in its old tuple. NULLs count for nothing,
                // so that a new column does not change the hash of a row whose identity is all of
                // it.
                let cells = tuple
                    .cells()
                    .zip(row.key().cells())
                    .map(|(own, old)| if own == Cell::Unsent { old } else { own });
                let key = cells
                    .zip(&layout.columns)
                    .filter(|(_, column)| column.in_key);
                key.fold(seed, |hash, (cell, _)| match cell {
                    Cell::Text(bytes) | Cell::Binary(bytes) => server::stable_hash(bytes, hash),
                    Cell::Null | Cell::Unsent => hash,
                })
            };
            let tuples = [row.key()].into_iter().chain(row.outcome());
            claims.extend(tuples.map(|tuple| WriteSetKey {
                hash: hash(tuple) as i64,
                holds: true,
                needs: true,
            }));
        }
        Ok(())
    }
}

/// The worker's view of what is held. It may know of more than there is, never of less.
pub struct Quarantine {
    subscription: i64,
    hashes: FxHashSet<i64>,
}

impl Quarantine {
    pub fn load(subscription: i64) -> Result<Self> {
        Ok(Quarantine {
            subscription,
            hashes: held::keys(subscription)?.collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.hashes.is_empty()
    }

    fn scanner<'a>(&self, applier: &'a mut Applier) -> WriteSet<'a> {
        WriteSet {
            subscription: self.subscription,
            tables: &applier.tables,
            layouts: &mut applier.layouts,
        }
    }

    /// The entry that this transaction must wait behind. If there may be one, this waits for a
    /// replay that is under way, and keeps the next from starting until the local transaction ends.
    pub fn blocker(&self, applier: &mut Applier, spool: &mut Spool) -> Result<Option<i64>> {
        let mut met = FxHashSet::default();
        if !self.is_empty() {
            self.scanner(applier).scan(spool, |_, _, _, claims| {
                met.extend(
                    claims
                        .iter()
                        .filter(|claim| claim.needs && self.hashes.contains(&claim.hash))
                        .map(|claim| claim.hash),
                );
                Ok(())
            })?;
            applier.layouts.roll_back();
        }
        if met.is_empty() {
            return Ok(None);
        }
        Lock::Quarantine(self.subscription).take();
        held::latest_with(met.into_iter().collect())
    }

    /// Stores a transaction whole, in the open local transaction.
    pub fn hold(
        &mut self,
        applier: &mut Applier,
        spool: &mut Spool,
        source: SourceXact,
        reason: Reason,
    ) -> Result<()> {
        let (limit, is_prepared) = (
            settings::max_quarantine_bytes(),
            matches!(reason, Reason::Prepared(_)),
        );
        if !is_prepared && held::total_bytes(self.subscription)? + spool.bytes() > limit {
            let hint = "Mend the cause and call inflow.replay_quarantined, or raise inflow.max_quarantine_size.";
            let message = format!("the quarantine is full: it may hold {} kB", limit >> 10);
            let report = Report::new(
                pgrx::PgSqlErrorCode::ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
                message,
            )
            .hint(hint);
            return Err(if let Reason::Failed(trouble) = reason {
                report.detail(&trouble.report.message)
            } else {
                report
            }
            .into());
        }
        let id = held::insert(self.subscription, source, spool.bytes(), &reason)?;
        let (mut part, mut described) = (
            Vec::new(),
            FxHashMap::<RelationId, Rc<RemoteRelation>>::default(),
        );
        let (mut keys, mut shown, mut count) = (Vec::new(), Vec::new(), 0);
        let mut scanner = self.scanner(applier);
        scanner.scan(spool, |message, change, layouts, claims| {
            for layout in layouts {
                if described
                    .insert(layout.id, layout.clone())
                    .is_none_or(|last| !Rc::ptr_eq(&last, layout))
                {
                    framing::append(&mut part, &layout.message);
                }
            }
            framing::append(&mut part, message);
            if part.len() >= PART_BYTES {
                MessageStore::Held.append(id, &std::mem::take(&mut part))?;
            }
            for claim in claims.iter().filter(|claim| claim.holds && !is_prepared) {
                self.hashes.insert(claim.hash);
                keys.push(claim.hash);
            }
            if keys.len() >= KEYS_AT_ONCE {
                held::add_keys(id, std::mem::take(&mut keys))?;
            }
            count += 1;
            shown.extend((count <= SHOWN_CHANGES).then(|| describe(change, layouts)));
            Ok(())
        })?;
        MessageStore::Held.append(id, &part)?;
        held::add_keys(id, keys)?;
        held::set_summary(id, count, &catalog::to_json(&shown))?;
        crash_point::reached("in_quarantine");
        Ok(())
    }
}

fn describe(change: Change, layouts: &[Rc<RemoteRelation>]) -> Value {
    let name = |layout: &Rc<RemoteRelation>| format!("{}.{}", layout.schema, layout.name);
    let Change::Row(_, row) = change else {
        return json!({"operation": "TRUNCATE", "tables": layouts.iter().map(name).collect::<Vec<_>>()});
    };
    let values = |tuple: Tuple, key_only: bool| -> Map<String, Value> {
        let cells = layouts[0]
            .columns
            .iter()
            .zip(tuple.cells())
            .filter(|(column, _)| column.in_key || !key_only);
        let value = |cell| match cell {
            Cell::Unsent => None,
            Cell::Null => Some(Value::Null),
            Cell::Binary(bytes) => Some(format!("({} bytes in binary)", bytes.len()).into()),
            Cell::Text(bytes) => {
                let shown = text::convert_lossily(&bytes[..bytes.len().min(SHOWN_BYTES)], false);
                let shown = String::from_utf8_lossy(&shown)
                    .replace(['\0', char::REPLACEMENT_CHARACTER], "?");
                Some(
                    if bytes.len() > SHOWN_BYTES {
                        shown + "..."
                    } else {
                        shown
                    }
                    .into(),
                )
            }
        };
        cells
            .filter_map(|(column, cell)| Some((column.name.clone(), value(cell)?)))
            .collect()
    };
    let (operation, key) = match row {
        RowChange::Insert { .. } => ("INSERT", None),
        RowChange::Update { .. } => ("UPDATE", Some(values(row.key(), true))),
        RowChange::Delete { .. } => ("DELETE", Some(values(row.key(), true))),
    };
    json!({"operation": operation, "table": name(&layouts[0]), "key": key, "new": row.outcome().map(|new| values(new, false))})
}

/// Hands over each stored message, with its bytes.
pub fn read_stored(
    tapes: MessageStore,
    id: i64,
    mut each: impl FnMut(&[u8], Message) -> Result<()>,
) -> Result<()> {
    tapes.read(id, |part| {
        framing::messages(part).try_for_each(|message| {
            process::check_interrupts();
            each(message?, Message::parse(message?)?)
        })
    })
}

/// Applies what is held, in order and in the caller's transaction, up to what still fails. Returns
/// how many.
pub fn replay(subscription: &Subscription) -> Result<u64> {
    let (id, name, origin) = (
        subscription.id,
        &subscription.name,
        subscription.home_origin()?,
    );
    Lock::Quarantine(id).take();
    let entries = held::quarantined(id)?;
    if !entries.is_empty() && !tables::all_ready(id)? {
        let hint = "Try again when inflow.tables shows every table ready.";
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            hint,
            "subscription \"{name}\" is copying a table"
        ));
    }
    let mut applier = Applier::new(subscription, origin.id(), tables::load(id)?)?;
    applier.set_pace(true, true);
    let mut replayed = 0;
    for entry in entries {
        let source = entry.source();
        applier.begin(source);
        let mut apply = || {
            conflicts::mark_transaction_as_own(id)?;
            read_stored(
                MessageStore::Held,
                entry.id,
                |bytes, message| match message {
                    Message::Change(change) => applier.apply(bytes, change),
                    _ => {
                        Err(Malformed::Invalid("a held transaction holds more than changes").into())
                    }
                },
            )?;
            applier.finish()
        };
        let outcome = transaction::subtransaction(|| {
            origin.attribute(source.lsn, timestamp(source.time)?, || {
                as_replica(subscription, &mut apply)
            })?;
            crash_point::reached("in_replay");
            held::delete(entry.id)
        });
        if let Err(error) = outcome {
            let trouble = applier.rolled_back(error);
            if error_class::kind(trouble.report.sqlstate) == error_class::Kind::Passing {
                return Err(trouble.report.into());
            }
            held::set_error(entry.id, &trouble)?;
            let message = format!(
                "quarantined transaction {} still fails: {}",
                entry.id, trouble.report.message
            );
            let hint =
                "Mend the cause and replay again, or give it up with inflow.discard_quarantined.";
            report::ereport(
                PgLogLevel::WARNING,
                Error::from(
                    Report {
                        message,
                        ..trouble.report
                    }
                    .hint(hint),
                ),
            );
            break;
        }
        applier.committed(None);
        replayed += 1;
    }
    Ok(replayed)
}
