//! Bringing the provider's schema here.
//!
//! Both databases are dumped, and what we lack is restored. So the work can be broken off at any
//! point, and can be repeated for what the provider has made since.

use rustc_hash::{FxHashMap, FxHashSet};

use super::dump::{self, Address, Entry};
use super::plan::{Record, Restored, Verdict, judge, replacement};
use super::programs::{Access, Programs};
use super::{Mover, Side};
use crate::catalog::to_json;
use crate::error::{Error, Report, Result};
use crate::error_class::ErrorClass;
use crate::pg::backend::server;
use crate::quote::literal;
use crate::{crash_point, settings};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// What the rows and their changes need.
    BeforeRows,
    AfterRows,
    /// Also what could refuse a change that was made before the dump.
    Current,
}

pub(super) struct Dump {
    programs: Programs,
    pub entries: Vec<Entry>,
}

impl Dump {
    pub fn by_label(&self) -> FxHashMap<&str, &Entry> {
        self.entries.iter().map(|it| (&*it.label, it)).collect()
    }
}

/// A dump of Debian's PostgreSQL 15 can set an option on a column that only that build knows.
fn portable(sql: &str) -> String {
    let is_foreign =
        |line: &&str| line.starts_with("ALTER TABLE ONLY ") && line.contains(" SET (pg_attver=");
    let lines: Vec<&str> = sql.split('\n').filter(|line| !is_foreign(line)).collect();
    lines.join("\n")
}

