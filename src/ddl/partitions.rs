//! Following partitions as they come and go, and taking in new tables.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::create::{self, Parent};
use super::follow::{Round, owns_rows, start_heal};
use super::plan::ours::LocalTable;
use super::plan::{self, Stop};
use super::{columns, local, parents, run};
use crate::catalog::layout::{KnownLayout, Owed};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{self, former_tables, run_as_user};
use crate::error::{Error, Result};
use crate::error_class::ErrorClass;
use crate::pg::report;
use crate::pg::transaction::{dry_run, subtransaction, transaction};
use crate::provider::publications::PublishedTable;
use crate::provider::shape::{Link, Member, Shape};
use crate::quote::identifier;
use crate::relmap;

/// Whether rows that join or leave `parent` are of interest to an inbox.
fn has_inbox(parent: Oid) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1 AND tgfoid = $2)";
    catalog::value(sql, &[&parent, &catalog::log_change()?])
}

fn as_writer_of<T>(
    subscription: &Subscription,
    table: Oid,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let owner: u32 = catalog::value(
        "SELECT relowner::int8 FROM pg_class WHERE oid = $1",
        &[&table],
    )?;
    let _role = run::as_writer(subscription, owner.into())?;
    work()
}

fn empty(subscription: &Subscription, table: Oid) -> Result<()> {
    let sql = format!("DELETE FROM {}", catalog::table_name(table)?);
    as_writer_of(subscription, table, || run::statement(subscription, sql))
}

/// Detaches what the provider has detached or dropped, if its rows are ours to take away. The
/// table itself stays.
pub(super) fn detach(round: &mut Round) -> Result<()> {
    let is_bound_alike = |before: &Member, now: Option<&Link>| {
        let before = before.link.as_ref();
        before.map(|it| (it.parent, &it.bound)) == now.map(|it| (it.parent, &it.bound))
    };
    let mut doubtful: Vec<(Table, Vec<Member>)> = Vec::new();
    for table in round
        .tables
        .iter()
        .filter(|it| it.remote_layout.left_at.is_none())
    {
        let now = round.published(table.remote_oid).map(|it| &it.shape);
        let link_now = |oid| now?.member(oid)?.link.as_ref();
        let family = table.remote_layout.shape.iter().flat_map(|it| &it.family);
        let moved = family.filter(|it| it.link.is_some() && !is_bound_alike(it, link_now(it.oid)));
        let moved: Vec<Member> = moved.cloned().collect();
        doubtful.extend((!moved.is_empty()).then(|| (table.clone(), moved)));
    }
    if doubtful.is_empty() {
        return Ok(());
    }
    // A table that has only left the publications is in no picture.
    let mut links = round
        .provider
        .links(doubtful.iter().flat_map(|it| &it.1).map(|it| it.oid))?;
    // That answer is later than the picture, which the rest of this look goes by.
    for member in round.picture.tables.iter().flat_map(|it| &it.shape.family) {
        links.remove(&member.oid);
        links.extend(member.link.clone().map(|link| (member.oid, link)));
    }
    for (table, mut moved) in doubtful {
        moved.retain(|member| !is_bound_alike(member, links.get(&member.oid)));
        if !moved.is_empty() {
            round.attempt(std::slice::from_ref(&table), |round| {
                detach_members(round, &table, &moved)
            })?;
        }
    }
    Ok(())
}

