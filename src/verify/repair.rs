//! Making the rows that a comparison found different equal to the provider's.

use rustc_hash::FxHashMap;

use super::{Comparison, Side};
use crate::apply::timestamp;
use crate::catalog::conflicts;
use crate::catalog::subscription::Subscription;
use crate::cell::Cell;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::provider::Provider;
use crate::quote::{self, identifier};
use crate::relmap::{self, AttrMap, as_replica};
use crate::writer::ReplicatedRow;

impl Comparison<'_> {
    /// The table is locked against the worker, and the provider's transaction still sees what was
    /// compared.
    pub(super) fn repair(
        &self,
        subscription: &Subscription,
        provider: &mut Provider,
        keys: &[i64],
    ) -> Result<()> {
        let (keys, columns) = (
            quote::list(keys, |key| key.to_string()),
            &self.remote.columns,
        );
        // Casts to text are not always the type's own text form, which is what the writer reads.
        let values = quote::list(columns, |column| {
            format!(
                "CASE WHEN {0} IS DISTINCT FROM NULL THEN format('%s', {0}) END",
                identifier(&column.name)
            )
        });
        type Rows = Vec<(i64, Vec<Option<String>>)>;
        let [here, there]: [Rows; 2] = self.ask(provider, |Side { source, key, .. }| {
            format!("SELECT json_build_array({key}, ARRAY[{values}]::text[]) FROM {source} AND {key} = ANY ('{{{keys}}}'::int8[])")
        })?;
        let mut groups: FxHashMap<i64, [Vec<Vec<Option<String>>>; 2]> = FxHashMap::default();
        for (side, rows) in [here, there].into_iter().enumerate() {
            rows.into_iter()
                .for_each(|(key, row)| groups.entry(key).or_default()[side].push(row));
        }
        // Rows that both sides have, as twins in a table with no key, are left alone.
        for [here, there] in groups.values_mut() {
            here.retain(|row| {
                there
                    .iter()
                    .position(|other| other == row)
                    .map(|at| there.swap_remove(at))
                    .is_none()
            });
        }
        conflicts::mark_transaction_as_own(subscription.id)?;
        let write = || {
            let mut writer = relmap::open_table(&subscription.options, self.table)?;
            let descriptor = writer.descriptor().clone();
            let positions: Vec<usize> = AttrMap::for_published(self.remote, &descriptor)?
                .positions()
                .collect();
            writer.set_key_columns(&positions)?;
            let row = |values: &Vec<Option<String>>| {
                let mut row = ReplicatedRow::new(&descriptor);
                for (&position, value) in positions.iter().zip(values) {
                    match value {
                        Some(text) => row.set_str(position, text)?,
                        None => row.set(position, Cell::Null)?,
                    };
                }
                Ok::<_, Error>(row)
            };
            // Extra rows go first, since they may hold unique values that others need.
            let (pairs, others): (Vec<_>, Vec<_>) = groups
                .values()
                .partition(|[here, there]| here.len() == 1 && there.len() == 1);
            others
                .iter()
                .flat_map(|[here, _]| here)
                .try_for_each(|old| writer.delete(&row(old)?).map(drop))?;
            let mut inserts: Vec<_> = others.iter().flat_map(|[_, there]| there).collect();
            for [here, there] in pairs {
                let (old, new) = (row(&here[0])?, row(&there[0])?);
                let found = writer.find(&old)?;
                if let Some(found) = found.as_ref().filter(|found| {
                    writer
                        .find_conflicts(&new, Some(found))
                        .is_ok_and(|r| r.is_empty())
                }) {
                    writer.update_found(found, &new)?;
                } else {
                    writer.delete(&old)?;
                    inserts.push(&there[0]);
                }
            }
            inserts
                .into_iter()
                .try_for_each(|new| writer.insert(&row(new)?))
        };
        subscription
            .home_origin()?
            .attribute(Lsn::ZERO, timestamp(server::now())?, || {
                as_replica(subscription, write)
            })
    }
}
