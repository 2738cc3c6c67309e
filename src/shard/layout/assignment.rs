//! Who holds what, kept as one decision for each parameter.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::params::TensorRole;
use crate::shard::partition::ParamSplit;
use crate::shard::placement::{Ranges, cut};
use crate::shard::rect::Dims;
use crate::shard::{ExpertMap, Share};

/// Where a parameter is. The ranks of a stage form rows of `width`: the columns hold different parts
/// of it, and the rows copies.
#[derive(Clone, Debug)]
pub(super) struct ParamPlacement {
    pub stages: Range<usize>,
    pub width: usize,
    /// No other column holds any of it.
    pub columns: Range<usize>,
    pub cut: Option<Cut>,
    /// For each of those columns, the rows that hold its state. Empty if all rows hold all.
    pub splits: Vec<ParamSplit>,
}

#[derive(Clone, Debug)]
pub(super) enum Cut {
    Even { axis: usize, parts: Ranges, unit: usize },
    Table { axis: usize, map: Arc<ExpertMap>, unit: usize },
}

impl Cut {
    pub fn axis(&self) -> usize {
        match *self {
            Self::Even { axis, .. } | Self::Table { axis, .. } => axis,
        }
    }

    /// The ranges of the axis that a column holds. None is empty.
    pub fn ranges(&self, column: usize, width: usize) -> Ranges {
        match self {
            Self::Even { parts, unit, .. } => {
                let pieces = parts.iter().map(|part| cut(part, *unit, column, width));
                pieces.filter(|piece| !piece.is_empty()).collect()
            }
            Self::Table { map, unit, .. } => map
                .ranges_of(column)
                .map(|experts| experts.start * unit..experts.end * unit)
                .collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct AssignedTensor {
    pub param: usize,
    pub role: TensorRole,
    pub shape: Dims,
    /// How many of the parameter's rows on the cut axis make one of this tensor's, if it is cut too.
    pub step: Option<usize>,
}

/// What each rank holds of each tensor under a [`Layout`](super::Layout).
///
/// Tensors are counted in the order in which they were given. Each has a holder, and so has each of
/// its elements. Only a tensor without elements has an empty share.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub(super) stage_ranks: usize,
    /// Whether the splits of state are slices of flat buffers.
    pub(super) flat: bool,
    pub(super) places: Vec<ParamPlacement>,
    pub(super) tensors: Vec<AssignedTensor>,
    pub(super) notes: Vec<String>,
}

impl Assignment {
    /// What a rank holds of a tensor, or `None` if it holds nothing of it.
    pub fn share(&self, index: usize, rank: usize) -> Option<Share> {
        let tensor = self.tensors.get(index)?;
        let place = &self.places[tensor.param];
        let stage = rank / self.stage_ranks;
        let local = rank % self.stage_ranks;
        let row = local / place.width;
        let column = local % place.width;
        if !place.stages.contains(&stage) || !place.columns.contains(&column) {
            return None;
        }
        let share = self.of_column(tensor, column)?;
        match self.split(tensor, column) {
            Some(split) => self.of_row(tensor, share, split.range(row)?),
            None => Some(share),
        }
    }

    /// Each distinct share of a tensor, with the ranks that hold it in ascending order.
    pub fn holders(&self, index: usize) -> impl Iterator<Item = (Share, Vec<usize>)> + use<> {
        let mut found = HashMap::<Share, Vec<usize>>::new();
        if let Some(tensor) = self.tensors.get(index) {
            let place = &self.places[tensor.param];
            for column in place.columns.clone() {
                for (share, rows) in self.in_column(tensor, column) {
                    let ranks = found.entry(share).or_default();
                    for first in place.stages.clone().map(|stage| stage * self.stage_ranks) {
                        ranks.extend(rows.clone().map(|row| first + row * place.width + column));
                    }
                }
            }
        }
        let mut found = Vec::from_iter(found);
        found.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
        found.sort_unstable_by_key(|(_, ranks)| ranks[0]);
        found.into_iter()
    }

    /// For a user to read: what was recognised, what was done with it, and what looks unintended.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The sum over the tensors of the ranks that may hold some of each, for each part of a fused one.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn holdings(&self) -> usize {
        let holdings = |tensor: &AssignedTensor| {
            let ParamPlacement { stages, width, columns, cut, .. } = &self.places[tensor.param];
            let parts = if let Some(Cut::Even { parts, .. }) = cut { parts.len() } else { 1 };
            stages.len() * columns.len() * (self.stage_ranks / width) * parts
        };
        self.tensors.iter().map(holdings).fold(0, usize::saturating_add)
    }

    /// The shares in a column, each with its rows.
    fn in_column(&self, tensor: &AssignedTensor, column: usize) -> Vec<(Share, Range<usize>)> {
        let Some(share) = self.of_column(tensor, column) else { return Vec::new() };
        let Some(split) = self.split(tensor, column) else {
            return vec![(share, 0..self.stage_ranks / self.places[tensor.param].width)];
        };
        let held =
            |row| Some((self.of_row(tensor, share.clone(), split.range(row)?)?, row..row + 1));
        split.holders().filter_map(held).collect()
    }

    fn of_column(&self, tensor: &AssignedTensor, column: usize) -> Option<Share> {
        let place = &self.places[tensor.param];
        let whole = || Share::whole(tensor.shape.as_slice()).ok();
        let Some(cut) = &place.cut else { return whole() };
        let ranges = cut.ranges(column, place.width);
        match tensor.step {
            _ if ranges.is_empty() => None,
            Some(step) => {
                let coarse = |range: Range<usize>| range.start / step..range.end.div_ceil(step);
                whole()?.select(cut.axis(), ranges.into_iter().map(coarse)).ok()
            }
            None => whole(),
        }
    }

    fn of_row(
        &self,
        tensor: &AssignedTensor,
        share: Share,
        elements: Range<usize>,
    ) -> Option<Share> {
        if self.flat && tensor.role == TensorRole::State {
            return share.flattened(elements).ok();
        }
        Some(share)
    }

    fn split(&self, tensor: &AssignedTensor, column: usize) -> Option<&ParamSplit> {
        let place = &self.places[tensor.param];
        let is_state = matches!(tensor.role, TensorRole::State | TensorRole::Counter);
        place.splits.get(column - place.columns.start).filter(|_| is_state)
    }
}
