//! Who holds what: the ranks' metadata of their shards, merged by key and checked.

use std::borrow::Cow;
use std::collections::{BTreeMap, btree_map};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Reduction;
use super::local_tensor::{LocalShard, LocalTensor};
use super::rect::{Dims, Rect};
use super::rect_tree::{Disjoint, RectTree, disjoint};
use super::share::Partial;
use crate::error::mismatch;
use crate::{DType, Result};

/// On each axis, where a share's one range starts. None if it has more, or is empty.
type Starts = SmallVec<[Option<usize>; 2]>;

/// What the other ranks need to know of an entry's shards.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ShardMetadata {
    key: String,
    dtype: DType,
    shape: Dims,
    block: Option<[usize; 2]>,
    partial: Option<Partial>,
    boxes: SmallVec<[Rect; 1]>,
    starts: Starts,
}

/// Describes entries, and lists their boxes in the order that a [`ShardId`] counts them.
pub(crate) fn local_shard_metadata(
    entries: &[Cow<'_, LocalTensor>],
) -> (Vec<ShardMetadata>, Vec<LocalShard>) {
    let mut all = Vec::with_capacity(entries.len());
    let describe = |entry: &Cow<'_, LocalTensor>| {
        let share = &entry.share;
        let shards = entry.shards();
        let boxes = shards.iter().map(|shard| shard.rect.clone()).collect();
        all.extend(shards);
        let start = |axis| match share.ranges(axis) {
            [only] => Some(only.start),
            _ => None,
        };
        ShardMetadata {
            key: entry.key.clone(),
            dtype: entry.dtype(),
            shape: Dims::from_slice(share.global_shape()),
            block: entry.block(),
            partial: share.partial,
            boxes,
            starts: (0..share.shape().len()).map(start).collect(),
        }
    };
    (entries.iter().map(describe).collect(), all)
}

/// A rank, and the number of a shard among all that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ShardId {
    pub rank: usize,
    pub shard: usize,
}

/// A box, and those who hold exactly it, in order.
pub(crate) type ReplicatedShard = (Rect, SmallVec<[ShardId; 1]>);

/// What all ranks together hold of one key.
#[derive(Debug)]
pub(crate) struct GlobalTensor {
    pub dtype: DType,
    pub shape: Dims,
    pub block: Option<[usize; 2]>,
    /// How its partials are reduced, and their number.
    pub reduced_by: Option<(Reduction, usize)>,
    first_rank: usize,
    boxes: SmallVec<[(usize, Rect, ShardId); 1]>,
    /// Each rank with the starts of each of its shares.
    starts: SmallVec<[(usize, Starts); 1]>,
}

/// Every rank calls this. Rank 0 gets what all ranks hold of each key, and the others nothing.
/// The inner error is a disagreement that only rank 0 knows of.
#[cfg(feature = "checkpoint")]
pub(crate) fn gather_shard_metadata(
    comm: &mut dyn crate::comm::Communicator,
    own: Vec<ShardMetadata>,
) -> Result<Result<BTreeMap<String, GlobalTensor>>> {
    Ok(merge_shard_metadata(crate::comm::messages::gather(comm, Ok(own))?.unwrap_or_default()))
}

/// Merges the metadata of all ranks, which must agree on what each tensor is.
pub(crate) fn merge_shard_metadata(
    ranks: Vec<Vec<ShardMetadata>>,
) -> Result<BTreeMap<String, GlobalTensor>> {
    let mut tensors = BTreeMap::new();
    for (rank, metadata) in ranks.into_iter().enumerate() {
        let mut shards = 0..;
        for ShardMetadata { key, dtype, shape, block, partial, boxes, starts } in metadata {
            let reduced_by = partial.map(|partial| (partial.reduction, partial.count));

            let new = GlobalTensor {
                dtype,
                shape,
                block,
                reduced_by,
                first_rank: rank,
                boxes: SmallVec::new(),
                starts: SmallVec::new(),
            };
            let tensor = match tensors.entry(key) {
                btree_map::Entry::Vacant(place) => place.insert(new),
                btree_map::Entry::Occupied(known) if known.get().kind() == new.kind() => {
                    known.into_mut()
                }
                btree_map::Entry::Occupied(known) => {
                    return Err(mismatch(format!("{:?}: {}, but {new}", known.key(), known.get())));
                }
            };
            if !boxes.is_empty() {
                tensor.starts.push((rank, starts));
            }
            let partial = partial.map_or(0, |partial| partial.index);
            let held = boxes.into_iter().zip(&mut shards);
            tensor.boxes.extend(held.map(|(rect, shard)| (partial, rect, ShardId { rank, shard })));
        }
    }
    Ok(tensors)
}

