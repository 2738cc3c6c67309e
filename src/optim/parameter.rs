use std::ops::Range;

use super::Options;
use crate::error::ensure;
use crate::ops::AdamwOptions;
use crate::shard::Share;
use crate::shard::rect::checked_bytes;
use crate::{DType, Result};

/// The most partials of one gradient.
const MAX_PARTIALS: usize = 1 << 20;

/// What one rank computes with, of a tensor that is trained. Frozen tensors are not listed.
///
/// The ranks' shares of a key are equal or disjoint, and together they are the whole tensor. A
/// rank that holds nothing of a tensor gives an empty share, or leaves it out.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Parameter {
    pub(super) key: String,
    pub(super) dtype: DType,
    pub(super) share: Share,
    pub(super) partials: Option<(Range<usize>, usize)>,
    learning_rate_factor: f32,
    pub(super) weight_decay: Option<f32>,
    is_expert: bool,
    synced: bool,
    pub(super) group: usize,
}

impl Parameter {
    /// A bf16 parameter, which gets an f32 master, or an f32 one, which needs none.
    pub fn new(key: impl Into<String>, dtype: DType, share: impl Into<Share>) -> Self {
        Self {
            key: key.into(),
            dtype,
            share: share.into(),
            partials: None,
            learning_rate_factor: 1.0,
            weight_decay: None,
            is_expert: false,
            synced: false,
            group: 0,
        }
    }

    /// Says that the gradient is the sum of `count` partial gradients, added in order in f32, and
    /// that this rank computes those in `own`, which may be empty. Ranks with the same share and the
    /// same partial hold copies of it, as in a tensor-parallel group. Nothing is averaged.
    ///
    /// By default each rank that holds a share computes one partial of it, in the order of the ranks.
    /// So an expert's gradient is complete on its only owner, or has a partial per replica.
    ///
    /// For **the same bits on any number of ranks**, cut the global batch into a fixed number of
    /// shards, [`deal`] them out, and compute a partial per shard. A rank then holds a gradient for
    /// each of its shards, and sends nearly all of each, where it would hold and send one.
    #[doc(alias("partials", "all_reduce"))]
    pub fn gradient_terms(self, own: Range<usize>, count: usize) -> Self {
        Self { partials: Some((own, count)), ..self }
    }

    /// Multiplies each step's learning rate for this parameter.
    pub fn learning_rate_factor(self, learning_rate_factor: f32) -> Self {
        Self { learning_rate_factor, ..self }
    }

    /// Replaces [`Options::weight_decay`] for this parameter.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// Says that the ranks of a tensor-parallel group hold copies of this parameter, which
    /// [`sync`](super::Optimizer::sync) is to make equal. It touches no others.
    pub fn synced(self) -> Self {
        Self { synced: true, ..self }
    }

    pub(super) fn is_synced(&self) -> bool {
        self.synced && !self.is_expert
    }

    /// Marks the weights of experts, which are never [synced](super::Optimizer::sync).
    pub fn expert(self) -> Self {
        Self { is_expert: true, ..self }
    }

    /// The parameters of one group, such as a layer, are [reduced](super::Optimizer::reduce) and
    /// [gathered](super::Optimizer::gather) together. By default all are in group 0.
    #[doc(alias = "bucket")]
    pub fn group(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// The name of the whole tensor.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What this rank computes with.
    pub fn share(&self) -> &Share {
        &self.share
    }

    pub(super) fn adamw(&self, options: &Options, learning_rate: f32) -> AdamwOptions {
        let adamw = options.adamw.learning_rate(learning_rate * self.learning_rate_factor);
        self.weight_decay.map_or(adamw, |decay| adamw.weight_decay(decay))
    }

    /// The share as a matrix whose rows are its leading axes.
    pub(super) fn matrix_shape(&self) -> [usize; 2] {
        match self.share.shape() {
            [leading @ .., cols] if !leading.is_empty() => [leading.iter().product(), *cols],
            _ => [self.share.len(), 1],
        }
    }

    /// All that the ranks must agree on.
    pub(super) fn settings(&self) -> String {
        let Self { dtype, learning_rate_factor, weight_decay, is_expert, group, .. } = self;
        let shape = self.share.global_shape();
        let partials = self.partials.as_ref().map(|partials| partials.1);
        format!(
            "{dtype} {shape:?} (group {group}, partials {partials:?}, learning rate factor \
             {learning_rate_factor}, weight decay {weight_decay:?}, expert {is_expert})"
        )
    }

    pub(super) fn check(&self, options: &Options) -> Result<()> {
        let dtype = self.dtype;
        ensure!(matches!(dtype, DType::F32 | DType::BF16), "it is {dtype}, expected f32 or bf16");
        checked_bytes(self.share.global_shape(), DType::F32)?;
        ensure!(
            self.share.flat_range().is_none() && self.share.reduction().is_none(),
            "the share of a parameter is neither flattened nor partial"
        );
        if let Some((own, count)) = &self.partials {
            ensure!(
                (1..=MAX_PARTIALS).contains(count),
                "its gradient has {count} partials, expected 1 to {MAX_PARTIALS}"
            );
            ensure!(
                own.start <= own.end && own.end <= *count,
                "{own:?} is not a range of its {count} partials"
            );
            checked_bytes(&[own.len(), self.share.len()], DType::F32)?;
        }
        self.adamw(options, 1.0).check()
    }
}

/// A rank's part of `count` things that are dealt out in order, as evenly as can be. It is empty
/// for a rank that gets none.
///
/// ```
/// # use fused_moe::optim::deal;
/// assert_eq!([0, 1, 2].map(|rank| deal(8, rank, 3)), [0..3, 3..6, 6..8]);
/// ```
#[doc(alias("split", "partition", "chunk"))]
pub fn deal(count: usize, rank: usize, ranks: usize) -> Range<usize> {
    if rank >= ranks {
        return count..count;
    }
    let edge = |rank: usize| count / ranks * rank + rank.min(count % ranks);
    edge(rank)..edge(rank + 1)
}
