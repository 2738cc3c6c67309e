//! An MoE block as nodes of an autograd graph: the router's logits, and the experts.

use std::sync::Arc;

use super::context::{forget_fault, take_fault};
use super::sums::sum_in_f32;
use super::{Job, TensorId};
use crate::comm::messages;
use crate::error::ensure;
use crate::layer::{Fp8Experts, LayerConfig};
use crate::model::block::{Block, BlockWeights, ExpertGradients, ExpertsSaved};
use crate::model::{BlockSpec, BlockTensor, ByRole, ExpertLoad};
use crate::ops::RouterOptions;
use crate::shard::Share;
use crate::{Context, DType, Dyn, Float, PackedWeights, Result, View, ViewMut, bf16};

/// One rank's part of an MoE block whose dense tensors a framework owns. It keeps those that are
/// frozen in 4 or 8 bits itself. Clones share all.
///
/// A binding records [`logits`](Self::logits), [the choice](super::DynRouter) and
/// [`experts`](Self::experts) as nodes of its graph, so balancing losses can take the logits. The
/// first takes the tensors that [make logits](crate::model::Role::makes_logits), and the last the rest.
#[derive(Clone, Debug)]
pub struct DynLayer {
    ctx: Context,
    job: Job,
    block: TypedBlock,
    packed: Arc<ByRole<PackedWeights>>,
}

#[derive(Clone, Debug)]
enum TypedBlock {
    F32(Block<f32>),
    Bf16(Block<bf16>),
}

/// Evaluates an expression with `$block` as the block of either type.
macro_rules! with_block {
    ($layer:expr, $block:ident => $body:expr) => {
        match &$layer.block {
            TypedBlock::F32($block) => $body,
            TypedBlock::Bf16($block) => $body,
        }
    };
}

/// What [`DynLayer::experts`] reads, besides the block's tensors.
#[derive(Clone, Copy, Debug)]
pub struct ExpertInputs<'a> {
    /// `[T, H]`: this rank's tokens.
    pub x: View<'a, Dyn>,
    /// `[T, K]`: their experts, as u32 or i32, with all bits set in an empty slot.
    pub ids: View<'a, Dyn>,
    /// Whether the ids come from the router. Others are checked in this call, which then waits.
    pub ids_are_valid: bool,
    /// `[T, K]`: the routing weights.
    pub weights: View<'a, Dyn>,
}

impl DynLayer {
    /// A block whose activations are `dtype`, f32 or bf16. All ranks call it together.
    pub fn new(
        ctx: &Context,
        job: &Job,
        spec: BlockSpec,
        config: LayerConfig,
        dtype: DType,
    ) -> Result<Self> {
        job.abort_on_error(|| {
            ensure!(
                matches!(dtype, DType::F32 | DType::BF16),
                "MoeLayer: it takes f32 or bf16, not {dtype}"
            );
            let block = job.with_expert_comm(|comm| match dtype {
                DType::F32 => Block::new(ctx, comm, spec, config).map(TypedBlock::F32),
                _ => Block::new(ctx, comm, spec, config).map(TypedBlock::Bf16),
            })?;
            let this = Self { ctx: ctx.clone(), job: job.clone(), block, packed: Arc::default() };
            if job.expert_ranks() > 1 {
                job.add_experts(this.local_experts());
            }
            Ok(this)
        })
    }

    /// The same for a router and SwiGLU experts of this inner size, which follow from `config`.
    pub fn swiglu(
        ctx: &Context,
        job: &Job,
        inner: usize,
        config: LayerConfig,
        dtype: DType,
    ) -> Result<Self> {
        let experts = config.experts.experts();
        let spec =
            BlockSpec::swiglu(config.hidden, inner, experts, config.topk, RouterOptions::softmax());
        Self::new(ctx, job, spec, config, dtype)
    }

