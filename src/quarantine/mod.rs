//! The quarantine: setting a source transaction aside, so that the others can flow.
//!
//! A refused transaction is stored whole, in the commit that moves the position past it. The hazard
//! is that a later one overtakes it on the same row: an update would find no row, and the replay
//! would then insert the old values for good. So the worker keeps the write sets of all that is
//! held, and a transaction that meets one of them is held too. A replay applies them in the
//! provider's order.

mod describe;
mod replay;
mod scan;

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_CONFIGURATION_LIMIT_EXCEEDED;
use pgrx::pg_sys::Oid;
pub use replay::replay;
use rustc_hash::{FxHashMap, FxHashSet};

use self::describe::Summary;
use self::scan::Scanner;
use crate::apply::write_set::WriteSets;
use crate::apply::{ApplyError, LocalXact};
use crate::catalog::held::{self, NewEntry, Reason};
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table};
use crate::error::{Error, Report, Result};
use crate::lsn::Lsn;
use crate::pg::backend::lock::Lock;
use crate::protocol::framing;
use crate::protocol::pgoutput::{Change, Message, RelationId, SourceXact};
use crate::receive::Spool;
use crate::relmap::{RelMap, RemoteRelation};
use crate::{crash_point, settings};

/// About what an entry's two rows and three index entries take beside its messages and texts.
const BYTES_OF_AN_ENTRY: usize = 256;

/// The worker's view of what is held. It may know of more than there is, never of less.
pub struct Quarantine {
    subscription: i64,
    follows_schema: bool,
    scanner: Scanner,
    /// These are read from the stored messages, so they always suit today's tables.
    write_sets: WriteSets,
    /// The local tables that the messages were paired with.
    tables: FxHashSet<Oid>,
    entries: u64,
    bytes: u64,
    /// A transaction that was found to need waiting only when it was applied.
    contested: Option<(Lsn, Oid)>,
}

impl Quarantine {
    pub fn load(subscription: &Subscription) -> Result<Self> {
        let mut quarantine = Quarantine {
            subscription: subscription.id,
            follows_schema: subscription.options.follow_schema,
            scanner: Scanner::default(),
            write_sets: WriteSets::default(),
            tables: FxHashSet::default(),
            entries: 0,
            bytes: 0,
            contested: None,
        };
        quarantine.rebuild()?;
        Ok(quarantine)
    }

    /// Takes in what replays, discards and refreshes have done.
    pub fn reload(&mut self) -> Result<()> {
        let tables = tables::load(self.subscription)?;
        if held::count_quarantined(self.subscription)? != self.entries
            || !tables
                .iter()
                .all(|table| self.tables.contains(&table.local()))
        {
            self.rebuild()?;
        }
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        let tables = tables::load(self.subscription)?;
        let locals = tables.iter().map(Table::local).collect();
        self.scanner = Scanner::default();
        let mut relmap = RelMap::new(tables, self.follows_schema);
        let mut write_sets = WriteSets::default();
        let entries = held::quarantined(self.subscription)?;
        for entry in &entries {
            MessageStore::Held.read(entry.id, |bytes, message| {
                if let Message::Change(change) = message {
                    let lsn = entry.source().lsn;
                    for set in self
                        .scanner
                        .scan(&mut relmap, lsn, bytes, change)?
                        .write_sets
                    {
                        write_sets.add(entry.id, &set);
                    }
                }
                Ok::<_, Error>(())
            })?;
            relmap.commit();
        }
        self.bytes = held::total_bytes(self.subscription)?;
        self.entries = entries.len() as u64;
        self.write_sets = write_sets;
        self.tables = locals;
        Ok(())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    /// Applies a transaction that `xact` has begun, or holds it behind an earlier one and returns
    /// that one's id. `meanwhile` is called before each change.
    pub fn apply_or_hold(
        &mut self,
        xact: &mut LocalXact,
        spool: &Spool,
        source: SourceXact,
        mut meanwhile: impl FnMut(),
    ) -> Result<Option<i64>, ApplyError> {
        if let Some(earlier) = self.blocker(xact.relmap(), spool, source.lsn)? {
            self.hold(xact.relmap(), spool, source, Reason::Behind(earlier))?;
            return Ok(Some(earlier));
        }
        spool.read(|message, change| {
            meanwhile();
            xact.apply(message, change)
        })?;
        if !self.is_empty() {
            xact.flush(|| Ok(()))?;
        }
        if let Some(table) = self.contested_table(xact)? {
            self.contested = Some((source.lsn, table));
            return Err(ApplyError::MustWait);
        }
        Ok(None)
    }

    /// The provider does not send the unique values that an update or a delete gives up. So a row
    /// that was in the way of `xact` may be one that a held transaction moves out of it. This
    /// returns a table where that may have happened.
    #[inline]
    pub fn contested_table(&self, xact: &mut LocalXact) -> Result<Option<Oid>> {
        if self.is_empty() {
            return Ok(None);
        }
        for table in xact.contested_tables().to_vec() {
            let family = crate::apply::keys::family(xact.relmap(), table)?;
            if self.write_sets.latest_in(family.to_u32()).is_some() {
                return Ok(Some(family));
            }
        }
        Ok(None)
    }

    /// Whether the transaction that committed at `lsn` is known to overtake nothing that is held.
    /// `messages` are those that have arrived after its `Begin`. It takes no lock: a replay only
    /// removes entries, and touches no row that such a transaction does.
    #[inline]
    pub fn lets_pass<'m>(
        &mut self,
        relmap: &mut RelMap,
        lsn: Lsn,
        messages: impl Iterator<Item = &'m [u8]>,
    ) -> Result<bool> {
        if self.is_empty() {
            return Ok(true);
        }
        for message in messages {
            let held = &self.write_sets;
            match Message::parse(message)? {
                Message::Commit(_) => return Ok(true),
                Message::Change(change)
                    if self.scanner.is_apart(relmap, lsn, message, change, held)? => {}
                Message::Remark(_) => {}
                _ => break,
            }
        }
        Ok(false)
    }

