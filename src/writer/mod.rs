//! The public writer.

mod found;
mod row;
mod value;

pub use found::FoundRow;
use pgrx::pg_sys::Oid;
pub use row::{AsRow, ColumnRef, ReplicatedRow, Row};
pub use value::{FromColumn, ToColumn};

use crate::error::Result;
use crate::pg::modify::{
    self, Authorship, Descriptor, Key, KeyKind, Locator, Modification, Options, Outcome, Session,
    Traits,
};

/// How a [`RelationWriter`] is opened.
#[derive(Clone, Copy, Debug)]
pub struct WriterOptions {
    as_table_owner: bool,
    shortcuts: bool,
}

impl Default for WriterOptions {
    fn default() -> Self {
        WriterOptions {
            as_table_owner: false,
            shortcuts: true,
        }
    }
}

impl WriterOptions {
    /// Checks privileges, and runs the table's triggers, defaults and index expressions, as the
    /// table's owner, like the subscriber of PostgreSQL 16. The current user must be able to `SET
    /// ROLE` to that owner. Off by default.
    pub fn as_table_owner(self, as_table_owner: bool) -> Self {
        WriterOptions {
            as_table_owner,
            ..self
        }
    }

    /// Turned off, nothing is queued or cached, and each row is locked and written by the server's
    /// own helper. The results are the same; this is for diagnosis.
    pub fn shortcuts(self, shortcuts: bool) -> Self {
        WriterOptions { shortcuts, ..self }
    }

    /// Opens a writer with these options. See [`RelationWriter::open`].
    pub fn open(self, table: Oid) -> Result<RelationWriter> {
        let options = Options {
            key: None,
            as_table_owner: self.as_table_owner,
            shortcuts: self.shortcuts,
            batches_entries: false,
        };
        Session::open(table, options).map(RelationWriter)
    }

    /// Truncates `tables` and their partitions together, and no others. No writer may be open on
    /// them.
    pub fn truncate(self, tables: &[Oid], restart_identity: bool) -> Result<()> {
        modify::truncate(tables, restart_identity, self.as_table_owner)
    }
}

/// Inserts, updates and deletes rows of one table, as a replication subscriber does.
///
/// Constraints, indexes and row triggers act as under the built-in subscriber.
/// `session_replication_role` selects the triggers; a change's AFTER triggers fire when that change
/// completes; statement triggers and rules do not apply. A partitioned table routes each row.
/// An update moves a row to another partition by a delete and an insert, so that is refused, with
/// 0A000, where it would set off a foreign key's ON DELETE action. Each
/// change is visible to the next, and to SQL that may write.
///
/// A writer leaves `session_replication_role` alone. Where the source has checked its foreign keys
/// and run its triggers, as a PostgreSQL provider has, set it to `replica`, as the built-in
/// subscriber does: otherwise they run a second time here. A worker sets it once, by `SET` through
/// SPI in its first transaction, and a SQL function by a `SET` clause. Either needs a superuser.
///
/// A writer must be [finished](Self::finish) or dropped before its transaction commits, or the
/// commit fails with 25000. It can be used inside later savepoints. Once the transaction or
/// savepoint in which it was opened has rolled back, every call returns
/// [`Error::WriterExpired`](crate::Error::WriterExpired). If it is dropped in a later
/// [`subtransaction`](crate::subtransaction), the rows that it queued before are written when that
/// ends, even by a rollback.
///
/// ```no_run
/// # fn example() -> pg_inflow::Result<()> {
/// let mut writer = pg_inflow::RelationWriter::open_by_name("public", "users")?;
/// let mut row = writer.new_row();
/// row.set("id", 7)?.set("name", "seven")?;
/// if !writer.update(&row, &row)? {
///     writer.insert(&row)?;
/// }
/// # Ok(()) }
/// ```
///
/// It stays on its thread:
///
/// ```compile_fail,E0277
/// # fn example(writer: pg_inflow::RelationWriter) {
/// std::thread::spawn(move || drop(writer));
/// # }
/// ```
pub struct RelationWriter(Session);

impl RelationWriter {
    /// Opens a table, and locks it in ROW EXCLUSIVE mode until the transaction ends.
    ///
    /// Views, foreign tables, system catalogs, tables whose row-level security applies to the user,
    /// and read-only transactions are refused. Privileges are checked by each operation, as its SQL
    /// statement would, so finding a row by its key needs SELECT. Grants on columns count: those
    /// that are set, those of the key, and for [`find`](Self::find) all.
    pub fn open(table: Oid) -> Result<Self> {
        WriterOptions::default().open(table)
    }

