//! Waiting in a SQL function without a snapshot, which would hold back VACUUM and stall
//! `REINDEX CONCURRENTLY`.

use pgrx::pg_sys::{self, List, Node, NodeTag, QueryDesc};

use super::function::Call;
use crate::error::Result;

/// Runs `wait` with the statement's snapshot given up, and then gives the statement a new one.
/// That cannot be noticed if the call is the whole statement, under READ COMMITTED. Any other
/// statement keeps its snapshot.
pub fn released<T>(call: &Call, wait: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the portal runs this very call, so it and its executor outlive it, and its resource
    // owner is the one that registered the snapshot twice. Its plan reads nothing by that
    // snapshot. If `wait` raises an error, the portal fails and its executor is never run again.
    unsafe {
        let Some(query) = statement_of(call) else {
            return wait();
        };
        let estate = (*query).estate;
        pg_sys::PopActiveSnapshot();
        pg_sys::UnregisterSnapshot(std::mem::take(&mut (*estate).es_snapshot));
        pg_sys::UnregisterSnapshot(std::mem::take(&mut (*query).snapshot));
        let outcome = wait();
        (*query).snapshot = pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot());
        (*estate).es_snapshot = pg_sys::RegisterSnapshot((*query).snapshot);
        pg_sys::PushActiveSnapshot((*query).snapshot);
        outcome
    }
}

/// The running statement, if it is `SELECT f(…)` or `SELECT * FROM f(…)` for this call.
unsafe fn statement_of(call: &Call) -> Option<*mut QueryDesc> {
    // SAFETY: each node is cast only to the type that its tag or its place gives it.
    unsafe {
        let portal = pg_sys::ActivePortal.as_ref()?;
        let query = portal.queryDesc.as_ref()?;
        let plan = (*query.plannedstmt).planTree;
        let output = (*only_item::<pg_sys::TargetEntry>((*plan).targetlist)?).expr;
        let called: *mut Node = match ((*plan).type_, (*output).type_) {
            (NodeTag::T_Result, _) => output.cast(),
            (NodeTag::T_FunctionScan, NodeTag::T_Var) => {
                let functions = (*plan.cast::<pg_sys::FunctionScan>()).functions;
                (*only_item::<pg_sys::RangeTblFunction>(functions)?).funcexpr
            }
            _ => return None,
        };
        let is_alone = called == call.expression()
            && (*plan).lefttree.is_null()
            && (*plan).qual.is_null()
            && (*query.plannedstmt).subplans.is_null()
            && portal.strategy == pg_sys::PortalStrategy::PORTAL_ONE_SELECT
            && portal.resowner == pg_sys::CurrentResourceOwner
            && pg_sys::XactIsoLevel < pg_sys::XACT_REPEATABLE_READ as i32
            && pg_sys::ActiveSnapshotSet()
            && pg_sys::GetActiveSnapshot() == query.snapshot;
        is_alone.then_some(portal.queryDesc)
    }
}

unsafe fn only_item<T>(list: *mut List) -> Option<*mut T> {
    // SAFETY: the caller passes a list of pointers, where null is the empty one.
    unsafe {
        let list = list.as_ref().filter(|list| list.length == 1)?;
        Some((*list.elements).ptr_value.cast())
    }
}
