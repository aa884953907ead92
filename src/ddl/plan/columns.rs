//! Columns, which are paired by the provider's numbers.
//!
//! The provider's catalog is ahead of the stream. A change from before a column was added gets that
//! column's value for older rows as its default, and `relmap::align` finds a column under its
//! former name. Where either could go wrong, the table is healed.

use pgrx::pg_sys::TEXTOID;

use super::fits::fits_in;
use super::ours::{LocalColumn, LocalIndex};
use super::table::{Situation, TablePlan};
use super::{IfRefused, Stage, Step, Stop, alter_column, name_aside, rename_column, untangle};
use crate::catalog::layout::KnownColumn;
use crate::error::Result;
use crate::provider::publications::PublishedColumn;
use crate::quote::{identifier, literal};

pub(super) struct ColumnPlanner<'a> {
    situation: &'a Situation<'a>,
    plan: &'a mut TablePlan,
    /// Local names, present and future.
    renames: Vec<(String, String)>,
}

impl<'a> ColumnPlanner<'a> {
    pub(super) fn new(situation: &'a Situation<'a>, plan: &'a mut TablePlan) -> Self {
        ColumnPlanner {
            situation,
            plan,
            renames: Vec::new(),
        }
    }

    pub(super) fn run(mut self) -> Result<()> {
        let Situation { old, new, ours, .. } = *self.situation;
        let mut added = Vec::new();
        let mut has_lost_one = !self.fleeting().is_empty();
        for before in old
            .live_columns()
            .filter(|it| self.situation.now(it).is_none())
        {
            has_lost_one = true;
            self.allow_nulls(&before.name);
            self.leave_strict_domain(&before.name);
        }
        for column in &new.columns {
            let Some(before) = old.live_columns().find(|it| it.number == column.number) else {
                added.push(column);
                continue;
            };
            let has_new_type = (before.type_oid, before.typmod) != (column.type_oid, column.typmod);
            let has_new_name = before.name != column.name;
            // It may have been renamed here already, by hand or by another subscription.
            match ours.column(&before.name).or(ours.column(&column.name)) {
                Some(local) => self.follow(before, column, local)?,
                None if has_new_type || has_new_name => added.push(column),
                None => {}
            }
            if has_new_type && !self.keeps_values(before, column) {
                let reason = format!("column \"{}\" has a new type", column.name);
                self.plan.heal_because(reason);
            }
        }
        self.rename();
        self.plan.renames.clone_from(&self.renames);
        for column in &added {
            self.add(column)?;
        }
        self.picture();
        let has_new_name = |before: &KnownColumn| {
            let now = self.situation.now(before);
            now.is_some_and(|now| now.name != before.name)
        };
        if has_lost_one && (!added.is_empty() || old.live_columns().any(has_new_name)) {
            let reason = "columns came and went, and earlier changes do not say which they mean";
            self.plan.heal_because(reason.to_owned());
        }
        Ok(())
    }

    /// The numbers of columns that came and went between the two pictures.
    fn fleeting(&self) -> Vec<i16> {
        let dropped = self.situation.new.dropped_numbers.iter().copied();
        dropped
            .filter(|&it| it > self.situation.old.last_number)
            .collect()
    }

    /// A rewrite may have had a USING clause, of which the catalog keeps no trace.
    fn keeps_values(&self, before: &KnownColumn, now: &PublishedColumn) -> bool {
        let (from, to) = (before.type_oid.into(), now.type_oid.into());
        !self.situation.has_new_file() && fits_in((from, before.typmod), (to, now.typmod))
    }

    fn follow(
        &mut self,
        before: &KnownColumn,
        now: &PublishedColumn,
        local: &LocalColumn,
    ) -> Result<()> {
        if before.not_null && !now.not_null {
            self.allow_nulls(&local.name);
        }
        if (before.type_oid, before.typmod) != (now.type_oid, now.typmod) {
            self.retype(before, now, local)?;
        }
        if local.name != now.name {
            self.renames.push((local.name.clone(), now.name.clone()));
        }
        Ok(())
    }