    /// Like [`open`](Self::open). The names are taken as they are, with no quoting or case folding.
    pub fn open_by_name(schema: &str, table: &str) -> Result<Self> {
        Self::open(modify::find_by_name(schema, table)?)
    }

    /// The table's columns, as of this writer's last call.
    pub fn descriptor(&self) -> &Descriptor {
        self.0.descriptor()
    }

    /// What writing to the table sets off, as of this writer's last call.
    pub fn traits(&self) -> &Traits {
        self.0.traits()
    }

    /// An empty row that takes Rust values.
    pub fn new_row(&self) -> Row {
        Row::new(self.descriptor())
    }

    /// An empty row that takes values as replication sends them.
    pub fn new_replicated_row(&self) -> ReplicatedRow {
        ReplicatedRow::new(self.descriptor())
    }

    /// Finds rows by the columns at these positions from now on, for a source whose key is not the
    /// table's.
    ///
    /// By default rows are found by the replica identity index, else the primary key, else by every
    /// column. That index alone decides if `positions` covers it. Of several rows that match, one
    /// is taken, as for `REPLICA IDENTITY FULL`. With no positions, each call that finds a row
    /// fails.
    ///
    /// A deferrable primary key counts only by default. While rows share it, the key row must have
    /// every column of one of them, or the call fails with 21000.
    pub fn set_key_columns(&mut self, positions: &[usize]) -> Result<()> {
        self.set_key(positions, KeyKind::FirstMatch)
    }

    /// Like [`set_key_columns`](Self::set_key_columns), for columns that are unique at the source.
    ///
    /// A row must match in all of them, even where the table's own key is narrower. If two rows
    /// match, the call fails with 21000 and changes neither. Where no index starts with one of
    /// these columns, proving that takes a scan of the whole table.
    pub fn set_unique_key_columns(&mut self, positions: &[usize]) -> Result<()> {
        self.set_key(positions, KeyKind::Unique)
    }

    fn set_key(&mut self, positions: &[usize], kind: KeyKind) -> Result<()> {
        for &position in positions {
            self.descriptor().column(position)?;
        }
        let positions = positions.to_vec();
        self.0.set_key(Key { positions, kind })
    }

