//! The option `mapping`, as it is written. Plain Rust.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Result, failure};
use crate::quote::LONGEST_NAME;

/// A schema, and a name in it.
pub type Name = (String, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    Error,
    ApplyRemote,
    KeepLocal,
    NewestWins,
}

impl OnConflict {
    /// Whether a row that was written here may outlast the provider's.
    #[cfg(feature = "extension")]
    pub fn expects_local_writes(self) -> bool {
        matches!(self, OnConflict::KeepLocal | OnConflict::NewestWins)
    }
}

/// What becomes of one of the provider's tables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// Where it stands in the JSON.
    pub path: String,
    pub into: Option<Name>,
    pub rename: BTreeMap<String, String>,
    pub omit: Vec<String>,
    pub set: BTreeMap<String, String>,
    pub on_conflict: Option<OnConflict>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct Rules {
    json: Value,
    pub schemas: BTreeMap<String, String>,
    pub source: BTreeMap<String, String>,
    /// With no name, it is all of the schema.
    pub exclude: Vec<(String, Option<String>)>,
    pub tables: BTreeMap<Name, Rule>,
}

pub fn invalid(path: &str, problem: impl std::fmt::Display, hint: &str) -> Error {
    failure!(
        ERRCODE_INVALID_PARAMETER_VALUE,
        hint,
        "invalid mapping at {path}: {problem}"
    )
}

/// A part of the JSON, with its path.
struct Node<'a>(String, &'a Value);

impl<'a> Node<'a> {
    fn wrong<T>(&self, wanted: &str) -> Result<T> {
        Err(invalid(
            &self.0,
            format!("it must be {wanted}"),
            "The manual's page on mapping has an example.",
        ))
    }

    fn members(&self) -> Result<Vec<(&'a str, Node<'a>)>> {
        let object: &Map<_, _> = self
            .1
            .as_object()
            .map_or_else(|| self.wrong("an object"), Ok)?;
        let member = |(key, value): (&'a String, _)| {
            let is_plain = key
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || it == '_');
            let step = if is_plain {
                key.clone()
            } else {
                Value::from(&**key).to_string()
            };
            (&**key, Node(format!("{}.{step}", self.0), value))
        };
        Ok(object.iter().map(member).collect())
    }

    fn items(&self) -> Result<Vec<Node<'a>>> {
        let items = self
            .1
            .as_array()
            .map_or_else(|| self.wrong("an array"), Ok)?;
        let item = |(place, value)| Node(format!("{}[{place}]", self.0), value);
        Ok(items.iter().enumerate().map(item).collect())
    }

    fn text(&self) -> Result<String> {
        self.1
            .as_str()
            .map_or_else(|| self.wrong("a string"), |it| Ok(it.to_owned()))
    }

    fn checked(&self, name: &str) -> Result<String> {
        match name.len() {
            1..=LONGEST_NAME => Ok(name.to_owned()),
            _ => self.wrong("a name of 1 to 63 bytes"),
        }
    }

    fn name(&self) -> Result<String> {
        self.checked(&self.text()?)
    }

    fn constant(&self) -> Result<String> {
        match self.1 {
            Value::Number(_) | Value::Bool(_) => Ok(self.1.to_string()),
            _ => self.text(),
        }
    }

    fn pairs(&self, value: fn(&Self) -> Result<String>) -> Result<BTreeMap<String, String>> {
        let pair = |(key, node): (&str, Node<'a>)| Ok((node.checked(key)?, value(&node)?));
        self.members()?.into_iter().map(pair).collect()
    }

    fn table(&self, text: &str) -> Result<Name> {
        match identifiers(text).as_deref() {
            Some([name]) => Ok(("public".to_owned(), self.checked(name)?)),
            Some([schema, name]) => Ok((self.checked(schema)?, self.checked(name)?)),
            _ => self.wrong("a table's name as SQL writes it, such as public.\"Line Items\""),
        }
    }

    fn exclusion(&self) -> Result<(String, Option<String>)> {
        let text = self.text()?;
        match text
            .trim_end()
            .strip_suffix(".*")
            .and_then(identifiers)
            .as_deref()
        {
            Some([schema]) => Ok((schema.clone(), None)),
            _ => self.table(&text).map(|(schema, name)| (schema, Some(name))),
        }
    }

    fn unknown<T>(&self, known: &str) -> Result<T> {
        Err(invalid(
            &self.0,
            "there is no such key",
            &format!("The keys here are {known}."),
        ))
    }

    fn rule(&self) -> Result<Rule> {
        let mut rule = Rule {
            path: self.0.clone(),
            ..Rule::default()
        };
        for (key, node) in self.members()? {
            match key {
                "into" => rule.into = Some(node.table(&node.text()?)?),
                "rename" => rule.rename = node.pairs(Node::name)?,
                "omit" => {
                    rule.omit = node
                        .items()?
                        .iter()
                        .map(Node::name)
                        .collect::<Result<_>>()?
                }
                "set" => rule.set = node.pairs(Node::text)?,
                "on_conflict" => {
                    let word = Value::from(node.text()?.to_ascii_lowercase());
                    let wanted = "error, apply_remote, keep_local or newest_wins";
                    rule.on_conflict =
                        Some(serde_json::from_value(word).or_else(|_| node.wrong(wanted))?);
                }
                _ => return node.unknown("into, rename, omit, set and on_conflict"),
            }
        }
        Ok(rule)
    }
}

