//! A framework's strided tensors as matrices.

use crate::device::operand_vec;
use crate::error::ensure;
use crate::tensor::Region;
use crate::{Context, DType, Dyn, Element, Error, ErrorKind, Result, View, ViewMut};

/// Where a framework's tensor lies. As a matrix, its last axis is the columns and all others count
/// the rows; a single axis is one column.
#[derive(Clone, Copy, Debug)]
pub struct RawTensor<'a> {
    /// The whole allocation, on the context's device. It is not read through this pointer.
    pub storage: *mut [u8],
    /// The type of its elements.
    pub dtype: DType,
    /// The index of the tensor's first element in it.
    pub offset: usize,
    /// The length of each axis.
    pub dims: &'a [usize],
    /// The elements between neighbours on each axis.
    pub strides: &'a [usize],
}

impl RawTensor<'_> {
    /// Whether rows with these strides lie evenly, so that the tensor needs no contiguous copy.
    pub fn is_matrix(dims: &[usize], strides: &[usize]) -> bool {
        as_matrix(dims, strides).is_some()
    }

    /// The tensor, for reading. It is an error unless it is a matrix within its storage.
    ///
    /// # Safety
    /// As for [`View::from_raw`], for the tensor's elements and all of `'b`.
    pub unsafe fn view<'b>(self, ctx: &Context) -> Result<View<'b, Dyn>> {
        // SAFETY: the region lies in the storage, for which the caller vouches.
        self.region(ctx).map(|region| unsafe { View::wrap(region) })
    }

    /// The same for writing.
    ///
    /// # Safety
    /// As for [`ViewMut::from_raw`], for the tensor's elements and all of `'b`.
    pub unsafe fn view_mut<'b>(self, ctx: &Context) -> Result<ViewMut<'b, Dyn>> {
        // SAFETY: as above.
        self.region(ctx).map(|region| unsafe { ViewMut::wrap(region) })
    }

    fn region(self, ctx: &Context) -> Result<Region> {
        let Self { storage, dtype, offset, dims, strides } = self;
        let (shape, stride) = as_matrix(dims, strides).ok_or_else(|| {
            let cause = format!(
                "a tensor of shape {dims:?} and strides {strides:?} is no matrix: make it contiguous"
            );
            Error::new(ErrorKind::Argument, cause)
        })?;
        let data = storage.cast::<u8>().wrapping_add(offset.wrapping_mul(dtype.size()));
        let region = Region::new(data, shape, stride, dtype, ctx.place())?;
        let len = storage.len() / dtype.size();
        let extent = shape[0].saturating_sub(1) * stride + shape[1];
        ensure!(
            region.is_empty() || offset.checked_add(extent).is_some_and(|end| end <= len),
            "a tensor of shape {dims:?} does not fit its storage of {len} elements"
        );
        Ok(region)
    }
}

/// The shape and the row stride of a tensor as a matrix, if it is one.
fn as_matrix(dims: &[usize], strides: &[usize]) -> Option<([usize; 2], usize)> {
    if dims.len() != strides.len() {
        return None;
    }
    let (row_axes, cols) =
        if dims.len() < 2 { (dims.len(), 1) } else { (dims.len() - 1, dims[dims.len() - 1]) };
    let rows = dims[..row_axes].iter().try_fold(1usize, |rows, &size| rows.checked_mul(size))?;
    let shape = [rows, cols];
    if shape.contains(&0) {
        return Some((shape, cols));
    }
    let mut axes = (0..row_axes).rev().filter(|&axis| dims[axis] > 1).peekable();
    let stride = axes.peek().map_or(cols, |&axis| strides[axis]);
    let even = axes.try_fold(stride, |next, axis| {
        next.checked_mul(dims[axis]).filter(|_| strides[axis] == next)
    });
    (even.is_some() && stride >= cols && (cols == 1 || strides[row_axes] == 1))
        .then_some((shape, stride))
}

/// Compares the axes that count two tensors' tokens. It refuses `[S, B]` beside `[B, S]`, which as
/// matrices would agree. Either may be flat.
pub fn expect_same_tokens(op: &str, name: &str, found: &[usize], wanted: &[usize]) -> Result<()> {
    let long = |axes: &[usize]| Vec::from_iter(axes.iter().copied().filter(|&size| size != 1));
    let [own, other] = [found, wanted].map(long);
    ensure!(
        own.len() < 2 || other.len() < 2 || own == other,
        "{op}: `{name}` is for tokens of shape {found:?}, expected {wanted:?}"
    );
    Ok(())
}

/// Host storage for an op's output, on huge pages where they fit. A lack of memory is an error.
pub fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    operand_vec(len)
}

/// Evaluates an expression with `$view` as the signed form of a [`Dyn`] view of ids or counts, which
/// may be u32, i32 or i64. Any other type returns an error that names the op and the argument.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_ids {
    ($op:expr, $name:expr, $untyped:expr, $view:ident => $body:expr) => {
        match $untyped.dtype() {
            $crate::DType::U32 | $crate::DType::I32 => {
                let $view = $untyped.reinterpret::<i32>()?;
                $body
            }
            $crate::DType::I64 => {
                let $view = $untyped.typed::<i64>()?;
                $body
            }
            other => {
                let message = format!("{}: `{}` is {other}, expected u32, i32 or i64", $op, $name);
                Err($crate::Error::new($crate::ErrorKind::Argument, message))?
            }
        }
    };
}
