//! One of the provider's tables, mapped to a local one.

use std::rc::Rc;

use pgrx::pg_sys::{self, Oid};

use crate::apply::coalesce::UpdateCoalescer;
use crate::apply::conflict::Resolver;
use crate::catalog::subscription::Options;
use crate::catalog::tables::Table;
use crate::cell::Cell;
use crate::error::{Error, Result, failure};
use crate::pg::compat;
use crate::pg::modify::{Column, Descriptor, Outcome};
use crate::protocol::pgoutput::{RowChange, Tuple};
use crate::relmap::remote::RemoteRelation;
use crate::writer::{RelationWriter, ReplicatedRow, WriterOptions};
use crate::{quote, settings};

/// Built-in types whose binary form means the same on every server, and their arrays.
#[rustfmt::skip]
const SAME_IN_BINARY: &[Oid] = {
    use pg_sys::*;
    &[
        BOOLOID, INT2OID, INT4OID, INT8OID, FLOAT4OID, FLOAT8OID, NUMERICOID, OIDOID, BYTEAOID, UUIDOID, PG_LSNOID,
        TEXTOID, VARCHAROID, BPCHAROID, NAMEOID, JSONOID, JSONBOID, BITOID, VARBITOID, INETOID, CIDROID, MACADDROID,
        DATEOID, TIMEOID, TIMETZOID, TIMESTAMPOID, TIMESTAMPTZOID, POINTOID,
        INT4RANGEOID, INT8RANGEOID, NUMRANGEOID, DATERANGEOID, TSRANGEOID, TSTZRANGEOID,
        BOOLARRAYOID, INT2ARRAYOID, INT4ARRAYOID, INT8ARRAYOID, FLOAT4ARRAYOID, FLOAT8ARRAYOID, NUMERICARRAYOID,
        TEXTARRAYOID, VARCHARARRAYOID, UUIDARRAYOID, JSONBARRAYOID, DATEARRAYOID, TIMESTAMPTZARRAYOID,
    ]
};

/// Whether the provider's binary form gives this column the value that its text form would.
pub fn binary_is_safe(remote_type: u32, local: &Column) -> bool {
    let local = local.base_type_oid();
    // Before 17, a newer provider's infinite interval would pass for a very long one.
    remote_type == local.to_u32()
        && (SAME_IN_BINARY.contains(&local)
            || (local == pg_sys::INTERVALOID && compat::MAJOR >= 17))
}

pub fn writer_options(options: &Options) -> WriterOptions {
    WriterOptions::default()
        .as_table_owner(!options.run_as_owner)
        .shortcuts(settings::fast_paths())
}

/// Opens a subscribed table, if it is one whose rows can be kept in step with the origin.
pub fn open_table(options: &Options, table: &Table) -> Result<RelationWriter> {
    let writer = writer_options(options).open(table.local()).map_err(|error| match error {
        Error::UndefinedTable { .. } => {
            let hint = "Create it again, or take it out of the publication. Then call inflow.refresh_subscription.";
            failure!(ERRCODE_UNDEFINED_TABLE, hint, "the local table for \"{}\" has been dropped", table.label())
        }
        other => other,
    })?;
    if writer.traits().unlogged {
        let (hint, name) = (
            "A crash would empty it. Use ALTER TABLE ... SET LOGGED.",
            table.label(),
        );
        return Err(failure!(
            ERRCODE_WRONG_OBJECT_TYPE,
            hint,
            "table \"{name}\" is unlogged, or has an unlogged partition"
        ));
    }
    Ok(writer)
}

/// The local position of each of the provider's columns. Those without a name are left out.
pub fn positions<'a>(
    local: &Descriptor,
    names: impl Iterator<Item = Option<&'a str>>,
) -> Result<Vec<Option<usize>>> {
    let names: Vec<Option<&str>> = names.collect();
    let table = format!("{}.{}", local.schema(), local.name());
    let those = |wanted: &dyn Fn(Option<usize>) -> bool| {
        quote::list(
            names
                .iter()
                .flatten()
                .filter(|name| wanted(local.position(name))),
            |name| format!("\"{name}\""),
        )
    };
    let missing = those(&|position| position.is_none());
    if !missing.is_empty() {
        let hint = "Add it with ALTER TABLE, or set follow_schema => true.";
        return Err(failure!(
            ERRCODE_UNDEFINED_COLUMN,
            hint,
            "table \"{table}\" lacks the provider's column {missing}"
        ));
    }
    let generated = those(&|position| {
        position.is_some_and(|position| local.columns()[position].is_generated())
    });
    if !generated.is_empty() {
        let hint = "Use ALTER TABLE ... ALTER COLUMN ... DROP EXPRESSION, or leave the column out of the publication.";
        return Err(failure!(
            ERRCODE_GENERATED_ALWAYS,
            hint,
            "column {generated} of table \"{table}\" is published, but generated here"
        ));
    }
    Ok(names.iter().map(|name| local.position((*name)?)).collect())
}

