//! Starting a subscription over, with a new slot and perhaps another provider.

use pgrx::pg_sys::InvalidOid;

use super::slots::{self, Claim};
use super::subscriptions::{stopped, warn_of_prepared};
use super::{checks, transaction_end};
use crate::catalog::errors::{self, STREAM};
use crate::catalog::layout::KnownLayout;
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{conflicts, held};
use crate::ddl::publication_sync;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::mapping;
use crate::origin::ReplicationOrigin;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::pg::modify::find_by_name;
use crate::problems::Problems;
use crate::provider::publications::PublishedTable;
use crate::provider::usual_patience;
use crate::relmap::{self, FedBefore};
use crate::shmem::{self, SharedState};
use crate::tablesync;
use crate::worker::lineage;

pub fn restart(call: &mut Call) -> Result<Reply> {
    shmem::require_preload()?;
    let (before, copy_data) = (stopped(call)?, call.get::<bool>("copy_data")?);
    super::migration::refuse_after_cut_over(&before)?;
    let slot_name = call
        .get::<Option<String>>("slot_name")?
        .unwrap_or(before.slot_name.clone());
    checks::check_slot_name(&slot_name)?;
    let mut after = Subscription {
        slot_name,
        slot_state: SlotState::Wanted,
        enabled: true,
        skip_lsn: None,
        disabled_at_lsn: None,
        ..before.clone()
    };
    let mut provider = after.connect_to_any(Purpose::Check, usual_patience())?;
    let mut problems = Problems::default();
    let status = checks::check_there(&mut after, &mut provider, &mut problems)?;
    let claim = match before.origin()? {
        Some(_) => slots::drop_at_commit(&before)?,
        None => Claim::Absent,
    };
    if matches!(claim, Claim::Doubtful(_)) && call.get::<Option<String>>("slot_name")?.is_none() {
        after.slot_name = slots::name_after(&before.slot_name);
    }
    if claim != Claim::Ours || after.slot_name != before.slot_name {
        checks::check_new_slot(&after.slot_name, &mut provider, &status, &mut problems)?;
    }
    let mut known = tables::load(after.id)?;
    if !lineage::keeps_oids(&before, &mut provider)? {
        for table in &mut known {
            table.remote_oid = InvalidOid.into();
        }
    }
    ProviderRecord::new(&provider).save(after.id)?;
    held::delete_all(after.id)?;
    errors::clear(after.id, STREAM)?;
    let fed_before = FedBefore::new(&known, &known);
    tables::delete_all(after.id)?;
    let published = mapping::picture(&after, &mut provider)?.tables;
    require_same_rules(&after, &known, &published)?;
    if copy_data && call.get::<Option<bool>>("delete_extra")? != Some(true) {
        publication_sync::require_archives_in_place(&after, &known, &published)?;
    }
    keep_renamed_tables(&after, known, &published, copy_data, &mut problems)?;
    publication_sync::refresh(&after, &mut provider, copy_data, &mut problems)?;
    problems.into_result(&after.name)?;
    for table in tables::load(after.id)? {
        if table.state == TableState::Pending && fed_before.has(&table) {
            let remote = published
                .iter()
                .find(|remote| remote.oid == table.remote_oid);
            tablesync::request_resync(&after, &table, remote, call.get("delete_extra")?)?;
        }
    }
    if !copy_data {
        conflicts::take_over_present_rows(after.id)?;
    }
    warn_of_prepared(&before)?;
    after.save()?;
    ReplicationOrigin::find_or_create(&after.origin_name())?;
    transaction_end::register(&after)?;
    if let Some(shared) = SharedState::find(server::database(), after.id) {
        shared.statistics().forget_positions();
    }
    transaction_end::log(
        &after,
        format!("starts over, with a new slot \"{}\"", after.slot_name),
    );
    Ok(Reply::Nothing)
}

/// A rule stays with a table that the provider renames, but a restart goes by the present names.
fn require_same_rules(
    subscription: &Subscription,
    known: &[Table],
    published: &[PublishedTable],
) -> Result<()> {
    let rules = &subscription.options.mapping;
    for before in known
        .iter()
        .filter_map(|it| it.remote_layout.binding.as_ref())
    {
        let rule = rules.rule(before.rule.as_ref());
        let mut present = published.iter().filter_map(PublishedTable::binding);
        if present
            .any(|now| now.table == before.table && !rules.rule(now.rule.as_ref()).covers(&rule))
        {
            return Err(mapping::renamed_table(
                &rule,
                &format!("{}.{}", before.table.0, before.table.1),
            ));
        }
    }
    Ok(())
}

/// Subscribes again the tables that were renamed on one side only, which a refresh could not find
/// by their names. The old positions are left behind, since they may be another provider's.
fn keep_renamed_tables(
    subscription: &Subscription,
    known: Vec<Table>,
    published: &[PublishedTable],
    copy_data: bool,
    problems: &mut Problems,
) -> Result<()> {
    let (pairs, _) = relmap::pair_by_local_name(known, published)?;
    for (table, remote) in pairs.into_iter().zip(published) {
        let Some(table) = table.filter(|_| find_by_name(&remote.schema, &remote.name).is_err())
        else {
            continue;
        };
        let table = Table {
            remote_layout: KnownLayout::first_sight(remote),
            state: if copy_data {
                TableState::Pending
            } else {
                TableState::Ready
            },
            replace_rows: false,
            is_heal: false,
            delete_extra: None,
            oid_changed_at_lsn: Lsn::ZERO,
            earlier_partners: Vec::new(),
            ..table.paired_with(remote.into())
        };
        problems.check(relmap::map_published(subscription, &table, remote));
        table.insert(subscription.id)?;
    }
    Ok(())
}
