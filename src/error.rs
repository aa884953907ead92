//! What can go wrong, and the SQLSTATE of each.

use std::fmt;

use pgrx::PgSqlErrorCode;

use crate::lsn::ParseLsnError;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that a caller can handle.
///
/// # Which failures are returned, and which are raised
///
/// What this crate finds wrong *before* it writes comes back as `Err`, with the transaction intact:
/// a wrong column, a missing privilege, a table or origin that cannot be used, a writer that has
/// expired.
///
/// What PostgreSQL finds wrong *while* it works is raised, as in any pgrx call: a value that its
/// type rejects, a violated constraint, an error in a trigger, a deadlock, a cancel. The stack
/// unwinds and the transaction aborts. [`subtransaction`](crate::subtransaction) and
/// [`transaction`](crate::transaction) roll back and return such an error as [`Error::Postgres`].
///
/// To pass an error to SQL with its SQLSTATE, call [`Error::raise`], or return
/// `Result<T, pgrx::pg_sys::panic::ErrorReport>` from the SQL function and use `?`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each variant's fields are the names that its message shows"
)]
pub enum Error {
    /// The call needs a transaction.
    #[error("{action} needs a transaction")]
    NoTransaction { action: &'static str },
    /// The call starts a transaction of its own, which only a background worker between
    /// transactions can do.
    #[error("{action} can only run in a background worker, outside a transaction")]
    InTransaction { action: &'static str },
    /// The transaction is read-only, or the server is a standby.
    #[error("cannot {action} in a read-only transaction")]
    ReadOnly { action: &'static str },
    /// No table has this name or OID.
    #[error("relation \"{table}\" does not exist")]
    UndefinedTable { table: String },
    /// The relation is a view, a foreign table, a system catalog or the like.
    #[error("cannot write to \"{table}\", because it is {kind}")]
    UnsupportedRelation { table: String, kind: &'static str },
    /// The user lacks the privilege that the matching statement needs.
    #[error("permission denied for table {table}")]
    PermissionDenied {
        table: String,
        privilege: &'static str,
    },
    /// Row-level security applies to the user, and a writer does not enforce it.
    #[error(
        "user \"{user}\" cannot replicate into relation with row-level security enabled: \"{table}\""
    )]
    RowSecurity { table: String, user: String },
    /// The table has no column of this name or position.
    #[error("column \"{column}\" of relation \"{table}\" does not exist")]
    UndefinedColumn { table: String, column: String },
    /// The Rust type does not fit the column.
    #[error(
        "column \"{column}\" of relation \"{table}\" does not hold values of Rust type {rust_type}"
    )]
    WrongType {
        table: String,
        column: String,
        rust_type: &'static str,
    },
    /// The column is NULL, and the Rust type is no `Option`.
    #[error("column \"{column}\" of relation \"{table}\" is null")]
    UnexpectedNull { table: String, column: String },
    /// The row was made for another table, or for an earlier definition of this one.
    #[error("the row was not made for the present definition of table \"{table}\"")]
    WrongDescriptor { table: String },
    /// The key row lacks a column by which rows are found.
    #[error("the key has no value for column \"{column}\" of relation \"{table}\"")]
    MissingKey { table: String, column: String },
    /// The writer outlived the transaction or savepoint in which it was opened.
    #[error("the writer for table \"{table}\" has outlived its transaction or savepoint")]
    WriterExpired { table: String },
    /// An earlier write raised an error, and nothing was rolled back.
    #[error("the writer for table \"{table}\" failed in the middle of a write")]
    WriterFailed { table: String },
    /// A write to this table is under way further up the stack, as when one of its triggers opens a
    /// writer.
    #[error("table \"{table}\" is being written by another writer in this session")]
    WriterBusy { table: String },
    /// Rows were queued outside the present savepoint.
    #[error("the writer for table \"{table}\" has rows queued outside this savepoint")]
    RowsQueued { table: String },
    /// No origin has this name.
    #[error("replication origin \"{name}\" does not exist")]
    UndefinedOrigin { name: String },
    /// An origin has this name already.
    #[error("replication origin \"{name}\" already exists")]
    DuplicateOrigin { name: String },
    /// PostgreSQL keeps this name for itself.
    #[error("replication origin name \"{name}\" is reserved")]
    ReservedOriginName { name: String },
    /// The name is empty, too long, or holds a zero byte.
    #[error("a replication origin's name must have 1 to 512 bytes, none of them zero")]
    InvalidOriginName,
    /// This session has an origin already.
    #[error("cannot set up a replication origin when one is already set up")]
    SessionHasOrigin,
    /// This session has no origin.
    #[error("no replication origin is configured")]
    NoSessionOrigin,
    /// Text that is no position.
    #[error(transparent)]
    InvalidLsn(#[from] ParseLsnError),
    /// An error as PostgreSQL would report it.
    #[error("{0}")]
    Postgres(Box<Report>),
}

impl Error {
    /// The SQLSTATE with which this error reaches SQL.
    pub fn sqlstate(&self) -> SqlState {
        self.code_and_hint().0
    }

