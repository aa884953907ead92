//! Filling in the values of a row and its key. `unsafe fn`s need what those of the parent module
//! need.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys;

use super::{Executor, ROOT, Step};
use crate::error::{Error, Report, Result};
use crate::pg::json::{Jsonb, RowEncoder};
use crate::pg::modify::cells::Cells;
use crate::pg::modify::result_rel::value_of;
use crate::pg::{compat, memory, sys};

impl Step<'_> {
    /// The sent values, as `to_jsonb` shows them.
    pub fn json(&mut self, cells: &Cells) -> String {
        let this = self.executor();
        let columns = this.rel_info.descriptor.columns();
        // SAFETY: see the module; each converter keeps to its column, and the staged row has the
        // table's type.
        unsafe {
            for (position, column) in columns.iter().enumerate() {
                this.row[position] =
                    this.converters[position].convert(column, cells, position, this.context);
            }
            let sent = columns
                .iter()
                .enumerate()
                .filter(|(position, _)| cells.is_sent(*position));
            let root = &this.result_rels[ROOT];
            root.stage(&this.row);
            let mut json = Jsonb::default();
            RowEncoder::new((*root.table).rd_att, sent.map(|(_, column)| column.index))
                .encode(root.new, &mut json);
            json.to_text()
        }
    }
}

impl Executor {
    /// Fills `row` with the sent values.
    #[inline]
    pub(super) unsafe fn convert_row(&mut self, cells: &Cells) {
        for (position, column) in self.rel_info.descriptor.columns().iter().enumerate() {
            // SAFETY: see the module; each converter keeps to its column.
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
            // SAFETY: see the module. The expression's state lasts as long as the executor.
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
            self.key[position] = match converted && !column.generated {
                true => self.row[position],
                // SAFETY: see the module; each converter keeps to its column.
                false => unsafe {
                    self.converters[position].convert(column, cells, position, self.context)
                },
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
            // SAFETY: see the module; the value is of the attribute's type.
            *value = value.map(|datum| unsafe {
                let attribute = compat::attribute((*root.table).rd_att, index);
                sys::datumCopy(datum, attribute.attbyval, attribute.attlen.into())
            });
        }
    }
}