fn detach_members(round: &Round, table: &Table, moved: &[Member]) -> Result<()> {
    let (subscription, table) = (round.subscription, round.lock(table)?);
    let layout = &table.remote_layout;
    if local::name(table.local())?.is_none()
        || !owns_rows(subscription, &table, round.published(table.remote_oid))?
    {
        return Ok(());
    }
    let local_of = |member: &Member| match member.oid == table.remote_oid {
        true => Ok(Some(table.local())),
        false => local::find(&member.schema, &member.name),
    };
    let below = layout
        .shape
        .as_ref()
        .map_or(&[][..], |it| it.below(table.remote_oid));
    for member in moved {
        let parent = member
            .link
            .as_ref()
            .and_then(|link| layout.member(link.parent));
        let Some((child, parent)) =
            local_of(member)?.zip(parent.map(local_of).transpose()?.flatten())
        else {
            continue;
        };
        if create::place_of(child)?.parent != Some(parent.into()) {
            continue;
        }
        let is_below = below.iter().any(|it| it.oid == member.oid);
        // Its rows leave the parent, and only a delete tells the inbox so.
        if has_inbox(parent)? && (is_below || child == table.local()) {
            empty(subscription, child)?;
            if !is_below {
                start_heal(subscription, &table, "it has left its parent")?;
            }
        }
        if child == table.local() {
            parents::remember(subscription, &table, parent)?;
        }
        let (name, parent) = (catalog::table_name(child)?, catalog::table_name(parent)?);
        let sql = match local::table(child)?.is_partition {
            true => format!("ALTER TABLE {parent} DETACH PARTITION {name}"),
            false => format!("ALTER TABLE {name} NO INHERIT {parent}"),
        };
        run::statement(subscription, sql)?;
        if is_below {
            remember(subscription, &table, member, child)?;
        }
    }
    Ok(())
}

/// The partition has the root's columns under other numbers, so it is remembered by name alone.
fn remember(subscription: &Subscription, root: &Table, member: &Member, local: Oid) -> Result<()> {
    // It has the root's indexes and checks too, which a table that takes its name may lack.
    let above = root.remote_layout.member(root.remote_oid);
    let inherited = above.into_iter().flat_map(|it| &it.indexes);
    let mut alone = Member {
        oid: 0,
        link: None,
        ..member.clone()
    };
    alone
        .indexes
        .extend(inherited.filter(|it| !it.is_primary).cloned());
    let keys = alone.indexes.iter().filter(|it| it.is_primary);
    let owed = root.remote_layout.owed.as_ref().map(|_| Owed {
        indexes: keys.map(|it| it.oid).collect(),
        identity: false,
    });
    let shape = root.remote_layout.shape.clone();
    let former = Table {
        local_oid: local.into(),
        remote_oid: 0,
        remote_schema: member.schema.clone(),
        remote_name: member.name.clone(),
        remote_layout: KnownLayout {
            shape: shape.map(|shape| Shape {
                family: vec![alone],
                ..shape
            }),
            owed,
            ..root.remote_layout.clone()
        },
        ..root.clone()
    };
    former_tables::remember(subscription.id, &former)
}

/// Attaches and creates partitions, and subscribes the tables that are new.
pub(super) fn place(round: &mut Round) -> Result<()> {
    for table in round.tables.clone() {
        if let Some(remote) = round
            .published(table.remote_oid)
            .filter(|_| table.remote_layout.is_unplaced)
            && !is_root_unsettled(round, remote)?
        {
            round.attempt(std::slice::from_ref(&table), |round| {
                place_known(round, &table, remote)
            })?;
        }
    }
    let known: FxHashSet<u32> = round.tables.iter().map(|it| it.remote_oid).collect();
    // A new table may have the name, or the parent, of one that is not as it should be yet.
    let unsettled: Vec<Table> = round
        .tables
        .iter()
        .filter(|it| round.is_unsettled(it))
        .cloned()
        .collect();
    for remote in round
        .picture
        .tables
        .iter()
        .filter(|it| !known.contains(&it.oid))
    {
        let root = remote.shape.family.first().map_or(0, |it| it.oid);
        let is_related =
            |it: &Table| it.has_name_of(remote) || it.remote_layout.member(root).is_some();
        if !round.dropped_here.contains(&remote.oid)
            && !unsettled.iter().any(is_related)
            && !is_root_unsettled(round, remote)?
        {
            round.attempt(&[], |round| take_in(round, remote))?;
        }
    }
    Ok(())
}

