//! Reporting all that is wrong in one error, so that a user need not try once for each.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::error::{Error, Report, Result};

#[derive(Default)]
pub struct Problems(Vec<Report>);

impl Problems {
    pub fn add(&mut self, error: Error) {
        self.0.push(error.into_report());
    }

    pub fn check<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }

    pub fn into_result(mut self, subscription: &str) -> Result<()> {
        const LISTED: usize = 50;
        if self.0.len() <= 1 {
            return self.0.pop().map_or(Ok(()), |report| Err(report.into()));
        }
        let mut lines: Vec<String> = self
            .0
            .iter()
            .take(LISTED)
            .map(|report| report.message.clone())
            .collect();
        lines.extend(
            (self.0.len() > LISTED).then(|| format!("... and {} more", self.0.len() - LISTED)),
        );
        let mut hints: Vec<&str> = Vec::new();
        for hint in self.0.iter().filter_map(|report| report.hint.as_deref()) {
            hints.extend((!hints.contains(&hint)).then_some(hint));
        }
        let same = self
            .0
            .iter()
            .all(|report| report.sqlstate == self.0[0].sqlstate);
        let sqlstate = if same {
            self.0[0].sqlstate
        } else {
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE.into()
        };
        let message = format!(
            "subscription \"{subscription}\" has {} problems, the first of which is: {}",
            self.0.len(),
            lines[0]
        );
        Err(Report::new(sqlstate, message)
            .detail(lines.join("\n"))
            .hint(hints.join("\n"))
            .into())
    }
}
