//! What `newest_wins` must ask beyond the two rows, for two servers that follow each other to end equal.

use std::collections::hash_map::Entry;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::{self, tombstones};
use crate::cell::Cell;
use crate::error::Result;
use crate::mapping::{self, Projector};
use crate::pg::backend::spi::{self, Plan};
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::provider::rows::printed;
use crate::quote::{self, identifier, literal};
use crate::relmap::{self, AttrMap};
use crate::writer::{RelationWriter, ReplicatedRow};

/// Runs a query over `k`, which has the row's values of these columns, as the role that writes the table.
fn over_key<T: serde::de::DeserializeOwned>(
    subscription: &Subscription,
    writer: &mut RelationWriter,
    row: &ReplicatedRow,
    key: &[(String, String)],
    select: &str,
) -> Result<Option<T>> {
    let mut only_key = writer.new_replicated_row();
    for (name, _) in key {
        only_key.set(name.as_str(), row.get(name.as_str())?)?;
    }
    let columns = quote::list(key, |(name, data_type)| {
        format!("{} {data_type}", identifier(name))
    });
    let sql = format!("SELECT {select} FROM jsonb_to_record($1::jsonb) AS k ({columns})");
    let json = writer.to_json(&only_key)?;
    let _owner = relmap::as_writer_of(subscription, writer.descriptor().oid())?;
    Ok(catalog::with_safe_names(|| spi::query(&sql, &[&json], Plan::Keep))?.pop())
}

#[derive(Default)]
pub(super) struct TwoWay {
    /// The columns of each table's tombstones. It lasts for one local transaction.
    keys: FxHashMap<Oid, Vec<(String, String)>>,
    provider: Option<(Provider, Vec<PublishedTable>)>,
}

impl TwoWay {
    /// What the tombstones know the row by. `None` for a table with no key.
    pub fn key_hash(
        &mut self,
        subscription: &Subscription,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
    ) -> Result<Option<i64>> {
        let table = writer.descriptor().oid();
        let key = match self.keys.entry(table) {
            Entry::Occupied(known) => &*known.into_mut(),
            Entry::Vacant(new) => new.insert(tombstones::key_of(table)?),
        };
        if key.is_empty() {
            return Ok(None);
        }
        let columns = quote::list(key, |it| format!("k.{}", identifier(&it.0)));
        over_key(
            subscription,
            writer,
            row,
            key,
            &format!("hash_record_extended(ROW({columns}), 0)"),
        )
    }

    /// The row with the large values that its update left out, as the provider has them now. If they
    /// have changed since, the stream will bring that. `None` if the provider no longer has the row.
    pub fn complete(
        &mut self,
        subscription: &Subscription,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
    ) -> Result<Option<ReplicatedRow>> {
        let (provider, published) = match &mut self.provider {
            Some(known) => known,
            absent => {
                let mut provider = subscription.connect(Purpose::Check)?;
                let published = mapping::published_tables(subscription, &mut provider)?;
                absent.insert((provider, published))
            }
        };
        let table = writer.descriptor().oid();
        let sql = "SELECT remote_oid FROM inflow.subscription_table WHERE (subscription_id, relation) = ($1, $2::regclass)";
        let oid = catalog::first::<u32>(sql, &[&subscription.id, &table])?;
        let Some(remote) = published.iter().find(|it| Some(it.oid) == oid) else {
            return Ok(None);
        };
        let (map, raw) = (
            AttrMap::for_published(remote, writer.descriptor())?,
            remote.raw(),
        );
        let mut key = Vec::new();
        for name in &raw.key {
            let Some(position) = remote
                .stored_as(name)
                .and_then(|it| map.local().position(it))
            else {
                return Ok(None);
            };
            let column = &map.local().columns()[position];
            key.push((
                column.name().to_owned(),
                catalog::value("SELECT format_type($1, -1)", &[&column.type_oid()])?,
            ));
        }
        if key.is_empty() {
            return Ok(None);
        }
        let texts = quote::list(&key, |it| printed(&format!("k.{}", identifier(&it.0))));
        let select = format!("ARRAY[{texts}]::text[]");
        let texts: Vec<Option<String>> =
            over_key(subscription, writer, row, &key, &select)?.unwrap_or_default();
        let equal = |(name, value): (&String, &Option<String>)| {
            format!(
                " AND {} = {}",
                identifier(name),
                value.as_deref().map_or("NULL".to_owned(), literal)
            )
        };
        let (values, condition) = (
            quote::list(&raw.columns, |it| printed(&identifier(&it.name))),
            String::from_iter(raw.key.iter().zip(&texts).map(equal)),
        );
        let sql = format!(
            "SELECT ARRAY[{values}]::text[] FROM {}{condition}",
            remote.source()
        );
        let Some(mut values) = provider.query::<Vec<Option<String>>>(&sql)?.pop() else {
            return Ok(None);
        };
        if let Some(projector) = Projector::for_copy(&subscription.options, remote, table)? {
            values = projector.texts(&values)?;
        }
        let mut whole = row.clone();
        for (position, value) in map
            .positions()
            .zip(values)
            .filter(|it| row.cells.get(it.0) == Cell::Unsent)
        {
            match value {
                Some(text) => whole.set_str(position, &text)?,
                None => whole.set(position, Cell::Null)?,
            };
        }
        Ok(Some(whole))
    }
}
