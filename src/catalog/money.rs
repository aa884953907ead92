//! Where pinning `lc_monetary` to `C`, on the provider and here, is not enough.

use pgrx::PgLogLevel;

use super::provider_record::ProviderRecord;
use super::subscription::{Purpose, Subscription};
use super::value;
use crate::error::{Result, failure};
use crate::pg::report;
use crate::provider::Provider;

/// Whether a subscribed table `t` for which `condition` holds has `money` in any column's type.
fn is_in_tables(subscription: i64, condition: &str) -> Result<bool> {
    let sql = format!(
        "WITH RECURSIVE used (type) AS (
             SELECT a.atttypid FROM inflow.subscription_table AS t JOIN pg_attribute AS a ON a.attrelid = t.relation
             WHERE t.subscription_id = $1 AND ({condition})
             UNION
             SELECT part FROM used JOIN pg_type AS y ON y.oid = used.type, LATERAL (
                 VALUES (y.typelem), (y.typbasetype)
                 UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = y.typrelid
                 UNION ALL SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid)
             ) AS parts (part)
         )
         SELECT 'money'::regtype::oid IN (TABLE used) AS found"
    );
    value(&sql, &[&subscription])
}

fn may_be_stored(subscription: i64) -> Result<bool> {
    let has_messages = "EXISTS (SELECT FROM inflow.table_backlog WHERE table_id = t.id)
        OR EXISTS (SELECT FROM inflow.held_transaction WHERE subscription_id = $1)";
    is_in_tables(subscription, has_messages)
}

/// Version 0.1.0 stored changes as the provider's own `lc_monetary` printed them. For a
/// subscription of that version, this fails if reading them under `C` could change an amount.
pub(super) fn check_stored(subscription: &Subscription, provider: &mut Provider) -> Result<()> {
    let sample = "SELECT ARRAY[1234567::money, (-1234567)::money]::text";
    if !may_be_stored(subscription.id)?
        || provider.value::<String>(sample)? == provider.value_in_own_locale::<String>(sample)?
    {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Give them up with inflow.discard_quarantined, and call inflow.resync_table for their \
         tables and for each that is not ready. Or start over with inflow.restart_subscription.",
        "subscription \"{}\" has changes that pg_inflow 0.1.0 stored under the provider's \
         lc_monetary, whose amounts of money could be misread",
        subscription.name
    ))
}

/// [`check_stored`] for any subscription. It connects only if there is something to ask.
pub fn require_readable(subscription: &Subscription) -> Result<()> {
    if ProviderRecord::load(subscription.id)?.is_none() && may_be_stored(subscription.id)? {
        check_stored(subscription, &mut subscription.connect(Purpose::Check)?)?;
    }
    Ok(())
}

/// A value is a count of the smallest unit, and `C` takes that for a hundredth.
pub fn warn_of_decimals(subscription: &Subscription, provider: &mut Provider) -> Result<()> {
    if !is_in_tables(subscription.id, "true")? {
        return Ok(());
    }
    let decimals = "SELECT scale(0::money::numeric)";
    let ours: u32 = value(decimals, &[])?;
    let theirs: u32 = provider.value_in_own_locale(decimals)?;
    if (ours, theirs) != (2, 2) {
        let warning = failure!(
            ERRCODE_WARNING,
            "A money column keeps its count of the smallest unit. Give both servers the same \
             number of decimals, and convert to or from money only after SET lc_monetary.",
            "money has {theirs} decimals on the provider and {ours} here, but 2 in the workers \
             of subscription \"{}\"",
            subscription.name
        );
        report::ereport(PgLogLevel::WARNING, warning);
    }
    Ok(())
}