    /// The entry that a transaction must wait behind. If there may be one, this waits for a replay
    /// that is under way, and keeps the next from starting until the local transaction ends.
    fn blocker(&mut self, relmap: &mut RelMap, spool: &Spool, lsn: Lsn) -> Result<Option<i64>> {
        while !self.is_empty() {
            let contested = self.contested.filter(|(at, _)| *at == lsn);
            let mut latest = contested.and_then(|(_, it)| self.write_sets.latest_in(it.into()));
            scan::read_finished(spool, relmap, lsn, |relmap, message, change| {
                for set in self.scanner.scan(relmap, lsn, message, change)?.write_sets {
                    latest = latest.max(self.write_sets.latest_before(&set));
                }
                Ok::<_, Error>(())
            })?;
            // The spool is read again next, and its Relation messages with it.
            relmap.roll_back();
            let Some(latest) = latest else { break };
            Lock::Quarantine(self.subscription).take();
            if held::is_quarantined(self.subscription, latest)? {
                return Ok(Some(latest));
            }
            self.rebuild()?;
        }
        Ok(None)
    }

    /// Stores a transaction whole, in the open local transaction.
    pub fn hold(
        &mut self,
        relmap: &mut RelMap,
        spool: &Spool,
        source: SourceXact,
        reason: Reason,
    ) -> Result<()> {
        // Until the provider commits a prepared transaction, its locks there keep others away.
        let is_prepared = matches!(reason, Reason::Prepared(_));
        let id = held::new_id()?;
        self.entries += u64::from(!is_prepared);
        let mut described = FxHashMap::<RelationId, Rc<RemoteRelation>>::default();
        let mut part = Vec::new();
        let mut summary = Summary::default();
        let mut bytes = BYTES_OF_AN_ENTRY + reason.message().map_or(0, str::len);
        let mut source_index = 0;
        scan::read_finished(spool, relmap, source.lsn, |relmap, message, change| {
            source_index += u64::from(!matches!(change, Change::Relation(_)));
            let touched = self.scanner.scan(relmap, source.lsn, message, change)?;
            if touched.write_sets.is_empty() {
                return Ok(());
            }
            for set in touched.write_sets.iter().filter(|_| !is_prepared) {
                self.write_sets.add(id, set);
            }
            for relation in &touched.relations {
                let last = described.insert(relation.id, relation.clone());
                if last.is_none_or(|last| !Rc::ptr_eq(&last, relation)) {
                    framing::append(&mut part, &relation.message);
                }
            }
            framing::append_change(&mut part, source_index, message);
            summary.add(change, &touched.relations);
            if part.len() >= MessageStore::PART_BYTES {
                bytes += part.len();
                self.require_room(bytes, &reason)?;
                MessageStore::Held.append(id, &std::mem::take(&mut part))?;
            }
            Ok::<_, Error>(())
        })?;
        let changes = summary.to_json();
        bytes += part.len() + changes.len();
        self.require_room(bytes, &reason)?;
        MessageStore::Held.append(id, &part)?;
        held::insert(&NewEntry {
            id,
            subscription: self.subscription,
            source,
            reason,
            bytes: bytes as u64,
            change_count: summary.count(),
            changes,
        })?;
        self.bytes += bytes as u64;
        crash_point::reached("in_quarantine");
        Ok(())
    }

    fn require_room(&mut self, bytes: usize, reason: &Reason) -> Result<()> {
        let limit = settings::max_quarantine_bytes();
        let fits = |held: u64| held + bytes as u64 <= limit;
        if matches!(reason, Reason::Prepared(_)) || fits(self.bytes) {
            return Ok(());
        }
        // Our own sum does not go down when an entry is removed.
        self.bytes = held::total_bytes(self.subscription)?;
        if fits(self.bytes) {
            return Ok(());
        }
        let message = format!("the quarantine is full: it may hold {} kB", limit >> 10);
        let mut report = Report::new(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED, message).hint(
            "Mend the cause and call inflow.replay_quarantined, or raise \
             inflow.max_quarantine_size.",
        );
        report.detail = reason.message().map(str::to_owned);
        Err(report.into())
    }
}