    /// The indexes that keep a column NOT NULL.
    fn keys_with(&self, name: &str) -> Vec<&'a LocalIndex> {
        let keys = self.situation.ours.indexes.iter();
        keys.filter(|it| (it.is_primary || it.is_identity) && it.key.iter().any(|it| it == name))
            .collect()
    }

    fn allow_nulls(&mut self, name: &str) {
        let ours = self.situation.ours;
        let Some(table) = ours.column(name).and_then(|it| it.not_null_in.as_ref()) else {
            return;
        };
        for key in self.keys_with(name) {
            self.plan.add(Stage::DropConstraint, key.drop.clone());
        }
        let sql = |table| alter_column(table, name, "DROP NOT NULL");
        self.plan.add(Stage::AllowNulls, sql(table));
        // From 18, a child's own constraint outlasts its parent's.
        if *table != ours.name && !ours.is_partition {
            self.plan.add(Stage::AllowNulls, sql(&ours.name));
        }
    }

    /// For a column that the provider no longer fills.
    fn leave_strict_domain(&mut self, name: &str) {
        let local = self.situation.ours.column(name);
        if let Some(local) = local.filter(|it| !it.has_default)
            && let Some(base) = &local.type_that_takes_nulls
        {
            let sql = alter_column(&local.table, name, &format!("TYPE {base}"));
            self.plan.steps.push(Step {
                column: Some((local.table.clone(), name.to_owned())),
                ..Step::new(Stage::Retype, sql)
            });
        }
    }

    fn retype(
        &mut self,
        before: &KnownColumn,
        now: &PublishedColumn,
        local: &LocalColumn,
    ) -> Result<()> {
        let ours = self.situation.ours;
        let is_alike = (local.type_oid, local.typmod) == (before.type_oid, before.typmod);
        if !is_alike && local.type_oid == TEXTOID.to_u32() {
            return Ok(());
        }
        let wanted = (self.situation.type_of)(now)?;
        let here = (local.type_oid.into(), local.typmod);
        let there = (wanted.oid.into(), now.typmod);
        let is_needless = fits_in(there, here);
        // A narrower type could cut values that no heal would bring back.
        if here == there || (is_needless && !(is_alike && ours.owns_rows)) {
            return Ok(());
        }
        let (table, column, name) = (&local.table, identifier(&local.name), &wanted.name);
        let retype = format!("TYPE {name}{}", wanted.collate);
        let using = |value: String| {
            let rest = format!("DROP DEFAULT, ALTER COLUMN {column} {retype} USING {value}");
            alter_column(table, &local.name, &rest)
        };
        if ours.has_other_sources && !fits_in(here, there) && there.0 != TEXTOID {
            let problem = format!(
                "column {column} of {table} is now {name} there, which could cut the values of other providers that have yet to change it"
            );
            self.stop(problem, using(format!("{column}::{name}")));
            return Ok(());
        }
        let if_refused = if is_needless {
            IfRefused::GoOn
        } else {
            IfRefused::Advise(self.give_up_values(local, &retype))
        };
        self.plan.steps.push(Step {
            stage: Stage::Retype,
            sql: alter_column(table, &local.name, &retype),
            fallbacks: vec![
                using(format!("{column}::{name}")),
                using(format!("{column}::text::{name}")),
            ],
            if_refused,
            column: Some((table.clone(), local.name.clone())),
        });
        Ok(())
    }

    /// For values that no cast converts. The heal brings new ones.
    fn give_up_values(&self, local: &LocalColumn, retype: &str) -> Vec<String> {
        let (ours, table) = (self.situation.ours, &local.table);
        let alter = |table: &str, action: &str| alter_column(table, &local.name, action);
        let keys = self.keys_with(&local.name);
        let mut fix = Vec::new();
        if ours.owns_rows && !keys.is_empty() {
            let delete = format!("DELETE FROM {table}");
            // As a replica, it sets off no foreign key's action. In one statement, it cannot run
            // without that.
            let block = format!("BEGIN SET LOCAL session_replication_role = replica;{delete};END");
            fix.push(match ours.is_referenced {
                true => format!("DO {}", literal(&block)),
                false => delete,
            });
        } else {
            fix.extend(keys.iter().map(|key| key.drop.clone()));
            fix.extend(
                local
                    .not_null_in
                    .iter()
                    .map(|it| alter(it, "DROP NOT NULL")),
            );
        }
        if ours.owns_rows {
            fix.extend(local.has_default.then(|| alter(table, "DROP DEFAULT")));
            fix.push(alter(table, &format!("{retype} USING NULL")));
        } else {
            fix.push(self.move_aside(local));
        }
        fix
    }

    fn move_aside(&self, local: &LocalColumn) -> String {
        let Situation { new, ours, .. } = *self.situation;
        let is_taken = |name: &str| {
            ours.column(name).is_some() || new.columns.iter().any(|it| it.name == name)
        };
        rename_column(
            &local.table,
            &local.name,
            &name_aside(&local.name, is_taken),
        )
    }

    /// The local column that has this name, and will keep it.
    fn holder(&self, name: &str) -> Option<&'a LocalColumn> {
        let is_vacated = self.renames.iter().any(|(from, _)| from == name);
        self.situation.ours.column(name).filter(|_| !is_vacated)
    }

    fn stop_for_name(&mut self, holder: &LocalColumn) {
        let fix = self.move_aside(holder);
        let problem = format!(
            "the name of column \"{}\" of {} now belongs to another column there",
            holder.name, holder.table
        );
        self.stop(problem, fix);
    }

    /// A plan has one stop, with the first problem and every fix.
    fn stop(&mut self, problem: String, fix: String) {
        let stop = self.plan.stop.get_or_insert(Stop {
            problem,
            fix: Vec::new(),
        });
        stop.fix.push(fix);
    }

    fn rename(&mut self) {
        let ours = self.situation.ours;
        for (_, to) in self.renames.clone() {
            if let Some(holder) = self.holder(&to) {
                self.stop_for_name(holder);
            }
        }
        let mut table = ours.name.as_str();
        let mut tables_of_interim = Vec::new();
        for (from, to) in untangle(&self.renames) {
            let interim = tables_of_interim.iter().find(|(name, _)| *name == from);
            if let Some(found) = ours
                .column(&from)
                .map(|it| it.table.as_str())
                .or(interim.map(|it| it.1))
            {
                table = found;
            }
            self.plan
                .add(Stage::Rename, rename_column(table, &from, &to));
            tables_of_interim.push((to, table));
        }
    }

    fn add(&mut self, column: &PublishedColumn) -> Result<()> {
        let Situation { old, new, ours, .. } = *self.situation;
        let (name, older) = (&column.name, &column.value_in_older_rows);
        // The catalog has the older rows' value only for a new column, and only until a rewrite.
        let is_unknown =
            column.number <= old.last_number || (older.is_none() && self.situation.has_new_file());
        let holder = self.holder(name);
        if is_unknown || holder.is_some_and(|local| local.value_in_older_rows != *older) {
            let reason = format!("older rows have values in the new column \"{name}\"");
            self.plan.heal_because(reason);
        }
        if let Some(holder) = holder {
            let is_its_own = |it: &KnownColumn| it.number == column.number;
            match old.columns.iter().find(|it| it.name == *name) {
                Some(before) if is_its_own(before) => self.retype(before, column, holder)?,
                Some(before) if self.situation.now(before).is_none() => self.stop_for_name(holder),
                _ => {}
            }
            return Ok(());
        }
        let wanted = (self.situation.type_of)(column)?;
        let is_partition = new
            .shape
            .member(new.oid)
            .is_some_and(|it| it.link.is_some());
        let table = if ours.is_partition || is_partition {
            &ours.root
        } else {
            &ours.name
        };
        let sql = add_column(table, column, &format!("{}{}", wanted.name, wanted.collate));
        self.plan.add(Stage::Add, sql);
        Ok(())
    }

    /// Columns that have vanished stay in the picture, since the stream may still send them.
    fn picture(&mut self) {
        let Situation { old, new, .. } = *self.situation;
        let mut columns = std::mem::take(&mut self.plan.layout.columns);
        for column in &mut columns {
            let before = old.columns.iter().find(|it| it.number == column.number);
            column.former_names = before.map(|it| it.former_names.clone()).unwrap_or_default();
            let old_name = before.map(|it| &it.name).filter(|it| **it != column.name);
            column.former_names.extend(old_name.cloned());

            let has_had_name = |other: &KnownColumn| {
                other.number != column.number
                    && (other.name == column.name || other.former_names.contains(&column.name))
            };
            let is_new_name = before.is_none_or(|it| it.name != column.name);
            if is_new_name && old.columns.iter().any(has_had_name) {
                let reason = format!("another column has had the name \"{}\"", column.name);
                self.plan.heal_because(reason);
            }
        }
        let gone = old
            .columns
            .iter()
            .filter(|it| self.situation.now(it).is_none());
        for mut column in gone.filter(|it| it.number > 0).cloned() {
            column.vanished = true;
            if new.columns.iter().any(|it| it.name == column.name) {
                column.former_names.push(std::mem::take(&mut column.name));
            }
            columns.push(column);
        }
        columns.extend(self.fleeting().into_iter().map(|number| KnownColumn {
            number,
            vanished: true,
            ..KnownColumn::default()
        }));
        columns.sort_by_key(|column| column.number);
        self.plan.layout.columns = columns;
    }
}

impl Situation<'_> {
    fn now(&self, before: &KnownColumn) -> Option<&PublishedColumn> {
        self.new
            .columns
            .iter()
            .find(|it| it.number == before.number)
    }
}

/// The constant default stays, for the rows that the stream brings from before the column was there.
pub(super) fn add_column(table: &str, column: &PublishedColumn, data_type: &str) -> String {
    let not_null = if column.not_null { " NOT NULL" } else { "" };
    let older = column.value_in_older_rows.as_ref();
    let default = older.map_or(String::new(), |it| {
        format!(" DEFAULT {}{not_null}", literal(it))
    });
    let name = identifier(&column.name);
    format!("ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {name} {data_type}{default}")
}
