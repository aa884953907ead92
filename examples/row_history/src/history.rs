//! Turns each change into a row of `row_history.changes`.

use std::collections::HashMap;
use std::time::Duration;

use pg_inflow::pgoutput::{Change, Relation, RelationId, RowChange, Tuple, to_utf8};
use pg_inflow::{Cell, ChangeStream, Message, OriginSession, RelationWriter, Result, Row};
use serde_json::Value;

/// What the provider has said of a table. It says so again whenever that changes.
struct Table {
    schema: String,
    name: String,
    /// Each column's name, and whether it is part of the key.
    columns: Vec<(String, bool)>,
}

type Tables = HashMap<RelationId, Table>;

pub fn follow(mut stream: ChangeStream, session: &OriginSession) -> Result<()> {
    let mut tables = Tables::new();
    loop {
        if let Some(Message::Begin(xid, source)) = stream.receive(Duration::from_secs(1))? {
            // The rows and the position commit together, so a crash keeps both or neither.
            pg_inflow::transaction(|| {
                let mut writer = RelationWriter::open_by_name("row_history", "changes")?;
                let (mut row, time) = (writer.new_row(), source.commit_time()?);
                row.set("xid", i64::from(xid))?.set("committed_at", time)?;
                row.set("commit_lsn", source.lsn)?;
                loop {
                    match stream.receive(Duration::MAX)? {
                        Some(Message::Change(change)) => {
                            record(change, &mut tables, &mut writer, &mut row)?
                        }
                        Some(Message::Commit(_)) => break,
                        _ => {}
                    }
                }
                session.set_transaction_origin(stream.position(), time)?;
                writer.finish()
            })?;
        } else if stream.position() > session.progress() {
            // The provider's WAL held nothing for us, and it may free that too.
            let position = stream.position();
            pg_inflow::transaction(|| {
                session.set_transaction_origin(position, pgrx::datum::now())
            })?;
        }
        stream.confirm(session.progress())?;
    }
}

fn record(
    change: Change,
    tables: &mut Tables,
    writer: &mut RelationWriter,
    row: &mut Row,
) -> Result<()> {
    let mut write = |table: &Table, operation: &str, old: Option<Tuple>, new: Option<Tuple>| {
        row.set("schema_name", &table.schema)?;
        row.set("table_name", &table.name)?;
        row.set("operation", operation)?;
        row.set("old_row", old.map(|old| table.json(old, true)))?;
        row.set("new_row", new.map(|new| table.json(new, false)))?;
        writer.queue_insert(row)
    };
    match change {
        Change::Relation(relation) => {
            tables.insert(relation.id, Table::new(relation));
            Ok(())
        }
        Change::Row(id, change) => match change {
            RowChange::Insert { new } => write(&tables[&id], "INSERT", None, Some(new)),
            RowChange::Update { old, new } => write(&tables[&id], "UPDATE", old, Some(new)),
            RowChange::Delete { old } => write(&tables[&id], "DELETE", Some(old), None),
        },
        Change::Truncate { mut relations, .. } => {
            relations.try_for_each(|id| write(&tables[&id], "TRUNCATE", None, None))
        }
    }
}

impl Table {
    fn new(relation: Relation) -> Self {
        let columns = relation.columns();
        Table {
            schema: to_utf8(relation.schema).into(),
            name: to_utf8(relation.name).into(),
            columns: columns
                .map(|it| (to_utf8(it.name).into(), it.in_key))
                .collect(),
        }
    }

    /// Values stay text, so no digit is lost. A column that was not sent is left out.
    fn json(&self, tuple: Tuple, only_key: bool) -> Value {
        let cells = self.columns.iter().zip(tuple.cells());
        let sent = cells.filter_map(|((name, in_key), cell)| match cell {
            _ if only_key && !in_key => None,
            Cell::Text(text) => Some((name.clone(), to_utf8(text).into())),
            Cell::Null => Some((name.clone(), Value::Null)),
            Cell::Unsent | Cell::Binary(_) => None,
        });
        Value::Object(sent.collect())
    }
}
