//! From the provider's columns to ours.

use pgrx::pg_sys::Oid;

use super::expressions::{self, Evaluator};
use crate::catalog;
use crate::catalog::options::Options;
use crate::cell::Cell;
use crate::error::Result;
use crate::pg::backend::spi::ServerText;
use crate::pg::text;
use crate::pg::user::Impersonation;
use crate::provider::mapped::Origin;
use crate::provider::publications::PublishedTable;
use crate::rules::{Rule, Rules, invalid};

/// Our columns for the provider's: those that are kept, in their order, and then the new ones.
pub(super) fn project(
    rules: &Rules,
    rule: &Rule,
    columns: &[(String, u32)],
) -> Result<Vec<(String, Origin)>> {
    let mut outputs: Vec<(String, Origin)> = Vec::new();
    for (place, (name, _)) in columns
        .iter()
        .enumerate()
        .filter(|it| !rule.omit.contains(&it.1.0))
    {
        let local = rule.rename.get(name).unwrap_or(name);
        let origin = match rule.set.contains_key(local) {
            true => Origin::Computed(Some(place)),
            false => Origin::Column(place),
        };
        outputs.push((local.clone(), origin));
    }
    let new: Vec<&String> = rule
        .set
        .keys()
        .filter(|name| outputs.iter().all(|it| it.0 != **name))
        .collect();
    outputs.extend(
        new.into_iter()
            .map(|name| (name.clone(), Origin::Computed(None))),
    );
    outputs.extend(
        rules
            .source
            .iter()
            .map(|(name, value)| (name.clone(), Origin::Constant(value.clone()))),
    );
    for (place, (name, origin)) in outputs.iter().enumerate() {
        if outputs[..place].iter().any(|it| it.0 == *name) {
            let path = match origin {
                Origin::Constant(_) => format!("$.source.{name}"),
                _ => format!("{}.rename", rule.path),
            };
            let problem = format!("two columns of one table would be called \"{name}\"");
            return Err(invalid(&path, problem, "Rename or omit the provider's."));
        }
    }
    Ok(outputs)
}

/// Makes our values of a row from the provider's.
pub struct Projector {
    origins: Vec<Origin>,
    /// One for each column that is computed.
    evaluators: Vec<Option<Evaluator>>,
    /// The role that they run as, if it is not the present one.
    role: Option<Oid>,
}

impl Projector {
    /// For rows with the provider's own columns. `None` if those are ours already.
    pub fn for_copy(
        options: &Options,
        remote: &PublishedTable,
        table: Oid,
    ) -> Result<Option<Self>> {
        let Some(mapped) = &remote.mapped else {
            return Ok(None);
        };
        let origins = mapped.outputs.iter().map(|it| it.1.clone());
        if origins.eq((0..mapped.raw.columns.len()).map(Origin::Column)) {
            return Ok(None);
        }
        let columns = mapped
            .raw
            .columns
            .iter()
            .map(|it| (it.name.clone(), it.type_oid));
        let rule = options.mapping.rule(mapped.binding.rule.as_ref());
        Self::new(
            &rule,
            &mapped.outputs,
            &Vec::from_iter(columns),
            table,
            options.run_as_owner,
        )
        .map(Some)
    }

    pub(super) fn new(
        rule: &Rule,
        outputs: &[(String, Origin)],
        columns: &[(String, u32)],
        table: Oid,
        run_as_owner: bool,
    ) -> Result<Self> {
        let evaluator = |(name, origin): &(String, Origin)| {
            let Origin::Computed(_) = origin else {
                return Ok(None);
            };
            let sql = "SELECT atttypid::int8 FROM pg_attribute WHERE (attrelid, attname) = ($1, $2::name)";
            let column_type = catalog::first::<u32>(sql, &[&table, name])?.map(Oid::from);
            let expression = expressions::analyze(rule, name, columns, column_type)?;
            Ok(Some(Evaluator::new(
                expression,
                expressions::path(rule, name),
            )))
        };
        let sql = "SELECT relowner::int8 FROM pg_class WHERE oid = $1";
        Ok(Projector {
            origins: outputs.iter().map(|it| it.1.clone()).collect(),
            evaluators: outputs.iter().map(evaluator).collect::<Result<_>>()?,
            role: catalog::first::<u32>(sql, &[&table])?
                .filter(|_| !run_as_owner)
                .map(Oid::from),
        })
    }

    pub fn has_expressions(&self) -> bool {
        self.evaluators.iter().any(Option::is_some)
    }

    /// Whether an expression may read tables.
    pub fn may_read(&self) -> bool {
        self.evaluators.iter().flatten().any(|it| !it.is_immutable)
    }

    /// Hands `each` our place and value of every column.
    pub fn row(&self, cells: &[Cell], each: impl FnMut(usize, Cell)) -> Result<()> {
        self.change(cells, &[], |_| true, each)
    }

    /// The same for the row of a query.
    pub fn texts(&self, values: &[Option<String>]) -> Result<Vec<Option<String>>> {
        let values = Vec::from_iter(values.iter().map(|it| it.as_deref().map(text::to_server)));
        let cells = values
            .iter()
            .map(|it| it.as_deref().map_or(Cell::Null, Cell::Text));
        let mut ours = Vec::new();
        self.row(&Vec::from_iter(cells), |_, cell| {
            ours.push(match cell {
                Cell::Text(bytes) => Some(text::from_server(bytes).into_owned()),
                _ => None,
            })
        })?;
        Ok(ours)
    }

    /// The same for a change. `old` may have values that `cells` lack, and only those columns are
    /// computed for which `is_wanted` holds.
    pub(super) fn change(
        &self,
        cells: &[Cell],
        old: &[Cell],
        is_wanted: impl Fn(usize) -> bool,
        mut each: impl FnMut(usize, Cell),
    ) -> Result<()> {
        for (place, (origin, evaluator)) in self.origins.iter().zip(&self.evaluators).enumerate() {
            match (origin, evaluator) {
                (Origin::Column(from), _) => each(place, cells[*from]),
                (Origin::Constant(value), _) => each(place, Cell::Text(&text::to_server(value))),
                (_, Some(evaluator)) if is_wanted(place) => {
                    let is_unsent = |&input: &usize| cells[input] == Cell::Unsent;
                    let inputs = &evaluator.inputs;
                    if evaluator.is_immutable && !inputs.is_empty() && inputs.iter().all(is_unsent)
                    {
                        each(place, Cell::Unsent);
                    } else {
                        let value = self.compute(evaluator, cells, old)?;
                        each(place, value.as_deref().map_or(Cell::Null, Cell::Text));
                    }
                }
                _ => each(place, Cell::Null),
            }
        }
        Ok(())
    }

    fn compute(
        &self,
        evaluator: &Evaluator,
        cells: &[Cell],
        old: &[Cell],
    ) -> Result<Option<Vec<u8>>> {
        let value = |&input: &usize| match (cells[input], old.get(input)) {
            (Cell::Text(text), _) | (Cell::Unsent, Some(&Cell::Text(text))) => {
                Ok(ServerText(Some(text)))
            }
            (Cell::Null, _) => Ok(ServerText(None)),
            _ => Err(evaluator.lacks_value()),
        };
        let values = evaluator
            .inputs
            .iter()
            .map(value)
            .collect::<Result<Vec<_>>>()?;
        let _owner = self.role.map(Impersonation::table_owner).transpose()?;
        evaluator.evaluate(&values)
    }
}
