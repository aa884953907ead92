//! Expressions under which a column has the same value on both sides, whatever its types.

use pgrx::pg_sys::{self, Oid};

use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::modify::Column;
use crate::provider::definitions::FIRST_USER_OID;
use crate::provider::mapped::Origin;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::rows::{ComparedColumn, RowQueries, printed};
use crate::provider::{Capability, Provider};
use crate::quote::{identifier, literal};
use crate::relmap::AttrMap;

/// Types whose equal values are identical, and whose hash is the same on every version.
#[rustfmt::skip]
const HASHED_AS_THEY_ARE: [Oid; 9] = {
    use pg_sys::*;
    [BOOLOID, INT2OID, INT4OID, INT8OID, UUIDOID, DATEOID, TIMESTAMPOID, TIMESTAMPTZOID, BYTEAOID]
};

/// The zone in which the worker reads a time that has none. The caller's own may be another.
pub(super) fn worker_time_zone(subscription: &Subscription) -> Result<String> {
    let sql = "SELECT coalesce(
        (SELECT substr(item, strpos(item, '=') + 1)
         FROM pg_db_role_setting, unnest(setconfig) AS item
         WHERE setdatabase IN (0, $1) AND setrole IN (0, $2) AND item ILIKE 'TimeZone=%'
         ORDER BY setrole DESC, setdatabase DESC LIMIT 1),
        (SELECT setting FROM pg_file_settings WHERE name ILIKE 'TimeZone' AND applied),
        (SELECT reset_val FROM pg_settings WHERE name = 'TimeZone'))";
    catalog::value(sql, &[&server::database(), &subscription.owner()])
}

/// The queries for this side, and those for the provider.
pub(super) fn queries(
    remote: &PublishedTable,
    map: &AttrMap,
    provider: &Provider,
    time_zone: &str,
) -> Result<[RowQueries; 2]> {
    // Nothing is converted to or from SQL_ASCII, so there the bytes themselves must be equal.
    let encodings = [&server::encoding(), provider.encoding()];
    let same_encoding = encodings[0] == encodings[1] || encodings.contains(&"SQL_ASCII");
    let major = provider.identity().major;
    let key: Vec<usize> = map.key_positions().collect();
    let raw = remote.raw();
    let whole_key_is_stored =
        key.len() == remote.key.len() && raw.key.iter().all(|it| remote.stored_as(it).is_some());
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for index in 0..remote.columns.len() {
        let (Some(position), Origin::Column(place)) = (map.position(index), remote.origin(index))
        else {
            continue;
        };
        let column = &raw.columns[place];
        let local = &map.local().columns()[position];
        let compared = |name: &str, comparable: String| ComparedColumn {
            comparable: if is_hashed_as_it_is(local, column) {
                identifier(name)
            } else if same_encoding {
                format!("({comparable}) COLLATE \"C\"")
            } else {
                format!("convert_to({comparable}, 'UTF8')")
            },
            in_key: whole_key_is_stored && key.contains(&position),
        };
        let [here, there] = match float_sender(local, column, provider)? {
            Some(send) => [local.name(), &column.name]
                .map(|name| format!("encode({send}({}), 'hex')", identifier(name))),
            None => texts(local, column, time_zone)?,
        };
        ours.push(compared(local.name(), here));
        theirs.push(compared(&column.name, there));
    }
    Ok([(ours, remote), (theirs, raw)]
        .map(|(compared, table)| RowQueries::new(&compared, &table.columns, major)))
}

/// An older provider prints floats with other digits, so a column that holds them is compared in
/// the binary form that this function gives.
fn float_sender(
    local: &Column,
    remote: &PublishedColumn,
    provider: &Provider,
) -> Result<Option<String>> {
    let is_domain = local.type_oid() != local.base_type_oid() && remote.type_oid >= FIRST_USER_OID;
    if provider.has(Capability::ShortestFloats) || !(is_domain || has_same_type(local, remote)) {
        return Ok(None);
    }
    let sql = "SELECT t.typsend::text FROM pg_type AS t JOIN pg_type AS part ON t.oid IN (part.oid, part.typarray)
               WHERE t.oid = $1 AND (part.typcategory = 'G' OR part.oid IN ('float4'::regtype, 'float8'::regtype))";
    catalog::first(sql, &[&local.base_type_oid()])
}

fn has_same_type(local: &Column, remote: &PublishedColumn) -> bool {
    local.type_oid().to_u32() == remote.type_oid && local.typmod() == remote.typmod
}

fn is_hashed_as_it_is(local: &Column, remote: &PublishedColumn) -> bool {
    has_same_type(local, remote) && HASHED_AS_THEY_ARE.contains(&local.type_oid())
}

/// The column as text, here and there.
fn texts(local: &Column, remote: &PublishedColumn, time_zone: &str) -> Result<[String; 2]> {
    let [here, there] = [local.name(), &remote.name].map(identifier);
    let is_built_in = local.type_oid().to_u32() < pg_sys::FirstGenbkiObjectId;
    // A user's type may have a cast to text on one side only. The cast of `xml` keeps a declaration
    // that the stream drops.
    if !is_built_in || local.type_oid() == pg_sys::XMLOID {
        return Ok([printed(&here), printed(&there)]);
    }
    if has_same_type(local, remote) {
        return Ok([format!("{here}::text"), format!("{there}::text")]);
    }
    let has_no_zone = [pg_sys::TIMESTAMPOID, pg_sys::DATEOID].contains(&remote.type_oid.into());
    let there = if has_no_zone && local.type_oid() == pg_sys::TIMESTAMPTZOID {
        format!("timezone({}, {there}::timestamp)", literal(time_zone))
    } else {
        there
    };
    // The provider has our type too, so it can read its value as the worker would.
    let our_type: String = catalog::value(
        "SELECT format_type($1, $2::int)",
        &[&local.type_oid(), &i64::from(local.typmod())],
    )?;
    let converted = format!("({})::{our_type}::text", printed(&there));
    Ok([format!("{here}::text"), converted])
}
