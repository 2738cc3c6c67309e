//! Boxes of an n-dimensional tensor, and all arithmetic on them. [`Rect`] is the one box type: a
//! `Piece` is one of them in a whole tensor, and a `Share` is a grid of them.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::error::ensure;
use crate::{DType, Result};

/// One number per axis.
pub(crate) type Dims = SmallVec<[usize; 4]>;

/// The most axes of a tensor that is saved, loaded or resharded.
pub(crate) const MAX_AXES: usize = 16;

/// The size of a tensor without its empty axes, which bounds every product of some of its axes.
fn size_bound(shape: &[usize], element_size: usize) -> Option<usize> {
    shape.iter().try_fold(element_size, |size, &len| size.checked_mul(len.max(1)))
}

/// The bytes of a tensor. If this succeeds, no product of some of its axes overflows either.
pub(crate) fn checked_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    ensure!(shape.len() <= MAX_AXES, "it has {} axes, and the limit is {MAX_AXES}", shape.len());
    let bound = size_bound(shape, dtype.size());
    ensure!(
        bound.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
        "{dtype} of shape {shape:?} is more than memory can address"
    );
    Ok(shape.iter().product::<usize>() * dtype.size())
}

/// The distance between neighbours on each axis of a row-major array of elements of this `size`.
pub(crate) fn row_major(shape: &[usize], size: usize) -> Dims {
    let mut strides: Dims = smallvec![size; shape.len()];
    (1..shape.len()).rev().for_each(|axis| strides[axis - 1] = strides[axis] * shape[axis]);
    strides
}

/// Where the element at `position` lies in an array with these strides.
pub(crate) fn locate(position: &[usize], strides: &[usize]) -> usize {
    position.iter().zip(strides).map(|(at, stride)| at * stride).sum()
}

/// A block of the last two axes as a length on every axis.
pub(crate) fn block_per_axis(block: [usize; 2], axes: usize) -> Dims {
    let mut sizes: Dims = smallvec![1; axes - 2];
    sizes.extend(block);
    sizes
}

/// A box: a range on each axis. With no axes it is the one element of a scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rect {
    pub offset: Dims,
    pub shape: Dims,
}

impl Rect {
    pub fn new(offset: &[usize], shape: &[usize]) -> Self {
        Self { offset: Dims::from_slice(offset), shape: Dims::from_slice(shape) }
    }

    pub fn whole(shape: &[usize]) -> Self {
        Self { offset: smallvec![0; shape.len()], shape: Dims::from_slice(shape) }
    }

    /// For numbers from a caller: a box of a tensor whose elements can be counted.
    pub fn checked(offset: &[usize], shape: &[usize], global_shape: &[usize]) -> Result<Self> {
        ensure!(
            size_bound(global_shape, 1).is_some(),
            "a tensor of shape {global_shape:?} has too many elements to count"
        );
        let rect = Self::new(offset, shape);
        ensure!(
            rect.is_inside(global_shape),
            "a box of shape {shape:?} at {offset:?} is not inside a tensor of shape {global_shape:?}"
        );
        Ok(rect)
    }

