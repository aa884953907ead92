//! Reading a subscription's options from a call.

use crate::catalog::choice::Choice;
use crate::catalog::options::Options;
use crate::catalog::{self};
use crate::error::{Result, failure};
use crate::pg::backend::function::Call;
use crate::pg::compat;
use crate::quote;
use crate::rules::{self, Rules};
use crate::settings::MOST_APPLY_WORKERS;
use pgrx::pg_sys::Oid;

/// The choice that a word names. As in the server's settings, case does not matter, and `on` and
/// `off` have other spellings.
pub fn spelled<T: Choice>(given: &str) -> Option<T> {
    let given = given.to_ascii_lowercase();
    let word = match given.as_str() {
        "true" | "yes" | "1" => "on",
        "false" | "no" | "0" => "off",
        word => word,
    };
    T::ALL.iter().copied().find(|choice| choice.word() == word)
}

/// An option that is one of a few words. NULL keeps `present`, and without one is an error.
fn choice<T: Choice>(call: &Call, name: &str, present: Option<T>) -> Result<T> {
    if let (None, Some(present)) = (call.get::<Option<String>>(name)?, present) {
        return Ok(present);
    }
    one_of(name, &call.get::<String>(name)?)
}

/// An option that is a set of such words. It is kept in one order, with each word once.
fn choices<T: Choice>(call: &Call, name: &str, present: Option<Vec<T>>) -> Result<Vec<T>> {
    if let (None, Some(present)) = (call.get::<Option<Vec<String>>>(name)?, present) {
        return Ok(present);
    }
    let words: Vec<String> = call.get(name)?;
    let given = words.iter().map(|word| one_of(name, word));
    let given = given.collect::<Result<Vec<T>>>()?;
    let all = T::ALL.iter().copied();
    Ok(all.filter(|choice| given.contains(choice)).collect())
}

fn one_of<T: Choice>(name: &str, given: &str) -> Result<T> {
    spelled(given).ok_or_else(|| {
        let words = quote::list(T::ALL, |choice| format!("'{}'", choice.word()));
        failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Use one of {words}."),
            "invalid value for option \"{name}\": \"{given:.80}\""
        )
    })
}

/// An option that is on or off. NULL keeps `present`, and without one is an error.
fn flag(call: &Call, name: &str, present: Option<bool>) -> Result<bool> {
    match call.get::<Option<bool>>(name)?.or(present) {
        Some(value) => Ok(value),
        None => call.get(name),
    }
}

/// NULL keeps `present`, and `{}` is none.
fn mapping(call: &Call, name: &str, present: Option<Rules>) -> Result<Rules> {
    let Some(text) = call.get::<Option<String>>(name)? else {
        return Ok(present.unwrap_or_default());
    };
    let json = serde_json::from_str::<serde_json::Value>(&text);
    Rules::try_from(json.map_err(|error| {
        rules::invalid("$", error, "The manual's page on mapping has an example.")
    })?)
}

/// NULL keeps `present`, and `-` is none.
fn handler(call: &Call, name: &str, present: Option<Option<String>>) -> Result<Option<String>> {
    let function = match call.get::<Option<u32>>(name)? {
        None => return Ok(present.flatten()),
        Some(0) => return Ok(None),
        Some(oid) => Oid::from(oid),
    };
    let sql = "SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc
               WHERE oid = $1 AND oidvectortypes(proargtypes) = 'regclass, text, jsonb, jsonb' AND prorettype = 'jsonb'::regtype
                   AND prokind = 'f' AND NOT proretset";
    match catalog::first(sql, &[&function])? {
        None => Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "It must take (relation regclass, kind text, local_row jsonb, remote_row jsonb), and return jsonb.",
            "function {} cannot be a conflict_handler",
            catalog::value::<String>("SELECT $1::regprocedure::text", &[&function])?
        )),
        found => Ok(found),
    }
}

fn workers(call: &Call, name: &str, present: Option<i32>) -> Result<i32> {
    let count = match present {
        Some(present) => call.get::<Option<i32>>(name)?.unwrap_or(present),
        None => call.get(name)?,
    };
    if !(1..=MOST_APPLY_WORKERS as i32).contains(&count) {
        return Err(failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            format!("Pass a number from 1 to {MOST_APPLY_WORKERS}."),
            "{count} is outside the valid range for {name}"
        ));
    }
    if count > 1 && !compat::SHARES_ORIGINS {
        return Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Leave it at 1, or upgrade this server. The provider's version does not matter.",
            "{name} above 1 needs a subscriber of PostgreSQL 16 or later"
        ));
    }
    Ok(count)
}

pub fn read_options(call: &Call, present: Option<&Options>) -> Result<Options> {
    macro_rules! options {
        ($($name:ident: $read:ident),+) => {
            Options { $($name: $read(call, stringify!($name), present.cloned().map(|now| now.$name))?),+ }
        };
    }
    Ok(options!(
        create_tables: flag,
        format: choice,
        streaming: flag,
        two_phase: flag,
        origin: choice,
        failover: flag,
        run_as_owner: flag,
        synchronous_commit: choice,
        group_transactions: flag,
        on_conflict: choice,
        on_error: choice,
        follow_schema: flag,
        create_indexes: flag,
        group_through: choices,
        apply_workers: workers,
        mapping: mapping,
        conflict_handler: handler
    ))
}