/// How far a table's code limits our shortcuts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UserCode {
    Plain,
    /// Only the inbox's trigger fires, which reads no table.
    Logged,
    /// Its code may read anything, so all must be written before it runs.
    RunsCode,
}

/// What lasts from one transaction to the next.
pub struct AttrMap {
    positions: Vec<Option<usize>>,
    /// The places, among the provider's columns, of its key.
    key_places: Vec<usize>,
    key_positions: Vec<usize>,
    pub binary_is_safe: bool,
    row: ReplicatedRow,
    key: ReplicatedRow,
}

impl AttrMap {
    pub fn new<'a>(
        layout: &RemoteRelation,
        local: &Descriptor,
        names: impl Iterator<Item = Option<&'a str>>,
    ) -> Result<Self> {
        let positions = positions(local, names)?;
        let mapped = || {
            layout
                .columns
                .iter()
                .zip(&positions)
                .enumerate()
                .filter_map(|(place, (c, p))| Some((place, c, (*p)?)))
        };
        let (key_places, key_positions) = mapped()
            .filter(|(_, column, _)| column.in_key)
            .map(|(place, _, at)| (place, at))
            .unzip();
        Ok(AttrMap {
            binary_is_safe: mapped().all(|(_, column, position)| {
                binary_is_safe(column.type_oid, &local.columns()[position])
            }),
            row: ReplicatedRow::new(local),
            key: ReplicatedRow::new(local),
            key_places,
            key_positions,
            positions,
        })
    }

    pub fn descriptor(&self) -> &Descriptor {
        self.row.descriptor()
    }

    /// Returns whether every value was sent.
    #[inline]
    fn fill_row(&mut self, tuple: Tuple) -> bool {
        self.row.clear();
        let mut whole = true;
        for (cell, position) in tuple.cells().zip(&self.positions) {
            if let Some(position) = *position {
                whole &= cell != Cell::Unsent;
                self.row.cells.set(position, cell);
            }
        }
        whole
    }

    fn fill_key(&mut self, tuple: Tuple) {
        self.key.clear();
        let mut wanted = self.key_places.iter().zip(&self.key_positions).peekable();
        for (place, cell) in tuple.cells().enumerate() {
            if let Some((_, &position)) = wanted.next_if(|(key_place, _)| **key_place == place) {
                self.key.cells.set(position, cell);
            }
        }
    }

    /// An update leaves out a large value that it did not change. The old tuple may have it, for a
    /// row that is missing.
    fn complete_row_from_key(&mut self) -> bool {
        for &position in &self.key_positions {
            if self.row.cells.get(position) == Cell::Unsent {
                self.row.cells.set(position, self.key.cells.get(position));
            }
        }
        self.positions
            .iter()
            .flatten()
            .all(|&position| self.row.cells.get(position) != Cell::Unsent)
    }

    /// The key of the row that was last being changed.
    pub fn last_key(&self) -> ReplicatedRow {
        let (mut key, source) = (
            ReplicatedRow::new(self.descriptor()),
            if self.key.cells.size() > 0 {
                &self.key
            } else {
                &self.row
            },
        );
        self.key_positions
            .iter()
            .for_each(|&position| key.cells.set(position, source.cells.get(position)));
        key
    }
}

/// What lasts for one local transaction.
pub struct Open {
    pub writer: RelationWriter,
    pub nature: UserCode,
    /// `None` until the first update asks.
    pub folds: Option<bool>,
}

pub struct RelMapEntry {
    pub layout: Rc<RemoteRelation>,
    /// `None` if it is not subscribed.
    pub table: Option<Rc<Table>>,
    pub mapping: Option<AttrMap>,
    pub open: Option<Open>,
    /// When it was last open. Only the lock that opening takes makes that certain.
    pub was_plain: bool,
    folder: UpdateCoalescer,
}

/// How one change is to be written.
#[derive(Clone, Copy)]
pub struct ApplyMode {
    pub queues: bool,
    /// Look for conflicts first, because there have been some.
    pub wary: bool,
    /// Commit times are tracked, so a row's last writer is known.
    pub checks_authors: bool,
}

impl RelMapEntry {
    pub fn new(layout: Rc<RemoteRelation>, table: Option<Rc<Table>>) -> Self {
        RelMapEntry {
            layout,
            table,
            mapping: None,
            open: None,
            was_plain: false,
            folder: UpdateCoalescer::default(),
        }
    }

    pub fn map(&mut self, mapping: AttrMap) {
        (self.mapping, self.folder) = (Some(mapping), UpdateCoalescer::default());
    }

    pub fn begin(&mut self, mut writer: RelationWriter, nature: UserCode) -> Result<()> {
        writer.set_key_columns(
            &self
                .mapping
                .as_ref()
                .expect("it is mapped first")
                .key_positions,
        )?;
        self.was_plain = nature == UserCode::Plain;
        self.open = Some(Open {
            writer,
            nature,
            folds: None,
        });
        Ok(())
    }

