//! One local tensor of a state dict, and where its boxes lie in memory.

use std::ops::Range;

use smallvec::SmallVec;

use super::Share;
use super::memory::{self, Memory};
use super::names::SCALE_SUFFIX;
use super::rect::{Dims, Rect, block_per_axis, checked_bytes, locate, row_major};
use super::strided_copy::StridedCopy;
use crate::device::{Place, Staging};
use crate::error::{ensure, mismatch};
use crate::tensor::{Arrangement, Region};
use crate::{Context, DType, Error, ErrorKind, Result, ScaleLayout, Scheme};

/// It lives no longer than the state dict, which holds the borrow of its data.
#[derive(Clone, Debug)]
pub(crate) struct LocalTensor {
    pub key: String,
    pub share: Share,
    pub data: Region,
    pub writable: bool,
    /// For FP8 codes: their scales.
    pub scales: Option<(Region, Scheme)>,
    /// The other keys of a tied tensor.
    pub aliases: Vec<String>,
}

/// A shard that this rank holds: a box of a whole tensor, and where it lies in an entry's data.
#[derive(Clone, Debug)]
pub(crate) struct LocalShard {
    pub rect: Rect,
    pub dtype: DType,
    pub memory: Memory,
    start: usize,
    strides: Dims,
}

/// How many leading axes of a local tensor are the rows of its data, if the data fits it.
pub(super) fn row_axes(key: &str, shape: &[usize], [rows, cols]: [usize; 2]) -> Result<usize> {
    let fits = |&axis: &usize| {
        let (leading, trailing) = shape.split_at(axis);
        [rows, cols] == [leading, trailing].map(|axes| axes.iter().product::<usize>())
    };
    let empty = (shape.contains(&0) && rows * cols == 0).then_some(0);
    (0..=shape.len()).find(fits).or(empty).ok_or_else(|| {
        let cause =
            format!("{key:?}: the piece has shape {shape:?}, but its data is [{rows}, {cols}]");
        Error::new(ErrorKind::Argument, cause)
    })
}

impl LocalTensor {
    pub fn new(key: String, share: Share, data: Region, writable: bool) -> Result<Self> {
        let entry = Self { key, share, data, writable, scales: None, aliases: Vec::new() };
        let Self { key, share, .. } = &entry;
        checked_bytes(share.global_shape(), data.dtype)
            .map_err(|e| e.about(format_args!("{key:?}")))?;
        if let Some(reduction) = share.reduction() {
            let dtype = data.dtype;
            ensure!(
                reduction.supports(dtype),
                "{key:?}: partials of {dtype} have no {reduction:?}"
            );
        }
        entry.strides()?;
        Ok(entry)
    }

    /// Gives the codes their scales.
    pub fn scaled(self, scales: Region, scheme: Scheme) -> Result<Self> {
        let key = &self.key;
        let shape = self.share.shape();
        ensure!(
            shape.len() >= 2 && self.share.flat_range().is_none(),
            "{key:?}: a quantised share has two axes or more, and is not flattened"
        );
        ensure!(scheme.arrangement != Arrangement::Groups, "{key:?}: grouped codes are no tensor");
        let [rows, cols] = [2, 1].map(|i| shape[shape.len() - i]);
        let members = scheme.members();
        let member_rows = self.data.rows / members.max(1);
        let whole_blocks = |rows: usize| rows.is_multiple_of(scheme.block().shape()[0]);
        ensure!(
            self.share.is_empty()
                || self.data.cols == cols
                    && (member_rows == rows || whole_blocks(member_rows) && whole_blocks(rows)),
            "{key:?}: the share is made of [{rows}, {cols}] matrices, but its data is {members} of {:?}",
            [member_rows, self.data.cols]
        );
        Ok(Self { scales: Some((scales, scheme)), ..self })
    }

