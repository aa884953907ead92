//! Reading a table of ours without drawing a SERIALIZABLE transaction into conflicts over it.

use std::ffi::c_int;

use pgrx::pg_sys::{self, Datum, Oid};

/// The rows that are committed or this transaction's own, of a table of `N` columns that hold oids and
/// `bigint`s. With `first`, only those that have it in the first column, which leads the primary key.
pub fn rows<const N: usize>(table: Oid, first: Option<Oid>) -> Vec<[i64; N]> {
    const LOCK: c_int = pg_sys::AccessShareLock as c_int;
    assert!(crate::pg::transaction::is_active());
    // SAFETY: there is a transaction, the arrays have room for every column, and no datum is followed
    // as a pointer. The server tracks only reads with an MVCC snapshot, which this is not.
    unsafe {
        let table = pg_sys::table_open(table, LOCK);
        assert_eq!((*(*table).rd_att).natts as usize, N);
        let (mut key, index) = (
            pg_sys::ScanKeyData::default(),
            pg_sys::RelationGetReplicaIndex(table),
        );
        if let Some(first) = first {
            let equal = pg_sys::BTEqualStrategyNumber as u16;
            pg_sys::ScanKeyInit(&mut key, 1, equal, pg_sys::F_OIDEQ.into(), first.into());
        }
        let scan = pg_sys::systable_beginscan(
            table,
            index,
            first.is_some() && index != pg_sys::InvalidOid,
            &raw mut pg_sys::SnapshotSelfData,
            first.is_some().into(),
            &mut key,
        );
        let (mut rows, mut values, mut nulls) = (Vec::new(), [Datum::null(); N], [false; N]);
        while let Some(row) = pg_sys::systable_getnext(scan).as_mut() {
            pg_sys::heap_deform_tuple(
                row,
                (*table).rd_att,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            rows.push(values.map(|value| value.value() as i64));
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(table, LOCK);
        rows
    }
}