    /// Writes all that waits, and closes the writer.
    ///
    /// Dropping a writer does the same, but cannot say that it has expired, has failed, or has rows
    /// queued outside this savepoint. What PostgreSQL finds wrong with the rows is raised, as by
    /// [`flush`](Self::flush), and [`transaction`](crate::transaction) returns it.
    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }

    /// Inserts a row. Columns that are not set get their defaults.
    pub fn insert(&mut self, row: &impl AsRow) -> Result<()> {
        let row = row.as_row();
        self.0.insert(&row.descriptor, &row.cells, false)
    }

    /// Like [`insert`](Self::insert), but where no trigger could tell, the row is written later,
    /// with others.
    ///
    /// This writer's own calls see queued rows. SQL and other writers see them after
    /// [`flush`](Self::flush), or once the writer is dropped, and a duplicate key may be raised as
    /// late as that. Flush before a savepoint.
    pub fn queue_insert(&mut self, row: &impl AsRow) -> Result<()> {
        let row = row.as_row();
        self.0.insert(&row.descriptor, &row.cells, true)
    }

    /// From now on, queued inserts and updates may leave their entries in indexes that are not
    /// unique to be written later, in each index's order. That is faster where values come in no
    /// order.
    ///
    /// This writer's own calls are not affected. Until [`flush`](Self::flush), or the writer is
    /// dropped, SQL that reads through such an index may miss rows, and that includes the SQL of
    /// triggers. Flush before a savepoint.
    pub fn batch_index_entries(&mut self) {
        self.0.batch_index_entries();
    }

    /// Writes the queued rows and index entries, and builds indexes that were [put
    /// off](Self::defer_indexes).
    pub fn flush(&mut self) -> Result<()> {
        self.0.flush(usize::MAX).map(drop)
    }

    /// A short part of [`flush`](Self::flush), for a caller that must keep reading a socket.
    /// Returns whether more is left.
    pub fn flush_some(&mut self) -> Result<bool> {
        /// A guess at a fraction of a millisecond's work.
        const ENTRIES: usize = 200;
        self.0.flush(ENTRIES)
    }

    /// Updates the row that `key` finds. Columns that are not set in `row` keep their values. False
    /// if there is none.
    pub fn update(&mut self, key: &impl AsRow, row: &impl AsRow) -> Result<bool> {
        Ok(self.modify(key.as_row(), Some(row.as_row()), None)? == Outcome::Written)
    }

    /// Updates the row that has `row`'s key, or inserts `row` if there is none. It waits for a
    /// transaction that is writing that key. One that begins to insert it in the same instant makes
    /// a unique index raise 23505.
    pub fn upsert(&mut self, row: &impl AsRow) -> Result<()> {
        if self.update(row, row)? {
            Ok(())
        } else {
            self.insert(row)
        }
    }

    /// Deletes the row that `key` finds. False if there is none.
    pub fn delete(&mut self, key: &impl AsRow) -> Result<bool> {
        Ok(self.modify(key.as_row(), None, None)? == Outcome::Written)
    }

    /// Like [`update`](Self::update), if `condition` accepts who wrote the row. This costs far less
    /// than a `find`.
    ///
    /// What `condition` is shown lasts only for its call:
    ///
    /// ```compile_fail,E0521
    /// # fn example(writer: &mut pg_inflow::RelationWriter, row: &pg_inflow::Row) {
    /// let mut authors = Vec::new();
    /// writer.update_if(row, row, |author| { authors.push(author); true });
    /// # }
    /// ```
    pub fn update_if(
        &mut self,
        key: &impl AsRow,
        row: &impl AsRow,
        mut condition: impl FnMut(&Authorship) -> bool,
    ) -> Result<Outcome> {
        self.modify(key.as_row(), Some(row.as_row()), Some(&mut condition))
    }

    /// Like [`delete`](Self::delete), if `condition` accepts who wrote the row.
    ///
    /// `condition` cannot use this writer:
    ///
    /// ```compile_fail,E0499
    /// # fn example(writer: &mut pg_inflow::RelationWriter, row: &pg_inflow::Row) {
    /// writer.delete_if(row, |_| writer.flush().is_ok());
    /// # }
    /// ```
    pub fn delete_if(
        &mut self,
        key: &impl AsRow,
        mut condition: impl FnMut(&Authorship) -> bool,
    ) -> Result<Outcome> {
        self.modify(key.as_row(), None, Some(&mut condition))
    }

    #[inline]
    fn modify(
        &mut self,
        key: &ReplicatedRow,
        row: Option<&ReplicatedRow>,
        condition: Option<&mut dyn FnMut(&Authorship) -> bool>,
    ) -> Result<Outcome> {
        let modification = row.map_or(Modification::Delete, |row| Modification::Update(&row.cells));
        let descriptors = [&key.descriptor, &row.unwrap_or(key).descriptor];
        self.0.modify(
            &descriptors,
            Locator::Key(&key.cells),
            modification,
            condition,
        )
    }

    /// Locks the row that `key` finds, and returns a copy of it. It waits for a transaction that is
    /// changing the row.
    pub fn find(&mut self, key: &impl AsRow) -> Result<Option<FoundRow>> {
        let key = key.as_row();
        Ok(self.0.find(&key.descriptor, &key.cells)?.map(FoundRow::new))
    }

    #[cfg(feature = "extension")]
    pub(crate) fn prefetch(
        &mut self,
        row: &ReplicatedRow,
        pages: crate::pg::modify::Pages,
    ) -> Result<()> {
        self.0.prefetch(&row.descriptor, &row.cells, pages)
    }

    /// Locks and returns the rows that unique indexes would not let stand beside `row`, the one
    /// with its key first.
    ///
    /// `replacing` is the row that `row` would update, or `None` for an insert. Deferrable and
    /// exclusion constraints are not searched.
    pub fn find_conflicts(
        &mut self,
        row: &impl AsRow,
        replacing: Option<&FoundRow>,
    ) -> Result<Vec<FoundRow>> {
        let row = row.as_row();
        let rows = self.0.conflicts(
            &row.descriptor,
            &row.cells,
            replacing.map(|found| &found.stored),
        )?;
        Ok(rows.into_iter().map(FoundRow::new).collect())
    }

    /// Updates the very row that was found. False if it has changed since.
    pub fn update_found(&mut self, found: &FoundRow, row: &impl AsRow) -> Result<bool> {
        let (row, locator) = (row.as_row(), Locator::Found(&found.stored));
        let descriptors = [found.descriptor(), &row.descriptor];
        Ok(self.0.modify(
            &descriptors,
            locator,
            Modification::Update(&row.cells),
            None,
        )? == Outcome::Written)
    }

    /// Deletes the very row that was found. False if it has changed since.
    pub fn delete_found(&mut self, found: &FoundRow) -> Result<bool> {
        let locator = Locator::Found(&found.stored);
        Ok(self
            .0
            .modify(&[found.descriptor()], locator, Modification::Delete, None)?
            == Outcome::Written)
    }

    /// Deletes every row, and returns how many. Unlike a truncation, it lets readers go on seeing
    /// them until the commit.
    pub fn delete_all(&mut self) -> Result<u64> {
        self.0.delete_rows(modify::Rows::All, None)
    }

    /// With `like`, it deletes only rows that have those values.
    #[cfg(feature = "extension")]
    pub(crate) fn delete_like(
        &mut self,
        which: modify::Rows,
        like: Option<&ReplicatedRow>,
    ) -> Result<u64> {
        self.0
            .delete_rows(which, like.map(|it| (&it.descriptor, &it.cells)))
    }

    #[cfg(feature = "extension")]
    pub(crate) fn has_none_like(&mut self, like: Option<&ReplicatedRow>) -> Result<bool> {
        self.0.is_empty(like.map(|it| (&it.descriptor, &it.cells)))
    }

    /// Whether updating `found` with `row` would leave every value as it is.
    #[cfg(feature = "extension")]
    pub(crate) fn is_unchanged_by(
        &mut self,
        found: &FoundRow,
        row: &ReplicatedRow,
    ) -> Result<bool> {
        self.0
            .is_unchanged_by(&found.stored, &row.descriptor, &row.cells)
    }

    /// Whether the table has no rows.
    pub fn is_empty(&mut self) -> Result<bool> {
        self.0.is_empty(None)
    }

    /// The columns that are set in `row`, as the text of the object that `to_jsonb` would make of
    /// them. A value that `jsonb` or its column rejects is shown as a string of its text.
    pub fn to_json(&mut self, row: &impl AsRow) -> Result<String> {
        let row = row.as_row();
        self.0.json(&row.descriptor, &row.cells)
    }

    /// Leaves the indexes out of the inserts that follow, and builds them afterwards, which is much
    /// faster for a load.
    ///
    /// They are built at the first call that is no insert, or when the writer is dropped. From then
    /// until the commit, other sessions wait to use the table. If one is using it at that moment,
    /// the entries are inserted one by one instead, and nobody waits. Returns false, and changes
    /// nothing, unless the table is empty, [plain](Traits::is_plain) and the user's own, has no
    /// exclusion constraint, and is not being vacuumed or altered.
    ///
    /// Until they are built, this session's SQL reads the table without its indexes, and a duplicate
    /// key is raised only by the build, even one from `INSERT … ON CONFLICT`. Another writer that
    /// looks for a row there fails with 55006. One of another extension cannot tell, so
    /// [`flush`](Self::flush) before you call such code.
    pub fn defer_indexes(&mut self) -> Result<bool> {
        self.0.defer_indexes()
    }

    /// Loads rows as `COPY … FROM` does, statement triggers included, and returns how many.
    ///
    /// `source` appends the next piece of data to its buffer, in `COPY`'s text format and the
    /// database's encoding, for the columns at `positions`. It returns false with the last piece,
    /// or after it. An error that it returns is raised. It cannot keep the buffer:
    ///
    /// ```compile_fail,E0521
    /// # fn example(writer: &mut pg_inflow::RelationWriter) {
    /// let mut kept = None;
    /// writer.copy_from(&[0], |buffer| { kept = Some(buffer); Ok(false) });
    /// # }
    /// ```
    pub fn copy_from(
        &mut self,
        positions: &[usize],
        mut source: impl FnMut(&mut Vec<u8>) -> Result<bool>,
    ) -> Result<u64> {
        self.0.copy_from(positions, &mut source)
    }
}

impl std::fmt::Debug for RelationWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RelationWriter")
            .field(&self.descriptor().name())
            .finish()
    }
}
