//! Changes for tables that are being copied. They are stored in the commit that moves the position
//! past them, so the other tables need not wait, and a crash loses nothing.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::catalog::message_store::MessageStore;
use crate::error::Result;
use crate::protocol::framing;
use crate::protocol::pgoutput::SourceXact;
use crate::relmap::remote::RemoteRelation;

const WRITTEN_AT: usize = 1 << 20;

/// Each part begins with its transaction and layout, so it can be read alone.
#[derive(Default)]
struct Part {
    tape: Vec<u8>,
    source: Option<SourceXact>,
    layout: Option<Rc<RemoteRelation>>,
}

#[derive(Default)]
pub struct Backlogs {
    parts: FxHashMap<i64, Part>,
    bytes: usize,
}

impl Backlogs {
    pub fn add(
        &mut self,
        table_id: i64,
        source: SourceXact,
        layout: &Rc<RemoteRelation>,
        message: &[u8],
    ) -> Result<()> {
        let part = self.parts.entry(table_id).or_default();
        if part.source.replace(source) != Some(source) {
            framing::append(&mut part.tape, &source.encode());
        }
        if part
            .layout
            .replace(layout.clone())
            .is_none_or(|last| !Rc::ptr_eq(&last, layout))
        {
            framing::append(&mut part.tape, &layout.message);
        }
        framing::append(&mut part.tape, message);
        self.bytes += message.len();
        if self.bytes >= WRITTEN_AT {
            self.write()
        } else {
            Ok(())
        }
    }

    pub fn write(&mut self) -> Result<()> {
        std::mem::take(self)
            .parts
            .into_iter()
            .try_for_each(|(table_id, part)| MessageStore::Backlog.append(table_id, &part.tape))
    }
}
