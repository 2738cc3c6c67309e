use std::ops::{Bound, Range, RangeBounds};

use super::DType;
use crate::Result;
use crate::device::Place;
use crate::error::ensure;

/// Where a matrix lies: everything about a view but its borrow.
///
/// `stride >= cols`, and no size or offset in bytes exceeds `isize::MAX`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub data: *mut u8,
    pub rows: usize,
    pub cols: usize,
    /// Elements from the start of one row to the start of the next.
    pub stride: usize,
    pub dtype: DType,
    pub place: Place,
}

// SAFETY: a region is an address and sizes. The types that wrap it decide who may touch the memory.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Checks that the shape is addressable and that `data` suits the type.
    pub fn new(
        data: *mut u8,
        [rows, cols]: [usize; 2],
        stride: usize,
        dtype: DType,
        place: Place,
    ) -> Result<Self> {
        ensure!(stride >= cols, "a row stride of {stride} is less than the {cols} columns");
        let bytes =
            rows.max(1).checked_mul(stride.max(1)).and_then(|n| n.checked_mul(dtype.size()));
        ensure!(
            bytes.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
            "{rows} rows of {stride} {dtype} are more than memory can address"
        );
        let mut region = Self { data, rows, cols, stride, dtype, place };
        if region.is_empty() {
            region.data = std::ptr::dangling_mut::<u128>().cast();
        }
        ensure!(
            region.data.addr().is_multiple_of(dtype.size()),
            "address {data:p} is not aligned for {dtype}"
        );
        Ok(region)
    }

    /// A matrix that fills `len` elements exactly.
    pub fn filling(
        data: *mut u8,
        len: usize,
        [rows, cols]: [usize; 2],
        dtype: DType,
        place: Place,
    ) -> Result<Self> {
        let region = Self::new(data, [rows, cols], cols, dtype, place)?;
        ensure!(
            region.len() == len,
            "a [{rows}, {cols}] matrix needs {} elements, not {len}",
            region.len()
        );
        Ok(region)
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.size()
    }

    #[inline]
    pub fn stride_bytes(&self) -> usize {
        self.stride * self.dtype.size()
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.cols == 0 || self.stride == self.cols
    }

    /// The largest power of two that divides the address and the length of every row, in bytes.
    pub fn alignment(&self) -> usize {
        let stride = if self.rows > 1 { self.stride_bytes() } else { 0 };
        1 << (self.data.addr() | self.row_bytes() | stride).trailing_zeros().min(12)
    }

    #[inline]
    pub fn row_start(&self, row: usize) -> *mut u8 {
        self.data.wrapping_add(row * self.stride_bytes())
    }

    #[inline]
    pub fn slice_rows(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.rows, "rows")?;
        Ok(Self { data: self.row_start(range.start), rows: range.len(), ..self })
    }

    #[inline]
    pub fn slice_cols(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.cols, "columns")?;
        let data = self.data.wrapping_add(range.start * self.dtype.size());
        Ok(Self { data, cols: range.len(), ..self })
    }

    pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
        ensure!(
            self.is_contiguous(),
            "a view of {} columns with a row stride of {} cannot be reshaped",
            self.cols,
            self.stride
        );
        Self::filling(self.data, self.len(), shape, self.dtype, self.place)
    }

    /// The same bytes as another type.
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        let row = self.row_bytes();
        let size = dtype.size();
        let stride = if self.rows > 1 { self.stride_bytes() } else { row };
        ensure!(
            row.is_multiple_of(size) && stride.is_multiple_of(size),
            "rows of {row} bytes, {stride} bytes apart, are not whole elements of {dtype}"
        );
        Self::new(self.data, [self.rows, row / size], stride / size, dtype, self.place)
    }

    pub fn expect_dtype(self, dtype: DType) -> Result<Self> {
        ensure!(self.dtype == dtype, "the view holds {}, not {dtype}", self.dtype);
        Ok(self)
    }

    /// All elements as one row of host memory.
    pub fn as_host_row(self) -> Result<Self> {
        ensure!(self.place == Place::Host, "the view is in {}, not in host memory", self.place);
        self.reshape([1, self.len()])
    }

    /// A row of host memory as `T`. Panics where a check in this crate has been forgotten.
    #[inline]
    pub fn host_row<T: bytemuck::Pod>(&self, row: usize) -> *mut [T] {
        assert!(
            self.place == Place::Host && row < self.rows && align_of::<T>() <= self.dtype.size()
        );
        std::ptr::slice_from_raw_parts_mut(
            self.row_start(row).cast(),
            self.row_bytes() / size_of::<T>(),
        )
    }
}

/// Turns any range into a half-open one within `0..len`.
#[inline]
pub(crate) fn resolve(
    range: impl RangeBounds<usize>,
    len: usize,
    what: &str,
) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    ensure!(start <= end && end <= len, "{start}..{end} is not a range within {len} {what}");
    Ok(start..end)
}

/// The size getters of a type that has a `region` field.
macro_rules! size_getters {
    () => {
        /// The number of rows.
        pub fn rows(&self) -> usize {
            self.region.rows
        }

        /// The number of columns.
        pub fn cols(&self) -> usize {
            self.region.cols
        }

        /// `[rows, cols]`.
        pub fn shape(&self) -> [usize; 2] {
            self.region.shape()
        }

        /// The element type as a value.
        pub fn dtype(&self) -> $crate::DType {
            self.region.dtype
        }
    };
}
pub(crate) use size_getters;