    /// Whether leaving out a version of a row can change no outcome, as far as this table goes.
    pub fn could_fold(&self) -> bool {
        let (Some(open), Some(mapping)) = (&self.open, &self.mapping) else {
            return false;
        };
        let (traits, key) = (open.writer.traits(), mapping.descriptor().key());
        let same_key = key.len() == mapping.key_positions.len()
            && key.iter().all(|at| mapping.key_positions.contains(at));
        open.nature == UserCode::Plain
            && !traits.has_checks
            && !traits.has_other_unique_index
            && same_key
    }

    /// Returns whether more waits.
    pub fn flush_some(&mut self) -> Result<bool> {
        let Some(open) = &mut self.open else {
            return Ok(false);
        };
        self.folder.flush(&mut open.writer)?;
        open.writer.flush_some()
    }

    /// Writes all that waits, and closes the writer.
    pub fn close(&mut self) -> Result<()> {
        let Some(open) = &mut self.open else {
            return Ok(());
        };
        self.folder.flush(&mut open.writer)?;
        self.open = None;
        if let Some(mapping) = self
            .mapping
            .as_mut()
            .filter(|mapping| mapping.row.cells.size() > 1 << 20)
        {
            mapping.row.clear();
            mapping.key.clear();
        }
        Ok(())
    }

    /// The table must be open.
    #[inline]
    pub fn apply(
        &mut self,
        change: RowChange,
        manner: ApplyMode,
        resolver: &mut Resolver,
    ) -> Result<()> {
        let (Some(Open { writer, folds, .. }), Some(mapping)) = (&mut self.open, &mut self.mapping)
        else {
            unreachable!("the table is opened first")
        };
        self.layout.check_width(change.key())?;
        let whole = change
            .outcome()
            .map(|new| self.layout.check_width(new).map(|()| mapping.fill_row(new)))
            .transpose()?;
        if mapping.key.cells.size() > 0 {
            mapping.key.clear();
        }
        let old = match change {
            RowChange::Insert { .. } if whole == Some(false) => {
                return Err(value_withheld(&self.layout));
            }
            RowChange::Insert { .. } if manner.wary => {
                return resolver.insert(writer, &mapping.row);
            }
            RowChange::Insert { .. } if manner.queues => return writer.queue_insert(&mapping.row),
            RowChange::Insert { .. } => return writer.insert(&mapping.row),
            _ if mapping.key_positions.is_empty() => return Err(no_key(&self.layout)),
            RowChange::Update { old, .. } => old,
            RowChange::Delete { old } => Some(old),
        };
        if old.is_some() || self.folder.is_full() {
            self.folder.flush(writer)?;
        }
        old.inspect(|&old| mapping.fill_key(old));
        let key = if old.is_some() {
            &mapping.key
        } else {
            &mapping.row
        };
        let is_ours = |author: &_| resolver.plainly_wrote(author);
        let written = |found: bool| {
            if found {
                Outcome::Written
            } else {
                Outcome::Missing
            }
        };

        let Some(whole) = whole else {
            let outcome = if manner.checks_authors {
                writer.delete_if(key, is_ours)?
            } else {
                written(writer.delete(key)?)
            };
            return if outcome == Outcome::Written {
                Ok(())
            } else {
                resolver.delete(writer, key)
            };
        };
        let hash = (*folds == Some(true) && old.is_none()).then(|| UpdateCoalescer::hash(key));
        let outcome = match hash {
            Some(hash) if self.folder.absorb(hash, key) => return Ok(()),
            _ if manner.wary => Outcome::Declined,
            _ if manner.checks_authors => writer.update_if(key, &mapping.row, is_ours)?,
            _ => written(writer.update(key, &mapping.row)?),
        };
        if outcome == Outcome::Written {
            hash.inspect(|&hash| self.folder.note_written(hash));
            return Ok(());
        }
        self.folder.flush(writer)?;
        let whole = whole
            || (outcome == Outcome::Missing || manner.wary)
                && old.is_some()
                && writer.find(key)?.is_none()
                && mapping.complete_row_from_key();
        resolver.update(
            writer,
            if old.is_some() {
                &mapping.key
            } else {
                &mapping.row
            },
            &mapping.row,
            whole,
        )
    }
}

/// A row filter turns an update into an insert when the row comes into view, even if a large value
/// was not sent.
fn value_withheld(layout: &RemoteRelation) -> Error {
    let hint = "Set REPLICA IDENTITY FULL on the provider's table, and call inflow.resync_table.";
    failure!(
        ERRCODE_NULL_VALUE_NOT_ALLOWED,
        hint,
        "the provider left a large value out of a new row of \"{}.{}\"",
        layout.schema,
        layout.name
    )
}

fn no_key(layout: &RemoteRelation) -> Error {
    let hint = "Give the provider's table a primary key or a replica identity, and call inflow.resync_table.";
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        hint,
        "the provider sent no key for a row of \"{}.{}\"",
        layout.schema,
        layout.name
    )
}