impl Mover<'_> {
    pub(super) fn dump(&self, side: &Side) -> Result<Dump> {
        let programs = Programs::new(self.deadline)?;
        let encoding = server::encoding();
        programs.run(
            "pg_dump",
            Access::Read(side),
            &[
                "--schema-only",
                "--format=custom",
                "--compress=0",
                "--no-sync",
                "--no-publications",
                "--no-subscriptions",
                "--exclude-schema=inflow",
                "--lock-wait-timeout=30s",
                &format!("--encoding={encoding}"),
                "--file=archive",
            ],
        )?;
        programs.run(
            "pg_restore",
            Access::Files,
            &["--verbose", "--file=script", "archive"],
        )?;
        let mut entries = dump::parse(&programs.read("script")?);
        for table in entries.iter_mut().filter(|it| it.kind == "TABLE") {
            table.sql = portable(&table.sql);
        }
        Ok(Dump { programs, entries })
    }

    pub(super) fn restored(&mut self) -> Result<Restored> {
        let id = self.subscription.id;
        // A bare map would be taken for the row itself.
        let sql =
            format!("SELECT ARRAY[restored] FROM inflow.migration WHERE subscription_id = {id}");
        let [restored] = self.here.session.value(&sql)?;
        Ok(restored)
    }

    pub(super) fn save_restored(&mut self, restored: &Restored) -> Result<()> {
        self.set_state(&format!("restored = {}", literal(&to_json(restored))))
    }

    /// Restores what is new in `theirs`, and renews what it can. Returns our dump, and an error for
    /// the first entry that is still missing.
    pub(super) fn restore(&mut self, theirs: &Dump, scope: Scope) -> Result<(Dump, Option<Error>)> {
        self.bring_globals()?;
        let mut ours = self.dump(&self.here)?;
        if self.drop_outdated_tables(theirs, &ours)? {
            ours = self.dump(&self.here)?;
        }
        while self.rename_keys(theirs, &ours)? {
            ours = self.dump(&self.here)?;
        }
        let before = self.restored()?;
        let (present, mut restored) = (ours.by_label(), before.clone());
        let (mut new, mut renewals) = (Vec::new(), Vec::new());
        for entry in &theirs.entries {
            let own = present.get(&*entry.label).copied();
            match judge(entry, own, before.get(&entry.label)) {
                Verdict::Agrees => {
                    _ = restored.insert(entry.label.clone(), Record::of_agreement(entry, own))
                }
                _ if scope == Scope::BeforeRows && entry.is_late && !entry.is_key() => {}
                _ if entry.fires_on_replica() || (entry.is_last && own.is_none()) => {}
                Verdict::New => {
                    restored.insert(entry.label.clone(), Record::of_intent(entry));
                    new.push(entry);
                }
                Verdict::Outdated => renewals.extend(own.map(|own| (entry, own.clone()))),
                Verdict::DroppedHere | Verdict::ChangedHere => {}
            }
        }
        self.save_restored(&restored)?;
        if new.is_empty() && renewals.is_empty() {
            return Ok((ours, None));
        }
        let mut failures = self.create(theirs, &new, scope)?;
        let mut done: Vec<&Entry> = new.clone();
        for (entry, own) in renewals {
            match replacement(entry) {
                Some(sql) if self.run_entry(entry, &sql)?.is_none() => done.push(entry),
                None if scope == Scope::Current => {
                    for sql in self.harmless_fixes(entry, &own)? {
                        self.run_entry(entry, &sql)?;
                    }
                }
                _ => {}
            }
        }
        // One may have needed what has just been altered.
        if scope == Scope::Current && !failures.is_empty() {
            new.retain(|entry| failures.iter().any(|it| it.0 == entry.label));
            failures = self.run_each(&new)?;
        }
        crash_point::reached("after_restore");
        ours = self.dump(&self.here)?;
        let present = ours.by_label();
        for entry in done {
            let (label, own) = (&entry.label, present.get(&*entry.label).copied());
            let record = match failures.iter().any(|it| it.0 == *label) {
                true => before
                    .get(label)
                    .filter(|it| **it != Record::of_intent(entry))
                    .cloned(),
                false => Some(Record::of_agreement(entry, own)),
            };
            match record {
                Some(record) => restored.insert(label.clone(), record),
                None => restored.remove(label),
            };
        }
        self.save_restored(&restored)?;
        // What is new since the copy may need a change to its table, which comes with the cut-over.
        let there = theirs.by_label();
        let may_wait = |label: &str| scope == Scope::AfterRows && !there[label].is_late;
        failures.retain(|it| !present.contains_key(&*it.0) && !may_wait(&it.0));
        let first = failures.into_iter().next().map(|it| it.1);
        Ok((ours, first))
    }

    /// The stream alters only the tables that it follows. Any other that has changed, been renamed or
    /// been replaced is restored anew with all that depends on it. Returns whether there were any.
    fn drop_outdated_tables(&mut self, theirs: &Dump, ours: &Dump) -> Result<bool> {
        let (mut restored, there) = (self.restored()?, theirs.by_label());
        let mut has_dropped = false;
        for own in ours.entries.iter().filter(|it| it.kind == "TABLE") {
            let (entry, Some(record)) = (there.get(&*own.label), restored.get(&own.label)) else {
                continue;
            };
            let is_renamed = || {
                theirs
                    .entries
                    .iter()
                    .any(|it| it.kind == "TABLE" && !record.is_replaced_by(it))
            };
            let is_outdated = match entry {
                Some(it) => {
                    record.is_replaced_by(it)
                        || judge(it, Some(own), Some(record)) == Verdict::Outdated
                }
                None => own.sql.starts_with("CREATE UNLOGGED ") || is_renamed(),
            };
            if !is_outdated {
                continue;
            }
            let name: Vec<String> = self.here.session.query(&format!(
                "WITH RECURSIVE tree (oid) AS (
                     SELECT {0}::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid)
                 SELECT oid::regclass::text FROM pg_class WHERE oid = {0}
                     AND NOT EXISTS (SELECT FROM inflow.subscription_table
                         WHERE relation IN (TABLE tree UNION SELECT relid FROM pg_partition_ancestors({0})))",
                own.address.1
            ))?;
            for name in name {
                // Neither a column of its row type nor what was made only here, such as an inbox, would come back.
                let (is_dependent, columns) = self.dependents(own.address.1)?;
                let is_only_ours = |it: &Entry| {
                    !it.is_key()
                        && !restored.contains_key(&it.label)
                        && !there.contains_key(&*it.label)
                };
                if columns.iter().any(|table| !is_dependent.contains(table))
                    || ours
                        .entries
                        .iter()
                        .any(|it| is_dependent.contains(&it.address) && is_only_ours(it))
                {
                    continue;
                }
                // What goes with it must not pass for dropped by the user. Whatever stays is judged anew.
                let present = ours.by_label();
                restored.retain(|label, _| {
                    present
                        .get(&**label)
                        .is_none_or(|it| !is_dependent.contains(&it.address))
                });
                self.save_restored(&restored)?;
                self.subscription.log(format_args!(
                    "restores table {name} anew, with what depends on it"
                ));
                self.here
                    .session
                    .run(&format!("DROP TABLE {name} CASCADE"))?;
                has_dropped = true;
            }
        }
        Ok(has_dropped)
    }

    /// A table has room for one primary key. Ours has another name if the provider's was renamed, or
    /// if `follow_schema` has made it. Returns whether any got its name, which may free one for another.
    fn rename_keys(&mut self, theirs: &Dump, ours: &Dump) -> Result<bool> {
        let keys = ours.entries.iter().filter_map(Entry::primary_key);
        let names = FxHashMap::from_iter(keys.map(|[table, name, key]| ((table, key), name)));
        let mut has_renamed = false;
        for entry in &theirs.entries {
            if let Some([table, name, key]) = entry.primary_key()
                && let Some(own) = names.get(&(table, key)).filter(|own| **own != name)
            {
                let sql = format!("{table} RENAME CONSTRAINT {own} TO {name}");
                has_renamed |= self.run_entry(entry, &sql)?.is_none();
            }
        }
        Ok(has_renamed)
    }

    /// The addresses of a table and of all that a `DROP … CASCADE` takes along, and those of the
    /// relations from which it takes a column.
    fn dependents(&mut self, table: u32) -> Result<(Vec<Address>, Vec<Address>)> {
        let found: Vec<(Address, bool)> = self.here.session.query(&format!(
            "WITH RECURSIVE gone (class, oid, is_column) AS (
                 SELECT 'pg_class'::regclass::oid, {table}::oid, false
                 UNION
                 SELECT next.* FROM gone, LATERAL (
                     SELECT classid, objid, objsubid <> 0 FROM pg_depend WHERE (refclassid, refobjid) = (class, oid)
                     UNION SELECT refclassid, refobjid, refobjsubid <> 0 FROM pg_depend
                     WHERE (classid, objid, deptype) = (class, oid, 'i')
                 ) AS next WHERE NOT is_column
             ) SELECT json_build_array(ARRAY[class::int8, oid::int8], is_column) FROM gone"
        ))?;
        let those = |is_column| {
            found
                .iter()
                .filter(move |it| it.1 == is_column)
                .map(|it| it.0)
        };
        Ok((those(false).collect(), those(true).collect()))
    }

    /// Call this in the transaction of the switch.
    pub(super) fn restore_last(&mut self, theirs: &Dump) -> Result<()> {
        let mut restored = self.restored()?;
        for entry in theirs.entries.iter().filter(|it| it.is_last) {
            if restored
                .insert(entry.label.clone(), Record::of_intent(entry))
                .is_none()
            {
                self.here.session.run(&entry.sql)?;
            }
        }
        self.save_restored(&restored)
    }

    /// Returns the label and the error of each that has failed.
    fn create(
        &mut self,
        theirs: &Dump,
        new: &[&Entry],
        scope: Scope,
    ) -> Result<Vec<(String, Error)>> {
        let (mut late, early): (Vec<&Entry>, Vec<&Entry>) = new.iter().partition(|it| it.is_late);
        let mut failures = self.run_each(&early)?;
        let heavy: Vec<String> = late
            .iter()
            .filter(|it| it.is_heavy())
            .map(|it| format!("{};\n", it.id))
            .collect();
        if scope != Scope::BeforeRows && heavy.len() > 1 {
            crash_point::reached("before_indexes");
            theirs.programs.write("list", &heavy.concat())?;
            let jobs = format!("--jobs={}", settings::max_copy_workers());
            // What fails here is tried once more below, where its error can be told from the others'.
            let arguments = ["--use-list=list", &jobs, "archive"];
            if theirs
                .programs
                .run("pg_restore", Access::Write(&self.here), &arguments)
                .is_ok()
            {
                late.retain(|it| !it.is_heavy());
            } else {
                let made: FxHashSet<String> = self
                    .dump(&self.here)?
                    .entries
                    .into_iter()
                    .map(|it| it.label)
                    .collect();
                late.retain(|it| !made.contains(&it.label));
            }
        }
        failures.extend(self.run_each(&late)?);
        Ok(failures)
    }

    fn run_each(&mut self, entries: &[&Entry]) -> Result<Vec<(String, Error)>> {
        let mut failures = Vec::new();
        for entry in entries {
            let failure = self.run_entry(entry, &entry.sql)?;
            failures.extend(failure.map(|error| (entry.label.clone(), error)));
            crash_point::reached("in_restore");
        }
        Ok(failures)
    }

    /// Runs `sql` in a transaction. Returns the error if the server refuses it.
    fn run_entry(&mut self, entry: &Entry, sql: &str) -> Result<Option<Error>> {
        let settings = entry.settings.replace("SET ", "SET LOCAL ");
        let cause = match self.here.session.run(&format!(
            "SET LOCAL synchronous_commit = off; {settings}\n{sql}"
        )) {
            Ok(()) => return Ok(None),
            Err(error) if !ErrorClass::of(error.sqlstate()).is_lasting() => return Err(error),
            Err(error) => error.into_report(),
        };
        // The later lines quote the statement.
        let reason = cause
            .message
            .lines()
            .take(if entry.may_hold_password() { 1 } else { 3 });
        let message = format!(
            "cannot restore {}: {}",
            entry.label,
            Vec::from_iter(reason).join(" ")
        );
        let hint = "Change or drop it on the provider, or create it here by hand. It is tried again by itself.";
        Ok(Some(Report { message, ..cause }.hint(hint).into()))
    }
}
