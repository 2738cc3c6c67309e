//! The activation as an op of its own. Users get SwiGLU, and the CPU's unfused GEMMs any
//! [`Activation`].

mod abi;
mod backward;
mod cpu;
mod cuda;
mod gate_up;

pub use backward::{SwigluGrads, swiglu_bwd, swiglu_bwd_in_place};
pub use gate_up::{GateUp, GateUpMut};

use super::activation::WeightSide;
use super::quantize::QuantizeOutputs;
use super::{Activation, Plan};
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::{Context, Dyn, Element, Float, OperandMut, Result, View, ViewMut};

/// The options of [`swiglu`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SwigluOptions<'a> {
    weights: Option<View<'a, f32>>,
    side: WeightSide,
    /// SwiGLU if there is none.
    activation: Option<Activation>,
    transposed: bool,
    stop_at: Option<&'a Plan>,
}

impl<'a> SwigluOptions<'a> {
    /// Any activation, with weights on either side. On a GPU only the GEMMs' epilogues have those.
    pub(super) fn of(
        activation: Activation,
        weights: Option<View<'a, f32>>,
        side: WeightSide,
    ) -> Self {
        Self { weights, side, activation: Some(activation), ..Self::default() }
    }

    /// Multiplies each row by its entry of `weights` `[M, 1]`. With the routing weights applied
    /// here, the sum over experts needs none.
    pub fn weights(mut self, weights: impl Into<View<'a, f32>>) -> Self {
        self.weights = Some(weights.into());
        self
    }

    /// First replaces `g` by `min(g, limit)`, and clips `u` to `±limit`. NaN stays NaN.
    pub fn clamp(mut self, limit: f32) -> Self {
        self.activation = Some(Activation::swiglu().clamp(limit));
        self
    }

    /// Writes the transpose, `[I, M]`, as [`QuantizeOptions`](super::QuantizeOptions) does. Only
    /// [`swiglu`] with FP8 output can.
    pub fn transposed(mut self) -> Self {
        self.transposed = true;
        self
    }

    /// Neither reads nor writes rows from the plan's M on.
    pub fn stop_at(mut self, plan: &'a Plan) -> Self {
        self.stop_at = Some(plan);
        self
    }

    fn is_gated(&self) -> bool {
        self.activation.is_none_or(|activation| activation.is_gated())
    }

    fn checked_activation(&self, op: Op<'_>) -> Result<Activation> {
        let activation = self.activation.unwrap_or_else(Activation::swiglu);
        activation.expect_usable(op)?;
        ensure!(
            !op.context().is_cuda() || activation.is_swiglu() && self.side == WeightSide::Output,
            "{op}: outside our own GEMM kernels, a GPU has only SwiGLU with weights on its output"
        );
        Ok(activation)
    }
}

/// The checked inputs, each with the rows of the output.
#[derive(Clone, Copy)]
struct SwigluOperands<'a> {
    gate: View<'a, Dyn>,
    /// The gate again if the activation has no up.
    up: View<'a, Dyn>,
    weights: Option<View<'a, f32>>,
    side: WeightSide,
    activation: Activation,
}

#[allow(clippy::large_enum_variant, reason = "one value on the stack, for the length of a call")]
enum SwigluOutput<'a> {
    Plain(ViewMut<'a, Dyn>),
    Fp8(QuantizeOutputs<'a>),
}

/// `out = ((g · σ(g)) · u) · weight` in f32, where `x` holds the gate `g` and up `u`.
///
/// `out` is `[M, I]`: f32, bf16, or FP8 in any scheme. FP8 is what [`quantize`](super::quantize)
/// would make of the f32 result. The devices compute the exponential differently: each is within
/// 1e-5 of the exact value, as long as `σ(g)` is a normal number.
#[doc(alias(
    "silu_and_mul",
    "weighted_swiglu",
    "fused_spaq",
    "fused_swiglu_act_quant",
    "fuse_weighted_swiglu_fp8_quant",
    "fused_swiglu_scale"
))]
pub fn swiglu<'a, 'b, X: Float, Out: Element>(
    ctx: &Context,
    x: impl Into<GateUp<'a, X>>,
    out: impl Into<OperandMut<'b, Out>>,
    options: SwigluOptions<'_>,
) -> Result<()> {
    swiglu_of_any_type(ctx, x.into(), out.into().erase(), options)
}

/// [`swiglu`] of f32 or bf16.
pub(super) fn swiglu_of_any_type<X>(
    ctx: &Context,
    x: GateUp<'_, X>,
    out: OperandMut<'_, Dyn>,
    options: SwigluOptions<'_>,
) -> Result<()> {
    let op = ctx.op("swiglu")?;
    let [gate, up] = x.split(op, "x", options.is_gated())?;
    let SwigluOptions { weights, side, transposed, stop_at, .. } = options;
    if let Some(weights) = weights {
        op.expect("weights", weights, [gate.rows(), 1])?;
    }
    let inputs =
        SwigluOperands { gate, up, weights, side, activation: options.checked_activation(op)? };
    let bytes =
        2 * gate.region.bytes() + weights.map_or(0, |_| 4 * gate.rows()) + out.view().bytes();
    let out = match out.into_quantized() {
        Ok(out) => SwigluOutput::Fp8(QuantizeOutputs::one(out, transposed).prepare(
            op,
            gate.shape(),
            1,
            stop_at,
            false,
        )?),
        Err(out) => {
            ensure!(!transposed, "{op}: `out` is {}, and only FP8 can be transposed", out.dtype());
            op.expect("out", out.view(), gate.shape())?;
            Plan::row_limit(stop_at, op)?;
            SwigluOutput::Plain(out)
        }
    };
    if gate.region.is_empty() {
        return Ok(());
    }
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::swiglu(op, inputs, out, stop_at),
            Backend::Cuda(cuda) => cuda::swiglu(cuda, op, inputs, out, stop_at),
        },
    )
}
