//! Statements that make one entry of our schema like the provider's.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::dump::Entry;
use super::plan::replacement;
use super::{Mover, Side};
use crate::error::Result;
use crate::quote::literal;

/// A part of a table's definition, or a privilege.
#[derive(Deserialize)]
struct Part {
    name: String,
    add: Option<String>,
    remove: Option<String>,
    /// Removing it would lose values.
    holds_values: bool,
}

fn table_parts(side: &mut Side, table: u32) -> Result<Vec<Part>> {
    side.session.query(&format!(
        "SELECT name, 'ALTER TABLE ' || {table}::regclass || ' ' || add AS add,
             'ALTER TABLE ' || {table}::regclass || ' ' || remove AS remove, holds_values
         FROM (
             SELECT part.* FROM pg_attribute AS a LEFT JOIN pg_attrdef AS d ON (adrelid, adnum) = (attrelid, attnum),
             quote_ident(attname) AS c, LATERAL (VALUES
                 ('1 ' || c, format('ADD COLUMN %s %s GENERATED ALWAYS AS (%s) ', c, format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid))
                     || CASE to_jsonb(a) ->> 'attgenerated' WHEN 's' THEN 'STORED' WHEN 'v' THEN 'VIRTUAL' END,
                     'DROP COLUMN ' || c, true),
                 (CASE WHEN atthasdef AND coalesce(to_jsonb(a) ->> 'attgenerated', '') = '' THEN '2 ' || c END,
                     format('ALTER %s SET DEFAULT %s', c, pg_get_expr(adbin, adrelid)), format('ALTER %s DROP DEFAULT', c), false),
                 (CASE WHEN attnotnull THEN '3 ' || c END,
                     format('ALTER %s SET NOT NULL', c), format('ALTER %s DROP NOT NULL', c), false)
             ) AS part (name, add, remove, holds_values)
             WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped AND attislocal
             UNION ALL
             SELECT '4 ' || conname, format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)),
                 format('DROP CONSTRAINT %I', conname), false
             FROM pg_constraint WHERE conrelid = {table} AND contype = 'c' AND conislocal AND convalidated
             UNION ALL
             SELECT '5 ' || relowner::regrole, 'OWNER TO ' || relowner::regrole, NULL, false FROM pg_class WHERE oid = {table}
             UNION ALL
             SELECT '6 ' || relreplident::text, 'REPLICA IDENTITY FULL', NULL, false
             FROM pg_class WHERE oid = {table} AND relreplident = 'f'
             UNION ALL
             SELECT '7 ' || split_part(option, '=', 1), format('SET (%I = %L)', split_part(option, '=', 1), split_part(option, '=', 2)),
                 format('RESET (%I)', split_part(option, '=', 1)), false
             FROM pg_class, unnest(reloptions) AS option WHERE oid = {table}
         ) AS parts WHERE name IS NOT NULL"
    ))
}

/// Each line of an entry of privileges, with what undoes it.
fn privileges(entry: &Entry) -> Vec<Part> {
    let part = |line: &str| {
        let swap = |words: [&str; 4]| {
            let (before, rest) = line.split_once(words[0])?;
            let (what, whom) = rest.rsplit_once(words[1])?;
            let whom = whom.replace(" WITH GRANT OPTION", "");
            Some(format!("{before}{}{what}{}{whom}", words[2], words[3]))
        };
        let undo = swap(["GRANT ", " TO ", "REVOKE ", " FROM "])
            .or(swap(["REVOKE ", " FROM ", "GRANT ", " TO "]));
        Part {
            name: line.to_owned(),
            add: Some(line.trim_end_matches(';').to_owned()),
            remove: undo.map(|it| it.trim_end_matches(';').to_owned()),
            holds_values: false,
        }
    };
    entry
        .sql
        .lines()
        .filter(|it| !it.is_empty())
        .map(part)
        .collect()
}