    pub fn axes(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn range(&self, axis: usize) -> Range<usize> {
        self.offset[axis]..self.offset[axis] + self.shape[axis]
    }

    pub fn with_range(&self, axis: usize, range: Range<usize>) -> Self {
        let mut rect = self.clone();
        (rect.offset[axis], rect.shape[axis]) = (range.start, range.len());
        rect
    }

    /// Whether this is a box of a tensor of that shape. The numbers may come from anywhere.
    pub fn is_inside(&self, shape: &[usize]) -> bool {
        let fits = |axis: usize| {
            self.offset[axis].checked_add(self.shape[axis]).is_some_and(|end| end <= shape[axis])
        };
        self.offset.len() == shape.len() && self.axes() == shape.len() && (0..shape.len()).all(fits)
    }

    /// Whether every element of `inner` is one of this box's. Its numbers may come from anywhere.
    pub fn contains(&self, inner: &Self) -> bool {
        let ends: Dims = (0..self.axes()).map(|axis| self.range(axis).end).collect();
        inner.is_inside(&ends) && inner.offset.iter().zip(&self.offset).all(|(at, own)| at >= own)
    }

    /// The coordinates in the whole tensor of one of the box's elements, counted in row-major
    /// order.
    pub fn coordinates(&self, mut element: usize) -> Dims {
        let mut coordinates = self.offset.clone();
        for (at, len) in coordinates.iter_mut().zip(&self.shape).rev() {
            *at += element % len;
            element /= len;
        }
        coordinates
    }

    /// Whether the boxes share an element.
    pub fn intersects(&self, other: &Self) -> bool {
        (0..self.axes()).all(|axis| !overlap(self.range(axis), other.range(axis)).is_empty())
    }

    /// What two boxes that [intersect](Self::intersects) share.
    pub fn intersect(&self, other: &Self) -> Self {
        let ranges = (0..self.axes()).map(|axis| overlap(self.range(axis), other.range(axis)));
        ranges.collect()
    }

    /// The smallest box around both.
    pub fn union(&self, other: &Self) -> Self {
        let ranges = (0..self.axes()).map(|axis| (self.range(axis), other.range(axis)));
        ranges.map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)).collect()
    }

    /// Adds what is left of this box without `other`, as disjoint boxes.
    pub fn subtract(mut self, other: &Self, out: &mut Vec<Self>) {
        if !self.intersects(other) {
            return out.push(self);
        }
        for axis in 0..self.axes() {
            let own = self.range(axis);
            let shared = overlap(self.range(axis), other.range(axis));
            let sides = [own.start..shared.start, shared.end..own.end];
            let sides = sides.into_iter().filter(|side| !side.is_empty());
            out.extend(sides.map(|side| self.with_range(axis, side)));
            self = self.with_range(axis, shared);
        }
    }

    /// The blocks of these sizes that the box touches, as a box of their grid.
    pub fn blocks(&self, sizes: &[usize]) -> Self {
        let along = |axis: usize| {
            self.offset[axis] / sizes[axis]..self.range(axis).end.div_ceil(sizes[axis])
        };
        (0..self.axes()).map(along).collect()
    }

    /// Where a box inside this one starts, counted from this one's corner.
    pub fn corner_of(&self, inner: &Self) -> Dims {
        inner.offset.iter().zip(&self.offset).map(|(inner, own)| inner - own).collect()
    }

    /// A range of the box's elements in row-major order, as at most 2n − 1 boxes in that order.
    pub fn flat_parts(&self, mut range: Range<usize>) -> SmallVec<[Self; 1]> {
        let strides = row_major(&self.shape, 1);
        let mut parts = SmallVec::new();
        while !range.is_empty() {
            let part = self.run_from(range.start, range.len(), &strides);
            range.start += part.len();
            parts.push(part);
        }
        parts
    }

    /// The box in row-major order, as boxes of at most `most` elements.
    pub fn slabs(&self, most: usize) -> impl Iterator<Item = Self> + use<> {
        let rect = self.clone();
        let strides = row_major(&self.shape, 1);
        let mut left = 0..self.len();
        std::iter::from_fn(move || {
            let slab = rect.run_from(left.clone().next()?, left.len().min(most.max(1)), &strides);
            left.start += slab.len();
            Some(slab)
        })
    }

    /// The largest box of at most `most` consecutive elements that starts at element `first`.
    fn run_from(&self, first: usize, most: usize, strides: &[usize]) -> Self {
        let mut run = self.clone();
        for (axis, &stride) in strides.iter().enumerate() {
            let at = first / stride % self.shape[axis];
            run.offset[axis] += at;
            if first.is_multiple_of(stride) && stride <= most {
                run.shape[axis] = (self.shape[axis] - at).min(most / stride);
                break;
            }
            run.shape[axis] = 1;
        }
        run
    }
}

/// A box, or only a range of its elements in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlatRect {
    pub rect: Rect,
    pub flat_range: Option<Range<usize>>,
}

impl From<Rect> for FlatRect {
    fn from(rect: Rect) -> Self {
        Self { rect, flat_range: None }
    }
}

impl FlatRect {
    /// Replaces an earlier range.
    pub fn flattened(self, range: Range<usize>) -> Result<Self> {
        let len = self.rect.len();
        ensure!(
            range.start <= range.end && range.end <= len,
            "{range:?} is not a range within the {len} elements of a box of shape {:?}",
            self.rect.shape
        );
        Ok(Self { flat_range: Some(range), ..self })
    }

    /// The elements of the box that it covers.
    pub fn elements(&self) -> Range<usize> {
        self.flat_range.clone().unwrap_or(0..self.rect.len())
    }

    /// The shape of the data that holds it: the box's, or one axis if it is flattened.
    pub fn data_shape(&self) -> Dims {
        match &self.flat_range {
            Some(range) => smallvec![range.len()],
            None => self.rect.shape.clone(),
        }
    }
}

/// Of some ranges that are laid end to end, the parts within `local`. Each comes after its start
/// in that concatenation.
pub(super) fn slice_ranges(
    ranges: &[Range<usize>],
    local: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut end = 0;
    ranges.iter().filter_map(move |range| {
        let start = end;
        end += range.len();
        let inside = overlap(start..end, local.clone());
        let global = |at: usize| range.start + (at - start);
        (!inside.is_empty()).then(|| (inside.start, global(inside.start)..global(inside.end)))
    })
}

/// What two ranges share. It may be empty, and then it may be backwards.
fn overlap(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl FromIterator<Range<usize>> for Rect {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let (offset, shape) = ranges.into_iter().map(|range| (range.start, range.len())).unzip();
        Self { offset, shape }
    }
}

/// As NumPy slices: `[0:4, 8:16]`.
impl fmt::Display for Rect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[")?;
        for (axis, Range { start, end }) in (0..self.axes()).map(|axis| (axis, self.range(axis))) {
            write!(f, "{}{start}:{end}", if axis == 0 { "" } else { ", " })?;
        }
        f.write_str("]")
    }
}
