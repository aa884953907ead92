//! Logging events for which no trigger fires.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::log::take_source_index;
use super::route::Route;
use super::sink::{Envelope, Sink, as_owner};
use super::source::InboxSource;
use crate::error::Result;
use crate::pg::backend::change_encoder::EncodedChange;
use crate::pg::backend::row_change::RowChange;
use crate::pg::watch::Watch;

/// A query for the triggers of inboxes that would fire in this session.
pub const TRIGGERS: &str = r"
    SELECT tgrelid, tgname, tgtype, relowner::int8 AS owner, CASE WHEN tgparentid <> 0 THEN t.oid::int8 END AS inherited,
        ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(tgrelid)) AS lineage,
        ARRAY(SELECT convert_from(decode(argument, 'escape'), getdatabaseencoding())
              FROM unnest((string_to_array(encode(tgargs, 'escape'), E'\\000'))[:tgnargs]) AS argument) AS arguments
    FROM pg_trigger AS t JOIN pg_class ON pg_class.oid = tgrelid
    WHERE tgfoid = 'inflow.log_change'::regproc
        AND tgenabled::text IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END)";

/// A row of [`TRIGGERS`].
#[derive(Deserialize)]
pub struct Trigger {
    pub lineage: Vec<u32>,
    pub owner: u32,
    arguments: Vec<String>,
    inherited: Option<u32>,
}

impl Trigger {
    pub fn source_and_inbox(&self) -> Result<(InboxSource, Oid)> {
        let lineage: Vec<Oid> = self.lineage.iter().map(|&oid| oid.into()).collect();
        InboxSource::of_trigger(&self.arguments, &lineage, self.inherited.map(Oid::from))
    }
}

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
