//! Why a local transaction could not be applied.

use pgrx::pg_sys::Oid;

use crate::catalog::errors::ErrorReport;
use crate::error::{Error, failure};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::protocol::Malformed;

/// Each but the last two is no fault of the data, and names what must change before the next try.
#[derive(Debug)]
pub enum ApplyError {
    /// We chose the binary format, and it does not suit this table.
    NeedsText {
        table: String,
    },
    /// We chose the binary format, and a change must be stored for later.
    MustStore,
    /// With `follow_schema`: this table is not as we last saw it in the provider's catalog.
    UnknownSchema {
        table: String,
    },
    /// With `follow_schema`: this table's change was made in a partition that is gone by now, and
    /// has taken its rows along.
    LostPartition {
        table: String,
    },
    /// With `follow_schema`: the change was sent for a partition of these local tables, or for a
    /// table above them, so they have missed it.
    SentForRelative {
        table: String,
        relatives: Vec<Oid>,
    },
    /// What a shortcut took for granted has turned out not to hold.
    ShortcutFailed(&'static str),
    /// It has met a row that a held transaction may be about to change, and must be held too.
    MustWait,
    /// A constraint refuses the change, although the SQLSTATE does not say so.
    Refused(Error),
    Other(Error),
}

impl From<Error> for ApplyError {
    fn from(error: Error) -> Self {
        ApplyError::Other(error)
    }
}

impl From<Malformed> for ApplyError {
    fn from(problem: Malformed) -> Self {
        ApplyError::Other(problem.into())
    }
}

impl ApplyError {
    /// `None` for those that are no fault of the data or of the set-up.
    pub fn class(&self) -> Option<ErrorClass> {
        match self {
            ApplyError::Refused(_) => Some(ErrorClass::Data),
            ApplyError::Other(error) => Some(ErrorClass::of(error.sqlstate())),
            _ => None,
        }
    }

    /// As a user would be shown it.
    fn into_error(self) -> Error {
        let problem = match self {
            ApplyError::Refused(error) | ApplyError::Other(error) => return error,
            ApplyError::MustWait => "it must wait behind a held transaction".to_owned(),
            ApplyError::MustStore => "it must be stored as text".to_owned(),
            ApplyError::NeedsText { table } => format!("table \"{table}\" needs the text format"),
            ApplyError::UnknownSchema { table }
            | ApplyError::LostPartition { table }
            | ApplyError::SentForRelative { table, .. } => {
                format!("table \"{table}\" has changed")
            }
            ApplyError::ShortcutFailed(reason) => reason.to_owned(),
        };
        let hint = "The transaction is applied again by itself.";
        failure!(ERRCODE_INTERNAL_ERROR, hint, "{problem}")
    }
}

/// An error that has rolled a local transaction back, and where it struck.
#[derive(Debug)]
pub struct Failure {
    pub error: ApplyError,
    /// Of the source transaction that was being applied.
    pub lsn: Lsn,
    pub relation: Option<Oid>,
    pub row_key: Option<String>,
}

impl Failure {
    pub fn into_report(self) -> Box<ErrorReport> {
        Box::new(ErrorReport {
            relation: self.relation,
            row_key: self.row_key,
            lsn: Some(self.lsn),
            ..*Box::from(self.error.into_error())
        })
    }
}
