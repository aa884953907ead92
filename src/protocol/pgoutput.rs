//! The messages of the `pgoutput` plugin, protocol versions 1 to 3. Parsing allocates nothing.

use super::reader::Reader;
use super::{Malformed, Micros};
use crate::cell::Cell;
use crate::lsn::Lsn;

/// A transaction's id on the provider.
pub type Xid = u32;
/// A table's OID on the provider.
pub type RelationId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Begin(SourceXact),
    Commit(End),
    BeginPrepare(SourceXact),
    Prepare(Xid, End),
    CommitPrepared(Xid, End),
    RollbackPrepared(Xid, End),
    StreamStart {
        xid: Xid,
        first: bool,
    },
    StreamStop,
    StreamCommit(Xid, End),
    StreamPrepare(Xid, End),
    StreamAbort {
        xid: Xid,
        subxid: Xid,
    },
    Change(Change<'a>),
    /// An origin's name, a type's name or a logical message, none of which changes a row.
    Remark,
}

/// What stands between a transaction's begin and its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Relation(Relation<'a>),
    Row(RelationId, RowChange<'a>),
    Truncate {
        relations: RelationIds<'a>,
        restart_identity: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowChange<'a> {
    Insert {
        new: Tuple<'a>,
    },
    /// `old` is there if the key changed or is stored out of line, and always with `REPLICA
    /// IDENTITY FULL`.
    Update {
        old: Option<Tuple<'a>>,
        new: Tuple<'a>,
    },
    Delete {
        old: Tuple<'a>,
    },
}

/// The position and time of a transaction's commit or prepare record. The position names the
/// transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceXact {
    pub lsn: Lsn,
    pub time: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub source: SourceXact,
    /// Where the stream resumes after this transaction.
    pub next: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relation<'a> {
    pub id: RelationId,
    pub schema: &'a [u8],
    pub name: &'a [u8],
    /// Its replica identity is FULL, so several rows may have the same one.
    pub has_full_identity: bool,
    columns: Reader<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column<'a> {
    pub name: &'a [u8],
    pub in_key: bool,
    pub type_oid: u32,
    pub typmod: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    count: u16,
    cells: Reader<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelationIds<'a>(Reader<'a>);

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(bytes);
        let message = match reader.u8()? {
            b'B' => Message::Begin(
                (
                    SourceXact {
                        lsn: reader.lsn()?,
                        time: reader.i64()?,
                    },
                    reader.u32()?,
                )
                    .0,
            ),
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
            b'O' | b'Y' | b'M' => return Ok(Message::Remark),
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

/// Whether the message after this one is outside any transaction and any stream block.
#[inline]
pub fn ends_transaction_or_block(message: &[u8]) -> bool {
    matches!(
        message.first(),
        Some(b'C' | b'P' | b'K' | b'r' | b'E' | b'c' | b'p' | b'A')
    )
}

/// Inside a stream block, a change carries its subtransaction's id after its tag. This takes the id
/// out, leaving in `plain` the message as it would be sent outside a block. Other messages give
/// `None`.
pub fn unstream(bytes: &[u8], plain: &mut Vec<u8>) -> Result<Option<Xid>, Malformed> {
    let mut reader = Reader(bytes);
    let tag = reader.u8()?;
    if !b"RIUDT".contains(&tag) {
        return Ok(None);
    }
    let subxid = reader.u32()?;
    plain.clear();
    plain.push(tag);
    plain.extend_from_slice(reader.0);
    Ok(Some(subxid))
}

impl SourceXact {
    /// The `Begin` message of this transaction.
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

fn change<'a>(tag: u8, reader: &mut Reader<'a>) -> Result<Change<'a>, Malformed> {
    Ok(match tag {
        b'R' => {
            let (id, schema, name, identity) = (
                reader.u32()?,
                reader.string()?,
                reader.string()?,
                reader.u8()?,
            );
            let count = reader.u16()?;
            let columns = checked(reader, count, column)?;
            let schema = if schema.is_empty() {
                b"pg_catalog"
            } else {
                schema
            };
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
    pub fn columns(mut self) -> impl Iterator<Item = Column<'a>> {
        std::iter::from_fn(move || column(&mut self.columns).ok())
    }
}

impl<'a> Tuple<'a> {
    pub fn width(self) -> usize {
        self.count.into()
    }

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
