//! The messages of the `pgoutput` plugin, protocol versions 1 to 3. Parsing allocates nothing.

use super::reader::Reader;
use super::{Malformed, Micros};
use crate::cell::Cell;
use crate::lsn::Lsn;

/// A transaction's id on the provider.
pub type Xid = u32;
/// A table's OID on the provider.
pub type RelationId = u32;

/// In a restated description, the type of a column whose values we write ourselves, as text.
pub(crate) const OWN_TEXT: u32 = 0;

/// What a provider sends: a `Begin`, that transaction's changes and remarks, and a `Commit`.
// The hidden ones come only to a stream that asks for prepared or unfinished transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message<'a> {
    /// A transaction begins, which has committed on the provider.
    Begin(Xid, SourceXact),
    /// All of the transaction has been sent.
    Commit(End),
    /// A change to a table, or what the table looks like.
    Change(Change<'a>),
    /// Something that changes no row.
    Remark(Remark<'a>),
    #[doc(hidden)]
    BeginPrepare(SourceXact),
    #[doc(hidden)]
    Prepare(Xid, End),
    #[doc(hidden)]
    CommitPrepared(Xid, End),
    #[doc(hidden)]
    RollbackPrepared(Xid, End),
    #[doc(hidden)]
    StreamStart { xid: Xid, first: bool },
    #[doc(hidden)]
    StreamStop,
    #[doc(hidden)]
    StreamCommit(Xid, End),
    #[doc(hidden)]
    StreamPrepare(Xid, End),
    #[doc(hidden)]
    StreamAbort { xid: Xid, subxid: Xid },
}

/// What stands between a transaction's begin and its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// Comes before a connection's first change to a table, and again when the table is altered.
    Relation(Relation<'a>),
    /// A change to one row of this table.
    Row(RelationId, RowChange<'a>),
    /// Tables are emptied together.
    Truncate {
        /// Those of them that are published.
        relations: RelationIds<'a>,
        /// Their sequences were reset too.
        restart_identity: bool,
    },
}

/// What happened to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowChange<'a> {
    /// It was inserted.
    Insert {
        /// The row.
        new: Tuple<'a>,
    },
    /// It was updated.
    Update {
        /// Its replica identity before, as for a delete. It is there if the key changed or is
        /// stored out of line, and always with `REPLICA IDENTITY FULL`.
        old: Option<Tuple<'a>>,
        /// The row. A large value that was left alone is [`Cell::Unsent`].
        new: Tuple<'a>,
    },
    /// It was deleted.
    Delete {
        /// Its replica identity. The columns that are not [in the key](Column::in_key) are NULL.
        old: Tuple<'a>,
    },
}

/// A message that changes no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remark<'a> {
    /// Follows the begin of a transaction that the provider has itself replicated.
    Origin {
        /// The name of its origin on the provider.
        name: &'a [u8],
        /// Its position at that origin.
        lsn: Lsn,
    },
    /// Names a type that is not built in, before a relation that uses it.
    Type {
        /// Its OID on the provider.
        oid: u32,
        /// Its schema; for a domain, that of the type beneath.
        schema: &'a [u8],
        /// Its name; for a domain, that of the type beneath.
        name: &'a [u8],
    },
    /// What `pg_logical_emit_message` wrote.
    Logical {
        /// It is part of a transaction. Otherwise it comes between two.
        transactional: bool,
        /// Where its record ends.
        lsn: Lsn,
        /// The prefix that it was given.
        prefix: &'a [u8],
        /// Its bytes, which are not converted to any encoding.
        content: &'a [u8],
    },
}

/// A transaction's commit or prepare record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceXact {
    /// Where the record starts, which names the transaction. It is no position for an origin.
    pub lsn: Lsn,
    /// Its time, in microseconds since 2000.
    pub time: Micros,
}

/// The end of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// The transaction that ends.
    pub source: SourceXact,
    /// Where the stream resumes after this transaction.
    pub next: Lsn,
}

/// A table of the provider's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relation<'a> {
    /// The id by which changes name it.
    pub id: RelationId,
    /// The name of its schema.
    pub schema: &'a [u8],
    /// Its bare name.
    pub name: &'a [u8],
    /// Its replica identity is FULL, so several rows may have the same one.
    pub has_full_identity: bool,
    columns: Reader<'a>,
}

/// A published column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column<'a> {
    /// Its name.
    pub name: &'a [u8],
    /// It is part of the replica identity.
    pub in_key: bool,
    /// Its type's OID on the provider.
    pub type_oid: u32,
    /// Its type modifier, such as a length; -1 for none.
    pub typmod: i32,
}

/// A row's values, one for each column of its [`Relation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    count: u16,
    cells: Reader<'a>,
}

/// An iterator over the ids of tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelationIds<'a>(Reader<'a>);

