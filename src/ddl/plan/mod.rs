//! The planner. Plain Rust.
//!
//! It compares the stored picture of the provider's catalog with a new one, and with our tables.
//! Each difference becomes a statement, a heal, or a stop that names statements to run by hand. A
//! stop's statements only clear the way: after them, the same two pictures give a plan that works.

mod columns;
pub mod diff;
mod fits;
pub mod former;
pub mod indexes;
pub mod ours;
pub mod pairing;
pub mod remapped;
mod rows;
pub mod table;
#[cfg(test)]
mod tests;
pub mod types;

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::quote::LONGEST_NAME;
use crate::quote::identifier;

/// Statements run in this order, also where they come from the plans of several partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    DropConstraint,
    AllowNulls,
    /// It comes before the renames, so that a stop can name the column as it is called now.
    Retype,
    Rename,
    Add,
    Index,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub stage: Stage,
    pub sql: String,
    /// Other ways to the same end, tried in turn.
    pub fallbacks: Vec<String>,
    pub if_refused: IfRefused,
    /// The table and column whose dependents could be in the way.
    pub column: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IfRefused {
    Stop,
    /// Stop, with these statements as the fix.
    Advise(Vec<String>),
    /// The rows can do without it.
    GoOn,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub problem: String,
    pub fix: Vec<String>,
}

impl Step {
    pub fn new(stage: Stage, sql: String) -> Self {
        Step {
            stage,
            sql,
            fallbacks: Vec::new(),
            if_refused: IfRefused::Stop,
            column: None,
        }
    }

    pub fn optional(self) -> Self {
        Step {
            if_refused: IfRefused::GoOn,
            ..self
        }
    }
}

/// A name for something that must give up `name`.
pub fn name_aside(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let candidate = |number: u32| {
        let suffix = match number {
            1 => "_old".to_owned(),
            _ => format!("_old{number}"),
        };
        let stem = &name[..name.floor_char_boundary(LONGEST_NAME - suffix.len())];
        format!("{stem}{suffix}")
    };
    let free = (1..).map(candidate).find(|name| !is_taken(name));
    free.expect("only so many names are taken")
}

/// A name that nobody else would choose, and that is the same for the same `purpose`.
pub fn interim_name(purpose: impl Hash) -> String {
    let mut hasher = FxHasher::default();
    purpose.hash(&mut hasher);
    format!("{INTERIM_PREFIX}{:x}", hasher.finish())
}

pub const INTERIM_PREFIX: &str = "inflow_interim_";

/// Puts renames in an order that works even where names are traded.
pub fn untangle(renames: &[(String, String)]) -> Vec<(String, String)> {
    let is_vacated = |name: &String| renames.iter().any(|(from, _)| from == name);
    let (mut first, mut last) = (Vec::new(), Vec::new());
    for (from, to) in renames.iter().cloned() {
        if is_vacated(&to) {
            first.push((from.clone(), interim_name(&from)));
            last.push((interim_name(&from), to));
        } else {
            first.push((from, to));
        }
    }
    first.extend(last);
    first
}

fn alter_column(table: &str, column: &str, action: &str) -> String {
    format!(
        "ALTER TABLE {table} ALTER COLUMN {} {action}",
        identifier(column)
    )
}

fn rename_column(table: &str, from: &str, to: &str) -> String {
    let (from, to) = (identifier(from), identifier(to));
    format!("ALTER TABLE {table} RENAME COLUMN {from} TO {to}")
}
