//! Which changes of a type keep every value.

use pgrx::pg_sys::{self, Oid};

/// The types whose modifier is one length or precision. Any other's may mean anything.
const LIMITED: [Oid; 8] = [
    pg_sys::VARCHAROID,
    pg_sys::VARCHARARRAYOID,
    pg_sys::BPCHAROID,
    pg_sys::VARBITOID,
    pg_sys::TIMEOID,
    pg_sys::TIMETZOID,
    pg_sys::TIMESTAMPOID,
    pg_sys::TIMESTAMPTZOID,
];

/// Whether every value of the first type is also one of the second. Each is a type and its
/// modifier.
pub fn fits_in((from, from_mod): (Oid, i32), (to, to_mod): (Oid, i32)) -> bool {
    use pg_sys::{
        BPCHAROID, FLOAT4OID, FLOAT8OID, INT2OID, INT4OID, INT8OID, NUMERICOID, TEXTOID, VARCHAROID,
    };
    // The digits before and after the point.
    let digits = |typmod: i32| {
        let scale = (((typmod - 4) & 0x7FF) ^ 0x400) - 0x400;
        (((typmod - 4) >> 16) - scale, scale)
    };
    let integer_digits = |oid| {
        [(INT2OID, 5), (INT4OID, 10), (INT8OID, 19)]
            .iter()
            .find(|pair| pair.0 == oid)
            .map(|pair| pair.1)
    };
    match (from, to) {
        (NUMERICOID | pg_sys::NUMERICARRAYOID, _) if from == to && from_mod >= 0 && to_mod >= 0 => {
            digits(to_mod).0 >= digits(from_mod).0 && digits(to_mod).1 >= digits(from_mod).1
        }
        _ if (from == to && LIMITED.contains(&from)) || (from, to) == (BPCHAROID, VARCHAROID) => {
            to_mod < 0 || (0..=to_mod).contains(&from_mod)
        }
        _ if from == to => to_mod < 0 || to_mod == from_mod,
        (VARCHAROID | BPCHAROID | TEXTOID, TEXTOID | VARCHAROID) => to_mod < 0,
        (FLOAT4OID, FLOAT8OID) => true,
        (_, NUMERICOID) => integer_digits(from).is_some_and(|needed| {
            to_mod < 0 || (digits(to_mod).0 >= needed && digits(to_mod).1 >= 0)
        }),
        _ => integer_digits(from)
            .zip(integer_digits(to))
            .is_some_and(|(needed, room)| room >= needed),
    }
}

#[cfg(test)]
mod tests {
    use pg_sys::{INT4OID, INT8OID, NUMERICOID, TEXTOID, VARCHAROID};

    use super::*;

    #[test]
    fn a_type_fits_only_in_one_that_loses_nothing() {
        let numeric = |precision: i32, scale: i32| (NUMERICOID, (precision << 16 | scale) + 4);
        for (narrow, wide) in [
            ((INT4OID, -1), (INT8OID, -1)),
            ((INT4OID, -1), numeric(10, 0)),
            ((VARCHAROID, 9), (VARCHAROID, 14)),
            ((VARCHAROID, 9), (TEXTOID, -1)),
            (numeric(10, 2), numeric(12, 3)),
            (numeric(10, 2), (NUMERICOID, -1)),
        ] {
            assert!(
                fits_in(narrow, wide) && !fits_in(wide, narrow),
                "{narrow:?} {wide:?}"
            );
        }
        let array = |precision, scale| (pg_sys::NUMERICARRAYOID, numeric(precision, scale).1);
        assert!(!fits_in(array(10, 4), array(12, 2)) && fits_in(array(10, 2), array(12, 4)));
        assert!(!fits_in((Oid::from(20_000), 3), (Oid::from(20_000), 4)));
        assert!(!fits_in(numeric(10, 2), numeric(10, 4)) && !fits_in((INT4OID, -1), (TEXTOID, -1)));
    }
}
