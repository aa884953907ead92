//! Finding which leaf of a B-tree a key belongs in, without reading that leaf.
//!
//! The server's own search reads it, which is just the wait that prefetching is to avoid. The answer
//! here is only a hint, so a page that has split or gone meanwhile needs no care.

use std::ffi::c_int;

use pgrx::pg_sys::{self, BlockNumber, IndexTuple, ItemIdData, OffsetNumber, Page, Relation};

use crate::pg::sys;

/// The start of `BTMetaPageData`. This and the next are as on disk, and so alike in all versions.
#[repr(C)]
struct Meta {
    _magic_and_version: [u32; 2],
    root: BlockNumber,
}

/// `BTPageOpaqueData`.
#[repr(C)]
struct Opaque {
    _previous: BlockNumber,
    next: BlockNumber,
    level: u32,
    flags: u16,
}

/// `BTP_LEAF`, `BTP_DELETED`, `BTP_META` and `BTP_HALF_DEAD`.
const NO_DOWNLINKS: u16 = 1 | 1 << 2 | 1 << 3 | 1 << 4;
const HEADER_BYTES: usize = std::mem::offset_of!(pg_sys::PageHeaderData, pd_linp);

/// Gives `read` a page under a share lock, unless it is new.
unsafe fn with_page<T>(
    index: Relation,
    block: BlockNumber,
    read: impl FnOnce(Page) -> Option<T>,
) -> Option<T> {
    // SAFETY: the caller has the index open, and took the block's number from it. An index that is
    // open never shrinks.
    unsafe {
        let buffer = pg_sys::ReadBuffer(index, block);
        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as c_int);
        let page = pg_sys::BufferGetPage(buffer);
        let is_new = (*page.cast::<pg_sys::PageHeaderData>()).pd_upper == 0;
        let outcome = if is_new { None } else { read(page) };
        pg_sys::UnlockReleaseBuffer(buffer);
        outcome
    }
}

/// The level of an inner page, and its child for `key`.
unsafe fn child(index: Relation, page: Page, key: sys::BTScanInsert) -> Option<(u32, BlockNumber)> {
    // SAFETY: the caller has locked the page, and only items that it has are read.
    unsafe {
        let header = &*page.cast::<pg_sys::PageHeaderData>();
        let opaque = &*page.add(header.pd_special.into()).cast::<Opaque>();
        let count = (usize::from(header.pd_lower) - HEADER_BYTES) / size_of::<ItemIdData>();
        // Each page but the last of its level starts with its high key.
        let (mut low, mut high) = (1 + u16::from(opaque.next != 0), count as OffsetNumber);
        if opaque.flags & NO_DOWNLINKS != 0 || low > high {
            return None;
        }
        while low < high {
            let middle = high - (high - low) / 2;
            if sys::_bt_compare(index, key, page, middle) > 0 {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        let ids = page.add(HEADER_BYTES).cast::<ItemIdData>();
        let item = page.add((*ids.add(usize::from(low) - 1)).lp_off() as usize);
        let downlink = item.cast::<pg_sys::ItemPointerData>().read().ip_blkid;
        let block = u32::from(downlink.bi_hi) << 16 | u32::from(downlink.bi_lo);
        Some((opaque.level, block))
    }
}

/// `None` if the root is the only leaf. It allocates in the current context.
///
/// # Safety
/// `index` must be an open B-tree, and `entry` a tuple of its columns.
pub unsafe fn leaf_for(index: Relation, entry: IndexTuple) -> Option<BlockNumber> {
    // SAFETY: by the caller's promise. The first page of a B-tree holds its `Meta` after the header.
    unsafe {
        let key = sys::_bt_mkscankey(index, entry);
        let root = |page: Page| Some((*page.add(HEADER_BYTES).cast::<Meta>()).root);
        let mut block = with_page(index, 0, root).filter(|&root| root != 0)?;
        let mut above = u32::MAX;
        loop {
            let (level, next) = with_page(index, block, |page| child(index, page, key))?;
            match level {
                1 => return Some(next),
                _ if level >= above => return None,
                _ => (above, block) = (level, next),
            }
        }
    }
}
