//! Filling in the values of a row and its key. Every `unsafe fn` here needs the executor's level to
//! be current.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys;

use super::{Executor, ROOT, Step};
use crate::cell::Cell;
use crate::error::{Error, Report, Result};
use crate::pg::json::{self, Jsonb, RowEncoder};
use crate::pg::modify::cells::Cells;
use crate::pg::modify::convert::Value;
use crate::pg::modify::result_rel::value_of;
use crate::pg::{compat, memory, sys, text};

impl Step<'_> {
    /// The sent values, as `to_jsonb` shows them. One that its column rejects is shown as it came.
    pub fn json(&mut self, cells: &Cells) -> String {
        let this = self.executor();
        let columns = this.rel_info.descriptor.columns().iter().enumerate();
        let sent = columns.filter(|(position, _)| cells.is_sent(*position));
        // SAFETY: a `Step` proves that this level is current. Each converter keeps to its column,
        // and each value is of the type that the encoder is told.
        unsafe {
            let row_type = (*this.result_rels[ROOT].table).rd_att;
            let mut encoder =
                RowEncoder::new(row_type, sent.clone().map(|(_, column)| column.index));
            let mut values = vec![None; (*row_type).natts as usize];
            for (position, column) in sent {
                let convert =
                    || this.converters[position].convert(column, cells, position, this.context);
                values[column.index] = json::attempt(convert).unwrap_or_else(|| {
                    encoder.take_as_text(column.index);
                    as_sent(cells.get(position))
                });
            }
            let mut json = Jsonb::default();
            encoder.encode_values(|index| values[index], &mut json);
            json.to_text()
        }
    }
}

/// A cell as a `text` value, with escapes if its bytes are no text.
fn as_sent(cell: Cell) -> Value {
    match cell {
        Cell::Text(bytes) if text::is_valid(bytes) => Some(memory::varlena(bytes)),
        Cell::Text(bytes) | Cell::Binary(bytes) => {
            Some(memory::varlena(bytes.escape_ascii().to_string().as_bytes()))
        }
        Cell::Null | Cell::Unsent => None,
    }
}

impl Executor {
    /// Fills `row` with the sent values.
    #[inline]
    pub(super) unsafe fn convert_row(&mut self, cells: &Cells) {
        for (position, column) in self.rel_info.descriptor.columns().iter().enumerate() {
            // SAFETY: the context is alive, and each converter keeps to its column.
            let convert = || unsafe {
                self.converters[position].convert(column, cells, position, self.context)
            };
            self.row[position] = (!column.generated).then(convert).flatten();
        }
    }

    pub(super) unsafe fn fill_defaults(&mut self, cells: &Cells) {
        let root = &self.result_rels[ROOT];
        for (position, column) in self.rel_info.descriptor.columns().iter().enumerate() {
            if cells.is_sent(position) || column.generated {
                continue;
            }
            // SAFETY: the table is open. The expression's state lasts as long as the executor.
            unsafe {
                let state = *self.defaults[position].get_or_insert_with(|| {
                    let _lasting = memory::Switched::to(self.context);
                    let default =
                        pg_sys::build_column_default(root.table, column.index as c_int + 1);
                    pg_sys::ExecInitExpr(pg_sys::expression_planner(default.cast()), null_mut())
                });
                if state.is_null() {
                    if column.type_oid != column.base_type_oid {
                        let null = pg_sys::Datum::null();
                        pg_sys::domain_check(null, true, column.type_oid, null_mut(), null_mut());
                    }
                    continue;
                }
                if (*root.estate).es_per_tuple_exprcontext.is_null() {
                    pg_sys::MakePerTupleExprContext(root.estate);
                }
                let mut is_null = false;
                let value = pg_sys::ExecEvalExpr(
                    state,
                    (*root.estate).es_per_tuple_exprcontext,
                    &mut is_null,
                );
                self.row[position] = (!is_null).then_some(value);
            }
        }
    }

    /// Fills `key`. If `converted` says so, `row` already holds the values of `cells`.
    #[inline]
    pub(super) unsafe fn convert_key(&mut self, cells: &Cells, converted: bool) -> Result<()> {
        let descriptor = &self.rel_info.descriptor;
        if self.key_columns.is_empty() && self.options.key.is_some() {
            let message = format!("the key for table \"{}\" has no columns", descriptor.name());
            let hint = "Give the source's table a primary key or a replica identity.";
            return Err(
                Report::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .hint(hint)
                    .into(),
            );
        }
        for &position in &self.key_columns {
            let column = &descriptor.columns()[position];
            if !cells.is_sent(position) {
                return Err(Error::MissingKey {
                    table: descriptor.name().to_owned(),
                    column: column.name.clone(),
                });
            }
            self.key[position] = if converted && !column.generated {
                self.row[position]
            } else {
                // SAFETY: the context is alive, and each converter keeps to its column.
                unsafe { self.converters[position].convert(column, cells, position, self.context) }
            };
        }
        Ok(())
    }

    /// Gives the columns that were not sent the values of the found row.
    #[inline]
    pub(super) unsafe fn merge_found(&mut self, rel: usize, cells: &Cells) {
        let rel = &self.result_rels[rel];
        for (position, column) in self.rel_info.descriptor.columns().iter().enumerate() {
            if !cells.is_sent(position) || column.generated {
                // SAFETY: the caller found a row, and a search extracts all its attributes.
                self.row[position] = unsafe { value_of(rel.found, rel.attributes[position]) };
            }
        }
    }

    /// Copies `row`'s values out of the found row, so that they outlast it.
    pub(super) unsafe fn copy_row(&mut self) {
        let root = &self.result_rels[ROOT];
        for (value, &index) in self.row.iter_mut().zip(&root.attributes) {
            // SAFETY: the table is open, and the value is of the attribute's type.
            *value = value.map(|datum| unsafe {
                let attribute = compat::attribute((*root.table).rd_att, index);
                sys::datumCopy(datum, attribute.attbyval, attribute.attlen.into())
            });
        }
    }
}
