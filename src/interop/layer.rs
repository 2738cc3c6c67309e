//! The layer as two nodes of an autograd graph: the router's logits, and the experts.

use std::fmt;

use super::Job;
use super::context::{forget_fault, take_fault};
use crate::comm::messages;
use crate::error::ensure;
use crate::layer::{
    ExpertGrads, ExpertsBackward, Fp8Experts, LayerConfig, MoeLayer, Router, SwigluExperts,
    SwigluPartials, SwigluSaved, WeightPass,
};
use crate::ops::RouterOptions;
use crate::shard::Share;
use crate::tensor::with_float;
use crate::{Context, DType, Dyn, Float, Result, View, ViewMut, bf16};

/// A [`MoeLayer`] with SwiGLU experts, whose type is chosen at run time and which knows its ranks.
///
/// A binding records [`logits`](Self::logits), [`ops::router`](crate::ops::router) and
/// [`experts`](Self::experts) as nodes of its graph, so balancing losses can take the logits.
#[derive(Clone, Debug)]
pub struct DynLayer {
    pub(super) ctx: Context,
    pub(super) job: Job,
    pub(super) config: LayerConfig,
    typed: TypedLayer,
}

#[derive(Clone, Debug)]
enum TypedLayer {
    F32(MoeLayer<f32>),
    Bf16(MoeLayer<bf16>),
}

/// Evaluates an expression with `$layer` as the layer of either type.
macro_rules! with_layer {
    ($typed:expr, $layer:ident => $body:expr) => {
        match $typed {
            TypedLayer::F32($layer) => $body,
            TypedLayer::Bf16($layer) => $body,
        }
    };
}

/// What [`DynLayer::experts`] reads.
#[derive(Clone, Copy, Debug)]
pub struct ExpertInputs<'a> {
    /// `[T, H]`: this rank's tokens.
    pub x: View<'a, Dyn>,
    /// `[T, K]`: their experts, or −1.
    pub ids: View<'a, i32>,
    /// Whether the ids come from the router. Others are checked in this call, which then waits.
    pub ids_are_valid: bool,
    /// `[T, K]`: the routing weights.
    pub weights: View<'a, f32>,
    /// This rank's experts, as [`SwigluExperts::new`] takes them: `gate_up` and `down`.
    pub experts: [View<'a, Dyn>; 2],
}

type AnyExperts<'a, T> =
    dyn ExpertsBackward<T, Saved = SwigluSaved, Partials = SwigluPartials<T>> + Send + Sync + 'a;

