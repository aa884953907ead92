//! Running SQL in this backend. Unlike pgrx's own, this works in every database encoding.
//!
//! Each statement sees all that is committed when it starts, whatever the transaction's isolation
//! level.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Datum, HeapTuple, Oid, SPIPlanPtr, TupleDesc};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;

use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::{memory, text, transaction};

/// A value for `$1` and so on. Only this module makes [`Bound`]s, so a datum always has the type
/// that it claims.
pub trait Parameter {
    fn bind(&self) -> Result<Bound>;
}

pub struct Bound(Oid, Option<Datum>);

/// Microseconds since 2000, as a `timestamptz`.
#[derive(Clone, Copy)]
pub struct Time(pub i64);

/// Text in the database's encoding, or NULL.
pub struct ServerText<'a>(pub Option<&'a [u8]>);

impl Parameter for ServerText<'_> {
    fn bind(&self) -> Result<Bound> {
        if self.0.is_some_and(|bytes| !text::is_valid(bytes)) {
            let hint = "Give both databases the same encoding.";
            return Err(failure!(
                ERRCODE_CHARACTER_NOT_IN_REPERTOIRE,
                hint,
                "a value is no valid text"
            ));
        }
        Ok(Bound(pg_sys::TEXTOID, self.0.map(memory::varlena)))
    }
}

macro_rules! parameters {
    ($($rust:ty, $oid:ident, |$value:ident| $datum:expr;)+) => {$(
        impl Parameter for $rust {
            fn bind(&self) -> Result<Bound> {
                let $value = self;
                Ok(Bound(pg_sys::$oid, $datum))
            }
        }

        impl Parameter for Option<$rust> {
            fn bind(&self) -> Result<Bound> {
                self.as_ref().map_or(Ok(Bound(pg_sys::$oid, None)), Parameter::bind)
            }
        }
    )+};
}

parameters! {
    bool, BOOLOID, |value| value.into_datum();
    i64, INT8OID, |value| value.into_datum();
    Oid, OIDOID, |value| Some(Datum::from(*value));
    Lsn, PG_LSNOID, |value| value.into_datum();
    Time, TIMESTAMPTZOID, |value| value.0.into_datum();
    &str, TEXTOID, |value| Some(memory::varlena(text::to_server_c(value)?.as_bytes()));
    String, TEXTOID, |value| value.as_str().bind()?.1;
    &[u8], BYTEAOID, |value| Some(memory::varlena(value));
    Vec<i64>, INT8ARRAYOID, |value| value.clone().into_datum();
    Vec<String>, TEXTARRAYOID, |value| Some(text_array(value)?);
}

