//! What to do after a local transaction has failed and rolled back.
//!
//! A shortcut may raise an error late, or one that the plain way would not. So no error is believed
//! until the transaction has met it alone and row by row.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::ERRCODE_UNIQUE_VIOLATION;

use super::format::FormatState;
use crate::apply::{ApplyError, ApplyMode};
use crate::catalog::options::{OnError, Options};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::shmem::TextCause;

/// After a conflict, rows are looked up before they are written for this long. It is a guess at how
/// conflicts cluster.
const CONFLICTS_EXPECTED_FOR: Duration = Duration::from_secs(30);
/// A local writer may add a conflicting row just after we looked for one, but hardly this often.
const MOST_TRIES_AFTER_A_DUPLICATE: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Retry(ApplyMode),
    /// Bring the local tables up to the provider's, and try again.
    RefreshSchema,
    /// Have the table healed, which puts its changes in the backlog, and try again.
    Heal,
    /// Ask the provider what its types are, and try again. If that tells nothing new, ask for text.
    LearnTypes,
    /// Ask for the stream anew, in text, until all that is stored has been applied.
    Reconnect,
    Quarantine,
    Stop,
}

/// What has been tried on the transaction that failed.
#[derive(Clone, Copy, Debug)]
pub struct Tries {
    pub mode: ApplyMode,
    /// How often it has failed row by row, this time included.
    pub row_by_row: u32,
    /// The provider's schema has been looked at since it committed.
    pub schema_is_known: bool,
    /// With `follow_schema`: its table has had a change of schema since.
    pub is_outgrown: bool,
}

pub fn decide(error: &ApplyError, tries: Tries, options: &Options) -> Recovery {
    let sqlstate = match error {
        ApplyError::NeedsText { .. } => return Recovery::LearnTypes,
        ApplyError::MustStore => return Recovery::Reconnect,
        ApplyError::UnknownSchema { .. } => return Recovery::RefreshSchema,
        ApplyError::LostPartition { .. } | ApplyError::SentForRelative { .. } => {
            return Recovery::Heal;
        }
        ApplyError::ShortcutFailed(_) if tries.mode == ApplyMode::RowByRow => {
            return Recovery::Stop;
        }
        ApplyError::ShortcutFailed(_) => return Recovery::Retry(ApplyMode::RowByRow),
        ApplyError::MustWait => return Recovery::Retry(tries.mode),
        ApplyError::Refused(cause) | ApplyError::Other(cause) => cause.sqlstate(),
    };
    let class = error.class();
    let policy_may_help = sqlstate == ERRCODE_UNIQUE_VIOLATION && options.has_policy();
    if policy_may_help && tries.mode == ApplyMode::Fast {
        Recovery::Retry(ApplyMode::CheckConflicts)
    } else if tries.mode != ApplyMode::RowByRow {
        Recovery::Retry(ApplyMode::RowByRow)
    } else if options.follow_schema && !tries.schema_is_known {
        Recovery::RefreshSchema
    } else if policy_may_help && tries.row_by_row < MOST_TRIES_AFTER_A_DUPLICATE {
        Recovery::Retry(ApplyMode::RowByRow)
    } else if tries.is_outgrown && class.is_some_and(ErrorClass::is_lasting) {
        Recovery::Heal
    } else if options.on_error == OnError::Quarantine && class == Some(ErrorClass::Data) {
        Recovery::Quarantine
    } else {
        Recovery::Stop
    }
}

/// What the worker has learnt from errors, and keeps from one connection to the next.
#[derive(Default)]
pub struct RetryState {
    /// Transactions up to this one are applied alone and row by row.
    row_by_row_until: Lsn,
    last_conflict: Option<Instant>,
    pub(super) format: FormatState,
    schema_known_to: Lsn,
    /// If an error stands in the catalog: the position past which it no longer does.
    standing_error: Option<Lsn>,
}

impl RetryState {
    /// `standing_error` is where an earlier worker failed.
    pub fn new(standing_error: Option<Lsn>) -> Self {
        RetryState {
            row_by_row_until: standing_error.unwrap_or_default(),
            standing_error,
            ..RetryState::default()
        }
    }

    #[inline]
    pub(super) fn is_suspect(&self, lsn: Lsn) -> bool {
        lsn <= self.row_by_row_until
    }

    /// The mode for the transaction that committed at `lsn`.
    pub(super) fn mode(&self, lsn: Lsn) -> ApplyMode {
        let is_recent = |at: Instant| at.elapsed() < CONFLICTS_EXPECTED_FOR;
        if self.is_suspect(lsn) {
            ApplyMode::RowByRow
        } else if self.last_conflict.is_some_and(is_recent) {
            ApplyMode::CheckConflicts
        } else {
            ApplyMode::Fast
        }
    }

    /// Makes `mode` the one for the transactions up to `lsn`.
    pub(super) fn slow_down(&mut self, mode: ApplyMode, lsn: Lsn) {
        match mode {
            ApplyMode::Fast => {}
            ApplyMode::CheckConflicts => self.note_conflict(),
            ApplyMode::RowByRow => self.row_by_row_until = self.row_by_row_until.max(lsn),
        }
    }

