//! What an error's SQLSTATE says about its cause, and so about what could help.

use crate::error::SqlState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// The connection to the provider is broken. Only a new one helps.
    Connection,
    /// It may well pass by itself: a deadlock, a full disk, a cancel.
    Transient,
    /// Something must be put right that is no matter of one transaction: a missing column, a
    /// privilege.
    Setup,
    /// This transaction's values are refused, by a type, a constraint or a trigger.
    Data,
}

impl ErrorClass {
    pub fn of(sqlstate: SqlState) -> Self {
        match (sqlstate.class(), sqlstate.as_str()) {
            ("08", _) => ErrorClass::Connection,
            ("40" | "53" | "57" | "58" | "72", _) | (_, "55P03" | "55006") => ErrorClass::Transient,
            ("0A" | "25" | "28" | "3D" | "3F" | "42" | "55" | "F0" | "XX", _)
            | (_, "22P03" | "2F003") => ErrorClass::Setup,
            _ => ErrorClass::Data,
        }
    }

    /// Whether the error comes back until somebody acts.
    pub fn is_lasting(self) -> bool {
        matches!(self, ErrorClass::Setup | ErrorClass::Data)
    }
}

#[cfg(test)]
mod tests {
    use pgrx::PgSqlErrorCode::*;

    use super::*;

    #[test]
    fn only_a_refusal_of_the_values_counts_as_data() {
        for (code, class) in [
            (ERRCODE_UNIQUE_VIOLATION, ErrorClass::Data),
            (ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, ErrorClass::Data),
            (ERRCODE_RAISE_EXCEPTION, ErrorClass::Data),
            (ERRCODE_T_R_DEADLOCK_DETECTED, ErrorClass::Transient),
            (ERRCODE_DISK_FULL, ErrorClass::Transient),
            (ERRCODE_LOCK_NOT_AVAILABLE, ErrorClass::Transient),
            (ERRCODE_UNDEFINED_COLUMN, ErrorClass::Setup),
            (ERRCODE_INSUFFICIENT_PRIVILEGE, ErrorClass::Setup),
            (ERRCODE_DATA_CORRUPTED, ErrorClass::Setup),
            (ERRCODE_CONNECTION_FAILURE, ErrorClass::Connection),
            (ERRCODE_PROTOCOL_VIOLATION, ErrorClass::Connection),
        ] {
            assert_eq!(ErrorClass::of(code.into()), class, "{code:?}");
        }
    }
}