/// The parts of a dotted name, as SQL reads them.
fn identifiers(text: &str) -> Option<Vec<String>> {
    let (mut parts, mut rest) = (Vec::new(), text.trim());
    loop {
        let mut part = String::new();
        if rest.starts_with('"') {
            // A doubled quote reads as the end of one piece and the start of the next.
            while let Some(inside) = rest.strip_prefix('"') {
                let (piece, after) = inside.split_once('"')?;
                part += piece;
                part.extend(after.starts_with('"').then_some('"'));
                rest = after;
            }
        } else {
            let is_letter =
                |it: char| it.is_ascii_alphanumeric() || "_$".contains(it) || !it.is_ascii();
            let (word, after) = rest.split_at(rest.find(|it| !is_letter(it)).unwrap_or(rest.len()));
            (part, rest) = (word.to_ascii_lowercase(), after);
        }
        parts.push(Some(part).filter(|it| !it.is_empty())?);
        if rest.is_empty() {
            return Some(parts);
        }
        rest = rest.trim_start().strip_prefix('.')?.trim_start();
    }
}

impl TryFrom<Value> for Rules {
    type Error = Error;

    fn try_from(json: Value) -> Result<Self> {
        let mut rules = Rules::default();
        if json.is_null() {
            return Ok(rules);
        }
        for (key, node) in Node("$".to_owned(), &json).members()? {
            match key {
                "schemas" => rules.schemas = node.pairs(Node::name)?,
                "source" => rules.source = node.pairs(Node::constant)?,
                "exclude" => {
                    rules.exclude = node
                        .items()?
                        .iter()
                        .map(Node::exclusion)
                        .collect::<Result<_>>()?
                }
                "tables" => {
                    for (name, node) in node.members()? {
                        if let Some(other) = rules.tables.insert(node.table(name)?, node.rule()?) {
                            let problem = format!("{} is for the same table", other.path);
                            return Err(invalid(&node.0, problem, "Make one rule of the two."));
                        }
                    }
                }
                _ => return node.unknown("schemas, source, exclude and tables"),
            }
        }
        Ok(match rules == Rules::default() {
            true => rules,
            false => Rules { json, ..rules },
        })
    }
}

impl From<Rules> for Value {
    fn from(rules: Rules) -> Self {
        rules.json
    }
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.json.is_null()
    }

    /// The rule that is written for this table.
    pub fn rule(&self, table: Option<&Name>) -> Rule {
        let rule = table.and_then(|it| self.tables.get(it));
        rule.cloned().unwrap_or_default()
    }

    pub fn has_expressions(&self) -> bool {
        self.tables.values().any(|rule| !rule.set.is_empty())
    }

    pub fn excludes(&self, schema: &str, name: &str) -> bool {
        let mut patterns = self.exclude.iter();
        patterns.any(|it| it.0 == schema && it.1.as_deref().is_none_or(|it| it == name))
    }

    pub fn local_schema(&self, schema: &str) -> String {
        self.schemas.get(schema).map_or(schema, |it| it).to_owned()
    }

    pub fn local_name(&self, schema: &str, name: &str) -> Name {
        let rule = self.tables.get(&(schema.to_owned(), name.to_owned()));
        let into = rule.and_then(|it| it.into.clone());
        into.unwrap_or_else(|| (self.local_schema(schema), name.to_owned()))
    }
}

impl Rule {
    /// Whether it keeps any of the provider's values from being stored, or may.
    pub fn masks(&self) -> bool {
        !self.omit.is_empty() || !self.set.is_empty()
    }

    pub fn changes_columns(&self) -> bool {
        self.masks() || !self.rename.is_empty()
    }

    /// Whether it keeps this column of the provider's from being stored as it is.
    pub fn hides(&self, column: &str) -> bool {
        let local = self.rename.get(column).map_or(column, |it| it);
        self.omit.iter().any(|it| it == column) || self.set.contains_key(local)
    }

    /// Whether it has something to say of each column that `other` has.
    pub fn covers(&self, other: &Rule) -> bool {
        let renames_alike = |(theirs, ours)| self.rename.get(theirs) == Some(ours);
        other.rename.iter().all(renames_alike)
            && other.omit.iter().all(|it| self.hides(it))
            && other
                .set
                .keys()
                .all(|it| self.set.contains_key(it) || self.hides(it))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tables_are_named_as_in_sql() {
        let rules = json!({"exclude": ["Public . Audit", "\"A.\"\"b\".*", "t"]});
        let name = |schema: &str, name: Option<&str>| (schema.to_owned(), name.map(str::to_owned));
        let expected = [
            name("public", Some("audit")),
            name("A.\"b", None),
            name("public", Some("t")),
        ];
        assert_eq!(Rules::try_from(rules).unwrap().exclude, expected);
    }

    #[test]
    fn an_error_has_the_path() {
        for (rules, path) in [
            (json!([]), "at $:"),
            (
                json!({"tables": {"public.a": {"renmae": {}}}}),
                "$.tables.\"public.a\".renmae:",
            ),
            (
                json!({"tables": {"a": {"omit": ["x", 1]}}}),
                "$.tables.a.omit[1]:",
            ),
            (json!({"tables": {"a": {}, "A": {}}}), "same table"),
            (json!({"exclude": ["a b"]}), "$.exclude[0]:"),
            (json!({"source": {"region": null}}), "$.source.region:"),
        ] {
            let message = Rules::try_from(rules).unwrap_err().to_string();
            assert!(message.contains(path), "{message}");
        }
    }
}