    /// The error with all that SQL would show of it.
    pub fn into_report(self) -> Report {
        match self {
            Error::Postgres(report) => *report,
            error => {
                let (sqlstate, hint) = error.code_and_hint();
                Report::new(sqlstate, error.to_string()).hint(hint)
            }
        }
    }

    fn code_and_hint(&self) -> (SqlState, String) {
        use PgSqlErrorCode::*;
        let (code, hint) = match self {
            Error::Postgres(report) => return (report.sqlstate, String::new()),
            Error::PermissionDenied { privilege, .. } => {
                return (
                    ERRCODE_INSUFFICIENT_PRIVILEGE.into(),
                    format!("Grant {privilege} on the table."),
                );
            }
            Error::NoTransaction { .. } => (
                ERRCODE_NO_ACTIVE_SQL_TRANSACTION,
                "Call it inside a transaction.",
            ),
            Error::InTransaction { .. } => (
                ERRCODE_ACTIVE_SQL_TRANSACTION,
                "Use a subtransaction instead.",
            ),
            Error::ReadOnly { .. } => (
                ERRCODE_READ_ONLY_SQL_TRANSACTION,
                "Use a read-write transaction on a primary.",
            ),
            Error::UndefinedTable { .. } => (
                ERRCODE_UNDEFINED_TABLE,
                "Check the table's name and schema.",
            ),
            Error::UnsupportedRelation { .. } => (
                ERRCODE_WRONG_OBJECT_TYPE,
                "Use an ordinary or partitioned table.",
            ),
            Error::RowSecurity { .. } => (
                ERRCODE_FEATURE_NOT_SUPPORTED,
                "Write as a role to which the table's policies do not apply.",
            ),
            Error::UndefinedColumn { .. } => (
                ERRCODE_UNDEFINED_COLUMN,
                "Names are case-sensitive; positions start at 0.",
            ),
            Error::WrongType { .. } => (
                ERRCODE_DATATYPE_MISMATCH,
                "Use the matching Rust type, or the text form.",
            ),
            Error::UnexpectedNull { .. } => {
                (ERRCODE_NULL_VALUE_NOT_ALLOWED, "Read it as an Option.")
            }
            Error::WrongDescriptor { .. } => (
                ERRCODE_DATATYPE_MISMATCH,
                "Make a new row from the writer's descriptor.",
            ),
            Error::MissingKey { .. } => (
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Set every column of the key.",
            ),
            Error::WriterExpired { .. } => {
                (ERRCODE_INVALID_TRANSACTION_STATE, "Open a new writer.")
            }
            Error::WriterFailed { .. } => (
                ERRCODE_INVALID_TRANSACTION_STATE,
                "Catch errors with a subtransaction.",
            ),
            Error::WriterBusy { .. } => (
                ERRCODE_OBJECT_IN_USE,
                "Use SQL to write a table from its own trigger.",
            ),
            Error::RowsQueued { .. } => (
                ERRCODE_INVALID_TRANSACTION_STATE,
                "Flush the writer before the savepoint.",
            ),
            Error::UndefinedOrigin { .. } => (
                ERRCODE_UNDEFINED_OBJECT,
                "pg_replication_origin lists the origins.",
            ),
            Error::DuplicateOrigin { .. } => (
                ERRCODE_DUPLICATE_OBJECT,
                "Origins are shared by all databases.",
            ),
            Error::ReservedOriginName { .. } => (
                ERRCODE_RESERVED_NAME,
                "Avoid \"any\", \"none\" and names that start with \"pg_\".",
            ),
            Error::InvalidOriginName => (ERRCODE_INVALID_NAME, "Choose another name."),
            Error::SessionHasOrigin => (
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Reset the session's origin first.",
            ),
            Error::NoSessionOrigin => (
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Set up the session's origin first.",
            ),
            Error::InvalidLsn(_) => (
                ERRCODE_INVALID_TEXT_REPRESENTATION,
                "A position looks like 16/B374D848.",
            ),
        };
        (code.into(), hint.to_owned())
    }
}

/// A five-character SQLSTATE. It compares with its text, and with pgrx's `PgSqlErrorCode`.
///
/// ```
/// let state = pg_inflow::SqlState::from(pgrx::PgSqlErrorCode::ERRCODE_UNIQUE_VIOLATION);
/// assert!(state == "23505");
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SqlState([u8; 5]);

impl SqlState {
    /// From the server's form: six bits for each character, the first one lowest.
    pub(crate) fn unpack(packed: i32) -> Self {
        SqlState(std::array::from_fn(|place| {
            b'0' + (packed >> (6 * place) & 0x3F) as u8
        }))
    }