    /// The block of one of a model's layers, by default with its experts dealt out in order and its
    /// activations kept. It reads the packed tensors; the binding [reads](crate::model::Model::read) the rest.
    #[cfg(feature = "checkpoint")]
    pub fn load(
        ctx: &Context,
        job: &Job,
        model: &crate::model::Model,
        layer: usize,
        config: Option<LayerConfig>,
        dtype: DType,
    ) -> Result<Self> {
        job.abort_on_error(|| {
            let spec = model.spec(layer)?;
            let config = config.map_or_else(|| spec.usual_config(job.expert_ranks()), Ok)?;
            let this = Self::new(ctx, job, spec, config, dtype)?;
            Ok(Self {
                packed: model.read_all_packed(ctx, layer, this.local_experts())?.into(),
                ..this
            })
        })
    }

    /// What it computes, and which tensors it has.
    pub fn spec(&self) -> &BlockSpec {
        with_block!(self, block => &block.spec)
    }

    /// That of its routed experts.
    pub fn config(&self) -> &LayerConfig {
        with_block!(self, block => &block.config)
    }

    /// The global numbers of this rank's experts.
    pub fn local_experts(&self) -> &[usize] {
        with_block!(self, block => block.local_experts())
    }

    /// This rank's share of one of its tensors.
    pub fn share(&self, tensor: &BlockTensor) -> Result<Share> {
        with_block!(self, block => tensor.share(&block.config.experts, block.rank))
    }

    /// Checks that a framework's tensor has the shape of this rank's share.
    pub fn expect_shape(&self, name: &str, tensor: &BlockTensor, found: &[usize]) -> Result<()> {
        let share = self.share(tensor)?;
        let wanted = share.shape();
        let hint = if found == tensor.shape {
            ": it has all experts, and not only this rank's"
        } else {
            ""
        };
        ensure!(
            found == wanted,
            "MoeLayer: `{name}` has shape {found:?}, expected {wanted:?}{hint}"
        );
        Ok(())
    }

    /// Tells the job whether the framework's variable for a tensor is this rank's share or a copy.
    pub fn declare(&self, tensor: &BlockTensor, variable: TensorId) -> Result<()> {
        match (self.job.ranks(), tensor.role.is_expert_parallel()) {
            (1, _) => Ok(()),
            (_, true) => self.job.set_share(variable, self.share(tensor)?),
            (_, false) => self.job.set_copy(variable),
        }
    }

    /// Counts the `ids` of any number of micro-batches, on all ranks. See [`ExpertLoad::count`].
    pub fn count_experts(&self, ids: &[View<'_, Dyn>]) -> Result<ExpertLoad> {
        let ids = ids.iter().map(|ids| ids.reinterpret()).collect::<Result<Vec<_>>>()?;
        let Self { ctx, job, .. } = self;
        forget_fault(
            ctx,
            job.with_comm(|comm| ExpertLoad::count(ctx, comm, self.spec().experts, &ids)),
        )
    }

    fn weights<'a>(
        &'a self,
        dense: ByRole<View<'a, Dyn>>,
        fp8: Option<&'a Fp8Experts>,
    ) -> BlockWeights<'a> {
        BlockWeights { dense, packed: &self.packed, fp8 }
    }

    /// Writes `logits` `[T, E]` of the tokens `x` `[T, H]`.
    pub fn logits(
        &self,
        tensors: ByRole<View<'_, Dyn>>,
        x: View<'_, Dyn>,
        logits: ViewMut<'_, f32>,
    ) -> Result<()> {
        let weights = self.weights(tensors, None);
        with_block!(self, block => block.logits(&self.ctx, &weights, x.typed()?, logits))
    }

    /// **Adds** the gradient of [`logits`](Self::logits) to any `dx`, and **writes** `grads`
    /// as [`DynSaved::backward`] does.
    pub fn logits_bwd(
        &self,
        tensors: ByRole<View<'_, Dyn>>,
        [x, dlogits]: [View<'_, Dyn>; 2],
        dx: Option<ViewMut<'_, Dyn>>,
        grads: ByRole<ViewMut<'_, Dyn>>,
    ) -> Result<()> {
        let weights = self.weights(tensors, None);
        sum_in_f32(&self.ctx, grads, |sums| {
            with_block!(self, block => {
                let dx = dx.map(ViewMut::typed).transpose()?;
                block.logits_bwd(&self.ctx, &weights, x.typed()?, dlogits.typed()?, dx, sums)
            })
        })
    }

    /// Runs the routed and shared experts, and writes `out` `[T, H]`. All ranks call it together.
    /// An FP8 layer quantises the weights anew, so they are never stale.
    pub fn experts(
        &self,
        tensors: ByRole<View<'_, Dyn>>,
        inputs: ExpertInputs<'_>,
        out: ViewMut<'_, Dyn>,
    ) -> Result<DynSaved> {
        let mut fp8 = None;
        let saved = self.job.abort_on_error(|| match &self.block {
            TypedBlock::F32(block) => {
                self.forward(block, tensors, &mut fp8, inputs, out).map(TypedSaved::F32)
            }
            TypedBlock::Bf16(block) => {
                self.forward(block, tensors, &mut fp8, inputs, out).map(TypedSaved::Bf16)
            }
        })?;
        Ok(DynSaved { layer: self.clone(), pass: self.job.next_pass(), fp8, saved })
    }

    fn forward<T: Float>(
        &self,
        block: &Block<T>,
        tensors: ByRole<View<'_, Dyn>>,
        fp8: &mut Option<Fp8Experts>,
        inputs: ExpertInputs<'_>,
        out: ViewMut<'_, Dyn>,
    ) -> Result<ExpertsSaved<T>> {
        let ctx = &self.ctx;
        let ExpertInputs { x, ids, ids_are_valid, weights: chosen } = inputs;
        let ids = ids.reinterpret()?;
        let chosen = chosen.typed()?;
        block.quantize(ctx, &self.weights(tensors, None), fp8)?;
        let weights = self.weights(tensors, fp8.as_ref());
        self.job.with_expert_comm(|comm| {
            let saved = block.experts(ctx, comm, &weights, x.typed()?, ids, chosen, out.typed()?);
            // A framework reads its tensors without asking us, so it would never hear of a fault.
            match ids_are_valid && !block.config.can_overflow() {
                true => forget_fault(ctx, saved),
                false => take_fault(ctx, comm.wait(ctx).and(saved)),
            }
        })
    }
}

