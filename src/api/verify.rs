//! Comparing a subscription's tables and sequences with the provider's, and putting them right.

use super::maintenance::not_subscribed;
use super::owned;
use super::waiting::Wait;
use crate::catalog::subscription::Purpose;
use crate::catalog::tables::{self, Table};
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::relmap;
use crate::sequences;
use crate::verify::{self, Comparison, Findings};

pub fn sync_sequences(call: &mut Call) -> Result<Reply> {
    sequences::sync(&owned(call)?).map(Reply::of)
}

pub fn verify(call: &mut Call) -> Result<Reply> {
    let (subscription, repair) = (owned(call)?, call.get::<bool>("repair")?);
    let only = call.get::<Option<u32>>("relation")?;
    // Held changes are true differences, but repairing them would have their replay apply them
    // twice.
    let wait = Wait::new(call, &subscription, !repair)?;
    let mut provider = subscription.connect(Purpose::Check)?;
    wait.until_current(&mut provider)?;
    let published = provider.published_tables(&subscription.publications)?;
    let (pairs, _no_longer_published) = relmap::pair(tables::load(subscription.id)?, &published)?;
    let wanted = |table: &&Table| only.is_none_or(|only| table.local_oid == only);
    let chosen = pairs
        .iter()
        .zip(&published)
        .filter_map(|(table, remote)| Some((table.as_ref().filter(wanted)?, remote)));
    let mut comparisons = chosen
        .map(|(table, remote)| Comparison::new(&subscription, &provider, table, remote))
        .collect::<Result<Vec<_>>>()?;
    if let Some(relation) = only.filter(|_| comparisons.is_empty()) {
        return Err(not_subscribed(&subscription, relation.into())?);
    }
    verify::run(
        &subscription,
        &mut provider,
        &mut comparisons,
        repair,
        |provider| wait.until_current(provider),
    )?;
    let row = |comparison: &Comparison| {
        let Findings {
            compared,
            missing,
            extra,
            different,
        } = comparison.findings;
        [
            comparison.table.local_oid.into(),
            compared,
            missing,
            extra,
            different,
        ]
        .map(|number| Some(number.to_string()))
        .to_vec()
    };
    Ok(Reply::Rows(comparisons.iter().map(row).collect()))
}