    pub(super) fn note_conflict(&mut self) {
        self.last_conflict = Some(Instant::now());
    }

    /// The provider cannot send its changes in binary.
    pub fn note_needs_text(&mut self, cause: TextCause) {
        self.format.note_lasting_cause(cause);
    }

    pub(super) fn schema_known_to(&self) -> Lsn {
        self.schema_known_to
    }

    pub(super) fn note_schema_known_to(&mut self, lsn: Lsn) {
        self.schema_known_to = self.schema_known_to.max(lsn);
    }

    pub(super) fn standing_error(&self) -> Option<Lsn> {
        self.standing_error
    }

    pub(super) fn clear_standing_error(&mut self) {
        self.standing_error = None;
    }
}

#[cfg(test)]
mod tests {
    use pgrx::PgSqlErrorCode::{self, *};

    use super::ApplyMode::*;
    use super::Recovery::*;
    use super::*;
    use crate::error::Report;
    use crate::rules::OnConflict;

    fn options(changed: &str) -> Options {
        let mut options = Options {
            follow_schema: changed.contains("follow_schema"),
            ..Options::default()
        };
        if changed.contains("keep_local") {
            options.on_conflict = OnConflict::KeepLocal;
        }
        if changed.contains("quarantine") {
            options.on_error = OnError::Quarantine;
        }
        options
    }

    fn raised(code: PgSqlErrorCode) -> ApplyError {
        ApplyError::Other(Report::new(code, "").into())
    }

    #[test]
    #[rustfmt::skip]
    fn each_error_has_its_recovery() {
        let table = String::new;
        let refused = || ApplyError::Refused(Report::new(ERRCODE_FEATURE_NOT_SUPPORTED, "").into());
        let duplicate = || raised(ERRCODE_UNIQUE_VIOLATION);
        let check = || raised(ERRCODE_CHECK_VIOLATION);
        let no_column = || raised(ERRCODE_UNDEFINED_COLUMN);
        let deadlock = || raised(ERRCODE_T_R_DEADLOCK_DETECTED);
        // The number is of the failures row by row, and the flag says that the schema is known.
        for (error, (mode, row_by_row, schema_is_known), changed, expected) in [
            (ApplyError::NeedsText { table: table() }, (Fast, 0, true), "", LearnTypes),
            (ApplyError::MustStore, (Fast, 0, true), "", Reconnect),
            (ApplyError::UnknownSchema { table: table() }, (Fast, 0, false), "", RefreshSchema),
            (ApplyError::ShortcutFailed(""), (Fast, 0, true), "quarantine", Retry(RowByRow)),
            (ApplyError::ShortcutFailed(""), (RowByRow, 1, true), "quarantine", Stop),
            (ApplyError::MustWait, (RowByRow, 1, true), "", Retry(RowByRow)),
            (refused(), (RowByRow, 1, true), "quarantine", Quarantine),
            (raised(ERRCODE_FEATURE_NOT_SUPPORTED), (RowByRow, 1, true), "quarantine", Stop),
            (duplicate(), (Fast, 0, true), "", Retry(RowByRow)),
            (duplicate(), (RowByRow, 1, true), "", Stop),
            (duplicate(), (Fast, 0, true), "keep_local", Retry(CheckConflicts)),
            (duplicate(), (CheckConflicts, 0, true), "keep_local", Retry(RowByRow)),
            (duplicate(), (RowByRow, 2, true), "keep_local", Retry(RowByRow)),
            (duplicate(), (RowByRow, 3, true), "keep_local", Stop),
            (duplicate(), (RowByRow, 3, true), "keep_local quarantine", Quarantine),
            (check(), (Fast, 0, true), "quarantine", Retry(RowByRow)),
            (check(), (RowByRow, 1, true), "quarantine", Quarantine),
            (check(), (RowByRow, 1, false), "quarantine", Quarantine),
            (check(), (RowByRow, 1, false), "quarantine follow_schema", RefreshSchema),
            (no_column(), (RowByRow, 1, true), "quarantine follow_schema", Stop),
            (no_column(), (RowByRow, 1, true), "follow_schema outgrown", Heal),
            (check(), (RowByRow, 1, true), "quarantine follow_schema outgrown", Heal),
            (deadlock(), (RowByRow, 1, true), "follow_schema outgrown", Stop),
            (ApplyError::LostPartition { table: table() }, (Fast, 0, true), "follow_schema", Heal),
            (deadlock(), (Fast, 0, true), "", Retry(RowByRow)),
            (deadlock(), (RowByRow, 1, true), "quarantine", Stop),
        ] {
            let tries = Tries { mode, row_by_row, schema_is_known, is_outgrown: changed.contains("outgrown") };
            let recovery = decide(&error, tries, &options(changed));
            assert_eq!(recovery, expected, "{error:?} {tries:?} {changed}");
        }
    }
}
