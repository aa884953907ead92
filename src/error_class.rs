//! What kind of trouble an error is. Plain Rust.

use crate::error::SqlState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The stream itself is broken. Only a new connection helps.
    Connection,
    /// It may well pass by itself: a deadlock, a full disk, a cancel.
    Passing,
    /// Something must be put right that is no matter of one transaction: a missing column, a
    /// privilege.
    Setup,
    /// This transaction's values are refused, by a type, a constraint or a trigger.
    Data,
}

pub fn kind(sqlstate: SqlState) -> Kind {
    match (sqlstate.class(), sqlstate.as_str()) {
        ("08", _) => Kind::Connection,
        ("40" | "53" | "57" | "58" | "72", _) | (_, "55P03" | "55006") => Kind::Passing,
        ("0A" | "25" | "28" | "3D" | "3F" | "42" | "55" | "F0" | "XX", _)
        | (_, "22P03" | "2F003") => Kind::Setup,
        _ => Kind::Data,
    }
}

#[cfg(test)]
mod tests {
    use pgrx::PgSqlErrorCode::*;

    use super::*;

    #[test]
    fn only_a_refusal_of_the_values_counts_as_data() {
        let kinds = |codes: &[pgrx::PgSqlErrorCode], wanted| {
            codes.iter().all(|&code| kind(code.into()) == wanted)
        };
        assert!(kinds(
            &[
                ERRCODE_UNIQUE_VIOLATION,
                ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
                ERRCODE_RAISE_EXCEPTION
            ],
            Kind::Data
        ));
        assert!(kinds(
            &[
                ERRCODE_T_R_DEADLOCK_DETECTED,
                ERRCODE_DISK_FULL,
                ERRCODE_LOCK_NOT_AVAILABLE
            ],
            Kind::Passing
        ));
        assert!(kinds(
            &[
                ERRCODE_UNDEFINED_COLUMN,
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                ERRCODE_DATA_CORRUPTED
            ],
            Kind::Setup
        ));
        assert!(kinds(
            &[ERRCODE_CONNECTION_FAILURE, ERRCODE_PROTOCOL_VIOLATION],
            Kind::Connection
        ));
    }
}