fn is_root_unsettled(round: &Round, remote: &PublishedTable) -> Result<bool> {
    let root = transaction(|| parents::local_root(remote))?;
    Ok(root.is_some_and(|root| round.is_local_unsettled(root)))
}

fn place_known(round: &mut Round, table: &Table, remote: &PublishedTable) -> Result<()> {
    let mut table = round.lock(table)?;
    let mut is_disturbed = false;
    if local::name(table.local())? == Some((remote.schema.clone(), remote.name.clone())) {
        let is_ours = owns_rows(round.subscription, &table, Some(remote))?;
        match subtransaction(|| make_family(round, remote, is_ours.then_some(&table))) {
            Ok(disturbed) => is_disturbed = disturbed,
            // Rows find their way through the root, which the user may partition differently.
            Err(error) if remote.partitioned && !is_ours && !run::is_transient(&error) => {
                report::ereport(PgLogLevel::WARNING, error);
            }
            Err(error) => return Err(error),
        }
    }
    table.remote_layout.is_unplaced = false;
    // It may now have rows from the default partition, which a first copy would only add to.
    if is_disturbed {
        (table.is_heal, table.replace_rows) = (true, true);
    }
    round.save(
        &table,
        is_disturbed.then(|| "a table was attached with its rows".to_owned()),
    )
}

pub(super) fn has_rows(subscription: &Subscription, table: Oid) -> Result<bool> {
    let options = relmap::writer_options(&subscription.options);
    dry_run(|| relmap::as_replica(subscription, || Ok(!options.open(table)?.is_empty()?)))
}

fn take_in(round: &mut Round, remote: &PublishedTable) -> Result<()> {
    let subscription = round.subscription;
    if tables::load_one(subscription.id, remote.oid)?.is_some() {
        return Ok(());
    }
    // The publications may have gone from the root to the partitions, or back.
    let formers = former_tables::load(subscription.id)?;
    let existing = local::find(&remote.schema, &remote.name)?;
    let root = existing.map(local::root).transpose()?;
    let is_forerunner = |former: &&Table| {
        let is_namesake =
            |it: &Member| (&it.schema, &it.name) == (&former.remote_schema, &former.remote_name);
        remote.shape.member(former.remote_oid).is_some()
            || remote.shape.below(remote.oid).iter().any(is_namesake)
            || (former.remote_oid != 0 && root == Some(former.local_oid))
    };
    let forerunner = formers.iter().find(is_forerunner);
    let has_our_rows = forerunner.is_some();
    let is_strangers = !has_our_rows && existing.is_some();
    let owned = match forerunner {
        Some(former) if owns_rows(subscription, former, Some(remote))? => Some(former),
        _ => None,
    };
    let has_own_rows = match (forerunner, existing) {
        (Some(former), _) => former.remote_layout.has_own_rows,
        (None, Some(table)) => has_rows(subscription, table)?,
        (None, None) => false,
    };
    columns::add_missing(subscription, round.picture, remote)?;
    make_family(round, remote, owned)?;
    columns::add_missing(subscription, round.picture, remote)?;
    let mut table = relmap::validate_table(subscription, remote, TableState::Pending)?;
    table.remote_layout.changed_at = round.position_after()?;
    table.remote_layout.has_own_rows = has_own_rows;
    // A partition's first rows are new rows of a table that has had its copy.
    if has_our_rows || create::place_of(table.local())?.parent.is_some() {
        (table.is_heal, table.replace_rows) = (true, true);
        table.delete_extra = is_strangers.then_some(false);
    }
    // Its forerunner's key may have been dropped for this one.
    let key = remote
        .shape
        .member(remote.oid)
        .and_then(Member::primary_key);
    if let Some(key) = key.filter(|_| has_our_rows)
        && owns_rows(subscription, &table, Some(remote))?
    {
        let owed = table.remote_layout.owed.get_or_insert_default();
        owed.indexes.push(key.oid);
    }
    round.add(&table)
}

