//! A held transaction's changes, as `inflow.quarantine` shows them.

use std::rc::Rc;

use serde_json::{Map, Value, json};

use crate::catalog;
use crate::cell::Cell;
use crate::pg::text;
use crate::protocol::pgoutput::{Change, RowChange, Tuple};
use crate::relmap::RemoteRelation;

/// The view shows this much of a transaction, which is more than anybody reads. All is stored.
const SHOWN_CHANGES: u64 = 1000;
const SHOWN_BYTES: usize = 1000;

#[derive(Default)]
pub(super) struct Summary {
    count: u64,
    shown: Vec<Value>,
}

impl Summary {
    pub(super) fn add(&mut self, change: Change, relations: &[Rc<RemoteRelation>]) {
        self.count += 1;
        if self.count <= SHOWN_CHANGES {
            self.shown.push(describe(change, relations));
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn to_json(&self) -> String {
        catalog::to_json(&self.shown)
    }
}

fn describe(change: Change, relations: &[Rc<RemoteRelation>]) -> Value {
    let Change::Row(_, row) = change else {
        let tables: Vec<_> = relations.iter().map(|table| table.label()).collect();
        return json!({"operation": "TRUNCATE", "tables": tables});
    };
    let relation = &relations[0];
    let key = || {
        let is_key = |name: &String| relation.columns.iter().any(|c| c.in_key && c.name == *name);
        let mut key = values(relation, row.key());
        key.retain(|name, _| is_key(name));
        Some(key)
    };
    let (operation, key) = match row {
        RowChange::Insert { .. } => ("INSERT", None),
        RowChange::Update { .. } => ("UPDATE", key()),
        RowChange::Delete { .. } => ("DELETE", key()),
    };
    let new = row.outcome().map(|new| values(relation, new));
    json!({"operation": operation, "table": relation.label(), "key": key, "new": new})
}

fn values(relation: &RemoteRelation, tuple: Tuple) -> Map<String, Value> {
    let cells = relation.columns.iter().zip(tuple.cells());
    cells
        .filter_map(|(column, cell)| Some((column.name.clone(), value(cell)?)))
        .collect()
}

fn value(cell: Cell) -> Option<Value> {
    match cell {
        Cell::Unsent => None,
        Cell::Null => Some(Value::Null),
        Cell::Binary(bytes) => Some(format!("({} bytes in binary)", bytes.len()).into()),
        Cell::Text(bytes) => {
            let start = text::convert_lossily(&bytes[..bytes.len().min(SHOWN_BYTES)], false);
            let mut shown =
                String::from_utf8_lossy(&start).replace(['\0', char::REPLACEMENT_CHARACTER], "?");
            if bytes.len() > SHOWN_BYTES {
                shown += "...";
            }
            Some(shown.into())
        }
    }
}
