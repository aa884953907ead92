//! A call from SQL: its arguments by name, and its result.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::FromDatum;
use pgrx::pg_sys::{self, Datum, FunctionCallInfo, NodeTag, Oid};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::spi::{self, Parameter};
use super::trigger::TriggerCall;
use crate::error::{Result, failure};
use crate::pg::{compat, memory, modify, text};

/// Values are given in their text form, and read by the type that SQL declares.
pub enum Reply {
    Nothing,
    Value(Option<String>),
    Rows(Vec<Vec<Option<String>>>),
}

impl Reply {
    pub fn of(value: impl ToString) -> Reply {
        Reply::Value(Some(value.to_string()))
    }
}

pub struct Call {
    info: FunctionCallInfo,
    arguments: Map<String, Value>,
}

/// # Safety
/// `info` must be the server's call of a function.
pub unsafe fn run(info: FunctionCallInfo, body: fn(&mut Call) -> Result<Reply>) -> Result<Datum> {
    // SAFETY: by the caller's promise. Each value goes through the input function of its declared
    // type.
    unsafe {
        let mut call = Call {
            info,
            arguments: read_arguments(info),
        };
        match body(&mut call)? {
            Reply::Nothing => {}
            Reply::Value(None) => (*info).isnull = true,
            Reply::Value(Some(value)) => {
                let (mut input, mut parameter) = Default::default();
                pg_sys::getTypeInputInfo(
                    pg_sys::get_func_rettype((*(*info).flinfo).fn_oid),
                    &mut input,
                    &mut parameter,
                );
                let value = pg_sys::pstrdup(text::to_server_c(&value)?.as_ptr());
                return Ok(pg_sys::OidInputFunctionCall(input, value, parameter, -1));
            }
            Reply::Rows(rows) => {
                let (store, row_type) = call.begin_rows()?;
                let inputs = pg_sys::TupleDescGetAttInMetadata(row_type);
                for row in rows {
                    // Until the extension is updated, its SQL may lack the last columns.
                    assert!(
                        row.len() >= (*row_type).natts as usize,
                        "the function's SQL declares more columns"
                    );
                    let row = row
                        .iter()
                        .map(|value| value.as_deref().map(text::to_server_c).transpose());
                    let row = row.collect::<Result<Vec<_>>>()?;
                    let mut values: Vec<_> = row
                        .iter()
                        .map(|v| v.as_ref().map_or(null_mut(), |v| v.as_ptr().cast_mut()))
                        .collect();
                    pg_sys::tuplestore_puttuple(
                        store,
                        pg_sys::BuildTupleFromCStrings(inputs, values.as_mut_ptr()),
                    );
                }
            }
        }
    }
    Ok(Datum::null())
}

impl Call {
    /// An OID is a number, and an interval or a time is microseconds. Only an `Option` takes NULL.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(self.arguments.get(name).unwrap_or(&Value::Null)).map_err(|_| {
            failure!(
                ERRCODE_NULL_VALUE_NOT_ALLOWED,
                "Pass a value.",
                "argument \"{name}\" must not be null, or hold a null"
            )
        })
    }

    pub fn oid(&self, name: &str) -> Result<Oid> {
        self.get::<u32>(name).map(Oid::from)
    }

    /// The node of the plan that makes this call, or null.
    pub(super) fn expression(&self) -> *mut pg_sys::Node {
        // SAFETY: a call from SQL has its function's lookup data.
        unsafe { (*(*self.info).flinfo).fn_expr }
    }

    pub fn trigger(&self) -> Option<TriggerCall<'_>> {
        // SAFETY: a context that is tagged as a trigger's is one, and lasts for the call.
        unsafe {
            let context = (*self.info).context;
            (context.as_ref()?.type_ == NodeTag::T_TriggerData)
                .then(|| TriggerCall::new(&*context.cast()))
        }
    }

    /// For a function that fills its result by itself, and then replies with nothing.
    pub fn result_set(&mut self) -> Result<ResultSet<'_>> {
        // SAFETY: this is a call from SQL.
        let (store, declared) = unsafe { self.begin_rows()? };
        Ok(ResultSet {
            store,
            declared,
            _call: PhantomData,
        })
    }

    unsafe fn begin_rows(&mut self) -> Result<(*mut pg_sys::Tuplestorestate, pg_sys::TupleDesc)> {
        // SAFETY: the result's state is used only if it is tagged as such, and what it gets lasts
        // for the query.
        unsafe {
            let materialize = pg_sys::SetFunctionReturnMode::SFRM_Materialize;
            let result = (*self.info)
                .resultinfo
                .cast::<pg_sys::ReturnSetInfo>()
                .as_mut();
            let result = result.filter(|r| {
                r.type_ == NodeTag::T_ReturnSetInfo && r.allowedModes & materialize as c_int != 0
            });
            let Some(result) = result else {
                return Err(failure!(
                    ERRCODE_FEATURE_NOT_SUPPORTED,
                    "Call it in FROM.",
                    "this context cannot accept a set"
                ));
            };
            let _query = memory::Switched::to((*result.econtext).ecxt_per_query_memory);
            pg_sys::get_call_result_type(self.info, null_mut(), &mut result.setDesc);
            assert!(
                !result.setDesc.is_null(),
                "the function's SQL declares no row type"
            );
            result.returnMode = materialize;
            result.setResult = pg_sys::tuplestore_begin_heap(true, false, pg_sys::work_mem);
            Ok((result.setResult, result.setDesc))
        }
    }
}

