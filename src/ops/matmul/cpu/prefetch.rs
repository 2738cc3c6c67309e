//! Fetching the next operands while the kernels work.

use crate::Result;
use crate::device::cpu::{LINE_BYTES, prefetch_bytes};
use crate::ops::matmul::{MatmulOperand, PackedBlock, Stored};
use crate::tensor::Region;

/// The bytes that are prefetched together. Of a long burst, the CPU would drop most.
const BURST: usize = 2 * LINE_BYTES;

/// A block that is read next, to be prefetched in the order of memory.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher<'a> {
    region: Region,
    /// Of the rows, if they are gathered.
    table: Option<&'a [i32]>,
    row: usize,
    address: *const u8,
    /// Of the row, or of all rows if they have no gaps.
    end: usize,
    /// The bytes that are due.
    debt: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline]
    pub fn of(block: MatmulOperand<'a>) -> Result<Self> {
        Ok(match block.stored {
            Stored::Plain(rows) => Self::new(rows.view.region, rows.table),
            Stored::Packed(block) => Self::new(block.codes()?.region, None),
        })
    }

    #[inline]
    pub fn new(region: Region, table: Option<&'a [i32]>) -> Self {
        let mut new = Self { region, table, row: 0, address: std::ptr::null(), end: 0, debt: 0 };
        new.begin_row();
        if table.is_none() && region.is_contiguous() {
            new.end = usize::MAX;
        }
        new
    }

    #[inline(always)]
    fn begin_row(&mut self) {
        self.address = row_address(self.region, self.table, self.row);
        self.end = self.address.addr().wrapping_add(self.region.row_bytes());
    }

    /// The pace at which so many calls of [`advance`](Self::advance) cover the block.
    #[inline]
    pub fn pace(&self, calls: usize) -> usize {
        let step = if self.end == usize::MAX { 1 } else { BURST };
        let rows = self.table.map_or(self.region.rows, <[i32]>::len);
        (rows * self.region.row_bytes().next_multiple_of(step)).div_ceil(calls)
    }

    /// Moves on by `pace` bytes.
    #[inline(always)]
    pub fn advance(&mut self, pace: usize) {
        self.debt = self.debt.wrapping_add(pace);
        while self.debt >= BURST {
            prefetch_bytes(self.address, BURST);
            self.debt -= BURST;
            self.address = self.address.wrapping_add(BURST);
            if self.address.addr() >= self.end {
                self.row += 1;
                self.begin_row();
            }
        }
    }
}

/// Where a row starts, whether or not it exists.
#[inline(always)]
pub(super) fn row_address(region: Region, table: Option<&[i32]>, row: usize) -> *const u8 {
    region.row_start(match table {
        Some(table) => table.get(row).map_or(0, |&source| source.max(0) as usize),
        None => row,
    })
}

impl PackedBlock<'_> {
    /// All those of its rows at once, since they are few.
    pub(super) fn prefetch_scales(&self) -> Result<()> {
        let scales = self.scales()?.region;
        prefetch_bytes(scales.row_start(0), scales.rows * scales.stride_bytes());
        Ok(())
    }
}
