//! Logging events for which no trigger fires.

use pgrx::pg_sys::Oid;

use super::log::take_source_index;
use super::route::{InboxSource, Route};
use super::sink::{Envelope, Sink, as_owner};
use crate::error::Result;
use crate::pg::backend::change_encoder::EncodedChange;
use crate::pg::backend::row_change::RowChange;
use crate::pg::watch::Watch;

/// Logs changes of one table, which is the source's or a partition of it.
pub struct Direct<'a> {
    source: &'a InboxSource,
    inbox: Oid,
    route: Option<Route>,
    sink: Option<Sink>,
    change: EncodedChange,
    count: u64,
}

impl<'a> Direct<'a> {
    pub fn new(source: &'a InboxSource, inbox: Oid) -> Self {
        Direct {
            source,
            inbox,
            route: None,
            sink: None,
            change: EncodedChange::default(),
            count: 0,
        }
    }

    pub fn write(&mut self, row: &RowChange) -> Result<()> {
        let route = match &mut self.route {
            Some(route) => route,
            none => none.insert(Route::new(self.source, self.inbox, row, Watch::new())?),
        };
        route.encoder.encode(row, &mut self.change);
        let _owner = as_owner(route.inbox_owner);
        let sink = match &mut self.sink {
            Some(sink) => sink,
            none => none.insert(Sink::open(route)?),
        };
        let envelope = Envelope {
            operation: row.operation(),
            id: None,
            source_index: take_source_index(self.inbox),
            moved_from: None,
        };
        self.count += 1;
        sink.write(route, &self.change, envelope)
    }

    /// Returns how many events it logged.
    pub fn finish(self) -> u64 {
        let _owner = self.sink.as_ref().map(|sink| as_owner(sink.owner()));
        drop(self.sink);
        self.count
    }
}
