//! What an MoE block computes, and which tensors it has.

use crate::layer::LayerConfig;
use crate::ops::{Activation, RouterOptions};
use crate::shard::{ExpertMap, Share};
use crate::{DType, Result};

/// What a tensor is to its block. The shapes are those in memory, whatever the files have.
///
/// H is the hidden size and E the number of experts. The experts take L values, which is H unless
/// the block has latent projections. I is their inner size, and G is 2I, with the gate first, or I
/// if the activation has no gate. r is an adapter's rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// `[E, H]`: the router's weight.
    Router,
    /// `[E]`: added to the logits.
    RouterBias,
    /// `[H]`: the router takes `rms(x) · this / √H`.
    RouterNorm,
    /// `[E]`: added to the scores only to choose. It has no gradient.
    SelectionBias,
    /// `[vocabulary, K]`: the experts of each token id, in a layer that routes by those.
    TokenExperts,
    /// `[H]`: the routed experts take `rms(x) · this`.
    ExpertNorm,
    /// `[L, H]`: the projection before the routed experts.
    LatentIn,
    /// `[H, L]`: the projection after their sum.
    LatentOut,
    /// `[G, H]`: the shared expert's first matrix, for its own inner size.
    SharedGateUp,
    /// `[H, I]`: its second.
    SharedDown,
    /// `[1, H]`: its output is multiplied by `sigmoid(x · thisᵀ)`.
    SharedGate,
    /// `[E, G, L]`.
    GateUp,
    /// `[E, G]`.
    GateUpBias,
    /// `[E, r, L]`.
    GateUpLoraA,
    /// `[E, G, r]`.
    GateUpLoraB,
    /// `[E, L, I]`.
    Down,
    /// `[E, L]`.
    DownBias,
    /// `[E, r, I]`.
    DownLoraA,
    /// `[E, L, r]`.
    DownLoraB,
    /// `[E]`: multiplies each expert's routing weights.
    ExpertScale,
}

impl Role {
    pub(crate) const COUNT: usize = Self::ExpertScale as usize + 1;

    /// Whether a rank holds only its own experts' part of it. Every rank has all of the others.
    pub fn is_expert_parallel(self) -> bool {
        self >= Self::GateUp
    }

    /// Whether the logits depend on it.
    pub fn makes_logits(self) -> bool {
        self <= Self::RouterNorm
    }
}

/// How a block keeps a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Held {
    /// In the type of the block's activations, f32 or bf16.
    AsActivations,
    /// In this type, whatever the activations are.
    As(DType),
    /// As [`PackedWeights`](crate::PackedWeights), in 4 or 8 bits. Those are never trained.
    Packed,
}

/// One of a block's tensors.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BlockTensor {
    /// What it is for.
    pub role: Role,
    /// Its name in a checkpoint of the training state.
    pub key: String,
    /// Its shape over all ranks.
    pub shape: Vec<usize>,
    /// Its type.
    pub held: Held,
    /// Whether it gets a gradient.
    pub is_trained: bool,
}

impl BlockTensor {
    /// What a rank holds of it.
    pub fn share(&self, experts: &ExpertMap, rank: usize) -> Result<Share> {
        match self.role.is_expert_parallel() {
            true => experts.share(&self.shape, rank),
            false => Share::whole(&*self.shape),
        }
    }

    /// Its type in a block with these activations, unless it is packed.
    pub fn dtype(&self, activations: DType) -> Option<DType> {
        match self.held {
            Held::AsActivations => Some(activations),
            Held::As(dtype) => Some(dtype),
            Held::Packed => None,
        }
    }

    /// The part of a rank with this many experts, as a matrix. A vector is one column.
    pub(crate) fn matrix_shape(&self, local_experts: usize) -> [usize; 2] {
        let first = if self.role.is_expert_parallel() { local_experts } else { self.shape[0] };
        match self.shape[1..].split_last() {
            Some((&cols, between)) => [first * between.iter().product::<usize>(), cols],
            None => [first, 1],
        }
    }
}

/// All that defines an MoE block but the values of its tensors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockSpec {
    /// H.
    pub hidden: usize,
    /// E.
    pub experts: usize,
    /// K.
    pub topk: usize,
    /// How logits become the choice and the weights. The block adds its [`Role::SelectionBias`].
    pub router: RouterOptions<'static>,
    /// That of the routed and the shared experts.
    pub activation: Activation,
    /// Whether a routing weight multiplies its expert's input, and not its output.
    pub weights_on_input: bool,
    /// Added to the mean square in both norms.
    pub rms_epsilon: f32,
    /// What `B · A` is multiplied by, for the experts' first and second matrix.
    pub lora_scales: [f32; 2],
    /// `router_aux_loss_coef`, or 0 for a family that has no such loss.
    pub aux_loss_coefficient: f32,
    /// The tensors that it has, in the order of their roles.
    pub tensors: Vec<BlockTensor>,
}

impl BlockSpec {
    /// A router and SwiGLU experts, all trained, under the names of transformers 5.
    pub fn swiglu(
        hidden: usize,
        inner: usize,
        experts: usize,
        topk: usize,
        router: RouterOptions<'static>,
    ) -> Self {
        let tensor = |role, key: &str, shape: &[usize]| BlockTensor {
            role,
            key: key.into(),
            shape: shape.into(),
            held: Held::AsActivations,
            is_trained: true,
        };
        Self {
            hidden,
            experts,
            topk,
            router,
            activation: Activation::swiglu(),
            weights_on_input: false,
            rms_epsilon: 0.0,
            lora_scales: [0.0; 2],
            aux_loss_coefficient: 0.0,
            tensors: vec![
                tensor(Role::Router, "gate.weight", &[experts, hidden]),
                tensor(
                    Role::GateUp,
                    "experts.gate_up_proj",
                    &[experts, inner.saturating_mul(2), hidden],
                ),
                tensor(Role::Down, "experts.down_proj", &[experts, hidden, inner]),
            ],
        }
    }

    /// The configuration of its routed experts on these ranks, to which more options can be added.
    pub fn layer_config(&self, experts: ExpertMap) -> LayerConfig {
        LayerConfig::new(self.expert_width(), self.topk, experts)
    }

    /// The experts dealt out in order, and activations kept.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn usual_config(&self, ranks: usize) -> Result<LayerConfig> {
        Ok(self.layer_config(ExpertMap::blocks(self.experts, ranks)?).keep_activations())
    }

    /// L.
    pub(crate) fn expert_width(&self) -> usize {
        self.tensor(Role::LatentIn).map_or(self.hidden, |latent| latent.shape[0])
    }

    /// Whether it has a LoRA adapter.
    pub fn has_adapter(&self) -> bool {
        self.tensor(Role::GateUpLoraA).or(self.tensor(Role::DownLoraA)).is_some()
    }

    /// Whether training changes a tensor, so that checkpoints and exports need it: it is trained, or
    /// it is the selection bias, which `update_bias` moves.
    pub fn is_state(&self, tensor: &BlockTensor) -> bool {
        tensor.is_trained || tensor.role == Role::SelectionBias
    }

    /// The tensor with this role, if the block has one.
    pub fn tensor(&self, role: Role) -> Option<&BlockTensor> {
        self.tensors.iter().find(|tensor| tensor.role == role)
    }
}