/// What [`DynLayer::experts`] keeps for its backward pass, which may run any number of times.
#[derive(Debug)]
pub struct DynSaved {
    layer: DynLayer,
    pass: u64,
    fp8: Option<Fp8Experts>,
    saved: TypedSaved,
}

#[derive(Debug)]
enum TypedSaved {
    F32(ExpertsSaved<f32>),
    Bf16(ExpertsSaved<bf16>),
}

impl DynSaved {
    /// **Writes** the gradients of the tokens `x`, of the routing weights, and of each tensor that has a
    /// buffer in `grads`. One of bf16 gets a sum that was made in f32. All ranks call it together, for
    /// the same forward pass.
    pub fn backward(
        &self,
        tensors: ByRole<View<'_, Dyn>>,
        [x, dout]: [View<'_, Dyn>; 2],
        dx: ViewMut<'_, Dyn>,
        dweights: ViewMut<'_, f32>,
        grads: ByRole<ViewMut<'_, Dyn>>,
    ) -> Result<()> {
        let DynLayer { ctx, job, block, .. } = &self.layer;
        let weights = self.layer.weights(tensors, self.fp8.as_ref());
        job.abort_on_error(|| {
            job.with_expert_comm(|comm| {
                // A framework orders and prunes a backward pass by each rank's own graph. Two passes
                // can have equal sizes, so only their numbers tell them apart.
                let all = messages::all_gather(comm, Ok(self.pass))?;
                ensure!(
                    all.iter().all(|&other| other == self.pass),
                    "the ranks are in the backward passes of different calls, {all:?}: their graphs differ"
                );
                macro_rules! backward {
                    ($block:ident, $saved:ident) => {{
                        let gradients =
                            ExpertGradients { x: x.typed()?, dout: dout.typed()?, dx: dx.typed()?, dweights };
                        sum_in_f32(ctx, grads, |sums| $block.experts_bwd(ctx, comm, &weights, $saved, gradients, sums))
                    }};
                }
                match (block, &self.saved) {
                    (TypedBlock::F32(block), TypedSaved::F32(saved)) => backward!(block, saved),
                    (TypedBlock::Bf16(block), TypedSaved::Bf16(saved)) => backward!(block, saved),
                    _ => unreachable!("a block saves in its own type"),
                }
            })
        })
    }
}
