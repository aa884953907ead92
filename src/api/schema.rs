//! Comparing a subscription's schema with the provider's.

use super::owned;
use crate::catalog::migration::Migration;
use crate::ddl::diff::{self, Difference};
use crate::error::Result;
use crate::migrate;
use crate::pg::backend::function::{Call, Reply};

pub fn diff(call: &mut Call) -> Result<Reply> {
    let row = |it: Difference| [it.object, it.difference, it.fix].map(Some).to_vec();
    let subscription = owned(call)?;
    let differences = match Migration::load(subscription.id)? {
        None => diff::list(&subscription)?,
        Some(_) => migrate::differences(&subscription)?,
    };
    Ok(Reply::Rows(differences.into_iter().map(row).collect()))
}