/// `owned` is the subscribed table or its forerunner, if its rows are ours. Returns whether a table that exists was
/// attached.
fn make_family(round: &mut Round, remote: &PublishedTable, owned: Option<&Table>) -> Result<bool> {
    let subscription = round.subscription;
    let (mut parents, mut is_disturbed) = (Vec::new(), false);
    create::family(round.picture, remote, &mut |parent, table, link, is_new| {
        let mut may_empty = false;
        if let Some(owned) = owned.filter(|_| !is_new) {
            let formers = former_tables::load(subscription.id)?;
            let former = formers.iter().find(|it| it.local() == table);
            may_empty = owned.local() == table || former.is_some();
            if let Some(former) = former {
                let steps =
                    plan::former::loosen(&former.remote_layout, &local::table(table)?, remote);
                run::steps(subscription, None, steps)?;
            }
        }
        is_disturbed |= !is_new;
        parents.push(parent.oid);
        Attachment {
            subscription,
            parent,
            table,
            link,
        }
        .run(may_empty)
    })?;
    // Earlier changes may put rows in a default partition that no longer takes them.
    let sql = "SELECT relid::oid::int8 FROM pg_partitioned_table, pg_partition_tree(partdefid) WHERE partrelid = ANY ($1::oid[])";
    let parents: Vec<i64> = parents.into_iter().map(|it| it.to_u32().into()).collect();
    let defaults: Vec<u32> = catalog::query(sql, &[&parents])?;
    if !defaults.is_empty() {
        for mut table in tables::load(subscription.id)? {
            if defaults.contains(&table.local_oid) && table.remote_oid != remote.oid {
                table.remote_layout.changed_at = round.position_after()?;
                table.save_layout()?;
            }
        }
    }
    Ok(is_disturbed)
}

struct Attachment<'a> {
    subscription: &'a Subscription,
    parent: &'a Parent,
    table: Oid,
    link: &'a Link,
}

