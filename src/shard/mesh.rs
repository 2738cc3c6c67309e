//! Ranks arranged on named axes.

use std::collections::HashMap;
use std::ops::Range;

use smallvec::smallvec;

use super::placement::{Ranges, check_axes, cut, fused_parts};
use super::rect::{Rect, row_major, slice_ranges};
use super::{Placement, Share};
use crate::Result;
use crate::error::ensure;

/// The most ranks of a mesh, a partition or a layout.
const MAX_RANKS: usize = 1 << 20;

/// The product of some numbers of ranks, which is checked.
pub(crate) fn count_ranks(degrees: &[usize]) -> Result<usize> {
    let ranks = degrees.iter().fold(1usize, |ranks, &degree| ranks.saturating_mul(degree));
    let asked = || degrees.iter().map(usize::to_string).collect::<Vec<_>>().join(" x ");
    ensure!((1..=MAX_RANKS).contains(&ranks), "expected 1 to {MAX_RANKS} ranks, not {}", asked());
    Ok(ranks)
}

/// An array of ranks with named axes: at most 16 axes and 2²⁰ ranks.
///
/// ```
/// # use fused_moe::shard::{Mesh, Placement::*};
/// let mesh = Mesh::new([("dp", 2), ("tp", 4)])?;
/// let share = mesh.share(&[10, 6], &[Replicate, Shard(0)], 7)?.unwrap();
/// assert_eq!(share.ranges(0), [9..10]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("DeviceMesh", "ProcessMesh"))]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mesh {
    names: Vec<String>,
    shape: Vec<usize>,
    rank_ids: Vec<usize>,
    position_of: HashMap<usize, usize>,
}

impl Mesh {
    /// The name and length of each axis. Ranks count from 0, fastest along the last axis.
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Self> {
        let (names, shape): (Vec<String>, Vec<_>) =
            axes.into_iter().map(|(name, len)| (name.into(), len)).unzip();
        check_axes(shape.len())?;
        for (axis, name) in names.iter().enumerate() {
            ensure!(!names[..axis].contains(name), "two axes of the mesh are named {name:?}");
        }
        let ranks: Vec<_> = (0..count_ranks(&shape)?).collect();
        let position_of = ranks.iter().map(|&rank| (rank, rank)).collect();
        Ok(Self { names, shape, rank_ids: ranks, position_of })
    }

    /// Puts any distinct ranks in the mesh, in row-major order.
    pub fn with_rank_ids(self, ranks: impl Into<Vec<usize>>) -> Result<Self> {
        let ranks = ranks.into();
        let shape = &self.shape;
        let len = self.rank_ids.len();
        ensure!(
            ranks.len() == len,
            "a mesh of shape {shape:?} has {len} ranks, not {}",
            ranks.len()
        );
        let mut position_of = HashMap::with_capacity(len);
        for (position, &rank) in ranks.iter().enumerate() {
            ensure!(
                position_of.insert(rank, position).is_none(),
                "rank {rank} is in the mesh twice"
            );
        }
        Ok(Self { rank_ids: ranks, position_of, ..self })
    }

    /// The name of each axis.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of ranks.
    #[doc(alias("size", "world_size"))]
    pub fn ranks(&self) -> usize {
        self.rank_ids.len()
    }

    /// The ranks in row-major order.
    #[doc(alias = "process_ids")]
    pub fn rank_ids(&self) -> &[usize] {
        &self.rank_ids
    }

    /// The axis with this name.
    pub fn axis(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| own == name)
    }

    /// Where a rank is on each axis, if it is in the mesh.
    #[doc(alias("get_coordinate"))]
    pub fn coordinates(&self, rank: usize) -> Option<Vec<usize>> {
        let position = self.position_of.get(&rank)?;
        Some(Rect::whole(&self.shape).coordinates(*position).to_vec())
    }

    /// The ranks that differ from `rank` only along `axis`, in order and with itself, if both exist.
    #[doc(alias("get_group", "process_group"))]
    pub fn group(&self, rank: usize, axis: usize) -> Option<Vec<usize>> {
        let len = *self.shape.get(axis)?;
        let stride = row_major(&self.shape, 1)[axis];
        let position = self.position_of.get(&rank)?;
        let first = position - position / stride % len * stride;
        Some((0..len).map(|at| self.rank_ids[first + at * stride]).collect())
    }

    /// What a rank holds of a tensor. That may be empty; a rank outside the mesh gets `None`.
    ///
    /// There is a placement for each axis of the mesh, and those left off the end are `Replicate`.
    /// Each cuts what the ones before it have left: 23 by 2 by 2 is 6, 6, 6 and 5. Partials are
    /// numbered in row-major order over the partial axes, which must have one reduction. All ranks
    /// get the same error, if any.
    #[doc(alias("distribute_tensor", "shard_tensor"))]
    pub fn share(
        &self,
        shape: &[usize],
        placements: &[Placement],
        rank: usize,
    ) -> Result<Option<Share>> {
        self.check(shape, placements)?;
        let mut share = Share::whole(shape)?;
        let coordinates = self.coordinates(rank);
        let mut held: Vec<Option<Ranges>> = vec![None; shape.len()];
        let mut partial = None;
        for (mesh_axis, (placement, &count)) in placements.iter().zip(&self.shape).enumerate() {
            let index = coordinates.as_ref().map_or(0, |coordinates| coordinates[mesh_axis]);
            match *placement {
                Placement::Replicate => {}
                Placement::Shard(axis) => {
                    let ranges = held[axis].take().unwrap_or(smallvec![0..shape[axis]]);
                    let local = 0..ranges.iter().map(Range::len).sum();
                    let parts = slice_ranges(&ranges, cut(&local, 1, index, count));
                    held[axis] = Some(parts.map(|(_, range)| range).collect());
                }
                Placement::Fused { axis, ref parts } => {
                    let parts = held[axis].take().unwrap_or(fused_parts(shape[axis], parts)?);
                    held[axis] =
                        Some(parts.iter().map(|part| cut(part, 1, index, count)).collect());
                }
                Placement::Partial(reduction) => {
                    let (first, before, partials) = partial.unwrap_or((reduction, 0, 1));
                    ensure!(
                        first == reduction,
                        "a tensor cannot be partial by both {first:?} and {reduction:?}"
                    );
                    partial = Some((reduction, before * count + index, partials * count));
                }
            }
        }
        for (axis, ranges) in held.into_iter().enumerate() {
            if let Some(ranges) = ranges {
                share = share.select(axis, ranges)?;
            }
        }
        if let Some((reduction, index, count)) = partial {
            share = share.partial(reduction, index, count)?;
        }
        Ok(coordinates.map(|_| share))
    }

    fn check(&self, shape: &[usize], placements: &[Placement]) -> Result<()> {
        let given = placements.len();
        let axes = self.shape.len();
        ensure!(given <= axes, "there are {given} placements for a mesh of {axes} axes");
        let axis_of = |placement: &Placement| match *placement {
            Placement::Shard(axis) | Placement::Fused { axis, .. } => Some(axis),
            _ => None,
        };
        for (at, placement) in placements.iter().enumerate() {
            let Some(axis) = axis_of(placement) else { continue };
            ensure!(axis < shape.len(), "a tensor of shape {shape:?} has no axis {axis}");
            for earlier in placements[..at].iter().filter(|other| axis_of(other) == Some(axis)) {
                ensure!(
                    matches!(placement, Placement::Shard(_)) || earlier == placement,
                    "{placement:?} cannot follow {earlier:?}, which does not keep those parts"
                );
            }
        }
        Ok(())
    }
}