fn text_array(items: &[String]) -> Result<Datum> {
    let datum = |item: &String| Ok(item.bind()?.1.expect("text is not null"));
    let mut datums = items.iter().map(datum).collect::<Result<Vec<_>>>()?;
    let (count, align) = (datums.len() as c_int, pg_sys::TYPALIGN_INT as c_char);
    // SAFETY: the datums are text, and that type is described rightly.
    Ok(unsafe {
        pg_sys::construct_array(
            datums.as_mut_ptr(),
            count,
            pg_sys::TEXTOID,
            -1,
            false,
            align,
        )
    }
    .into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    Keep,
    Once,
}

/// Plans are kept for the session. Past this many, new statements are planned each time.
const KEPT_PLANS: usize = 512;

/// A plan that was made while its table was empty reads all of it, and the server keeps that plan
/// until the table is analyzed. So each is made again after this many uses, which costs next to
/// nothing.
const USES_OF_A_PLAN: u32 = 256;

struct KeptPlan {
    plan: SPIPlanPtr,
    types: Vec<Oid>,
    uses: u32,
}

thread_local! {
    static PLANS: RefCell<FxHashMap<String, KeptPlan>> = RefCell::default();
}

fn kept_plan(sql: &str, types: &[Oid]) -> Option<SPIPlanPtr> {
    PLANS.with_borrow_mut(|plans| {
        let kept = plans.get_mut(sql).filter(|kept| kept.types == types)?;
        kept.uses = (kept.uses + 1) % USES_OF_A_PLAN;
        if kept.uses == 0 {
            // SAFETY: a kept plan is never freed. This is how the server invalidates one, which it
            // may do even while the plan runs.
            unsafe {
                for source in memory::cells(pg_sys::SPI_plan_get_plan_sources(kept.plan)) {
                    let source = source.ptr_value.cast::<pg_sys::CachedPlanSource>();
                    if let Some(generic) = (*source).gplan.as_mut() {
                        generic.is_valid = false;
                    }
                }
            }
        }
        Some(kept.plan)
    })
}

/// Hands `read` the row type, the rows and the count of rows processed.
pub(super) fn execute<T>(
    sql: &str,
    parameters: &[&dyn Parameter],
    plan: Plan,
    read: impl FnOnce(TupleDesc, &[HeapTuple], u64) -> Result<T>,
) -> Result<T> {
    transaction::require("running SQL")?;
    // SAFETY: there is a transaction. A kept plan is used only with the types that it was made for,
    // and the rows are read before the connection is finished. After an error, the rollback
    // finishes it.
    unsafe {
        pg_sys::SPI_connect();
        pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot());
        let result = (|| {
            let bound = parameters
                .iter()
                .map(|parameter| parameter.bind())
                .collect::<Result<Vec<_>>>()?;
            let mut types: Vec<Oid> = bound.iter().map(|bound| bound.0).collect();
            let kept = kept_plan(sql, &types);
            let prepared = match kept {
                Some(kept) => kept,
                None => pg_sys::SPI_prepare(
                    text::to_server_c(sql)?.as_ptr(),
                    types.len() as c_int,
                    types.as_mut_ptr(),
                ),
            };
            if kept.is_none()
                && plan == Plan::Keep
                && PLANS.with_borrow(|plans| plans.len() < KEPT_PLANS)
            {
                pg_sys::SPI_keepplan(prepared);
                let kept = KeptPlan {
                    plan: prepared,
                    types,
                    uses: 0,
                };
                PLANS.with_borrow_mut(|plans| plans.insert(sql.to_owned(), kept));
            }
            let mut values: Vec<Datum> = bound
                .iter()
                .map(|bound| bound.1.unwrap_or(Datum::null()))
                .collect();
            let nulls: Vec<u8> = bound
                .iter()
                .map(|bound| if bound.1.is_some() { b' ' } else { b'n' })
                .collect();
            let (values, nulls, snapshot) = (
                values.as_mut_ptr(),
                nulls.as_ptr().cast(),
                pg_sys::GetActiveSnapshot(),
            );
            let status = pg_sys::SPI_execute_snapshot(
                prepared,
                values,
                nulls,
                snapshot,
                null_mut(),
                false,
                true,
                0,
            );
            assert!(status >= 0, "SPI failed with status {status}");
            match pg_sys::SPI_tuptable.as_ref() {
                Some(table) => read(
                    table.tupdesc,
                    memory::slice(table.vals, table.numvals),
                    pg_sys::SPI_processed,
                ),
                None => read(null_mut(), &[], pg_sys::SPI_processed),
            }
        })();
        pg_sys::PopActiveSnapshot();
        pg_sys::SPI_finish();
        result
    }
}

/// Returns how many rows it changed.
pub fn run(sql: &str, parameters: &[&dyn Parameter], plan: Plan) -> Result<u64> {
    execute(sql, parameters, plan, |_, _, processed| Ok(processed))
}

/// The bytes of the first column of each row, which must be of a variable-length type. NULLs are
/// left out.
pub fn first_column(sql: &str, parameters: &[&dyn Parameter], plan: Plan) -> Result<Vec<Vec<u8>>> {
    execute(sql, parameters, plan, |row_type, rows, _| {
        // SAFETY: the column's kind is checked before its values are read.
        let value = |&row: &HeapTuple| unsafe {
            assert_eq!(crate::pg::compat::attribute(row_type, 0).attlen, -1);
            let mut is_null = false;
            let datum = pg_sys::SPI_getbinval(row, row_type, 1, &mut is_null);
            (!is_null).then(|| memory::varlena_bytes(datum).to_vec())
        };
        Ok(rows.iter().filter_map(value).collect())
    })
}

/// Makes a query, or a statement with RETURNING, give each row as one JSON object, which [`decode`] reads.
pub fn as_json(sql: &str) -> String {
    format!("WITH result AS ({sql}) SELECT pg_catalog.to_json(result)::pg_catalog.text FROM result")
}

/// A `T` that is no struct is read from the row's one column.
pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let json = text::from_server(json);
    let lone_column = |error| match serde_json::from_str::<serde_json::Map<_, _>>(&json) {
        Ok(row) if row.len() == 1 => {
            serde_json::from_value(row.into_iter().next().expect("there is one").1)
        }
        _ => Err(error),
    };
    serde_json::from_str(&json)
        .or_else(lone_column)
        .map_err(|error: serde_json::Error| {
            let hint = "If this persists, the extension's tables or the connection are damaged.";
            // The error's own text could quote a password.
            failure!(
                ERRCODE_PROTOCOL_VIOLATION,
                hint,
                "a query's result has an unexpected form at column {}",
                error.column()
            )
        })
}

pub fn query<T: DeserializeOwned>(
    sql: &str,
    parameters: &[&dyn Parameter],
    plan: Plan,
) -> Result<Vec<T>> {
    first_column(&as_json(sql), parameters, plan)?
        .iter()
        .map(|row| decode(row))
        .collect()
}
