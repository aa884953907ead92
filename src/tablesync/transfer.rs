//! Bringing a table's rows, or those of one range, from the provider into our table.

use super::TableSync;
use super::load::{Confirmation, Load};
use super::merge::Merge;
use super::progress::Progress;
use crate::apply::Resolver;
use crate::catalog::options::Format;
use crate::catalog::tables::Table;
use crate::cell::Cell;
use crate::crash_point;
use crate::error::Result;
use crate::mapping::Projector;
use crate::pg::modify::Cells;
use crate::protocol::copy::RowParser;
use crate::provider::copy::Selection;
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap};
use crate::writer::{RelationWriter, ReplicatedRow};

/// From this size, an empty table's indexes are built after its rows are in. It is a guess at where
/// that begins to be faster.
const LARGE_BYTES: u64 = 1 << 20;

impl TableSync<'_> {
    pub(super) fn load(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        selection: &Selection,
        resolver: &mut Resolver,
        choose: impl FnOnce(&mut RelationWriter, &AttrMap) -> Result<Load>,
    ) -> Result<u64> {
        let options = &self.subscription.options;
        let mut writer = relmap::open_table(options, table)?;
        let map = AttrMap::for_published(remote, writer.descriptor())?;
        map.set_key_of(&mut writer)?;
        let load = choose(&mut writer, &map)?;
        let (mut merge, mut confirmation) = (None, None);
        match &load {
            Load::Replace => _ = relmap::delete_rows(options, &mut writer)?,
            Load::Merge(extra) => {
                merge = Some(Merge::begin(&mut writer, &map, extra, table.is_heal)?)
            }
            Load::Confirm(reason) => {
                confirmation = Some(Confirmation::begin(&mut writer, &map, table, reason)?)
            }
            Load::Insert | Load::Resolve | Load::AddMissing => {}
        }
        // Only the server's own COPY fires statement triggers, as the built-in subscriber's does.
        let projector = Projector::for_copy(options, remote, table.local())?;
        let by_server = load.only_inserts()
            && projector.is_none()
            && !writer.traits().trigger_functions.is_empty()
            && !remote.columns.is_empty();
        let binary = map.binary_is_safe()
            && !by_server
            && options.format != Format::Text
            && !projector.as_ref().is_some_and(Projector::has_expressions);

        let mut reader = self.reader()?;
        let size = reader.lock_for_copy(remote.raw())?;
        reader.start_copy(remote.raw(), selection, binary)?;
        let mut progress = Progress::begin(self.sync_slot, table.id, remote, size);
        let mut next = |each: &mut dyn FnMut(&[u8]) -> Result<()>| {
            let has_more = reader.read_copy(&mut |message| {
                progress.note_row(message.len());
                each(message)
            })?;
            progress.show(!has_more && !matches!(selection, Selection::Pages(_)));
            crash_point::reached("in_copy");
            Ok(has_more)
        };
        let rows = if by_server {
            writer.copy_from(&map.positions().collect::<Vec<_>>(), |buffer| {
                next(&mut |line| {
                    buffer.extend_from_slice(line);
                    Ok(())
                })
            })?
        } else {
            // Readers of a table that is copied again must see its old rows throughout, so its
            // indexes stay in use.
            match (selection, &load) {
                (Selection::All, Load::Insert) if size >= LARGE_BYTES => {
                    _ = writer.defer_indexes()?
                }
                (Selection::Pages(_), _) if writer.traits().is_plain() => {
                    writer.batch_index_entries()
                }
                _ => {}
            }
            let width = remote.raw().columns.len();
            let parser = RowParser::new(binary, width);
            let row = writer.new_replicated_row();
            read_rows(
                &map,
                projector.as_ref().map(|it| (it, width)),
                parser,
                row,
                next,
                |row| match (&mut merge, &mut confirmation) {
                    (Some(merge), _) => merge.write(&mut writer, row, resolver),
                    (_, Some(confirmation)) => confirmation.check(&mut writer, row),
                    _ if load == Load::Resolve => resolver.insert(&mut writer, &map, row),
                    _ if load == Load::AddMissing && writer.find(row)?.is_some() => Ok(()),
                    _ => writer.queue_insert(row),
                },
            )?
        };
        if let Some(merge) = merge {
            let source = relmap::source_of(options, &writer)?;
            merge.end(&mut writer, resolver, source.as_ref())?;
        }
        crash_point::reached("before_index_build");
        writer.finish()?;
        self.release(reader)?;
        Ok(rows)
    }
}

/// Hands each row that `next` brings to `write`, and returns how many there were. A projector comes
/// with the number of the provider's columns.
fn read_rows(
    map: &AttrMap,
    projector: Option<(&Projector, usize)>,
    mut parser: RowParser,
    mut row: ReplicatedRow,
    mut next: impl FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool>,
    mut write: impl FnMut(&ReplicatedRow) -> Result<()>,
) -> Result<u64> {
    let mut rows = 0;
    let mut theirs = Cells::new(projector.map_or(0, |it| it.1));
    let mut insert = |message: &[u8]| {
        row.clear();
        let set = |index, cell: Cell| {
            if let Some(position) = map.position(index) {
                row.cells.set(position, cell);
            }
        };
        let is_row = match projector {
            None => parser.parse(message, set)?,
            Some((projector, width)) => {
                theirs.clear();
                let is_row = parser.parse(message, |index, cell| theirs.set(index, cell))?;
                if is_row {
                    projector.row(&Vec::from_iter((0..width).map(|at| theirs.get(at))), set)?;
                }
                is_row
            }
        };
        if !is_row {
            return Ok(());
        }
        rows += 1;
        write(&row)
    };
    while next(&mut insert)? {}
    Ok(rows)
}
