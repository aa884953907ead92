//! Asking for a table to be copied again. It runs in the caller's session.

use pgrx::PgLogLevel;

use super::load::Load;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Result, failure};
use crate::pg::{report, transaction};
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap, ExtraRows};

/// Has a table copied again. It refuses at once what the copy would, since a table that waits for
/// its copy gets no changes.
pub fn request_resync(
    subscription: &Subscription,
    table: &Table,
    remote: Option<&PublishedTable>,
    delete_extra: Option<bool>,
) -> Result<()> {
    // A copy has no times, so only a heal can tell the provider's changes from later ones of ours.
    let options = &subscription.options;
    if options.is_two_way(options.policy_of(table))
        && delete_extra != Some(true)
        && table.state == TableState::Ready
        && let Some(locked) = table.lock_if_unchanged(subscription.id)?
    {
        return locked.heal(subscription.id);
    }
    if let Some(remote) = remote {
        let again = Table {
            replace_rows: true,
            is_heal: false,
            delete_extra,
            ..table.clone()
        };
        let choose = || {
            let mut writer = relmap::open_table(&subscription.options, table)?;
            // Columns that are missing may yet be added, by `follow_schema` or by hand.
            let Ok(map) = AttrMap::for_published(remote, writer.descriptor()) else {
                return Ok(None);
            };
            Load::choose(&subscription.options, &again, remote, &mut writer, &map).map(Some)
        };
        transaction::dry_run(|| relmap::as_replica(subscription, choose))?;
        let extra = ExtraRows::of(options, table, remote, delete_extra)?;
        if extra != ExtraRows::Remove {
            relmap::require_none_held(subscription, table)?;
        }
        if let (ExtraRows::Keep(reason), None) = (extra, delete_extra) {
            let notice = failure!(
                ERRCODE_SUCCESSFUL_COMPLETION,
                "To remove them, pass delete_extra => true. Its changes that have yet to arrive are given up, and only the provider's present rows come.",
                "table \"{}\" keeps the rows that the provider lacks, because {reason}",
                table.label()
            );
            report::ereport(PgLogLevel::NOTICE, notice);
        }
    }
    table.copy_again(subscription.id, delete_extra)
}
