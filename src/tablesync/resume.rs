//! Bringing the finished ranges of a copy up to a new snapshot.
//!
//! A row lies in another page only if it has changed, and the backlog names each row that has. So
//! those are deleted here, and read again if they now lie in a finished range. All are deleted
//! before the first is read, or a unique value could be here twice.

use rustc_hash::FxHashSet;

use super::load::Load;
use super::ranges::cannot_resume;
use super::{TableSync, heal, no_longer_wanted};
use crate::catalog::held;
use crate::catalog::message_store::MessageStore;
use crate::catalog::ranges::{self, Range};
use crate::catalog::tables::Table;
use crate::cell::Cell;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::text;
use crate::pg::transaction::transaction;
use crate::protocol::pgoutput::{Change, Message, RowChange, Tuple};
use crate::provider::copy::{Pages, Selection};
use crate::provider::publications::PublishedTable;
use crate::quote::literal;
use crate::relmap::{self, AttrMap};

/// The provider plans each key as a condition of its own.
const KEYS_AT_ONCE: usize = 1000;

/// The text of each column of the provider's key.
type Key = Vec<String>;

impl TableSync<'_> {
    pub(super) fn resume(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        known: &[Range],
    ) -> Result<()> {
        let (since, position) = (known[0].position, self.snapshot.lsn);
        let finished = known.iter().filter(|it| it.rows.is_some());
        let finished: Vec<Pages> = finished.map(|it| it.pages).collect();
        if !finished.is_empty() {
            if !remote.publishes_all_changes {
                return Err(cannot_resume(table, "not all its changes are published"));
            }
            if remote
                .raw()
                .key
                .iter()
                .any(|it| remote.stored_as(it).is_none())
            {
                return Err(cannot_resume(table, "its key is computed"));
            }
            heal::await_stream(self.subscription, position)?;
        }
        transaction(|| {
            if !finished.is_empty() {
                if held::count_quarantined_before(self.subscription.id, position)? > 0 {
                    return Err(cannot_resume(
                        table,
                        "the quarantine may have changes for it",
                    ));
                }
                self.as_copy(table, |sync, resolver| {
                    sync.delete_changed(table, remote, since)?;
                    changed_keys(table, remote, since, |keys| {
                        // The columns of a source come first, and are ours alone.
                        let own = remote.key.len() - remote.raw().key.len();
                        let literals =
                            |key: &Key| key[own..].iter().map(|it| literal(it)).collect();
                        let keys = keys.iter().map(literals).collect();
                        let selection = Selection::Keys(keys, finished.clone());
                        let add = |_: &mut _, _: &AttrMap| Ok(Load::AddMissing);
                        sync.load(table, remote, &selection, resolver, add)
                            .map(drop)
                    })
                })?;
            }
            match ranges::move_to(table, position)? {
                true => Ok(()),
                false => Err(no_longer_wanted(table)),
            }
        })?;
        self.subscription.log(format_args!(
            "resumes the copy of table \"{}\", with {} of {} ranges done",
            table.label(),
            finished.len(),
            known.len()
        ));
        Ok(())
    }

    fn delete_changed(&self, table: &Table, remote: &PublishedTable, since: Lsn) -> Result<()> {
        let mut writer = relmap::open_table(&self.subscription.options, table)?;
        let map = AttrMap::for_published(remote, writer.descriptor())?;
        let position = |name: &String| {
            let index = remote.columns.iter().position(|it| it.name == *name);
            index.and_then(|index| map.position(index))
        };
        let positions: Option<Vec<usize>> = remote.key.iter().map(position).collect();
        let Some(positions) = positions.filter(|it| !it.is_empty()) else {
            return Err(cannot_resume(table, "it has no key"));
        };
        map.set_key_of(&mut writer)?;
        let mut row = writer.new_replicated_row();
        changed_keys(table, remote, since, |keys| {
            for key in keys {
                for (&position, value) in positions.iter().zip(key) {
                    row.set_str(position, value)?;
                }
                writer.delete(&row)?;
            }
            Ok(())
        })?;
        writer.finish()
    }
}

/// Hands over the old and new keys of the changes in the table's backlog, a batch at a time.
fn changed_keys(
    table: &Table,
    remote: &PublishedTable,
    since: Lsn,
    mut each: impl FnMut(&FxHashSet<Key>) -> Result<()>,
) -> Result<()> {
    let unknown = || cannot_resume(table, "a change does not show its row's key as text");
    let (mut keys, mut places, mut is_wanted) = (FxHashSet::default(), None, false);
    MessageStore::Backlog.read(table.id, |_, message| -> Result<()> {
        let (old, new) = match message {
            Message::Begin(_, source) => {
                is_wanted = source.lsn >= since;
                return Ok(());
            }
            Message::Change(Change::Relation(relation)) => {
                let place = |name: &String| {
                    let mut columns = relation.columns();
                    columns.position(|it| it.in_key && text::from_server(it.name) == *name)
                };
                places = remote.key.iter().map(place).collect::<Option<Vec<usize>>>();
                return Ok(());
            }
            Message::Change(Change::Row(_, change)) if is_wanted => match change {
                RowChange::Insert { new } => (None, Some(new)),
                RowChange::Update { old, new } => (old, Some(new)),
                RowChange::Delete { old } => (Some(old), None),
            },
            _ => return Ok(()),
        };
        let places = places.as_ref().ok_or_else(unknown)?;
        for tuple in old.into_iter().chain(new) {
            keys.insert(key_of(tuple, old, places).ok_or_else(unknown)?);
        }
        if keys.len() >= KEYS_AT_ONCE {
            each(&std::mem::take(&mut keys))?;
        }
        Ok(())
    })?;
    if keys.is_empty() { Ok(()) } else { each(&keys) }
}

/// A large value that an update left alone is only in its old key.
fn key_of(tuple: Tuple, old: Option<Tuple>, places: &[usize]) -> Option<Key> {
    let value = |&place: &usize| {
        let mut cells = [Some(tuple), old].into_iter().flatten();
        let sent = cells.find_map(|it| it.cells().nth(place).filter(|it| *it != Cell::Unsent));
        match sent? {
            Cell::Text(value) => Some(text::from_server(value).into_owned()),
            _ => None,
        }
    };
    places.iter().map(value).collect()
}