impl Attachment<'_> {
    /// With `may_empty`, a heal follows that brings the table's rows back.
    fn run(&self, may_empty: bool) -> Result<()> {
        // Its rows join the parent, and only an insert tells the inbox so.
        let mut outcome = Ok(());
        if !(may_empty && has_inbox(self.parent.oid)?) {
            outcome = subtransaction(|| self.attach());
            let is_for_rows = |it: &Error| ErrorClass::of(it.sqlstate()) == ErrorClass::Data;
            if !(may_empty && outcome.as_ref().is_err_and(is_for_rows)) {
                return outcome.map_err(|error| self.explain(error));
            }
        }
        drop(outcome);
        empty(self.subscription, self.table)?;
        subtransaction(|| self.attach()).map_err(|error| self.explain(error))
    }

    fn attach(&self) -> Result<()> {
        let name = catalog::table_name(self.table)?;
        let attach = create::attach(self.parent, &name, self.link)?;
        let (parent, child) = (local::table(self.parent.oid)?, local::table(self.table)?);
        let _role = match parent.owner == child.owner {
            true => run::as_writer(self.subscription, parent.owner.into())?,
            false => None,
        };
        let extra = child
            .columns
            .iter()
            .filter(|it| parent.column(&it.name).is_none());
        let fix: Vec<String> = extra
            .map(|it| format!("ALTER TABLE {name} DROP COLUMN {}", identifier(&it.name)))
            .collect();
        if !fix.is_empty() && !self.parent.by_inheritance {
            let problem = format!(
                "table {name} is now a partition of {}, which lacks some of its columns",
                parent.name
            );
            return Err(run::stop(Stop { problem, fix }, &[]));
        }
        for wanted in &parent.columns {
            let (column, data_type) = (identifier(&wanted.name), &wanted.type_name);
            let alter = |action: String| run_as_user(&format!("ALTER TABLE {name} {action}"));
            let own = child.column(&wanted.name);
            match own {
                None => alter(format!("ADD COLUMN {column} {data_type}"))?,
                Some(own) if own.type_name == *data_type => 0,
                Some(_) => alter(format!(
                    "ALTER {column} DROP DEFAULT, ALTER {column} TYPE {data_type} USING {column}::text::{data_type}"
                ))?,
            };
            if wanted.not_null_in.is_some() && own.is_none_or(|it| it.not_null_in.is_none()) {
                alter(format!("ALTER {column} SET NOT NULL"))?;
            }
        }
        self.conform_constraints(&parent, &child)?;
        match subtransaction(|| run_as_user(&attach)) {
            Err(error) if error.sqlstate() == pgrx::PgSqlErrorCode::ERRCODE_CHECK_VIOLATION => {
                self.split_default(&name, &attach, error)?;
            }
            outcome => drop(outcome?),
        }
        self.subscription
            .log(format_args!("follows the schema: {attach}"));
        Ok(())
    }

    /// A table can be attached only with its parent's checks, and with no other primary key.
    fn conform_constraints(&self, parent: &LocalTable, child: &LocalTable) -> Result<()> {
        let keys = parent.primary_key().zip(child.primary_key());
        if let Some((_, own)) = keys.filter(|(wanted, own)| wanted.key != own.key) {
            run_as_user(&own.drop)?;
        }
        let sql = "SELECT format('ALTER TABLE %s ADD CONSTRAINT %I %s', $2::regclass, conname, pg_get_constraintdef(oid))
                   FROM pg_constraint WHERE conrelid = $1 AND contype = 'c' AND NOT connoinherit
                       AND conname NOT IN (SELECT conname FROM pg_constraint WHERE conrelid = $2)";
        let missing: Vec<String> = catalog::query(sql, &[&self.parent.oid, &self.table])?;
        missing
            .iter()
            .try_for_each(|sql| run_as_user(sql).map(drop))
    }

    /// Moves the default partition's rows that now belong in the table. Both are detached
    /// meanwhile, so no trigger of the parent's takes that for a change.
    fn split_default(&self, name: &str, attach: &str, cause: Error) -> Result<()> {
        let sql = "SELECT partdefid::regclass::text FROM pg_partitioned_table WHERE partrelid = $1 AND partdefid <> 0";
        let Some(default) = catalog::first::<String>(sql, &[&self.parent.oid])? else {
            return Err(cause);
        };
        let parent = &self.parent.name;
        run_as_user(&format!("ALTER TABLE {parent} DETACH PARTITION {default}"))?;
        let condition: String = dry_run(|| {
            run_as_user(attach)?;
            catalog::value("SELECT pg_get_partition_constraintdef($1)", &[&self.table])
        })?;
        let sql = "SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                   WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";
        let columns: String = catalog::value(sql, &[&self.table])?;
        // A table that comes with rows of its own may have these already.
        run_as_user(&format!(
            "WITH moved AS (DELETE FROM {default} WHERE {condition} RETURNING {columns})
             INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE TABLE moved ON CONFLICT DO NOTHING"
        ))?;
        run_as_user(attach)?;
        run_as_user(&format!(
            "ALTER TABLE {parent} ATTACH PARTITION {default} DEFAULT"
        ))
        .map(drop)
    }

    /// A partition that the provider has dropped stays where its rows are not ours to remove, and
    /// can then be in the way of a new one.
    fn explain(&self, error: Error) -> Error {
        if error.sqlstate() != pgrx::PgSqlErrorCode::ERRCODE_INVALID_OBJECT_DEFINITION {
            return error;
        }
        let sql = "SELECT format('ALTER TABLE %s DETACH PARTITION %s', inhparent::regclass, inhrelid::regclass)
                   FROM pg_inherits JOIN pg_class AS c ON c.oid = inhrelid
                   WHERE inhparent = $1 AND strpos($2, '\"' || relname || '\"') > 0";
        let problem = error.to_string();
        match catalog::query::<String>(sql, &[&self.parent.oid, &problem]) {
            Ok(fix) if !fix.is_empty() => run::stop(Stop { problem, fix }, &[]),
            _ => error,
        }
    }
}
