//! What keeps a fast path off for a table, in words.

use pgrx::pg_sys::Oid;

use crate::apply::{TableCode, UserCode};
use crate::catalog::options::{Format, GroupThrough, Options};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::pg::modify;
use crate::shmem::{SharedState, TextCause};
use crate::{catalog, quote, settings};

pub fn because(call: &mut Call) -> Result<Reply> {
    let Some(subscription) = Subscription::by_id(call.get("id")?)? else {
        return Ok(Reply::Value(None));
    };
    // Anyone may call this.
    if !server::acts_for(subscription.owner()) && !catalog::is_monitor()? {
        return Ok(Reply::Value(None));
    }
    let table = call.oid("relation")?;
    let reasons = [
        of_code(&subscription, table)?,
        of_grouping(&subscription)?,
        of_format(&subscription)?,
        of_order()?,
    ];
    let reasons: Vec<String> = reasons.into_iter().flatten().collect();
    Ok(Reply::Value(
        (!reasons.is_empty()).then(|| reasons.join("; ")),
    ))
}

fn of_code(subscription: &Subscription, table: Oid) -> Result<Option<String>> {
    // Reading a table runs code as its owner, so the caller may not choose just any.
    let sql =
        "SELECT true FROM inflow.subscription_table WHERE relation = $2 AND subscription_id = $1";
    let subscribed = catalog::first::<bool>(sql, &[&subscription.id, &table])?;
    let Some(traits) = subscribed.and_then(|_| modify::replica_traits(table)) else {
        return Ok(None);
    };
    let code = TableCode::of(&traits, catalog::log_change()?);
    let operations = [
        ("INSERT", code.insert),
        ("UPDATE", code.update),
        ("DELETE", code.delete),
    ];
    let operations = operations.iter().filter(|it| it.1 == UserCode::Any);
    let cause = if traits.calls_user_code {
        "a default, check, domain or index may call a function that reads tables".to_owned()
    } else if code.most() == UserCode::Any {
        format!(
            "a trigger fires on {}",
            quote::list(operations, |it| it.0.to_owned())
        )
    } else {
        return Ok(None);
    };
    Ok(Some(format!(
        "{cause}, {}",
        effect_of_code(&subscription.options)
    )))
}

fn effect_of_code(options: &Options) -> &'static str {
    if options.groups_through(GroupThrough::Triggers) {
        "so rows are written one by one"
    } else {
        "so rows are written one by one and groups end (see group_through)"
    }
}

fn of_grouping(subscription: &Subscription) -> Result<Option<String>> {
    let options = &subscription.options;
    Ok(if !settings::fast_paths() {
        Some("inflow.fast_paths is off".to_owned())
    } else if !options.group_transactions {
        Some("group_transactions is off".to_owned())
    } else if !server::tracks_commit_times() {
        None
    } else if !options.groups_through(GroupThrough::CommitTimes) {
        Some("track_commit_timestamp is on, so nothing is grouped (see group_through)".to_owned())
    } else {
        let reason =
            "another subscription has newest_wins and one of our tables, so nothing is grouped";
        subscription
            .reader_of_commit_times()?
            .map(|_| reason.to_owned())
    })
}

fn of_format(subscription: &Subscription) -> Result<Option<String>> {
    let entry = SharedState::find(server::database(), subscription.id);
    let cause = match entry.and_then(|entry| entry.statistics().text_cause()) {
        _ if subscription.options.format == Format::Text => "format is 'text'".to_owned(),
        None => return Ok(None),
        Some(TextCause::TwoPhase) => "two_phase is on".to_owned(),
        Some(TextCause::Stored) => "the quarantine or a backlog holds changes".to_owned(),
        Some(TextCause::Unsendable) => "the provider could not send a value in binary".to_owned(),
        Some(TextCause::OldProvider) => "the provider is older than 14".to_owned(),
        Some(TextCause::Mapping) => "the mapping has expressions".to_owned(),
        Some(TextCause::Table(table)) => {
            let name: String = catalog::value("SELECT $1::regclass::text", &[&table])?;
            format!("a column of {name} may read binary differently")
        }
    };
    Ok(Some(format!("{cause}, so the stream is in text")))
}

fn of_order() -> Result<Option<String>> {
    let sql =
        "SELECT 'this database has a logical slot, so changes keep their order and none is folded'
        FROM pg_replication_slots WHERE database = current_database() LIMIT 1";
    catalog::first(sql, &[])
}