impl std::fmt::Display for GlobalTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} has {} {:?}", self.first_rank, self.dtype, self.shape)?;
        if let Some([rows, cols]) = self.block {
            write!(f, " in {rows}x{cols} blocks")?;
        }
        self.reduced_by
            .map_or(Ok(()), |(how, count)| write!(f, " as the {how:?} of {count} partials"))
    }
}

impl GlobalTensor {
    fn kind(&self) -> impl PartialEq {
        (self.dtype, &self.shape, self.block, self.reduced_by)
    }

    /// On each axis, the number of distinct offsets of the shares.
    ///
    /// Rules take a degree above 1 to mean that a fused tensor is each rank's parts side by side.
    /// A rank that holds several ranges of an axis has put its parts in their true places, so
    /// there the degree is 1.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub fn degrees(&self) -> Dims {
        let degree = |axis: usize| {
            let mut pairs = self.starts.windows(2);
            let several =
                pairs.any(|pair| pair[0].0 == pair[1].0 && pair[0].1[axis] != pair[1].1[axis]);
            let starts: Option<Dims> = self.starts.iter().map(|(_, starts)| starts[axis]).collect();
            starts.filter(|_| !several).map_or(1, count_distinct)
        };
        (0..self.shape.len()).map(degree).collect()
    }

    /// What is held of each partial, in order. A tensor that is not partial has one.
    pub fn take_partials(&mut self, key: &str) -> Result<Vec<Tiling>> {
        let mut boxes = std::mem::take(&mut self.boxes);
        boxes.sort_unstable();
        let mut boxes = boxes.into_iter().peekable();
        let count =
            self.reduced_by.filter(|_| !self.shape.contains(&0)).map_or(1, |(_, count)| count);
        let tiling = |partial: usize| {
            let held = std::iter::from_fn(|| boxes.next_if(|next| next.0 == partial));
            let tiling = Tiling::new(held.map(|(_, rect, shard_id)| (rect, shard_id)), &self.shape);
            tiling.map_err(|error| match self.reduced_by {
                Some(_) => mismatch(format!("{key:?}: in partial {partial}, {error}")),
                None => mismatch(format!("{key:?}: {error}")),
            })
        };
        (0..count).map(tiling).collect()
    }
}

/// How many distinct numbers there are, or 1 if there is none.
pub(crate) fn count_distinct(mut numbers: Dims) -> usize {
    numbers.sort_unstable();
    numbers.dedup();
    numbers.len().max(1)
}

/// Boxes that together are a whole tensor.
#[derive(Debug)]
pub(crate) struct Tiling {
    /// Distinct, but they may overlap.
    pub boxes: Vec<ReplicatedShard>,
    /// Each element once, with the number of a box that has it.
    pub cells: RectTree<usize>,
    /// The pairs of boxes that intersect.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub overlaps: Vec<[usize; 2]>,
}

impl Tiling {
    /// Equal boxes follow one another in `held`.
    pub fn new(held: impl Iterator<Item = (Rect, ShardId)>, shape: &[usize]) -> Result<Self> {
        // Most tensors of a large model are one box.
        let mut boxes: Vec<ReplicatedShard> = Vec::with_capacity(1);
        for (rect, shard_id) in held {
            match boxes.last_mut() {
                Some((last, replicas)) if *last == rect => replicas.push(shard_id),
                _ => boxes.push((rect, SmallVec::from_buf([shard_id]))),
            }
        }
        let Disjoint { cells, overlaps, .. } =
            disjoint(&boxes.iter().map(|(rect, _)| rect).collect::<Vec<_>>())?;
        let cells = RectTree::new(cells);
        match cells.gap(&Rect::whole(shape)) {
            Some(gap) => Err(mismatch(format!("no rank holds {gap} of {shape:?}"))),
            None => Ok(Self { boxes, cells, overlaps }),
        }
    }
}
