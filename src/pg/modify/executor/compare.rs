//! Telling whether a row has given values.

use pgrx::pg_sys;

use super::Executor;
use crate::pg::compat;
use crate::pg::modify::cells::Cells;
use crate::pg::modify::convert::Value;
use crate::pg::modify::result_rel::{ResultRel, value_of};
use crate::pg::modify::tuple_search::are_same;

/// Values by their columns' positions. They last for the step.
pub(in crate::pg::modify) struct Pattern(Vec<(usize, Value)>);

impl Pattern {
    /// Whether the found row has them. They are compared as they are stored, so `1.0` is not `1.00`.
    pub unsafe fn matches(&self, rel: &ResultRel) -> bool {
        // SAFETY: the caller has found a row, and both values of each pair are of their attribute's type.
        self.0.iter().all(|&(position, value)| unsafe {
            let number = rel.attributes[position];
            pg_sys::slot_getallattrs(rel.found);
            let attribute = compat::attribute((*rel.found).tts_tupleDescriptor, number);
            match (value, value_of(rel.found, number)) {
                (Some(new), Some(old)) => are_same(attribute, new, old),
                (new, old) => new.is_none() && old.is_none(),
            }
        })
    }
}

impl Executor {
    /// Of the values that are sent. With no cells, every row matches.
    pub(in crate::pg::modify) unsafe fn pattern(&mut self, cells: Option<&Cells>) -> Pattern {
        let Some(cells) = cells else {
            return Pattern(Vec::new());
        };
        // SAFETY: the caller's level is current.
        unsafe { self.convert_row(cells) };
        let columns = self.rel_info.descriptor.columns().iter().enumerate();
        let sent = columns.filter(|(at, column)| cells.is_sent(*at) && !column.generated);
        Pattern(
            sent.map(|(position, _)| (position, self.row[position]))
                .collect(),
        )
    }
}

#[cfg(feature = "extension")]
impl super::Step<'_> {
    /// False if the row is gone.
    pub fn is_unchanged_by(
        &mut self,
        old: &crate::pg::modify::StoredRow,
        cells: &Cells,
    ) -> crate::Result<bool> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current, and the row is compared only once it is found.
        unsafe {
            let pattern = this.pattern(Some(cells));
            let found = this.locate(super::Locator::Found(old), None)?;
            Ok(found.is_some_and(|index| pattern.matches(&this.result_rels[index])))
        }
    }
}
