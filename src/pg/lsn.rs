//! [`Lsn`] as SQL's `pg_lsn`.

use pgrx::callconv::{Arg, ArgAbi, BoxRet, FcInfo};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{FromDatum, IntoDatum};

use crate::lsn::Lsn;

impl IntoDatum for Lsn {
    fn into_datum(self) -> Option<Datum> {
        (u64::from(self) as i64).into_datum()
    }

    fn type_oid() -> Oid {
        pg_sys::PG_LSNOID
    }
}

impl FromDatum for Lsn {
    unsafe fn from_polymorphic_datum(datum: Datum, is_null: bool, _: Oid) -> Option<Self> {
        // SAFETY: pg_lsn is passed like bigint.
        unsafe { i64::from_datum(datum, is_null) }.map(|position| Lsn::from(position as u64))
    }
}

// SAFETY: the argument is read as the pg_lsn that the SQL declaration names.
unsafe impl<'call> ArgAbi<'call> for Lsn {
    unsafe fn unbox_arg_unchecked(argument: Arg<'_, 'call>) -> Self {
        // SAFETY: the caller vouches for the argument's type.
        unsafe { argument.unbox_arg_using_from_datum() }
            .expect("a pg_lsn argument that is no Option must not be null")
    }
}

// SAFETY: the result is the pg_lsn that the SQL declaration names.
unsafe impl BoxRet for Lsn {
    unsafe fn box_into<'call>(self, call: &mut FcInfo<'call>) -> pgrx::datum::Datum<'call> {
        // SAFETY: pg_lsn is passed like bigint.
        unsafe { (u64::from(self) as i64).box_into(call) }
    }
}

pgrx::impl_sql_translatable!(Lsn, "pg_lsn");
