//! Which table a trigger logs, to which inbox, and by whose leave.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use crate::catalog;
use crate::error::{Result, failure};

#[derive(Deserialize)]
pub struct InboxSource {
    /// `None` for a trigger that was made by hand.
    pub(super) id: Option<u64>,
    pub(super) table: u32,
    existing_inbox: Option<u32>,
    pub(super) columns: Option<Vec<String>>,
    pub(super) initial_copy: bool,
    pub(super) order_by: Option<Vec<String>>,
    pub(super) has_old_key: Option<bool>,
}

/// It names no column that is new since version 0.1.0, so writers go on before the extension is updated.
const INBOX_SOURCE: &str = "SELECT relation::oid::int8 AS table,
    (SELECT oid::int8 FROM pg_class WHERE oid = inbox) AS existing_inbox, * FROM inflow.inbox_source";

impl InboxSource {
    pub fn of(table: Oid, inbox: Oid) -> Result<Option<InboxSource>> {
        let sql = format!("{INBOX_SOURCE} WHERE relation = $1 AND inbox = $2");
        catalog::first(&sql, &[&table, &inbox])
    }

    /// `enable_inbox` checked its caller's rights, and left a row. Nobody can borrow that row for
    /// another table.
    fn attached(id: &str, lineage: &[Oid]) -> Result<Option<InboxSource>> {
        let sql = format!("{INBOX_SOURCE} WHERE id = $1");
        let source: Option<InboxSource> = catalog::first(&sql, &[&id.parse::<i64>().ok()])?;
        Ok(source.filter(|source| lineage.contains(&source.table.into())))
    }

    /// For a trigger made with CREATE TRIGGER. It may write to the default inbox, since attaching
    /// it takes a grant, and to any other only if the table's owner could.
    fn by_hand(
        inherited: Option<Oid>,
        name: Option<&String>,
        lineage: &[Oid],
    ) -> Result<InboxSource> {
        let sql = "SELECT tgrelid::int8 FROM unnest($1) WITH ORDINALITY AS l (oid, place)
                   JOIN pg_trigger ON tgrelid = l.oid AND tgname = (SELECT tgname FROM pg_trigger WHERE oid = $2)
                   WHERE tgparentid = 0 ORDER BY place LIMIT 1";
        let tables: Vec<i64> = lineage.iter().map(|oid| oid.to_u32().into()).collect();
        let top = if let Some(trigger) = inherited {
            catalog::first(sql, &[&tables, &trigger])?
        } else {
            None
        };
        let table: u32 = top.unwrap_or(lineage[0].into());
        // A bare name is looked for beside the table, and then among our inboxes, whatever the
        // writer's search_path.
        let sql = "SELECT json_build_array(c.oid::int8,
                       c.oid = 'inflow.event_inbox'::regclass OR has_table_privilege(t.relowner, c.oid, 'INSERT'))
                   FROM pg_class AS t, parse_ident($1) AS parts, pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
                   WHERE t.oid = $2 AND c.relname = parts[cardinality(parts)] AND CASE cardinality(parts)
                       WHEN 1 THEN n.oid = t.relnamespace OR n.nspname IN ('inflow', 'public') ELSE n.nspname = parts[1] END
                   ORDER BY n.oid <> t.relnamespace, n.nspname LIMIT 1";
        let name = name.map_or("inflow.event_inbox", String::as_str);
        let inbox = match catalog::first::<(u32, bool)>(sql, &[&name, &Oid::from(table)])? {
            Some((_, false)) => {
                let hint = "Grant INSERT on it to the owner of the trigger's table, or attach it with inflow.enable_inbox.";
                return Err(failure!(
                    ERRCODE_INSUFFICIENT_PRIVILEGE,
                    hint,
                    "permission denied for inbox {name}"
                ));
            }
            found => found.map(|(inbox, _)| inbox),
        };
        Ok(InboxSource {
            id: None,
            table,
            existing_inbox: inbox,
            columns: None,
            initial_copy: false,
            order_by: None,
            has_old_key: Some(false),
        })
    }

    /// What a trigger with these arguments logs, and its inbox. `inherited` is the trigger, if a
    /// partition has it from its parent.
    pub fn of_trigger(
        arguments: &[String],
        lineage: &[Oid],
        inherited: Option<Oid>,
    ) -> Result<(InboxSource, Oid)> {
        let attached = arguments
            .get(1)
            .map_or(Ok(None), |id| InboxSource::attached(id, lineage))?;
        let by_hand = || InboxSource::by_hand(inherited, arguments.first(), lineage);
        let source = attached.map_or_else(by_hand, Ok)?;
        let Some(inbox) = source.existing_inbox.map(Oid::from) else {
            return Err(failure!(
                ERRCODE_UNDEFINED_TABLE,
                "Drop the trigger, which \\d on its table shows.",
                "the inbox {} of this table's trigger does not exist",
                arguments.first().map_or("", String::as_str)
            ));
        };
        Ok((source, inbox))
    }
}
