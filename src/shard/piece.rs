use std::ops::Range;

use super::rect::{Dims, FlatRect, Rect, locate, row_major};
use crate::Result;

/// The place of a shard in its whole tensor: a box, or a range of a box's elements.
///
/// Equal pieces of one key on different ranks are replicas.
///
/// ```
/// # use fused_moe::shard::Piece;
/// // The right half of a matrix, from its 140th element on.
/// let piece = Piece::new([12, 36], [0, 18], [12, 18])?.flattened(140..216)?;
/// assert_eq!(piece.runs().next(), Some(7 * 36 + 32..8 * 36));
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("ShardMetadata", "ChunkStorageMetadata", "LocalTensorMetadata", "ShardedWeightDesc"))]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    global_shape: Dims,
    pub(super) extent: FlatRect,
}

impl Piece {
    /// The box of `shape` that starts at `offset`. It may be empty. A scalar has no axes.
    pub fn new(
        global_shape: impl Into<Vec<usize>>,
        offset: impl Into<Vec<usize>>,
        shape: impl Into<Vec<usize>>,
    ) -> Result<Self> {
        let global_shape = global_shape.into();
        let rect = Rect::checked(&offset.into(), &shape.into(), &global_shape)?;
        Ok(Self::of_rect(&global_shape, rect))
    }

    /// A tensor that is not cut.
    pub fn whole(shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        Self::new(shape.clone(), vec![0; shape.len()], shape)
    }

    /// Keeps only this range of the box's elements, counted in row-major order within the box.
    /// Optimizers that cut flat buffers hold such pieces. It replaces an earlier range.
    #[doc(alias("flattened_range"))]
    pub fn flattened(self, range: Range<usize>) -> Result<Self> {
        Ok(Self { extent: self.extent.flattened(range)?, ..self })
    }

    /// The shape of the whole tensor.
    pub fn global_shape(&self) -> &[usize] {
        &self.global_shape
    }

    /// Where the box starts.
    #[doc(alias("global_offset"))]
    pub fn offset(&self) -> &[usize] {
        &self.extent.rect.offset
    }

    /// The shape of the box.
    #[doc(alias("local_shape"))]
    pub fn shape(&self) -> &[usize] {
        &self.extent.rect.shape
    }

    /// The range of the box's elements, if the piece is [flattened](Self::flattened).
    pub fn flat_range(&self) -> Option<Range<usize>> {
        self.extent.flat_range.clone()
    }

    /// The number of elements in the piece.
    pub fn len(&self) -> usize {
        self.extent.elements().len()
    }

    /// Whether the piece has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The piece's elements, in order, as the fewest ranges of the whole row-major tensor.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let rect = &self.extent.rect;
        // Elements are neighbours along the last axis that is cut, and along all after it.
        let cut = (0..rect.axes()).rfind(|&axis| rect.shape[axis] != self.global_shape[axis]);
        let run: usize = rect.shape[cut.unwrap_or(0)..].iter().product();
        let strides = row_major(&self.global_shape, 1);
        let mut left = self.extent.elements();
        std::iter::from_fn(move || {
            let first = left.clone().next()?;
            let len = left.len().min(run - first % run);
            left.start += len;
            let start = locate(&rect.coordinates(first), &strides);
            Some(start..start + len)
        })
    }

    /// `rect` lies inside a tensor whose size has been checked.
    pub(crate) fn of_rect(global_shape: &[usize], rect: Rect) -> Self {
        Self { global_shape: Dims::from_slice(global_shape), extent: rect.into() }
    }
}