impl<'a> Message<'a> {
    #[doc(hidden)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(super::framing::bare(bytes));
        let message = match reader.u8()? {
            b'B' => {
                let (lsn, time) = (reader.lsn()?, reader.i64()?);
                Message::Begin(reader.u32()?, SourceXact { lsn, time })
            }
            b'b' => Message::BeginPrepare(two_phase_end(reader)?.1.source),
            b'C' => Message::Commit(end(flagless(reader)?)?),
            b'c' => Message::StreamCommit(reader.u32()?, end(flagless(reader)?)?),
            b'P' => {
                two_phase_end(flagless(reader)?).map(|(xid, end)| Message::Prepare(xid, end))?
            }
            b'p' => two_phase_end(flagless(reader)?)
                .map(|(xid, end)| Message::StreamPrepare(xid, end))?,
            b'K' => two_phase_end(flagless(reader)?)
                .map(|(xid, end)| Message::CommitPrepared(xid, end))?,
            b'r' => {
                let (lsn, next) = (flagless(reader)?.lsn()?, reader.lsn()?);
                let (_prepared_at, time, xid, _gid) = (
                    reader.i64()?,
                    reader.i64()?,
                    reader.u32()?,
                    reader.string()?,
                );
                Message::RollbackPrepared(
                    xid,
                    End {
                        source: SourceXact { lsn, time },
                        next,
                    },
                )
            }
            b'S' => Message::StreamStart {
                xid: reader.u32()?,
                first: reader.u8()? == 1,
            },
            b'E' => Message::StreamStop,
            b'A' => Message::StreamAbort {
                xid: reader.u32()?,
                subxid: reader.u32()?,
            },
            b'O' => Message::Remark(Remark::Origin {
                lsn: reader.lsn()?,
                name: reader.string()?,
            }),
            b'Y' => Message::Remark(Remark::Type {
                oid: reader.u32()?,
                schema: schema(reader)?,
                name: reader.string()?,
            }),
            b'M' => Message::Remark(Remark::Logical {
                transactional: reader.u8()? & 1 != 0,
                lsn: reader.lsn()?,
                prefix: reader.string()?,
                content: reader.counted()?,
            }),
            tag => Message::Change(change(tag, reader)?),
        };
        reader.finish()?;
        Ok(message)
    }
}

/// Whether this is a `Begin`, which can be told without parsing it.
#[inline]
pub fn begins_transaction(message: &[u8]) -> bool {
    message.first() == Some(&b'B')
}

/// Whether this is a `Remark`, which can be told without parsing it.
pub fn is_remark(message: &[u8]) -> bool {
    matches!(message.first(), Some(b'O' | b'Y' | b'M'))
}

/// Whether the message after this one is outside any transaction and any stream block.
#[inline]
pub fn ends_transaction_or_block(message: &[u8]) -> bool {
    matches!(
        message.first(),
        Some(b'C' | b'P' | b'K' | b'r' | b'E' | b'c' | b'p' | b'A')
    )
}

/// Inside a stream block, a change, a type or a logical message carries its subtransaction's id after
/// its tag. This takes the id out, leaving in `plain` the message as it would be sent outside a
/// block. Other messages give `None`.
pub fn unstream(bytes: &[u8], plain: &mut Vec<u8>) -> Result<Option<Xid>, Malformed> {
    let mut reader = Reader(bytes);
    let tag = reader.u8()?;
    if !b"RIUDTYM".contains(&tag) && tag != super::framing::PENDING {
        return Ok(None);
    }
    let subxid = reader.u32()?;
    plain.clear();
    plain.push(tag);
    plain.extend_from_slice(reader.0);
    Ok(Some(subxid))
}

impl SourceXact {
    /// The `Begin` message of this transaction, with no id.
    #[doc(hidden)]
    pub fn encode(self) -> Vec<u8> {
        [
            b"B",
            &u64::from(self.lsn).to_be_bytes()[..],
            &self.time.to_be_bytes(),
            &[0; 4],
        ]
        .concat()
    }
}

fn flagless<'r, 'a>(reader: &'r mut Reader<'a>) -> Result<&'r mut Reader<'a>, Malformed> {
    match reader.u8()? {
        0 => Ok(reader),
        tag => Err(Malformed::UnknownTag { what: "flag", tag }),
    }
}

fn end(reader: &mut Reader) -> Result<End, Malformed> {
    let (lsn, next, time) = (reader.lsn()?, reader.lsn()?, reader.i64()?);
    if next <= lsn {
        return Err(Malformed::Invalid(
            "a transaction's last record ends before it starts",
        ));
    }
    Ok(End {
        source: SourceXact { lsn, time },
        next,
    })
}