/// Each statement comes with whether it loses values.
fn statements(theirs: &[Part], ours: &[Part]) -> Vec<(String, bool)> {
    let [there, here] =
        [theirs, ours].map(|side| BTreeMap::from_iter(side.iter().map(|it| (&it.name, it))));
    let extra = here
        .values()
        .rev()
        .filter(|it| !there.contains_key(&it.name));
    let mut found: Vec<_> = extra
        .filter_map(|it| Some((it.remove.clone()?, it.holds_values)))
        .collect();
    // Each version prints an expression in its own way, so a check or column of the same name is left alone.
    let is_due = |part: &&Part| {
        let is_addition = part.name.starts_with(['1', '4']);
        here.get(&part.name)
            .is_none_or(|own| own.add != part.add && !is_addition)
    };
    found.extend(
        theirs
            .iter()
            .filter(is_due)
            .filter_map(|it| Some((it.add.clone()?, false))),
    );
    found
}

impl Mover<'_> {
    fn part_by_part(
        &mut self,
        theirs: Option<&Entry>,
        ours: &Entry,
    ) -> Result<Vec<(String, bool)>> {
        Ok(match (ours.kind.as_str(), theirs) {
            ("TABLE", Some(theirs)) => statements(
                &table_parts(&mut self.there, theirs.address.1)?,
                &table_parts(&mut self.here, ours.address.1)?,
            ),
            ("ACL" | "DEFAULT ACL", _) => statements(
                &theirs.map(privileges).unwrap_or_default(),
                &privileges(ours),
            ),
            _ => Vec::new(),
        })
    }

    /// Those statements of the fix that lose no values, and that need no user's word.
    pub(super) fn harmless_fixes(&mut self, theirs: &Entry, ours: &Entry) -> Result<Vec<String>> {
        let all = self.part_by_part(Some(theirs), ours)?.into_iter();
        Ok(all.filter(|it| !it.1).map(|it| it.0).collect())
    }

    /// For an entry that is not the same on both sides.
    pub(super) fn fix(&mut self, theirs: Option<&Entry>, ours: Option<&Entry>) -> Result<String> {
        const BY_HAND: &str =
            "-- Compare it in pg_dump --schema-only of both databases, and alter ours.";
        if theirs.is_some_and(Entry::may_hold_password) {
            return Ok(BY_HAND.to_owned());
        }
        let Some(ours) = ours else {
            return Ok(theirs.map(|it| it.sql.clone()).unwrap_or_default());
        };
        let parts: Vec<String> = self
            .part_by_part(theirs, ours)?
            .into_iter()
            .map(|it| it.0)
            .collect();
        if !parts.is_empty() {
            return Ok(parts.join("; "));
        }
        if let Some(sql) = theirs.and_then(replacement) {
            return Ok(sql);
        }
        let can_be_remade = ours.is_late || ours.kind == "MATERIALIZED VIEW";
        Ok(match (self.removal(ours)?, theirs) {
            (Some(drop), None) => drop,
            (Some(drop), Some(theirs)) if can_be_remade => format!("{drop}; {}", theirs.sql),
            _ => BY_HAND.to_owned(),
        })
    }

    fn removal(&mut self, ours: &Entry) -> Result<Option<String>> {
        let ((class, oid), kind) = (ours.address, literal(&ours.kind));
        if ours.kind == "COMMENT" {
            return Ok(ours
                .sql
                .split_once(" IS '")
                .map(|it| format!("{} IS NULL", it.0)));
        }
        if oid == 0 {
            return Ok(None);
        }
        self.here.session.value(&format!(
            "SELECT CASE
                 WHEN type = 'table constraint' THEN (
                     SELECT format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I', conrelid::regclass, conname)
                     FROM pg_constraint WHERE oid = {oid})
                 WHEN type = 'default value' THEN (
                     SELECT format('ALTER TABLE %s ALTER %I DROP DEFAULT', adrelid::regclass, attname)
                     FROM pg_attrdef AS d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE d.oid = {oid})
                 WHEN {kind} = 'ROW SECURITY' THEN format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', identity)
                 WHEN upper(type) = {kind} OR {kind} IN ('DOMAIN', 'STATISTICS', 'TYPE')
                     THEN format('DROP %s IF EXISTS %s', {kind}, identity)
             END AS sql FROM pg_identify_object({class}, {oid}, 0)"
        ))
    }
}