pub struct ResultSet<'a> {
    store: *mut pg_sys::Tuplestorestate,
    declared: pg_sys::TupleDesc,
    _call: PhantomData<&'a mut Call>,
}

impl ResultSet<'_> {
    /// Whether a stored row of this type reads the same under the declared one.
    pub(super) unsafe fn takes(&self, actual: pg_sys::TupleDesc) -> bool {
        // SAFETY: the caller passes a row type, and the declared one lasts for the query.
        unsafe {
            let attributes = |of: pg_sys::TupleDesc| {
                (0..(*of).natts as usize).map(move |at| compat::attribute(of, at))
            };
            let types = |of| attributes(of).map(|attribute| attribute.atttypid);
            types(actual).eq(types(self.declared))
                && attributes(actual).all(|one| !one.attisdropped && !one.atthasmissing)
        }
    }

    /// # Safety
    /// `row` must hold a row of a type that this [takes](Self::takes).
    pub(super) unsafe fn add(&mut self, row: *mut pg_sys::TupleTableSlot) {
        // SAFETY: by the caller's promise. The store makes a copy in its own memory.
        unsafe { pg_sys::tuplestore_puttupleslot(self.store, row) }
    }

    /// Adds a query's rows, which must have the declared types.
    pub fn add_query(&mut self, sql: &str, parameters: &[&dyn Parameter]) -> Result<()> {
        // SAFETY: rows are copied only after their types are seen to be the declared ones.
        spi::execute(sql, parameters, spi::Plan::Keep, |actual, rows, _| unsafe {
            if actual.is_null() || !self.takes(actual) {
                return Err(failure!(
                    ERRCODE_DATATYPE_MISMATCH,
                    "Do not change the columns of an inbox.",
                    "the rows do not match the function's result type"
                ));
            }
            rows.iter()
                .for_each(|&row| pg_sys::tuplestore_puttuple(self.store, row));
            Ok(())
        })
    }
}

unsafe fn read_arguments(info: FunctionCallInfo) -> Map<String, Value> {
    // SAFETY: the caller passes a call. Our functions declare their input arguments first, and the
    // catalog's row is copied before it is released.
    unsafe {
        let values = memory::slice((*info).args.as_ptr(), (*info).nargs);
        if values.is_empty() {
            return Map::new();
        }
        let row = pg_sys::SearchSysCache1(
            pg_sys::SysCacheIdentifier::PROCOID as c_int,
            (*(*info).flinfo).fn_oid.into(),
        );
        assert!(!row.is_null(), "the function was dropped");
        let (mut types, mut names, mut modes) = (null_mut(), null_mut(), null_mut());
        let count = pg_sys::get_func_arg_info(row, &mut types, &mut names, &mut modes);
        pg_sys::ReleaseSysCache(row);
        let declared = memory::slice(names, count)
            .iter()
            .zip(memory::slice(types, count));
        let given = declared
            .zip(values)
            .filter(|(_, argument)| !argument.isnull);
        given
            .map(|((&name, &data_type), argument)| {
                (
                    CStr::from_ptr(name).to_string_lossy().into_owned(),
                    to_value(argument.value, data_type),
                )
            })
            .collect()
    }
}

unsafe fn to_value(datum: Datum, data_type: Oid) -> Value {
    // SAFETY: the caller passes a value of this type.
    unsafe {
        match data_type {
            pg_sys::BOOLOID => bool::from_datum(datum, false).into(),
            pg_sys::INT4OID => i32::from_datum(datum, false).into(),
            pg_sys::INT8OID | pg_sys::TIMESTAMPTZOID => i64::from_datum(datum, false).into(),
            pg_sys::REGCLASSOID | pg_sys::REGROLEOID | pg_sys::REGPROCOID => {
                (datum.value() as u32).into()
            }
            pg_sys::INTERVALOID => {
                let pg_sys::Interval { time, day, month } = *datum.cast_mut_ptr();
                let days = i64::from(month) * 30 + i64::from(day);
                days.saturating_mul(86_400_000_000)
                    .saturating_add(time)
                    .into()
            }
            pg_sys::TEXTARRAYOID | pg_sys::INT8ARRAYOID => {
                let array =
                    pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
                let (element, mut length, mut by_value, mut align) =
                    ((*array).elemtype, 0, false, 0);
                pg_sys::get_typlenbyvalalign(element, &mut length, &mut by_value, &mut align);
                let (mut values, mut nulls, mut count) = (null_mut(), null_mut(), 0);
                pg_sys::deconstruct_array(
                    array,
                    element,
                    length.into(),
                    by_value,
                    align,
                    &mut values,
                    &mut nulls,
                    &mut count,
                );
                let items = memory::slice(values, count)
                    .iter()
                    .zip(memory::slice(nulls, count));
                items
                    .map(|(&value, &null)| {
                        if null {
                            Value::Null
                        } else {
                            to_value(value, element)
                        }
                    })
                    .collect()
            }
            _ => text::from_server_c(modify::text_form(data_type, datum)).into(),
        }
    }
}
