//! The gradients of the gated activation.

mod cpu;
mod cuda;

use super::gate_up::Halves;
use super::{GateUp, GateUpMut, SwigluOptions};
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::ops::activation::WeightSide;
use crate::ops::{Activation, Plan};
use crate::{Context, Dyn, Float, Result, View, ViewMut};

/// The outputs of [`swiglu_bwd`].
#[derive(Debug)]
#[must_use]
pub struct SwigluGrads<'a, T> {
    dx: GateUpMut<'a, T>,
    dweights: Option<ViewMut<'a, f32>>,
    y: Option<ViewMut<'a, T>>,
}

impl<'a, T> SwigluGrads<'a, T> {
    /// Only the gradients of the gate and of up: side by side or apart, however the input holds
    /// them.
    pub fn new(dx: impl Into<GateUpMut<'a, T>>) -> Self {
        Self { dx: dx.into(), dweights: None, y: None }
    }

    /// Also the gradient of each row's weight, `[M, 1]`.
    pub fn dweights(mut self, dweights: impl Into<ViewMut<'a, f32>>) -> Self {
        self.dweights = Some(dweights.into());
        self
    }

    /// Also the forward result, `[M, I]`, which the gradient of the next GEMM's weights needs.
    pub fn y(mut self, y: impl Into<ViewMut<'a, T>>) -> Self {
        self.y = Some(y.into());
        self
    }
}

/// The checked `[M, I]` operands.
struct SwigluBwdOperands<'a> {
    /// The gate, up and `dy`. Without them, each is read from the output that replaces it.
    inputs: Option<[View<'a, Dyn>; 3]>,
    dx: Halves<'a>,
    /// Always there if `inputs` is not.
    y: Option<ViewMut<'a, Dyn>>,
}

/// The other checked operands.
struct SwigluBwdWeighting<'a> {
    weights: Option<View<'a, f32>>,
    dweights: Option<ViewMut<'a, f32>>,
    side: WeightSide,
    activation: Activation,
}

/// The gradients of [`swiglu`](super::swiglu) with the same options, from one read of its input `x`
/// and of `dy` `[M, I]`.
///
/// In f32, with the clamped `g` and `u`, `h = g · σ(g)`, and `d = dy · weight`:
///
/// ```text
/// dgate    = ((d · u) · σ(g)) · ((g − h) + 1)
/// dup      = d · h
/// dweights = Σ_i dy_i · (h_i · u_i)
/// y        = (h · u) · weight
/// ```
///
/// For an input strictly beyond the clamp, `d` is multiplied by zero, so NaN stays NaN. `y` has the
/// bits that the forward op gives on the same device.
///
/// The sum is in f32, in an order that depends only on the device, I and the type. The CPU keeps 64
/// running sums, by column, and folds them in halves. CUDA sums within a lane, then over the lanes
/// of a warp as a tree, and then over the row's warps.
///
/// ```
/// # use fused_moe::ops::{self, SwigluGrads};
/// # use fused_moe::{Context, Matrix, View};
/// let ctx = Context::cpu();
/// let (x, dy) = (View::new(&[0.0f32, 3.0], [1, 2])?, View::new(&[1.0], [1, 1])?);
/// let mut dx = Matrix::zeros(&ctx, [1, 2])?;
/// ops::swiglu_bwd(&ctx, x, dy, SwigluGrads::new(&mut dx), Default::default())?;
/// assert_eq!(dx.to_vec(&ctx)?, [1.5, 0.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("dswiglu", "fused_swiglu_probs_bwd"))]
pub fn swiglu_bwd<'a, 'b, T: Float>(
    ctx: &Context,
    x: impl Into<GateUp<'a, T>>,
    dy: impl Into<View<'b, T>>,
    grads: SwigluGrads<'_, T>,
    options: SwigluOptions<'_>,
) -> Result<()> {
    let dy = dy.into().erase();
    let y = grads.y.map(ViewMut::erase);
    let op = ctx.op("swiglu_bwd")?;
    let [gate, up] = x.into().split(op, "x", options.is_gated())?;
    op.expect("dy", dy, gate.shape())?;
    let dx = grads.dx.split(op, "dx", options.is_gated())?;
    let found = dx.gate.shape();
    let shape = gate.shape();
    ensure!(found == shape, "{op}: each half of `dx` has shape {found:?}, expected {shape:?}");
    if let Some(y) = &y {
        op.expect("y", y.view(), shape)?;
    }
    run(op, SwigluBwdOperands { inputs: Some([gate, up, dy]), dx, y }, grads.dweights, options)
}

/// [`swiglu_bwd`] without a second set of buffers, and with the same bits: `x` is overwritten with
/// its gradient, and `dy` with the forward result.
pub fn swiglu_bwd_in_place<'a, 'b, T: Float>(
    ctx: &Context,
    x: impl Into<GateUpMut<'a, T>>,
    dy: impl Into<ViewMut<'b, T>>,
    dweights: Option<ViewMut<'_, f32>>,
    options: SwigluOptions<'_>,
) -> Result<()> {
    let dy = dy.into().erase();
    let op = ctx.op("swiglu_bwd_in_place")?;
    let x = x.into().split(op, "x", options.is_gated())?;
    op.expect("dy", dy.view(), x.gate.shape())?;
    run(op, SwigluBwdOperands { inputs: None, dx: x, y: Some(dy) }, dweights, options)
}

fn run(
    op: Op<'_>,
    matrices: SwigluBwdOperands<'_>,
    dweights: Option<ViewMut<'_, f32>>,
    options: SwigluOptions<'_>,
) -> Result<()> {
    let SwigluOptions { weights, side, stop_at, .. } = options;
    let half = matrices.dx.gate.region;
    let mut bytes = (5 + usize::from(matrices.y.is_some())) * half.bytes();
    for (name, column) in [("weights", weights), ("dweights", dweights.as_ref().map(ViewMut::view))]
    {
        if let Some(column) = column {
            op.expect(name, column, [half.rows, 1])?;
            bytes += column.region.bytes();
        }
    }
    let row_limit = Plan::row_limit(stop_at, op)?;

    let activation = options.checked_activation(op)?;
    let weighting = SwigluBwdWeighting { weights, dweights, side, activation };
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => {
                cpu::swiglu_bwd(matrices, weighting, stop_at);
                Ok(())
            }
            Backend::Cuda(cuda) => cuda::swiglu_bwd(cuda, matrices, weighting, row_limit),
        },
    )
}
