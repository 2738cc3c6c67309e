//! What the ranks along one axis of a mesh do with a tensor, in both usual notations.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use smallvec::SmallVec;

use super::Reduction;
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// What the ranks along one axis of a [`Mesh`](super::Mesh) hold of a tensor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Equal copies.
    #[default]
    Replicate,
    /// This axis of the tensor is cut into runs of ⌈length / ranks⌉: 5 by 4 is 2, 2, 1 and 0.
    Shard(usize),
    /// An axis is made of parts, such as gate and up, and each is cut as by [`Shard`](Self::Shard).
    Fused {
        /// The axis of the tensor.
        axis: usize,
        /// The lengths of the parts, or their proportions: `[1, 1]` is two halves.
        parts: Vec<usize>,
    },
    /// Partials of full size, whose reduction is the tensor.
    Partial(Reduction),
}

/// Some ranges of one axis.
pub(super) type Ranges = SmallVec<[Range<usize>; 2]>;

/// Piece `index` of `count` of a range, in whole `unit`s but for the range's own end.
pub(super) fn cut(range: &Range<usize>, unit: usize, index: usize, count: usize) -> Range<usize> {
    let run = range.len().div_ceil(unit).div_ceil(count).saturating_mul(unit);
    let edge = |index: usize| range.start + run.saturating_mul(index).min(range.len());
    edge(index)..edge(index + 1)
}

/// Where parts in these proportions lie on an axis.
pub(super) fn fused_parts(len: usize, parts: &[usize]) -> Result<Ranges> {
    let total = parts.iter().try_fold(0usize, |total, &part| total.checked_add(part)).unwrap_or(0);
    ensure!(
        total > 0 && len.is_multiple_of(total),
        "an axis of length {len} has no parts in the proportions {parts:?}"
    );
    let mut end = 0;
    let next = |part: &usize| {
        let start = end;
        end += len / total * part;
        start..end
    };
    Ok(parts.iter().map(next).collect())
}

/// Placements told by tensor axis: Paddle's `dim_map` with its `partial_status`.
///
/// ```
/// # use fused_moe::shard::{DimMap, Placement::*, Reduction::Sum};
/// let map = DimMap::new(&[-1, 1, -1], [(0, Sum)])?;
/// assert_eq!(map.placements(2)?, [Partial(Sum), Shard(1)]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DimMap {
    mesh_axes: Vec<Vec<usize>>,
    partial_status: BTreeMap<usize, Reduction>,
}

impl DimMap {
    /// `dim_map[d]` is the mesh axis that cuts axis d of the tensor, or −1. `partial_status` has
    /// the mesh axes along which ranks hold partials. No mesh axis may occur twice.
    pub fn new(
        dim_map: &[i64],
        partial_status: impl IntoIterator<Item = (usize, Reduction)>,
    ) -> Result<Self> {
        ensure!(
            dim_map.iter().all(|&entry| entry == -1 || usize::try_from(entry).is_ok()),
            "each entry of a dim_map is a mesh axis or -1, but it is {dim_map:?}"
        );
        let lists = dim_map.iter().map(|&entry| Vec::from_iter(usize::try_from(entry).ok()));
        Self::ordered(lists.collect::<Vec<_>>(), partial_status)
    }

    /// The newer form: for each axis of the tensor, the mesh axes that cut it, first cut first.
    pub fn ordered(
        mesh_axes: impl Into<Vec<Vec<usize>>>,
        partial_status: impl IntoIterator<Item = (usize, Reduction)>,
    ) -> Result<Self> {
        let mut map = Self { mesh_axes: mesh_axes.into(), partial_status: BTreeMap::new() };
        let mut sharded = BTreeSet::new();
        for &axis in map.mesh_axes.iter().flatten() {
            ensure!(sharded.insert(axis), "mesh axis {axis} occurs twice in the dim_map");
        }
        for (axis, reduction) in partial_status {
            ensure!(!sharded.contains(&axis), "mesh axis {axis} is both sharded and partial");
            let is_new = map.partial_status.insert(axis, reduction).is_none();
            ensure!(is_new, "mesh axis {axis} occurs twice in the partial_status");
        }
        Ok(map)
    }

    /// For a tensor with this many axes. [`Placement::Fused`] has no such form.
    pub fn from_placements(placements: &[Placement], tensor_axes: usize) -> Result<Self> {
        check_axes(tensor_axes)?;
        let mut mesh_axes = vec![Vec::new(); tensor_axes];
        let mut partial_status = BTreeMap::new();
        for (mesh_axis, placement) in placements.iter().enumerate() {
            match *placement {
                Placement::Replicate => {}
                Placement::Shard(axis) => {
                    ensure!(
                        axis < tensor_axes,
                        "a tensor of {tensor_axes} axes has no axis {axis}"
                    );
                    mesh_axes[axis].push(mesh_axis);
                }
                Placement::Partial(reduction) => _ = partial_status.insert(mesh_axis, reduction),
                Placement::Fused { axis, .. } => {
                    let message = format!("a dim_map cannot say that axis {axis} has fused parts");
                    return Err(Error::new(ErrorKind::Argument, message));
                }
            }
        }
        Ok(Self { mesh_axes, partial_status })
    }

    /// One placement for each axis of a mesh. Placements always cut in the order of the mesh's
    /// axes, so any other order is an error.
    pub fn placements(&self, mesh_axes: usize) -> Result<Vec<Placement>> {
        check_axes(mesh_axes)?;
        for &axis in self.mesh_axes.iter().flatten().chain(self.partial_status.keys()) {
            ensure!(axis < mesh_axes, "a mesh of {mesh_axes} axes has no axis {axis}");
        }
        let mut placements = vec![Placement::Replicate; mesh_axes];
        for (axis, list) in self.mesh_axes.iter().enumerate() {
            ensure!(
                list.is_sorted(),
                "axis {axis} is cut by the mesh axes {list:?} in that order, which placements \
                 cannot express: reorder the axes of the mesh"
            );
            list.iter().for_each(|&mesh_axis| placements[mesh_axis] = Placement::Shard(axis));
        }
        for (&mesh_axis, &reduction) in &self.partial_status {
            placements[mesh_axis] = Placement::Partial(reduction);
        }
        Ok(placements)
    }

    /// The plain form. It is an error if two mesh axes cut one axis of the tensor.
    pub fn dim_map(&self) -> Result<Vec<i64>> {
        let entry = |(axis, list): (usize, &Vec<usize>)| {
            ensure!(
                list.len() <= 1,
                "axis {axis} is cut by the mesh axes {list:?}, and a plain dim_map holds only one"
            );
            let entry = list.first().map_or(Ok(-1), |&mesh_axis| i64::try_from(mesh_axis));
            entry.map_err(|error| Error::new(ErrorKind::Argument, error))
        };
        self.mesh_axes.iter().enumerate().map(entry).collect()
    }

    /// The [ordered](Self::ordered) form.
    pub fn mesh_axes(&self) -> &[Vec<usize>] {
        &self.mesh_axes
    }

    /// The reduction along each partial mesh axis.
    pub fn partial_status(&self) -> &BTreeMap<usize, Reduction> {
        &self.partial_status
    }
}

pub(super) fn check_axes(axes: usize) -> Result<()> {
    let most = super::rect::MAX_AXES;
    ensure!(axes <= most, "expected at most {most} axes, not {axes}");
    Ok(())
}
