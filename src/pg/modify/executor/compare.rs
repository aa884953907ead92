//! Telling whether an update would change anything.

use super::{Locator, Step};
use crate::error::Result;
use crate::pg::modify::cells::Cells;
use crate::pg::modify::result_rel::value_of;
use crate::pg::modify::stored::StoredRow;
use crate::pg::modify::tuple_search::by_value_bits;
use crate::pg::{compat, sys};

impl Step<'_> {
    /// Values are compared as they are stored, so `1.0` is not `1.00`. False if the row is gone.
    pub fn is_unchanged_by(&mut self, old: &StoredRow, cells: &Cells) -> Result<bool> {
        let this = self.executor();
        // SAFETY: a `Step` proves that this level is current. `found` is read only after the row
        // was fetched into it, and both values of each pair are of their attribute's type.
        unsafe {
            this.convert_row(cells);
            let Some(index) = this.locate(Locator::Found(old), None)? else {
                return Ok(false);
            };
            let rel = &this.result_rels[index];
            pgrx::pg_sys::slot_getallattrs(rel.found);
            let columns = this.rel_info.descriptor.columns().iter().enumerate();
            let mut sent = columns.filter(|(at, column)| cells.is_sent(*at) && !column.generated);
            Ok(sent.all(|(position, _)| {
                let number = rel.attributes[position];
                let attribute = compat::attribute((*rel.found).tts_tupleDescriptor, number);
                let length = attribute.attlen;
                match (this.row[position], value_of(rel.found, number)) {
                    (Some(new), Some(old)) if attribute.attbyval => {
                        by_value_bits(new, length) == by_value_bits(old, length)
                    }
                    (Some(new), Some(old)) => sys::datum_image_eq(new, old, false, length.into()),
                    (new, old) => new.is_none() && old.is_none(),
                }
            }))
        }
    }
}
