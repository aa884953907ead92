//! The expressions of `set`.

use pgrx::pg_sys::{self, Oid};

use crate::catalog;
use crate::error::{Error, Report, Result, failure};
use crate::error_class::ErrorClass;
use crate::pg::backend::expression::{self, Expression, Input};
use crate::pg::backend::spi::{self, Parameter, Plan, ServerText};
use crate::pg::report::catch;
use crate::provider::rows::printed;
use crate::rules::Rule;

pub(super) fn path(rule: &Rule, column: &str) -> String {
    format!("{}.set.{column}", rule.path)
}

/// `columns` are the provider's, with their types there. An error is for the caller to roll back.
pub(super) fn analyze(
    rule: &Rule,
    column: &str,
    columns: &[(String, u32)],
    column_type: Option<Oid>,
) -> Result<Expression> {
    // Only the server's own types have the same OID on both sides.
    let input = |(_, data_type): &(String, u32)| match *data_type < pg_sys::FirstGenbkiObjectId {
        true => Oid::from(*data_type),
        false => pg_sys::TEXTOID,
    };
    let inputs: Vec<Input> = columns
        .iter()
        .map(|it| Input {
            name: &it.0,
            data_type: input(it),
        })
        .collect();
    let outcome = catch(|| {
        catalog::with_safe_names(|| expression::analyze(&rule.set[column], &inputs, column_type))
    });
    outcome.unwrap_or_else(|caught| Err(caught.into_error())).map_err(|error| {
        let cause = error.into_report();
        let message = format!("invalid mapping at {}: {}", path(rule, column), cause.message);
        let hint = "Write one expression over the provider's columns, and name your own functions and types with their \
                    schema. A column of a type that is not built in is given as text.";
        Report::new(cause.sqlstate, message).hint(hint).into()
    })
}

pub(super) struct Evaluator {
    sql: String,
    path: String,
    pub inputs: Vec<usize>,
    pub is_immutable: bool,
}

impl Evaluator {
    pub fn new(expression: Expression, path: String) -> Self {
        Evaluator {
            sql: format!(
                "SELECT {} FROM (SELECT {} AS value OFFSET 0) AS computed",
                printed("value"),
                expression.sql
            ),
            path,
            inputs: expression.inputs,
            is_immutable: expression.is_immutable,
        }
    }

    /// Takes and gives text. An error is for the caller to roll back.
    pub fn evaluate(&self, values: &[ServerText]) -> Result<Option<Vec<u8>>> {
        let parameters: Vec<&dyn Parameter> =
            values.iter().map(|it| it as &dyn Parameter).collect();
        let outcome = catch(|| spi::first_column(&self.sql, &parameters, Plan::Keep));
        let outcome = outcome.unwrap_or_else(|caught| Err(caught.into_error()));
        outcome
            .map(|mut rows| rows.pop())
            .map_err(|error| self.without_values(&error))
    }

    /// The server's message may quote the very value that is to be masked.
    fn without_values(&self, error: &Error) -> Error {
        let sqlstate = error.sqlstate();
        let hint = match ErrorClass::of(sqlstate).is_lasting() {
            true => {
                "Its message is withheld, since it may quote a masked value. Try the expression on the provider, and \
                     change it with inflow.alter_subscription."
            }
            false => "It is tried again by itself.",
        };
        let message = format!(
            "the expression at {} of the mapping has failed, with SQLSTATE {sqlstate}",
            self.path
        );
        Report::new(sqlstate, message).hint(hint).into()
    }

    pub fn lacks_value(&self) -> Error {
        failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Set REPLICA IDENTITY FULL on the provider's table, and call inflow.resync_table.",
            "the expression at {} of the mapping needs a value that the provider did not send",
            self.path
        )
    }
}