fn two_phase_end(reader: &mut Reader) -> Result<(Xid, End), Malformed> {
    let (end, xid, _gid) = (end(reader)?, reader.u32()?, reader.string()?);
    Ok((xid, end))
}

fn schema<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let name = reader.string()?;
    Ok(if name.is_empty() { b"pg_catalog" } else { name })
}

fn change<'a>(tag: u8, reader: &mut Reader<'a>) -> Result<Change<'a>, Malformed> {
    Ok(match tag {
        b'R' => {
            let (id, schema, name, identity) = (
                reader.u32()?,
                schema(reader)?,
                reader.string()?,
                reader.u8()?,
            );
            let count = reader.u16()?;
            let columns = checked(reader, count, column)?;
            Change::Relation(Relation {
                id,
                schema,
                name,
                has_full_identity: identity == b'f',
                columns,
            })
        }
        b'I' => Change::Row(
            reader.u32()?,
            RowChange::Insert {
                new: tuple(reader, b"N")?,
            },
        ),
        b'U' => {
            let id = reader.u32()?;
            let old = if reader.0.first() == Some(&b'N') {
                None
            } else {
                Some(tuple(reader, b"KO")?)
            };
            Change::Row(
                id,
                RowChange::Update {
                    old,
                    new: tuple(reader, b"N")?,
                },
            )
        }
        b'D' => Change::Row(
            reader.u32()?,
            RowChange::Delete {
                old: tuple(reader, b"KO")?,
            },
        ),
        b'T' => {
            let (count, options) = (reader.u32()?, reader.u8()?);
            let ids = reader.bytes((count as usize).saturating_mul(4))?;
            Change::Truncate {
                relations: RelationIds(Reader(ids)),
                restart_identity: options & 2 != 0,
            }
        }
        tag => {
            return Err(Malformed::UnknownTag {
                what: "message",
                tag,
            });
        }
    })
}

/// Passes over `count` items and returns their bytes, which can then be read again without failing.
fn checked<'a, T>(
    reader: &mut Reader<'a>,
    count: u16,
    item: impl Fn(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Reader<'a>, Malformed> {
    let start = reader.0;
    for _ in 0..count {
        item(reader)?;
    }
    Ok(Reader(&start[..start.len() - reader.0.len()]))
}

fn column<'a>(reader: &mut Reader<'a>) -> Result<Column<'a>, Malformed> {
    let (flags, name) = (reader.u8()?, reader.string()?);
    Ok(Column {
        name,
        in_key: flags & 1 != 0,
        type_oid: reader.u32()?,
        typmod: reader.u32()? as i32,
    })
}

fn tuple<'a>(reader: &mut Reader<'a>, tags: &[u8]) -> Result<Tuple<'a>, Malformed> {
    let tag = reader.u8()?;
    if !tags.contains(&tag) {
        return Err(Malformed::UnknownTag { what: "tuple", tag });
    }
    let count = reader.u16()?;
    Ok(Tuple {
        count,
        cells: checked(reader, count, cell)?,
    })
}

#[inline(always)]
fn cell<'a>(reader: &mut Reader<'a>) -> Result<Cell<'a>, Malformed> {
    match reader.u8()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unsent),
        b't' => reader.counted().map(Cell::Text),
        b'b' => reader.counted().map(Cell::Binary),
        tag => Err(Malformed::UnknownTag {
            what: "kind of value",
            tag,
        }),
    }
}

impl<'a> Relation<'a> {
    /// The published columns, in the order of a tuple's cells.
    pub fn columns(mut self) -> impl Iterator<Item = Column<'a>> {
        std::iter::from_fn(move || column(&mut self.columns).ok())
    }
}

impl<'a> Tuple<'a> {
    /// How many cells it has.
    pub fn width(self) -> usize {
        self.count.into()
    }

    pub(crate) fn encoded(self) -> &'a [u8] {
        self.cells.0
    }

    /// Its values.
    pub fn cells(mut self) -> impl Iterator<Item = Cell<'a>> {
        std::iter::from_fn(move || cell(&mut self.cells).ok())
    }
}

impl<'a> RowChange<'a> {
    /// The tuple that holds the row's key as it was before the change.
    pub fn key(self) -> Tuple<'a> {
        match self {
            RowChange::Insert { new } => new,
            RowChange::Update { old, new } => old.unwrap_or(new),
            RowChange::Delete { old } => old,
        }
    }

    /// The row after the change.
    pub fn outcome(self) -> Option<Tuple<'a>> {
        match self {
            RowChange::Insert { new } | RowChange::Update { new, .. } => Some(new),
            RowChange::Delete { .. } => None,
        }
    }
}

impl Iterator for RelationIds<'_> {
    type Item = RelationId;

    fn next(&mut self) -> Option<RelationId> {
        self.0.u32().ok()
    }
}
