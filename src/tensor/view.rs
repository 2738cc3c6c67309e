use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::region::size_getters;
use super::{DType, Dyn, Element, Region};
use crate::device::Place;
use crate::{Context, Result};

/// A borrowed row-major matrix with a row stride, in host or device memory.
///
/// A vector of n values is a matrix of n rows and one column. A tensor with more axes is a matrix
/// whose rows are its leading axes.
///
/// ```
/// # use fused_moe::View;
/// let data = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
/// let right = View::new(&data, [2, 3])?.slice_cols(1..)?;
/// assert_eq!((right.shape(), right.stride()), ([2, 2], 3));
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[derive(Debug)]
pub struct View<'a, T> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a [T]>,
}

/// A [`View`] that may be written to. No other view has its elements, so an op's output never
/// overlaps an input or another output:
///
/// ```compile_fail,E0502
/// # use fused_moe::{Context, Matrix};
/// # fn copy_to_itself(ctx: &Context, mut matrix: Matrix<f32>) {
/// let _ = ctx.copy(matrix.view(), matrix.view_mut());
/// # }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

/// What both kinds of view offer. Every method consumes the view, so a `ViewMut` stays unique.
macro_rules! view_methods {
    ($View:ident, $Pointer:ty) => {
        impl<'a, T: Element> $View<'a, T> {
            /// Borrows memory of the context's device by its address.
            ///
            /// # Safety
            /// For all of `'a`, and until the work enqueued on the view has run, the `shape[0]`
            /// rows at `data`, `stride` elements apart, must be initialised memory of that device.
            /// For a [`View`] nothing else may write them, and for a [`ViewMut`] nothing else may
            /// touch them, except work that is ordered against the context's stream.
            pub unsafe fn from_raw(
                ctx: &'a Context,
                data: $Pointer,
                shape: [usize; 2],
                stride: usize,
            ) -> Result<Self> {
                Region::new(data as *mut u8, shape, stride, T::DTYPE, ctx.place())
                    .map(Self::borrowing)
            }

            /// The address of the first element, on the view's device.
            pub fn as_ptr(&self) -> $Pointer {
                self.region.data.cast()
            }
        }

        impl<'a, T> $View<'a, T> {
            /// Borrows a region that something else in this crate owns or has been lent.
            ///
            /// # Safety
            /// As for [`from_raw`](Self::from_raw), in the region's place. Unless `T` is [`Dyn`],
            /// it must be the region's type.
            pub(crate) unsafe fn wrap(region: Region) -> Self {
                Self::borrowing(region)
            }

            /// For the methods in this file, which pass on the borrow that they are given.
            fn borrowing(region: Region) -> Self {
                Self { region, borrow: PhantomData }
            }

            size_getters!();

            /// The elements from the start of one row to the start of the next.
            pub fn stride(&self) -> usize {
                self.region.stride
            }

            /// Keeps a range of rows.
            #[inline]
            pub fn slice_rows(self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.region.slice_rows(range).map(Self::borrowing)
            }

            /// Keeps a range of columns.
            #[inline]
            pub fn slice_cols(self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.region.slice_cols(range).map(Self::borrowing)
            }

            /// Gives the same elements another shape. The rows must have no gaps between them.
            pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
                self.region.reshape(shape).map(Self::borrowing)
            }

            /// Takes each row's bytes as elements of `U`, such as `u8` for a communicator.
            pub fn reinterpret<U: Element>(self) -> Result<$View<'a, U>> {
                self.region.reinterpret(U::DTYPE).map($View::borrowing)
            }

            /// Like [`reinterpret`](Self::reinterpret), for a type that is a value.
            pub fn reinterpret_as(self, dtype: DType) -> Result<$View<'a, Dyn>> {
                self.region.reinterpret(dtype).map($View::borrowing)
            }

            /// Turns the element type into a value.
            pub fn erase(self) -> $View<'a, Dyn> {
                $View::borrowing(self.region)
            }
        }

        impl<'a> $View<'a, Dyn> {
            /// Undoes [`erase`](Self::erase). Fails unless the view holds `T`.
            pub fn typed<T: Element>(self) -> Result<$View<'a, T>> {
                self.region.expect_dtype(T::DTYPE).map($View::borrowing)
            }
        }
    };
}

view_methods!(View, *const T);
view_methods!(ViewMut, *mut T);

impl<'a, T: Element> View<'a, T> {
    /// Borrows host memory. For a row stride, borrow the whole rows and
    /// [`slice_cols`](Self::slice_cols).
    pub fn new(data: &'a [T], shape: [usize; 2]) -> Result<Self> {
        let address = data.as_ptr().cast_mut().cast();
        Region::filling(address, data.len(), shape, T::DTYPE, Place::Host).map(Self::borrowing)
    }

    /// The elements of a view of host memory whose rows have no gaps between them.
    pub fn as_slice(self) -> Result<&'a [T]> {
        Ok(View::<T>::borrowing(self.region.as_host_row()?).row(0))
    }

    /// Copies the elements to the host, row by row. Waits for the device.
    pub fn to_vec(self, ctx: &Context) -> Result<Vec<T>> {
        let mut values = crate::device::zeroed_vec(self.region.len())?;
        ctx.copy(self, ViewMut::new(&mut values, self.shape())?)?;
        Ok(values)
    }
}

impl<'a, T> View<'a, T> {
    /// A row of a view in host memory.
    #[inline]
    pub(crate) fn row<U: Pod>(&self, row: usize) -> &'a [U] {
        // SAFETY: `host_row` checks place, bounds and alignment; the view borrows the row for `'a`.
        unsafe { &*self.region.host_row(row) }
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// Borrows host memory, like [`View::new`].
    pub fn new(data: &'a mut [T], shape: [usize; 2]) -> Result<Self> {
        let address = data.as_mut_ptr().cast();
        Region::filling(address, data.len(), shape, T::DTYPE, Place::Host).map(Self::borrowing)
    }

    /// Like [`View::as_slice`].
    pub fn into_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: `host_row` checks place, bounds and alignment; the view lent the elements
        // uniquely.
        Ok(unsafe { &mut *self.region.as_host_row()?.host_row(0) })
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// Lends the view for reading.
    pub fn view(&self) -> View<'_, T> {
        View::borrowing(self.region)
    }

    /// Lends the view for writing, so that it can be used again afterwards.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::borrowing(self.region)
    }

    /// Splits the view into the rows before `row` and the rest.
    pub fn split_rows(self, row: usize) -> Result<(Self, Self)> {
        Ok((
            Self::borrowing(self.region.slice_rows(..row)?),
            Self::borrowing(self.region.slice_rows(row..)?),
        ))
    }

    /// Splits the view into the columns before `col` and the rest.
    pub fn split_cols(self, col: usize) -> Result<(Self, Self)> {
        Ok((
            Self::borrowing(self.region.slice_cols(..col)?),
            Self::borrowing(self.region.slice_cols(col..)?),
        ))
    }

    /// A row of a view in host memory.
    #[inline]
    pub(crate) fn row_mut<U: Pod>(&mut self, row: usize) -> &mut [U] {
        // SAFETY: `host_row` checks place, bounds and alignment; the view borrows the row uniquely.
        unsafe { &mut *self.region.host_row(row) }
    }
}

impl<'a, T> From<&View<'a, T>> for View<'a, T> {
    fn from(view: &View<'a, T>) -> Self {
        *view
    }
}

impl<'a, T> From<&'a ViewMut<'_, T>> for View<'a, T> {
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.view()
    }
}

impl<'a, T> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        view.view_mut()
    }
}
