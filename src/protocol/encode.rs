//! Writing pgoutput's messages, for changes that are restated on their way.

use super::pgoutput::{Column, Relation, RelationId, RowChange, Tuple};
use crate::cell::Cell;

#[inline]
pub fn cell(out: &mut Vec<u8>, cell: Cell) {
    let (tag, bytes) = match cell {
        Cell::Null => return out.push(b'n'),
        Cell::Unsent => return out.push(b'u'),
        Cell::Text(bytes) => (b't', bytes),
        Cell::Binary(bytes) => (b'b', bytes),
    };
    out.push(tag);
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// A tuple begins with this.
#[inline]
pub fn width(out: &mut Vec<u8>, count: usize) {
    out.extend_from_slice(&(count as u16).to_be_bytes());
}

/// `tuple` writes each of the change's, and is told whether it is the old one.
#[inline]
pub fn row<E>(
    out: &mut Vec<u8>,
    id: RelationId,
    change: RowChange,
    mut tuple: impl FnMut(&mut Vec<u8>, Tuple, bool) -> Result<(), E>,
) -> Result<(), E> {
    let (tag, old, new) = match change {
        RowChange::Insert { new } => (b'I', None, Some(new)),
        RowChange::Update { old, new } => (b'U', old, Some(new)),
        RowChange::Delete { old } => (b'D', Some(old), None),
    };
    out.push(tag);
    out.extend_from_slice(&id.to_be_bytes());
    if let Some(old) = old {
        out.push(b'K');
        tuple(out, old, true)?;
    }
    if let Some(new) = new {
        out.push(b'N');
        tuple(out, new, false)?;
    }
    Ok(())
}

/// `like`, under this schema and name, and with these columns.
pub fn relation(out: &mut Vec<u8>, like: Relation, name: [&[u8]; 2], columns: &[Column]) {
    out.push(b'R');
    out.extend(like.id.to_be_bytes());
    for part in name {
        out.extend(part.iter().chain(&[0]));
    }
    out.push(if like.has_full_identity { b'f' } else { b'd' });
    width(out, columns.len());
    for column in columns {
        out.push(column.in_key.into());
        out.extend(column.name.iter().chain(&[0]));
        out.extend(column.type_oid.to_be_bytes());
        out.extend(column.typmod.to_be_bytes());
    }
}

pub fn truncate(out: &mut Vec<u8>, relations: &[RelationId], restart_identity: bool) {
    out.push(b'T');
    out.extend((relations.len() as u32).to_be_bytes());
    out.push(u8::from(restart_identity) << 1);
    out.extend(relations.iter().flat_map(|id| id.to_be_bytes()));
}