fn plain_experts<T: Float>([gate_up, down]: [View<'_, Dyn>; 2]) -> Result<SwigluExperts<'_, T>> {
    SwigluExperts::new(gate_up.typed()?, down.typed()?)
}

impl DynLayer {
    /// A layer whose tokens and experts are `dtype`, f32 or bf16. All ranks call it together.
    pub fn new(ctx: &Context, job: &Job, config: LayerConfig, dtype: DType) -> Result<Self> {
        job.abort_on_error(|| {
            ensure!(
                dtype == DType::BF16 || dtype == DType::F32 && !config.fp8,
                "MoeLayer: {} experts, not {dtype}",
                if config.fp8 { "an FP8 layer takes bf16" } else { "it takes f32 or bf16" }
            );
            let typed = job.with_expert_comm(|comm| match dtype {
                DType::F32 => MoeLayer::new(ctx, comm, config.clone()).map(TypedLayer::F32),
                _ => MoeLayer::new(ctx, comm, config.clone()).map(TypedLayer::Bf16),
            })?;
            if job.expert_ranks() > 1 {
                job.add_experts(config.experts.experts_of(job.expert_rank()));
            }
            Ok(Self { ctx: ctx.clone(), job: job.clone(), config, typed })
        })
    }

    /// H.
    pub fn hidden(&self) -> usize {
        self.config.hidden
    }

    /// K.
    pub fn topk(&self) -> usize {
        self.config.topk
    }

    /// E, on all ranks together.
    pub fn expert_count(&self) -> usize {
        self.config.experts.experts()
    }

    /// This rank's share of a tensor that has a slice of this shape for each expert.
    pub fn expert_share(&self, of_one: &[usize]) -> Result<Share> {
        self.config
            .experts
            .share(&[&[self.expert_count()], of_one].concat(), self.job.expert_rank())
    }

    /// `logits` `[T, E]` of the tokens `x` `[T, H]` and the router's weight `[E, H]`, f32 or bf16.
    pub fn logits(
        &self,
        x: View<'_, Dyn>,
        router: View<'_, Dyn>,
        logits: ViewMut<'_, f32>,
    ) -> Result<()> {
        expect_float(router)?;
        with_float!(router.dtype(), W => with_layer!(&self.typed, layer => {
            layer.logits(&self.ctx, router.typed::<W>()?, x.typed()?, logits)
        }))
    }

    /// **Adds** the gradient of [`logits`](Self::logits) for the tokens to `dx`.
    pub fn logits_dgrad(
        &self,
        dlogits: View<'_, f32>,
        router: View<'_, Dyn>,
        dx: ViewMut<'_, Dyn>,
    ) -> Result<()> {
        expect_float(router)?;
        with_float!(router.dtype(), W => with_layer!(&self.typed, layer => {
            let router = Router::new(router.typed::<W>()?, RouterOptions::softmax());
            layer.logits_bwd(&self.ctx, &router, dlogits, dx.typed()?)
        }))
    }

    /// **Adds** that for the router's weight to `drouter`.
    pub fn logits_wgrad(
        &self,
        dlogits: View<'_, f32>,
        x: View<'_, Dyn>,
        drouter: ViewMut<'_, f32>,
    ) -> Result<()> {
        with_layer!(&self.typed, layer => {
            layer.add_router_grads(&self.ctx, x.typed()?, dlogits, drouter)
        })
    }

    /// Dispatches the tokens, runs the experts and combines their rows into `out` `[T, H]`. All
    /// ranks call it together. An FP8 layer quantises the weights anew, so they are never stale.
    pub fn experts(&self, inputs: ExpertInputs<'_>, out: ViewMut<'_, Dyn>) -> Result<DynSaved> {
        self.job.abort_on_error(|| match &self.typed {
            TypedLayer::Bf16(layer) if self.config.fp8 => {
                let fp8 = Fp8Experts::new(&self.ctx, &plain_experts::<bf16>(inputs.experts)?)?;
                self.forward(layer, Some(Box::new(fp8)), inputs, out)
            }
            typed => with_layer!(typed, layer => self.forward(layer, None, inputs, out)),
        })
    }

    fn forward<T: Float>(
        &self,
        layer: &MoeLayer<T>,
        fp8: Option<Box<AnyExperts<'static, T>>>,
        inputs: ExpertInputs<'_>,
        out: ViewMut<'_, Dyn>,
    ) -> Result<DynSaved> {
        let Self { ctx, job, .. } = self;
        let ExpertInputs { x, ids, ids_are_valid, weights, experts } = inputs;
        let (dispatched, saved) = job.with_expert_comm(|comm| {
            let dispatched =
                forget_fault(ctx, layer.dispatch(ctx, comm, x.typed()?, ids, weights))?;
            if !ids_are_valid && comm.ranks() == 1 {
                take_fault(ctx, comm.wait(ctx))?;
            }
            let plain = plain_experts(experts)?;
            let (outputs, saved) = dispatched.run_experts(ctx, fp8.as_deref().unwrap_or(&plain))?;
            outputs.combine(ctx, comm, out.typed()?)?;
            Ok((dispatched, saved))
        })?;

        let pass = job.next_pass();
        let ctx = ctx.clone();
        let job = job.clone();
        Ok(DynSaved(Box::new(move |dout, experts, dx, dweights, mut grads| {
            job.abort_on_error(|| {
                job.with_expert_comm(|comm| {
                    // A framework orders and prunes a backward pass by each rank's own graph. Two
                    // passes can have equal sizes, so only their numbers tell them apart.
                    let all = messages::all_gather(comm, Ok(pass))?;
                    ensure!(
                        all.iter().all(|&other| other == pass),
                        "the ranks are in the backward passes of different calls, {all:?}: their \
                         graphs differ"
                    );
                    let plain = plain_experts(experts)?;
                    let experts = fp8.as_deref().unwrap_or(&plain);
                    let wgrad = grads.as_mut().map_or(WeightPass::Frozen, |g| WeightPass::Now(g));
                    dispatched
                        .combine_bwd(&ctx, comm, dout.typed()?)?
                        .experts_bwd(&ctx, experts, &saved, wgrad)?
                        .dispatch_bwd(&ctx, comm, dx.typed()?, dweights)
                })
            })
        })))
    }
}

fn expect_float(router: View<'_, Dyn>) -> Result<()> {
    let dtype = router.dtype();
    ensure!(
        matches!(dtype, DType::F32 | DType::BF16),
        "the router is {dtype}, expected f32 or bf16"
    );
    Ok(())
}

/// What [`DynLayer::experts`] keeps for its backward pass, which may run any number of times.
pub struct DynSaved(Box<Backward>);

type Backward = dyn Fn(
        View<'_, Dyn>,
        [View<'_, Dyn>; 2],
        ViewMut<'_, Dyn>,
        ViewMut<'_, f32>,
        Option<ExpertGrads<'_>>,
    ) -> Result<()>
    + Send
    + Sync;

impl DynSaved {
    /// Writes the gradients of the tokens and of the routing weights, and adds those of the
    /// `experts` to `grads`. All ranks call it together, for the same forward pass.
    pub fn backward(
        &self,
        dout: View<'_, Dyn>,
        experts: [View<'_, Dyn>; 2],
        dx: ViewMut<'_, Dyn>,
        dweights: ViewMut<'_, f32>,
        grads: Option<ExpertGrads<'_>>,
    ) -> Result<()> {
        (self.0)(dout, experts, dx, dweights, grads)
    }
}

impl fmt::Debug for DynSaved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynSaved").finish_non_exhaustive()
    }
}
