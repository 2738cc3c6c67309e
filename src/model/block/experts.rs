//! All of the block after the choice of experts, and its gradient.
//!
//! `out = latent_out(Σ weight · expert(latent_in(norm(x)))) + gate(x) · shared(x)`, without the
//! parts that a family lacks.

use super::gate::Gate;
use super::mlp::{CastFactors, shared_grads};
use super::{Block, BlockGrads, BlockWeights, zeros};
use crate::comm::{Communicator, abort_on_error};
use crate::error::ensure;
use crate::layer::{Dispatched, ExpertGrads, SharedSaved, SwigluPartials, SwigluSaved, WeightPass};
use crate::model::Role;
use crate::ops::{
    self, Groups, Plan, PlanOptions, RmsNormOptions, RouterOptions, Score, WgradOptions,
};
use crate::{Context, Float, Matrix, Result, View, ViewMut};

/// What [`Block::experts`] keeps for the backward pass.
#[derive(Debug)]
pub(crate) struct ExpertsSaved<T> {
    pub dispatched: Dispatched<T>,
    experts: Vec<SwigluSaved>,
    factors: CastFactors<T>,
    /// `[T, 1]`: 0, or −1 for padding. Only shared experts and latent projections need it.
    real_tokens: Option<Matrix<i32>>,
    /// `[T, L]`: the sum of the routed experts, if a projection follows it.
    latent_sum: Option<Matrix<T>>,
    shared: Option<SharedSaved<T, SwigluSaved>>,
    /// `[T, 1]`: the logits of the shared expert's gate.
    gate_logits: Option<Matrix<f32>>,
}

/// What [`Block::experts_bwd`] reads and writes.
pub(crate) struct ExpertGradients<'a, T> {
    pub x: View<'a, T>,
    pub dout: View<'a, T>,
    pub dx: ViewMut<'a, T>,
    /// `[T, K]`: that of the routing weights.
    pub dweights: ViewMut<'a, f32>,
}

fn weight_pass<'a, T: Float>(
    grads: &'a mut Option<ExpertGrads<'_>>,
) -> WeightPass<'a, T, SwigluPartials<T>> {
    grads.as_mut().map_or(WeightPass::Frozen, |grads| WeightPass::Now(grads))
}

/// `out = x · weightᵀ`.
fn project<T: Float>(
    ctx: &Context,
    x: View<'_, T>,
    weight: View<'_, T>,
    out: ViewMut<'_, T>,
) -> Result<()> {
    ops::grouped_gemm(ctx, x, weight, Groups::whole(x.rows()), out, Default::default())
}

/// Writes its gradient for `x` to `dx`.
fn project_dgrad<T: Float>(
    ctx: &Context,
    dout: View<'_, T>,
    weight: View<'_, T>,
    dx: ViewMut<'_, T>,
) -> Result<()> {
    ops::grouped_gemm_dgrad(ctx, dout, weight, Groups::whole(dout.rows()), dx, Default::default())
}

/// **Adds** its gradient for the weight, over the tokens of a plan.
fn project_wgrad<T: Float>(
    ctx: &Context,
    dout: View<'_, T>,
    x: View<'_, T>,
    tokens: &Plan,
    dweight: Option<ViewMut<'_, f32>>,
) -> Result<()> {
    let options = WgradOptions::default().gather_dout().gather_x().accumulate();
    dweight
        .map_or(Ok(()), |dweight| ops::grouped_gemm_wgrad(ctx, dout, x, tokens, dweight, options))
}