    /// The same memory under each of the other keys.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub fn alias_entries(&self) -> impl Iterator<Item = Self> {
        let twin = |key: &String| Self { key: key.clone(), aliases: Vec::new(), ..self.clone() };
        self.aliases.iter().map(twin)
    }

    pub fn dtype(&self) -> DType {
        self.data.dtype
    }

    pub fn block(&self) -> Option<[usize; 2]> {
        self.scales.map(|(_, scheme)| scheme.block().shape())
    }

    /// The scales as a tensor of their own, if the local blocks are blocks of the whole tensor.
    pub fn scale_entry(&self) -> Result<Option<Self>> {
        let Some((scales, scheme)) = self.scales else { return Ok(None) };
        let key = &self.key;
        let block = scheme.block();
        let shape = self.share.global_shape();
        if scheme.layout() != ScaleLayout::RowMajor {
            return Err(mismatch(format!(
                "{key:?}: its scales are {:?}, not RowMajor",
                scheme.layout()
            )));
        }
        let sizes = block_per_axis(block.shape(), shape.len());
        let mut share = Share::whole(Rect::whole(shape).blocks(&sizes).shape.to_vec())?;
        for (axis, &size) in sizes.iter().enumerate() {
            let ranges = self.share.ranges(axis);
            for (i, range) in ranges.iter().enumerate() {
                let at_edge = range.end == shape[axis] && i + 1 == ranges.len();
                if !range.start.is_multiple_of(size) || !(range.end.is_multiple_of(size) || at_edge)
                {
                    return Err(mismatch(format!(
                        "{key:?}: the cut {range:?} of axis {axis} is off a boundary of its {block} blocks"
                    )));
                }
            }
            share =
                share.select(axis, ranges.iter().map(|r| r.start / size..r.end.div_ceil(size)))?;
        }
        Self::new(format!("{key}{SCALE_SUFFIX}"), share, scales, self.writable).map(Some)
    }

    /// Checks that the data is on the host or the context's device, and if need be writable.
    pub fn expect_usable(&self, ctx: &Context, writing: bool) -> Result<()> {
        let key = &self.key;
        let there = self.data.place;
        let here = ctx.place();
        ensure!(
            there == Place::Host || there == here,
            "{key:?} is in {there}, but the context uses {here}"
        );
        ensure!(self.writable || !writing, "{key:?} cannot be filled: add it with `insert_mut`");
        ensure!(
            self.share.partial.is_none() || !writing,
            "{key:?} cannot be filled: it is partial"
        );
        Ok(())
    }

    /// The bytes between neighbours on each axis of the local tensor, and from one element of a
    /// flattened share to the next.
    fn strides(&self) -> Result<(Dims, usize)> {
        let shape = self.share.shape();
        let size = self.dtype().size();
        let stride = self.data.stride_bytes();
        if self.share.flat_range().is_some() {
            let is_column = row_axes(&self.key, &[self.share.len()], self.data.shape())? == 1;
            let step = if is_column { stride } else { size };
            let fits = shape.iter().try_fold(step, |bytes, &len| bytes.checked_mul(len));
            ensure!(fits.is_some(), "{:?}: the rows of its data are too far apart", self.key);
            return Ok((row_major(shape, step), step));
        }
        let (rows, cols) = shape.split_at(row_axes(&self.key, shape, self.data.shape())?);
        Ok((row_major(rows, stride).into_iter().chain(row_major(cols, size)).collect(), size))
    }

    /// The boxes that hold these elements of the local tensor, which are among the share's.
    pub fn shards_of(&self, elements: Range<usize>) -> SmallVec<[LocalShard; 1]> {
        let (strides, step) = self.strides().expect("`new` has checked the shape");
        let dtype = self.dtype();
        let memory = Memory::of(self.data);
        let skipped = self.share.elements().start * step;
        let shard = |(rect, corner): (Rect, Dims)| {
            let start = locate(&corner, &strides) - skipped;
            LocalShard { rect, dtype, memory, start, strides: strides.clone() }
        };
        self.share.boxes(elements).into_iter().map(shard).collect()
    }

    pub fn shards(&self) -> SmallVec<[LocalShard; 1]> {
        self.shards_of(self.share.elements())
    }
}

impl LocalShard {
    /// A box that lies row-major in `memory`, from `start` on.
    pub fn packed(rect: Rect, dtype: DType, memory: Memory, start: usize) -> Self {
        Self { strides: row_major(&rect.shape, dtype.size()), rect, dtype, memory, start }
    }

    /// Whether `rect` is a [part](Self::part) of this box. Its numbers may come from anywhere. An
    /// empty one is not: it may lie far outside, and a copy would take it for one element thick.
    pub fn holds(&self, rect: &Rect) -> bool {
        self.rect.contains(rect) && !rect.is_empty()
    }

    /// A box within this one.
    pub fn part(&self, rect: Rect) -> Self {
        assert!(self.holds(&rect));
        let start = self.start + locate(&self.rect.corner_of(&rect), &self.strides);
        Self { rect, start, strides: self.strides.clone(), ..*self }
    }

    pub fn bytes(&self) -> usize {
        self.rect.len() * self.dtype.size()
    }

    /// From the whole tensor into this memory.
    pub fn copy_plan(&self) -> StridedCopy {
        StridedCopy::over(&self.rect, self.start, &self.strides)
    }

    /// From this memory into that of the same box elsewhere.
    pub fn copy_plan_to(&self, other: &Self) -> StridedCopy {
        other.copy_plan().flatten(&self.rect.offset, self.start, &self.strides)
    }

    /// # Safety
    /// This box must be lent for reading, and the same box in `other` for writing.
    pub unsafe fn copy_to(&self, ctx: &Context, other: &Self) -> Result<()> {
        assert!((&self.rect, self.dtype) == (&other.rect, other.dtype));
        // SAFETY: the copy names the two boxes, for which the caller vouches.
        unsafe {
            memory::copy(
                ctx,
                self.copy_plan_to(other),
                self.memory,
                other.memory,
                self.dtype.size(),
            )
        }
    }

    /// Hands the box's bytes to `take` in row-major order, in place where they lie so on the host.
    ///
    /// # Safety
    /// The box must be lent for reading.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub unsafe fn stream(
        &self,
        staging: &mut Staging<'_>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let size = self.dtype.size();
        let shape = &self.rect.shape;
        let packed = row_major(shape, size);
        let is_packed = (0..shape.len()).all(|i| shape[i] == 1 || packed[i] == self.strides[i]);
        if is_packed && self.memory.place == Place::Host {
            // SAFETY: these bytes are the box, for which the caller vouches.
            return take(unsafe { self.memory.bytes(self.start, self.bytes()) });
        }
        for slab in self.rect.slabs(Staging::BYTES / size) {
            let ctx = staging.context();
            let part = self.part(slab.clone());
            let buffer = staging.bytes(part.bytes())?;
            // SAFETY: the caller vouches for the source, and the buffer is borrowed uniquely.
            unsafe {
                part.copy_to(ctx, &Self::packed(slab, self.dtype, Memory::writing(buffer), 0))
            }?;
            take(buffer)?;
        }
        Ok(())
    }
}
