//! RMS normalisation of each token, and its gradients.

mod abi;
mod cpu;
mod cuda;

use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::{Context, Dyn, Float, Result, View, ViewMut};

/// The options of [`rms_norm`] and [`rms_norm_bwd`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNormOptions {
    epsilon: f32,
    scale: f32,
}

impl RmsNormOptions {
    /// Adds `epsilon`, which is finite and not negative, to the mean square.
    #[doc(alias = "rms_norm_eps")]
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon, scale: 1.0 }
    }

    /// Multiplies the result by a finite `factor`. Gemma 4's router has 1 / √H.
    pub fn scale(self, factor: f32) -> Self {
        Self { scale: factor, ..self }
    }
}

/// The checked operands that both directions read.
#[derive(Clone, Copy)]
struct Input<'a> {
    x: View<'a, Dyn>,
    /// As one row.
    weight: View<'a, f32>,
    options: RmsNormOptions,
}

impl<'a> Input<'a> {
    fn new(
        op: Op<'_>,
        x: View<'a, Dyn>,
        weight: View<'a, f32>,
        options: RmsNormOptions,
    ) -> Result<Self> {
        let RmsNormOptions { epsilon, scale } = options;
        ensure!(
            (0.0..f32::INFINITY).contains(&epsilon),
            "{op}: `epsilon` is {epsilon}, expected a finite number from 0 up"
        );
        ensure!(scale.is_finite(), "{op}: `scale` is {scale}, expected a finite number");
        op.expect_here("x", x)?;
        expect_vector(op, "weight", weight, x.cols())?;
        Ok(Self { x, weight: weight.reshape([1, x.cols()])?, options })
    }
}

fn expect_vector(op: Op<'_>, argument: &str, vector: View<'_, f32>, len: usize) -> Result<()> {
    op.expect(argument, vector, [len, 1])?;
    ensure!(
        vector.region.is_contiguous(),
        "{op}: `{argument}` has a stride of {}, expected no gaps",
        vector.stride()
    );
    Ok(())
}

/// Normalises each row of `x` `[T, H]` into `out` `[T, H]`. `weight` is `[H, 1]`, without gaps.
///
/// ```text
/// r[t]      = 1 / √(Σ_h x[t, h]² / H + ε)
/// out[t, h] = x[t, h] · (r[t] · scale) · weight[h]
/// ```
///
/// It is computed in f32 from left to right, and rounded to its type once. The order of the sum
/// depends only on the device and H.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops::{self, RmsNormOptions}};
/// let ctx = Context::cpu();
/// let x = View::new(&[2.0f32, -2.0], [1, 2])?;
/// let weight = View::new(&[1.0, 3.0], [2, 1])?;
/// let mut out = Matrix::zeros(&ctx, [1, 2])?;
/// ops::rms_norm(&ctx, x, weight, &mut out, RmsNormOptions::new(0.0).scale(0.5))?;
/// assert_eq!(out.to_vec(&ctx)?, [0.5, -1.5]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias = "RMSNorm")]
pub fn rms_norm<'a, 'b, 'c, T: Float>(
    ctx: &Context,
    x: impl Into<View<'a, T>>,
    weight: impl Into<View<'b, f32>>,
    out: impl Into<ViewMut<'c, T>>,
    options: RmsNormOptions,
) -> Result<()> {
    let op = ctx.op("rms_norm")?;
    forward(op, Input::new(op, x.into().erase(), weight.into(), options)?, out.into().erase())
}

fn forward(op: Op<'_>, input: Input<'_>, out: ViewMut<'_, Dyn>) -> Result<()> {
    op.expect("out", out.view(), input.x.shape())?;
    if out.region.is_empty() {
        return Ok(());
    }
    op.run(
        || Ok(2 * input.x.region.bytes() + input.weight.region.bytes()),
        |backend| match backend {
            Backend::Cpu => cpu::rms_norm(input, out),
            Backend::Cuda(cuda) => cuda::rms_norm(cuda, input, out),
        },
    )
}

/// **Adds** the gradients of [`rms_norm`] to `dx` `[T, H]` and to `dweight` `[H, 1]`, which has no
/// gaps, from its `x`, `weight` and options and from `dout` `[T, H]`.
///
/// With n = x · r and g = scale · dout:
///
/// ```text
/// dx[t]      += r[t] · (g[t] · weight − n[t] · Σ_h (g[t, h] · weight[h] · n[t, h]) / H)
/// dweight[h] += Σ_t g[t, h] · n[t, h]
/// ```
///
/// A row whose `dout` is all zeros adds nothing, whatever its `x`, so padding may hold NaN. `dx` is
/// computed in f32 and rounded once. `dweight` is summed in chunks of rows, in an order that depends
/// only on the device and T. On CUDA a chunk has 4 to 16 rows, and its sum takes H floats of
/// scratch memory.
#[doc(alias = "rms_norm_backward")]
pub fn rms_norm_bwd<'a, 'b, 'c, T: Float>(
    ctx: &Context,
    x: impl Into<View<'a, T>>,
    weight: impl Into<View<'b, f32>>,
    dout: impl Into<View<'c, T>>,
    dx: Option<ViewMut<'_, T>>,
    dweight: Option<ViewMut<'_, f32>>,
    options: RmsNormOptions,
) -> Result<()> {
    let op = ctx.op("rms_norm_bwd")?;
    let input = Input::new(op, x.into().erase(), weight.into(), options)?;
    backward(op, input, dout.into().erase(), dx.map(ViewMut::erase), dweight)
}

fn backward(
    op: Op<'_>,
    input: Input<'_>,
    dout: View<'_, Dyn>,
    dx: Option<ViewMut<'_, Dyn>>,
    dweight: Option<ViewMut<'_, f32>>,
) -> Result<()> {
    let Input { x, weight, .. } = input;
    op.expect("dout", dout, x.shape())?;
    if let Some(dx) = &dx {
        op.expect("dx", dx.view(), x.shape())?;
    }
    if let Some(dweight) = &dweight {
        expect_vector(op, "dweight", dweight.view(), x.cols())?;
    }
    if x.region.is_empty() || (dx.is_none() && dweight.is_none()) {
        return Ok(());
    }
    let matrices = if dx.is_some() { 4 } else { 2 };
    let vectors = if dweight.is_some() { 3 } else { 1 };
    op.run(
        || Ok(matrices * x.region.bytes() + vectors * weight.region.bytes()),
        |backend| match backend {
            Backend::Cpu => cpu::rms_norm_bwd(input, dout, dx, dweight),
            Backend::Cuda(cuda) => cuda::rms_norm_bwd(cuda, op, input, dout, dx, dweight),
        },
    )
}
