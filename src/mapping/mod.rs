//! The option `mapping`: other names, fewer tables and columns, constants and computed values.
//!
//! All that comes from the provider is restated in our terms as it arrives: its catalog (`view`), its
//! stream (`messages`) and its copied rows (`projection`). Every later layer then deals with a provider
//! that has our names and our columns, and none of them can store a value that is masked.

mod binding;
mod expressions;
pub mod messages;
mod projection;
mod view;

use rustc_hash::FxHashMap;

pub use self::projection::Projector;
pub use self::view::{check, picture, picture_with, published_tables, restate};
use crate::catalog;
use crate::error::Result;
use crate::pg::transaction;
use crate::provider::mapped::Binding;
pub use binding::renamed_table;

/// By the provider's OID.
type Bindings = FxHashMap<u32, Binding>;

/// What has been learnt of the tables that are subscribed, or were, and of their partitions.
fn bindings(subscription: i64) -> Result<Bindings> {
    let sql = "SELECT json_build_array(remote_oid, remote_layout -> 'binding') FROM (
                   SELECT subscription_id, remote_oid, remote_layout FROM inflow.former_table UNION ALL
                   SELECT subscription_id, remote_oid, remote_layout FROM inflow.subscription_table
               ) AS known WHERE subscription_id = $1 AND remote_layout ? 'binding'";
    let rows = transaction::ensure(|| catalog::query::<(u32, Binding)>(sql, &[&subscription]))?;
    let mut known = Bindings::default();
    for (_, root) in &rows {
        let inherited = Binding {
            rule: root.rule.clone(),
            hidden: root.hidden.clone(),
            leading: root.leading.clone(),
            ..Binding::default()
        };
        known.extend(root.partitions.iter().map(|&oid| (oid, inherited.clone())));
    }
    known.extend(rows);
    Ok(known)
}
