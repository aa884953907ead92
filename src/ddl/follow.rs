//! `follow_schema`: bringing local tables up to the provider's present ones.
//!
//! The work is cut into small transactions. Each stores the part of the picture that it has dealt
//! with, and asks for the heals that it calls for, so a crash between two loses nothing. One that
//! fails leaves its tables *unsettled*: they keep their old picture, and take only changes that fit
//! it, while all others go on.

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{columns, names, parents, partitions, repartitioned, run, types};
use crate::catalog::layout::KnownLayout;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{self, Table};
use crate::catalog::{self, former_tables};
use crate::error::{Report, Result, failure};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::mapping;
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::provider::mapped::Alias;
use crate::provider::picture::{Formerly, Picture};
use crate::provider::publications::PublishedTable;
use crate::relmap::ExtraRows;
use crate::shmem::SharedState;

/// What a look at the provider's catalog has come to.
pub struct Look {
    /// Every change to the schema before this has been seen.
    pub position: Lsn,
    pub unsettled: Vec<Unsettled>,
}

pub struct Unsettled {
    /// Local tables. There are none where a new table could not be made.
    pub tables: Vec<Oid>,
    pub cause: Report,
}

/// One look, while it is under way.
pub(super) struct Round<'a> {
    pub subscription: &'a Subscription,
    pub picture: &'a Picture,
    pub provider: Provider,
    /// How far the stream has come.
    pub applied: Lsn,
    /// Those that were subscribed before the picture was taken, or that this round has added.
    pub tables: Vec<Table>,
    /// The OIDs of those that are subscribed there, but dropped here.
    pub dropped_here: FxHashSet<u32>,
    published: FxHashMap<u32, &'a PublishedTable>,
    position_after: Option<Lsn>,
    unsettled: Vec<Unsettled>,
    /// `tables` is to be read again, for these local tables too.
    stale: Option<Vec<Oid>>,
    /// Other subscriptions, whose workers must hear of the commit.
    disturbed: Vec<i64>,
}

pub fn catch_up(subscription: &Subscription, applied: Lsn) -> Result<Look> {
    let id = subscription.id;
    let (tables, formers) = transaction(|| Ok((tables::load(id)?, former_tables::load(id)?)))?;
    let mut provider = subscription.connect(Purpose::Schema)?;
    let position = provider.status()?.position;
    let shapes = tables.iter().flat_map(|it| &it.remote_layout.shape);
    let partitions = shapes
        .flat_map(|it| &it.family)
        .filter(|it| it.link.is_some());
    let formerly = Formerly {
        published: tables
            .iter()
            .chain(&formers)
            .map(|it| it.remote_oid)
            .collect(),
        partitions: partitions.map(|it| it.oid).collect(),
    };
    let picture = mapping::picture_with(subscription, &mut provider, &formerly)?;
    let published: FxHashMap<_, _> = picture.tables.iter().map(|it| (it.oid, it)).collect();
    let is_unchanged = |table: &Table| {
        let layout = &table.remote_layout;
        match published.get(&table.remote_oid) {
            Some(remote) => {
                layout.is_picture_of(remote) && !layout.is_unplaced && layout.left_at.is_none()
            }
            None => layout.left_at.is_some() && table.has_had_copy(),
        }
    };
    let still_published = tables
        .iter()
        .filter(|it| published.contains_key(&it.remote_oid));
    if still_published.count() == published.len() && tables.iter().all(is_unchanged) {
        return Ok(Look {
            position,
            unsettled: Vec::new(),
        });
    }
    let mut round = Round {
        subscription,
        picture: &picture,
        provider,
        applied,
        tables,
        dropped_here: FxHashSet::default(),
        published,
        position_after: None,
        unsettled: Vec::new(),
        stale: None,
        disturbed: Vec::new(),
    };
    round.leave_out_dropped()?;
    // Partitions leave under the names that they had, and join once their parents have the columns.
    for part in [
        types::follow,
        repartitioned::follow,
        partitions::detach,
        names::follow,
        columns::follow,
        parents::follow,
        partitions::place,
    ] {
        part(&mut round)?;
        round.reload()?;
    }
    Ok(Look {
        position,
        unsettled: round.unsettled,
    })
}