impl<T: Float> Block<T> {
    /// What the routed experts take, unless that is `x` itself.
    fn expert_input(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
    ) -> Result<Option<Matrix<T>>> {
        let norm = self.optional::<f32>(ctx, weights, Role::ExpertNorm)?;
        let latent = self.optional::<T>(ctx, weights, Role::LatentIn)?;
        ensure!(
            norm.is_none() || latent.is_none(),
            "MoeBlock: it has both a norm and latent projections"
        );
        if norm.is_none() && latent.is_none() {
            return Ok(None);
        }
        let mut input = Matrix::scratch(ctx, [x.rows(), self.config.hidden])?;
        if let Some(norm) = norm {
            ops::rms_norm(ctx, x, norm, &mut input, RmsNormOptions::new(self.spec.rms_epsilon))?;
        } else if let Some(latent) = latent {
            project(ctx, x, latent, input.view_mut())?;
        }
        Ok(Some(input))
    }

    /// Writes `out` `[T, H]`. All ranks call it together.
    #[allow(
        clippy::too_many_arguments,
        reason = "those of `dispatch`, with the weights and the output"
    )]
    pub fn experts(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
        ids: View<'_, i32>,
        routing_weights: View<'_, f32>,
        mut out: ViewMut<'_, T>,
    ) -> Result<ExpertsSaved<T>> {
        abort_on_error(comm, |comm| {
            let op = ctx.op("run_experts")?;
            op.expect_cols("x", x, self.spec.hidden)?;
            op.expect("out", out.view(), x.shape())?;
            let factors = self.cast_factors(ctx, weights)?;
            let mlp = self.routed_experts(ctx, weights, &factors)?;

            let input = self.expert_input(ctx, weights, x)?;
            let tokens = input.as_ref().map_or(x, Matrix::view);
            let dispatched = self.routed.dispatch(ctx, comm, tokens, ids, routing_weights)?;
            drop(input);
            let (outputs, experts) = dispatched.run_experts(ctx, &mlp)?;
            let mut latent_sum = None;
            if let Some(latent) = self.optional::<T>(ctx, weights, Role::LatentOut)? {
                let sum = latent_sum.insert(Matrix::scratch(ctx, [x.rows(), self.config.hidden])?);
                outputs.combine(ctx, comm, &mut *sum)?;
                project(ctx, sum.view(), latent, out.view_mut())?;
            } else {
                outputs.combine(ctx, comm, &mut out)?;
            }

            let mut saved = ExpertsSaved {
                dispatched,
                experts,
                factors,
                real_tokens: None,
                latent_sum,
                shared: None,
                gate_logits: None,
            };
            if self.shared.is_some() || saved.latent_sum.is_some() {
                saved.real_tokens = Some(ops::find_padding(ctx, ids)?.single_expert);
            }
            self.add_shared(ctx, comm, weights, x, out, &mut saved)?;
            Ok(saved)
        })
    }

    fn add_shared(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
        out: ViewMut<'_, T>,
        saved: &mut ExpertsSaved<T>,
    ) -> Result<()> {
        let Some((layer, real)) = self.shared.as_ref().zip(saved.real_tokens.as_ref()) else {
            return Ok(());
        };
        let mut factor = None;
        if let Some(gate) = self.untyped(ctx, weights, Role::SharedGate)? {
            // The gate is a sigmoid router with one expert.
            let logits = saved.gate_logits.insert(Matrix::scratch(ctx, real.shape())?);
            Gate::new(gate)?.logits(ctx, x, None, logits.view_mut())?;
            let mut ids = Matrix::scratch(ctx, real.shape())?;
            let factor = factor.insert(Matrix::scratch(ctx, real.shape())?);
            let sigmoid = RouterOptions::new(Score::Sigmoid);
            ops::router_replay(
                ctx,
                logits.view(),
                real.view(),
                ids.view_mut(),
                factor.view_mut(),
                sigmoid,
            )?;
        }
        let mlp = self.shared_expert(ctx, weights)?;
        let factor = factor.as_ref().map(Matrix::view);
        saved.shared = Some(layer.add_weighted(ctx, comm, &mlp, x, real.view(), factor, out)?);
        Ok(())
    }

    /// **Writes** the gradients of the tokens and the routing weights, and **adds** to `grads`. All
    /// ranks call it together.
    pub fn experts_bwd(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        weights: &BlockWeights<'_>,
        saved: &ExpertsSaved<T>,
        gradients: ExpertGradients<'_, T>,
        grads: &mut BlockGrads<'_>,
    ) -> Result<()> {
        let ExpertGradients { x, dout, mut dx, dweights } = gradients;
        abort_on_error(comm, |comm| {
            let op = ctx.op("backward")?;
            op.expect("x", x, [dweights.rows(), self.spec.hidden])?;
            op.expect("dout", dout, x.shape())?;
            op.expect("dx", dx.view(), x.shape())?;
            let mlp = self.routed_experts(ctx, weights, &saved.factors)?;
            let mut expert_grads = self.routed_grads(grads);
            let routed_bwd = |dout: View<'_, T>, dx: ViewMut<'_, T>| {
                let outputs = saved.dispatched.combine_bwd(ctx, comm, dout)?;
                let inputs = outputs.experts_bwd(
                    ctx,
                    &mlp,
                    &saved.experts,
                    weight_pass(&mut expert_grads),
                )?;
                inputs.dispatch_bwd(ctx, comm, dx, dweights)
            };

            let narrow = || Matrix::<T>::scratch(ctx, [x.rows(), self.config.hidden]);
            if let Some((sum, real)) = saved.latent_sum.as_ref().zip(saved.real_tokens.as_ref()) {
                let tokens = ops::plan(ctx, real, PlanOptions::new(1))?;
                let mut dsum = narrow()?;
                let mut dinput = narrow()?;
                project_dgrad(
                    ctx,
                    dout,
                    self.required(ctx, weights, Role::LatentOut)?,
                    dsum.view_mut(),
                )?;
                project_wgrad(ctx, dout, sum.view(), &tokens, grads.take(Role::LatentOut))?;
                routed_bwd(dsum.view(), dinput.view_mut())?;
                project_dgrad(
                    ctx,
                    dinput.view(),
                    self.required(ctx, weights, Role::LatentIn)?,
                    dx.view_mut(),
                )?;
                project_wgrad(ctx, dinput.view(), x, &tokens, grads.take(Role::LatentIn))?;
            } else if let Some(norm) = self.optional::<f32>(ctx, weights, Role::ExpertNorm)? {
                let mut dinput = narrow()?;
                routed_bwd(dout, dinput.view_mut())?;
                ctx.fill(&mut dx, 0)?;
                let options = RmsNormOptions::new(self.spec.rms_epsilon);
                let dnorm = grads.take(Role::ExpertNorm);
                ops::rms_norm_bwd(ctx, x, norm, &dinput, Some(dx.view_mut()), dnorm, options)?;
            } else {
                routed_bwd(dout, dx.view_mut())?;
            }

            let Some((shared, real)) = saved.shared.as_ref().zip(saved.real_tokens.as_ref()) else {
                return Ok(());
            };
            let mlp = self.shared_expert(ctx, weights)?;
            let mut shared_grads = shared_grads(grads);
            let wgrad = weight_pass(&mut shared_grads);
            let gate = self.untyped(ctx, weights, Role::SharedGate)?;
            let Some((gate, logits)) = gate.zip(saved.gate_logits.as_ref()) else {
                return shared.backward_weighted(ctx, &mlp, dout, dx, None, wgrad);
            };
            let mut dfactor = Matrix::scratch(ctx, logits.shape())?;
            shared.backward_weighted(
                ctx,
                &mlp,
                dout,
                dx.view_mut(),
                Some(dfactor.view_mut()),
                wgrad,
            )?;
            let mut dlogits = zeros(ctx, logits.shape())?;
            ops::router_bwd(
                ctx,
                logits,
                real,
                &dfactor,
                &mut dlogits,
                RouterOptions::new(Score::Sigmoid),
            )?;
            Gate::new(gate)?.add_grads(
                ctx,
                x,
                dlogits.view(),
                Some(dx),
                grads.take(Role::SharedGate),
            )
        })
    }
}
