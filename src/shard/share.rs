use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::rect::{Dims, FlatRect, Rect, slice_ranges};
use super::{Piece, Reduction};
use crate::Result;
use crate::error::ensure;

/// All that one local tensor holds of a whole tensor: some ranges of each axis, laid side by side.
///
/// A [`Piece`] is the case of one range per axis, and converts into this. More ranges describe the
/// experts that a table gives to a rank, or a rank's slices of both halves of a fused matrix.
///
/// ```
/// # use fused_moe::shard::Share;
/// // Experts 1 and 6 of eight, and the first half of both the gate and the up rows of each.
/// let share = Share::whole([8, 64, 16])?.select(0, [1..2, 6..7])?.select(1, [0..16, 32..48])?;
/// assert_eq!(share.shape(), [2, 32, 16]);
/// assert_eq!(share.pieces().len(), 4);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("Shard", "ShardingSpec", "DTensorSpec"))]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    global_shape: Dims,
    /// For each axis: disjoint, not empty, and none begins where the one before it ends.
    ranges: Vec<SmallVec<[Range<usize>; 1]>>,
    /// The local tensor as a box at the origin, and the part of it that is held.
    local: FlatRect,
    pub(crate) partial: Option<Partial>,
}

/// Says that a share holds one of the `count` partials whose reduction is the tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Partial {
    pub reduction: Reduction,
    pub index: usize,
    pub count: usize,
}

impl Share {
    /// A tensor that is not cut.
    pub fn whole(shape: impl Into<Vec<usize>>) -> Result<Self> {
        Piece::whole(shape).map(Self::from)
    }

    /// Holds these ranges of an axis of the whole tensor, in this order, in place of what the share
    /// held of that axis. They must not overlap. A [flattened](Self::flattened) share is refused.
    pub fn select(
        mut self,
        axis: usize,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Self> {
        let shape = &self.global_shape;
        ensure!(axis < shape.len(), "a tensor of shape {shape:?} has no axis {axis}");
        ensure!(
            self.local.flat_range.is_none(),
            "select the ranges of a share before flattening it"
        );
        let mut kept = SmallVec::<[Range<usize>; 1]>::new();
        for range in ranges {
            ensure!(
                range.start <= range.end && range.end <= shape[axis],
                "{range:?} is not a range of axis {axis} of a tensor of shape {shape:?}"
            );
            match kept.last_mut() {
                _ if range.is_empty() => {}
                Some(last) if last.end == range.start => last.end = range.end,
                _ => kept.push(range),
            }
        }
        let mut sorted = kept.clone();
        sorted.sort_by_key(|range| range.start);
        for pair in sorted.windows(2) {
            let (a, b) = (&pair[0], &pair[1]);
            ensure!(a.end <= b.start, "the ranges {a:?} and {b:?} of axis {axis} overlap");
        }
        self.local.rect.shape[axis] = kept.iter().map(Range::len).sum();
        self.ranges[axis] = kept;
        Ok(self)
    }

    /// Keeps only this range of the local tensor's elements, counted in its row-major order. It
    /// replaces an earlier range.
    pub fn flattened(self, range: Range<usize>) -> Result<Self> {
        Ok(Self { local: self.local.flattened(range)?, ..self })
    }

    /// Says that the data is partial `index` of `count`, and the tensor their reduction in that
    /// order. Equal shares with equal indices are replicas.
    pub fn partial(self, reduction: Reduction, index: usize, count: usize) -> Result<Self> {
        ensure!(index < count, "there is no partial {index} among {count}");
        Ok(Self { partial: Some(Partial { reduction, index, count }), ..self })
    }

    /// The shape of the whole tensor.
    pub fn global_shape(&self) -> &[usize] {
        &self.global_shape
    }

    /// The shape of the local tensor, before any flattening.
    pub fn shape(&self) -> &[usize] {
        &self.local.rect.shape
    }

    /// The ranges of an axis that the local tensor holds, in its order. Neighbours are joined.
    pub fn ranges(&self, axis: usize) -> &[Range<usize>] {
        self.ranges.get(axis).map_or(&[], SmallVec::as_slice)
    }

    /// The range of the local tensor's elements, if the share is [flattened](Self::flattened).
    pub fn flat_range(&self) -> Option<Range<usize>> {
        self.local.flat_range.clone()
    }

    /// How the partials are reduced, if the share is [partial](Self::partial).
    pub fn reduction(&self) -> Option<Reduction> {
        self.partial.map(|partial| partial.reduction)
    }

    /// The number of elements held.
    pub fn len(&self) -> usize {
        self.elements().len()
    }

    /// Whether no element is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The boxes of the whole tensor that are held. None is empty or flattened.
    pub fn pieces(&self) -> Vec<Piece> {
        let boxes = self.boxes(self.elements()).into_iter();
        boxes.map(|(rect, _)| Piece::of_rect(&self.global_shape, rect)).collect()
    }

    /// The elements of the local tensor that are held.
    pub(crate) fn elements(&self) -> Range<usize> {
        self.local.elements()
    }

    /// These elements of the local tensor as boxes of the whole one, each with its local corner.
    pub(crate) fn boxes(&self, elements: Range<usize>) -> SmallVec<[(Rect, Dims); 1]> {
        let mut boxes = SmallVec::new();
        for local in self.local.rect.flat_parts(elements) {
            if self.ranges.iter().all(|ranges| ranges.len() == 1) {
                let starts = self.ranges.iter().map(|ranges| ranges[0].start);
                let offset = starts.zip(&local.offset).map(|(start, at)| start + at).collect();
                boxes.push((Rect { offset, shape: local.shape }, local.offset));
                continue;
            }
            let mut product: SmallVec<[_; 1]> = smallvec![(local.clone(), local.offset.clone())];
            for (axis, ranges) in self.ranges.iter().enumerate() {
                for (rect, corner) in std::mem::take(&mut product) {
                    for (start, global) in slice_ranges(ranges, local.range(axis)) {
                        let mut corner = corner.clone();
                        corner[axis] = start;
                        product.push((rect.with_range(axis, global), corner));
                    }
                }
            }
            boxes.extend(product);
        }
        boxes
    }
}

impl From<Piece> for Share {
    fn from(piece: Piece) -> Self {
        Self::from(&piece)
    }
}

impl From<&Piece> for Share {
    fn from(piece: &Piece) -> Self {
        let FlatRect { rect, flat_range } = &piece.extent;
        let held = |axis| Some(rect.range(axis)).filter(|range| !range.is_empty()).into_iter();
        Self {
            global_shape: Dims::from_slice(piece.global_shape()),
            ranges: (0..rect.axes()).map(|axis| held(axis).collect()).collect(),
            local: FlatRect { rect: Rect::whole(&rect.shape), flat_range: flat_range.clone() },
            partial: None,
        }
    }
}

impl From<&Share> for Share {
    fn from(share: &Share) -> Self {
        share.clone()
    }
}
