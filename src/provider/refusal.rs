//! Why the provider itself gave up a stream.
//!
//! The server's library raises all such errors with one SQLSTATE. But a stream's connection asks
//! libpq for verbose messages, which name the provider's own SQLSTATE and C function in any
//! language.

use pgrx::PgSqlErrorCode::ERRCODE_PROTOCOL_VIOLATION;

use crate::error::Report;
use crate::lsn::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A publication did not exist when a change was made.
    MissingPublication,
    /// Two publications had different columns for a table when a change of it was made.
    DifferentColumns,
    /// Any other error that is not about the connection or the server's going down.
    Other,
}

impl Refusal {
    pub fn of(report: &Report) -> Option<Refusal> {
        if report.sqlstate != ERRCODE_PROTOCOL_VIOLATION {
            return None;
        }
        Self::in_message(&report.message)
    }

    /// Where the change lies that the provider could not send. The context names it and the plugin,
    /// on the line before the C function.
    pub fn position_in(message: &str) -> Option<Lsn> {
        Self::in_message(message)?;
        let context = message.trim_end().lines().nth_back(1);
        let context = context.filter(|it| it.contains("pgoutput"))?;
        let mut words = context.rsplit(|c: char| c != '/' && !c.is_ascii_hexdigit());
        words.find_map(|word| word.parse().ok())
    }

    pub fn in_message(message: &str) -> Option<Refusal> {
        let (sqlstate, _) = message.split_once(":  ")?.1.split_once(": ")?;
        let location = message.trim_end().lines().last()?;
        // Before 18 the first of these raises an error. From 18 the second only warns.
        let functions = ["get_publication_oid", "LoadPublications"];
        if functions.iter().any(|name| location.contains(name)) {
            Some(Refusal::MissingPublication)
        } else if location.contains("pgoutput_column_list_init") {
            Some(Refusal::DifferentColumns)
        } else if sqlstate.len() == 5 && !["08", "57"].iter().any(|c| sqlstate.starts_with(c)) {
            Some(Refusal::Other)
        } else {
            None
        }
    }
}