    pub(crate) fn pack(self) -> i32 {
        self.0.iter().rev().fold(0, |packed, character| {
            packed << 6 | i32::from(character - b'0')
        })
    }

    /// The five characters.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("six bits above '0' are ASCII")
    }

    /// The first two characters, which name the class of error.
    pub fn class(&self) -> &str {
        &self.as_str()[..2]
    }
}

impl From<PgSqlErrorCode> for SqlState {
    fn from(code: PgSqlErrorCode) -> Self {
        SqlState::unpack(code as i32)
    }
}

impl PartialEq<&str> for SqlState {
    fn eq(&self, text: &&str) -> bool {
        self.as_str() == *text
    }
}

impl PartialEq<PgSqlErrorCode> for SqlState {
    fn eq(&self, code: &PgSqlErrorCode) -> bool {
        *self == SqlState::from(*code)
    }
}

impl fmt::Display for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An error with the parts that SQL shows.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Report {
    /// The kind of error.
    pub sqlstate: SqlState,
    /// What went wrong.
    pub message: String,
    /// More about it, such as the key that was duplicated.
    pub detail: Option<String>,
    /// What to do about it.
    pub hint: Option<String>,
    /// Where it happened, such as the line of a trigger.
    pub context: Option<String>,
}

impl Report {
    /// An error of the caller's own, which converts into [`Error`].
    pub fn new(sqlstate: impl Into<SqlState>, message: impl Into<String>) -> Self {
        Report {
            sqlstate: sqlstate.into(),
            message: message.into(),
            detail: None,
            hint: None,
            context: None,
        }
    }

    /// Sets the detail.
    pub fn detail(self, detail: impl Into<String>) -> Self {
        Report {
            detail: Some(detail.into()),
            ..self
        }
    }

    /// Sets the hint.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Report {
            hint: Some(hint.into()),
            ..self
        }
    }
}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Error::Postgres(Box::new(report))
    }
}

/// `failure!(ERRCODE_…, hint, "format", arguments…)` makes an [`Error`]. Every error has a hint.
macro_rules! failure {
    ($code:ident, $hint:expr, $($message:tt)+) => {
        $crate::Error::from($crate::Report::new(pgrx::PgSqlErrorCode::$code, format!($($message)+)).hint($hint))
    };
}
pub(crate) use failure;
