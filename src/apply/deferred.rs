//! Firing deferred triggers at the end of a savepoint that stands in for a commit.

use crate::catalog;
use crate::error::Result;
use crate::pg::user;

/// The constraints whose triggers fire for a replica and wait for the commit. `SET CONSTRAINTS`
/// goes by names, so one that shares its name with another kind must be left to the real commit.
const DEFERRED: &str = "
    SELECT string_agg(DISTINCT format('%s.%I', connamespace::regnamespace, conname), ', ')
    FROM pg_constraint AS c JOIN pg_trigger ON tgconstraint = c.oid
    WHERE condeferred AND tgenabled IN ('A', 'R') AND has_schema_privilege($1, connamespace, 'USAGE')
        AND NOT pg_is_other_temp_schema(connamespace)
        AND NOT EXISTS (
            SELECT FROM pg_constraint
            WHERE (conname, connamespace) = (c.conname, c.connamespace) AND NOT condeferred)";

/// Without this, a trigger that refuses one source transaction would fail all that share the
/// commit.
pub(super) fn fire_deferred_triggers() -> Result<()> {
    if let Some(names) = catalog::value::<Option<String>>(DEFERRED, &[&user::current()])? {
        catalog::run_as_user(&format!("SET CONSTRAINTS {names} IMMEDIATE"))?;
        catalog::run_as_user(&format!("SET CONSTRAINTS {names} DEFERRED"))?;
    }
    Ok(())
}
