//! How a group of ranks with equal parameters shards their optimizer state (ZeRO stage 1).

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use super::mesh::count_ranks;
use crate::{DType, Error, ErrorKind, Result};

/// How optimizer state is sharded over the ranks that hold the same part of a parameter.
#[doc(alias("ZeRO", "distributed_optimizer"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharding {
    /// Each of them holds all of it.
    #[default]
    None,
    /// By whole parameters.
    V1(ShardingV1),
    /// By slices of flat buffers.
    V2(ShardingV2),
}

impl From<ShardingV1> for Sharding {
    fn from(options: ShardingV1) -> Self {
        Self::V1(options)
    }
}

impl From<ShardingV2> for Sharding {
    fn from(options: ShardingV2) -> Self {
        Self::V2(options)
    }
}

/// Gives each parameter, whole, to the rank with the fewest elements so far, or the lowest such.
///
/// ```
/// # use fused_moe::shard::ShardingV1;
/// let partition = ShardingV1::default().partition(&[10, 7, 5, 4, 2], 2)?;
/// assert_eq!(partition.range(3, 0), Some(0..4));
/// assert_eq!(partition.range(3, 1), None);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("ZeroRedundancyOptimizer", "DygraphShardingOptimizer"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardingV1 {
    sort: bool,
}

impl Default for ShardingV1 {
    fn default() -> Self {
        Self { sort: true }
    }
}

impl ShardingV1 {
    /// Whether the largest parameters go first, as they do by default. Equal ones keep their order.
    pub fn sort(self, sort: bool) -> Self {
        Self { sort }
    }

    /// Partitions parameters with these numbers of elements.
    pub fn partition(&self, sizes: &[usize], ranks: usize) -> Result<Partition> {
        count_ranks(&[ranks])?;
        let mut order: Vec<_> = (0..sizes.len()).collect();
        if self.sort {
            order.sort_by_key(|&parameter| Reverse(sizes[parameter]));
        }
        let mut totals: BinaryHeap<_> =
            (0..ranks.min(sizes.len())).map(|rank| Reverse((0u128, rank))).collect();
        let mut splits = vec![ParamSplit::default(); sizes.len()];
        for parameter in order {
            let Some(mut least) = totals.peek_mut() else { break };
            let len = sizes[parameter];
            let Reverse((total, rank)) = &mut *least;
            splits[parameter] = ParamSplit { first: *rank, head: len, slice: 1, len };
            *total += len as u128;
        }
        Ok(Partition { splits, positions: Vec::new(), buckets: Vec::new() })
    }
}

/// Pads the parameters, lays them end to end in buckets of one dtype, and gives each rank an equal
/// slice of every bucket.
#[doc(alias("DistributedOptimizer", "DygraphShardingOptimizerV2"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardingV2 {
    bucket_bytes: usize,
    alignment_bytes: usize,
}

impl Default for ShardingV2 {
    fn default() -> Self {
        Self { bucket_bytes: 256 << 20, alignment_bytes: 256 }
    }
}

impl ShardingV2 {
    /// A parameter that would take its bucket past this size, padding included, starts a new one.
    /// The default is 256 MiB.
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Each parameter is padded to a multiple of ranks × A elements, where A elements fit in this
    /// many bytes, and A is at least 1. The default is 256.
    pub fn alignment_bytes(self, alignment_bytes: usize) -> Self {
        Self { alignment_bytes, ..self }
    }

    /// Partitions parameters with these numbers of elements and these types, in this order.
    pub fn partition(&self, parameters: &[(usize, DType)], ranks: usize) -> Result<Partition> {
        count_ranks(&[ranks])?;
        let mut buckets = Vec::<usize>::new();
        let mut open = HashMap::new();
        let mut positions = Vec::with_capacity(parameters.len());
        for &(len, dtype) in parameters {
            let alignment = self.alignment_bytes;
            let most = self.bucket_bytes / dtype.size();
            let step = (alignment / dtype.size()).max(1).checked_mul(ranks);
            let padded = step.and_then(|step| len.checked_next_multiple_of(step));
            let padded = padded.ok_or_else(|| {
                let what = format!("{len} elements, aligned to {alignment} bytes on {ranks} ranks");
                Error::new(ErrorKind::Argument, format!("{what}, are too many to count"))
            })?;
            let has_room = |bucket: &usize| padded <= most.saturating_sub(buckets[*bucket]);
            let bucket = open.get(&dtype).copied().filter(has_room).unwrap_or(buckets.len());
            if bucket == buckets.len() {
                open.insert(dtype, bucket);
                buckets.push(0);
            }
            positions.push((bucket, buckets[bucket]));
            buckets[bucket] += padded;
        }
        let split = |(&(len, _), &(bucket, offset)): (&(usize, DType), &(usize, usize))| {
            let slice = (buckets[bucket] / ranks).max(1);
            // Only an empty parameter can start at the end of its bucket.
            let first = (offset / slice).min(ranks - 1);
            ParamSplit { first, head: len.min(slice - offset % slice), slice, len }
        };
        let splits = parameters.iter().zip(&positions).map(split).collect();
        Ok(Partition { splits, positions, buckets })
    }
}

/// Which rank of a group holds the state of which elements of each parameter.
///
/// Parameters are counted in the order in which they were given. Padding belongs to no range. A
/// parameter with no elements has one holder, with an empty range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub(super) splits: Vec<ParamSplit>,
    positions: Vec<(usize, usize)>,
    buckets: Vec<usize>,
}

impl Partition {
    /// The elements of a parameter, in row-major order, whose state a rank holds.
    pub fn range(&self, parameter: usize, rank: usize) -> Option<Range<usize>> {
        self.splits.get(parameter)?.range(rank)
    }

    /// The ranks that have a [range](Self::range) of a parameter. They are neighbours.
    pub fn holders(&self, parameter: usize) -> Range<usize> {
        self.splits.get(parameter).map_or(0..0, ParamSplit::holders)
    }

    /// The elements of each bucket, with padding. [`ShardingV1`] has no buckets.
    pub fn buckets(&self) -> &[usize] {
        &self.buckets
    }

    /// The bucket of a parameter, and the element at which it starts there.
    pub fn position(&self, parameter: usize) -> Option<(usize, usize)> {
        self.positions.get(parameter).copied()
    }
}

/// Rank `first` has `head` of a parameter's `len` elements, and each after it up to `slice` more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ParamSplit {
    first: usize,
    head: usize,
    slice: usize,
    len: usize,
}

impl ParamSplit {
    pub fn holders(&self) -> Range<usize> {
        self.first..self.first + 1 + (self.len - self.head).div_ceil(self.slice)
    }

    pub fn range(&self, rank: usize) -> Option<Range<usize>> {
        let end_of = |rank: usize| (self.head + (rank - self.first) * self.slice).min(self.len);
        let start = || if rank == self.first { 0 } else { end_of(rank - 1) };
        self.holders().contains(&rank).then(|| start()..end_of(rank))
    }
}
