//! Telling the kernel of the pages that a change will need, so that it can read many at once.

use pgrx::pg_sys::{self, ForkNumber::MAIN_FORKNUM};

use super::{Executor, Step};
use crate::error::Result;
use crate::pg::modify::btree_leaf::leaf_for;
use crate::pg::modify::cells::Cells;
use crate::pg::modify::entries::open_indexes;
use crate::pg::modify::relcache::key_attributes;
use crate::pg::modify::tuple_search::TupleSearch;

/// Which pages to announce.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// The leaf of each B-tree that a new row goes in.
    AllLeaves,
    /// The leaf that has a row's key. Most updates touch no other index.
    KeyLeaf,
    /// The page that has the row itself. Finding that reads the key's leaf.
    Row,
}

impl Step<'_> {
    pub fn prefetch(&mut self, cells: &Cells, pages: Pages) -> Result<()> {
        let this = self.executor();
        // Converting a value twice must not show.
        if this.rel_info.traits.calls_user_code
            || !this.key_routes
            || !this.key_columns.iter().all(|&at| cells.is_sent(at))
        {
            return Ok(());
        }
        // SAFETY: a `Step` proves that this level is current, and the values are converted before
        // they are read.
        unsafe {
            if pages == Pages::AllLeaves {
                this.convert_row(cells);
            }
            this.convert_key(cells, pages == Pages::AllLeaves)?;
            match (this.route_key()?, pages) {
                (None, _) => {}
                (Some(index), Pages::Row) => this.prefetch_row(index),
                (Some(index), _) => this.prefetch_leaves(index, cells, pages),
            }
        }
        Ok(())
    }
}

impl Executor {
    unsafe fn prefetch_row(&mut self, index: usize) {
        let rel = &mut self.result_rels[index];
        // SAFETY: this level is current, so its result relations are live.
        unsafe {
            let mut search =
                TupleSearch::take(rel, &self.key_columns, self.key_kind, self.key_routes);
            if let Some(block) = search.block_of(rel, &self.key).filter(|_| rel.is_heap) {
                pg_sys::PrefetchBuffer(rel.table, MAIN_FORKNUM, block);
            }
            rel.search = Some(search);
        }
    }

    unsafe fn prefetch_leaves(&mut self, index: usize, cells: &Cells, pages: Pages) {
        let rel = &self.result_rels[index];
        let value_of = |attribute: Option<usize>| {
            let position = rel
                .attributes
                .iter()
                .position(|&it| Some(it) == attribute)?;
            if pages == Pages::AllLeaves {
                cells.is_sent(position).then(|| self.row[position])
            } else {
                let is_key = self.key_columns.contains(&position);
                is_key.then(|| self.key[position])
            }
        };
        // SAFETY: this level is current, so the indexes are open. An entry gets a value of its
        // column's type, or NULL, for each of the index's columns.
        unsafe {
            for (index, info) in open_indexes(rel.target) {
                let form = &*(*index).rd_index;
                let is_wanted = pages == Pages::AllLeaves || form.indisunique;
                let is_whole = form.indisvalid && (*info).ii_Predicate.is_null();
                if !is_wanted || !is_whole || (*info).ii_Am != pg_sys::BTREE_AM_OID {
                    continue;
                }
                let Some(mut values) = key_attributes(form)
                    .map(value_of)
                    .collect::<Option<Vec<_>>>()
                else {
                    continue;
                };
                values.resize(form.indnatts as usize, None);
                let mut nulls: Vec<bool> = values.iter().map(Option::is_none).collect();
                let datum = |value: &Option<_>| value.unwrap_or(pg_sys::Datum::null());
                let mut datums: Vec<_> = values.iter().map(datum).collect();
                let entry = pg_sys::index_form_tuple(
                    (*index).rd_att,
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
                // Equal keys are ordered by their rows' places, and a new row is mostly the last.
                (*entry).t_tid.ip_blkid.bi_hi = u16::MAX - 1;
                (*entry).t_tid.ip_posid = 1;
                if let Some(leaf) = leaf_for(index, entry) {
                    pg_sys::PrefetchBuffer(index, MAIN_FORKNUM, leaf);
                }
            }
        }
    }
}