impl<'a> Round<'a> {
    /// Their changes are an error of the stream, which says what to do.
    fn leave_out_dropped(&mut self) -> Result<()> {
        let sql = "SELECT remote_oid FROM inflow.subscription_table
                   WHERE subscription_id = $1 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = relation)";
        let dropped = transaction(|| catalog::query::<u32>(sql, &[&self.subscription.id]))?;
        self.dropped_here = dropped
            .into_iter()
            .filter(|it| self.published.contains_key(it))
            .collect();
        self.tables
            .retain(|table| !self.dropped_here.contains(&table.remote_oid));
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        if let Some(added) = self.stale.take() {
            let wanted: FxHashSet<Oid> =
                self.tables.iter().map(Table::local).chain(added).collect();
            self.tables = transaction(|| tables::load(self.subscription.id))?;
            self.tables.retain(|table| wanted.contains(&table.local()));
        }
        Ok(())
    }

    pub fn published(&self, oid: u32) -> Option<&'a PublishedTable> {
        self.published.get(&oid).copied()
    }

    /// A position after all that the picture shows.
    pub fn position_after(&mut self) -> Result<Lsn> {
        match self.position_after {
            Some(position) => Ok(position),
            None => Ok(*self
                .position_after
                .insert(self.provider.position_after_commits()?)),
        }
    }

    pub fn is_unsettled(&self, table: &Table) -> bool {
        self.is_local_unsettled(table.local())
    }

    pub fn is_all_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub fn is_local_unsettled(&self, table: Oid) -> bool {
        self.unsettled.iter().any(|it| it.tables.contains(&table))
    }

    /// Runs `work` in a transaction. If that fails, or one of `tables` is unsettled already, they
    /// all are.
    pub fn attempt(
        &mut self,
        tables: &[Table],
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let locals: Vec<Oid> = tables.iter().map(Table::local).collect();
        let holds_one = |it: &&mut Unsettled| it.tables.iter().any(|table| locals.contains(table));
        if let Some(earlier) = self.unsettled.iter_mut().find(holds_one) {
            earlier.tables.extend(locals);
            return Ok(());
        }
        match run::politely(self.subscription, || work(self)) {
            Ok(()) => {
                self.stale.get_or_insert_default();
                let find = |id| SharedState::find(server::database(), id);
                let others = self.disturbed.drain(..).filter_map(find);
                others.for_each(|other| other.announce_change());
            }
            Err(error) if ErrorClass::of(error.sqlstate()) == ErrorClass::Connection => {
                return Err(error);
            }
            Err(error) => self.unsettled.push(Unsettled {
                tables: locals,
                cause: error.into_report(),
            }),
        }
        Ok(())
    }

    /// The table's present row, locked.
    pub fn lock(&self, table: &Table) -> Result<Table> {
        if table.is_former() {
            return Ok(table.clone());
        }
        table
            .lock_if_unchanged(self.subscription.id)?
            .ok_or_else(|| {
                failure!(
                    ERRCODE_T_R_SERIALIZATION_FAILURE,
                    "It is tried again by itself.",
                    "table \"{}\" was refreshed while its schema was followed",
                    table.label()
                )
            })
    }

    /// Stores the picture of a locked table, and with a reason has it healed.
    pub fn save(&self, table: &Table, heal: Option<String>) -> Result<()> {
        match heal {
            Some(reason) => start_heal(self.subscription, table, &reason),
            None => table.save_layout(),
        }
    }

    /// Tells the table's other subscriptions that its columns have new names. One with a source goes on
    /// under those, until its provider has them too. Where names have changed hands, the values of any
    /// other are under names that mean something else to its provider.
    pub fn tell_others(
        &mut self,
        table: &Table,
        renames: &[(String, String)],
        is_healed: bool,
        is_name_reused: bool,
    ) -> Result<()> {
        let sql =
            "SELECT json_build_array(subscription_id, remote_oid) FROM inflow.subscription_table
                   WHERE relation = $1 AND subscription_id <> $2 FOR UPDATE";
        for (id, remote_oid) in catalog::query(sql, &[&table.local(), &self.subscription.id])? {
            let Some((other, mut theirs)) =
                Subscription::by_id(id)?.zip(tables::load_one(id, remote_oid)?)
            else {
                continue;
            };
            let takes_aliases =
                other.options.follow_schema && !other.options.mapping.source.is_empty();
            if takes_aliases {
                add_aliases(&mut theirs.remote_layout, renames);
                theirs.save_layout()?;
            }
            if is_name_reused || (is_healed && !takes_aliases) {
                start_heal(
                    &other,
                    &theirs,
                    "another subscription has renamed its columns",
                )?;
            }
            self.disturbed.push(id);
        }
        Ok(())
    }

    pub fn add(&mut self, table: &Table) -> Result<()> {
        self.stale.get_or_insert_default().push(table.local());
        table.insert_with_backlog(self.subscription.id)
    }
}

fn add_aliases(layout: &mut KnownLayout, renames: &[(String, String)]) {
    let aliases = &mut layout.binding.get_or_insert_default().aliases;
    for column in layout.columns.iter_mut().filter(|it| !it.vanished) {
        let Some((from, to)) = renames.iter().find(|it| it.0 == column.name) else {
            continue;
        };
        let earlier = aliases
            .extract_if(.., |it| it.number == column.number)
            .next();
        aliases.push(Alias {
            number: column.number,
            theirs: earlier.map_or(from.clone(), |it| it.theirs),
            ours: to.clone(),
        });
        column
            .former_names
            .push(std::mem::replace(&mut column.name, to.clone()));
    }
}

/// Whether the rule of ownership lets `follow_schema` remove all of the table's rows.
pub fn owns_rows(
    subscription: &Subscription,
    table: &Table,
    now: Option<&PublishedTable>,
) -> Result<bool> {
    Ok(subscription.options.mapping.source.is_empty() && removes_rows(subscription, table, now)?)
}

/// The same for those of its rows that have the subscription's source.
pub fn removes_rows(
    subscription: &Subscription,
    table: &Table,
    now: Option<&PublishedTable>,
) -> Result<bool> {
    let then = table
        .remote_layout
        .shape
        .as_ref()
        .map(|it| it.publishes_deletes);
    let publishes_deletes = now.map(|it| it.publishes_deletes).or(then).unwrap_or(false);
    Ok(ExtraRows::unasked(&subscription.options, table, publishes_deletes)? == ExtraRows::Remove)
}

/// The row must be locked. `reason` is worded to follow "because".
pub fn start_heal(subscription: &Subscription, table: &Table, reason: &str) -> Result<()> {
    let verb = if table.has_had_copy() {
        "heal"
    } else {
        "start anew on"
    };
    subscription.log(format_args!(
        "will {verb} table \"{}\", because {reason}",
        table.label()
    ));
    table.heal(subscription.id)
}
