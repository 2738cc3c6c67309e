//! An optimizer's step: AdamW, its powers of beta, and the moving average of the weights.

mod abi;
mod cpu;
mod cuda;

use std::borrow::Borrow;

use super::GradientNorm;
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::tensor::Region;
use crate::{Context, DType, Dyn, Float, Result, View, ViewMut};

/// The settings of [`adamw`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamwOptions {
    learning_rate: f32,
    pub(crate) betas: [f32; 2],
    epsilon: f32,
    weight_decay: f32,
    /// For bf16 weights that others may write: one that is not its rounded master replaces that.
    pub(crate) follow_weight: bool,
}

impl Default for AdamwOptions {
    fn default() -> Self {
        Self {
            learning_rate: 1e-3,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.01,
            follow_weight: false,
        }
    }
}

impl AdamwOptions {
    /// Finite and not negative. The default is 1e-3.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate, ..self }
    }

    /// Each from 0 to below 1. The default is 0.9 and 0.999.
    pub fn betas(self, beta1: f32, beta2: f32) -> Self {
        Self { betas: [beta1, beta2], ..self }
    }

    /// Finite and positive. The default is 1e-8.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Finite and not negative. The default is 0.01.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { learning_rate, betas, epsilon, weight_decay, .. } = *self;
        for (name, value) in [("learning_rate", learning_rate), ("weight_decay", weight_decay)] {
            let fits = (0.0..f32::INFINITY).contains(&value);
            ensure!(fits, "`{name}` is {value}, expected a finite number from 0 up");
        }
        let fits = epsilon > 0.0 && epsilon.is_finite();
        ensure!(fits, "`epsilon` is {epsilon}, expected a finite number above 0");
        let fit = betas.iter().all(|beta| (0.0..1.0).contains(beta));
        ensure!(fit, "`betas` are {betas:?}, expected 0 to below 1");
        Ok(())
    }

    /// The share of a weight that its decay leaves.
    fn decay_factor(&self) -> f32 {
        1.0 - self.learning_rate * self.weight_decay
    }
}

/// What [`adamw`] keeps for a weight from step to step.
///
/// bf16 moments stall with a beta above 0.99, as the change of one step is rounded away.
#[derive(Debug)]
pub struct AdamwState<'a, M> {
    moments: [ViewMut<'a, M>; 2],
    powers: View<'a, f32>,
    master: Option<ViewMut<'a, f32>>,
}

impl<'a, M: Float> AdamwState<'a, M> {
    /// The moments start as zeros. `powers` `[1, 2]` is β₁ᵗ and β₂ᵗ for step t, counted from 1: it
    /// starts as the betas, and [`advance_betas`] moves it on.
    pub fn new(
        moment1: impl Into<ViewMut<'a, M>>,
        moment2: impl Into<ViewMut<'a, M>>,
        powers: impl Into<View<'a, f32>>,
    ) -> Self {
        Self { moments: [moment1.into(), moment2.into()], powers: powers.into(), master: None }
    }

    /// Adds the f32 copy that a bf16 weight needs.
    pub fn master(self, master: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { master: Some(master.into()), ..self }
    }
}

/// The matrices of a step.
struct AdamwOperands<'a> {
    gradient: View<'a, f32>,
    weight: ViewMut<'a, Dyn>,
    /// An f32 weight is its own.
    master: Option<ViewMut<'a, f32>>,
    moments: [ViewMut<'a, Dyn>; 2],
}

impl AdamwOperands<'_> {
    /// The gradient, the master or else the weight, the weight, and both moments.
    fn regions(&self) -> [Region; 5] {
        let Self { gradient, weight, master, moments: [moment1, moment2] } = self;
        let master = master.as_ref().map_or(weight.region, |master| master.region);
        [gradient.region, master, weight.region, moment1.region, moment2.region]
    }
}

/// What the device reads of a norm.
fn clip_of<'a>(op: Op<'_>, norm: Option<&'a GradientNorm>) -> Result<Option<View<'a, f32>>> {
    let clip = norm.map(|norm| norm.clip.view());
    clip.map_or(Ok(()), |clip| op.expect_here("norm", clip))?;
    Ok(clip)
}

/// One step of AdamW on a weight or any part of one, in one pass over matrices of one shape.
///
/// With w the master, or the weight itself if that is f32, and each operation rounded to f32:
///
/// ```text
/// g = gradient · (the norm's factor)
/// m = m · β₁ + g · (1 − β₁)
/// v = v · β₂ + g · g · (1 − β₂)
/// w = w · (1 − rate · decay) − m / (√v · (1 / √(1 − β₂ᵗ)) + ε) · (rate / (1 − β₁ᵗ))
/// ```
///
/// bf16 moments are rounded only as they are stored, and a bf16 weight is the rounded master. If
/// `norm` is given and is not finite, nothing is written. The device decides that, with no wait.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops};
/// let ctx = Context::cpu();
/// let [mut weight, mut m, mut v] = [(); 3].map(|()| Matrix::<f32>::zeros(&ctx, [1, 1]).unwrap());
/// let options = ops::AdamwOptions::default().learning_rate(0.25).betas(0.5, 0.75);
/// let mut powers = Matrix::from_slice(&ctx, &[0.5, 0.75], [1, 2])?;
/// let state = ops::AdamwState::new(&mut m, &mut v, &powers);
/// ops::adamw(&ctx, View::new(&[4.0], [1, 1])?, &mut weight, state, None, options)?;
/// ops::advance_betas(&ctx, &mut powers, None, options)?;
/// assert_eq!(weight.to_vec(&ctx)?, [-0.25]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias = "FusedAdam")]
pub fn adamw<'a, 'b, W: Float, M: Float>(
    ctx: &Context,
    gradient: impl Into<View<'a, f32>>,
    weight: impl Into<ViewMut<'b, W>>,
    state: AdamwState<'_, M>,
    norm: Option<&GradientNorm>,
    options: impl Borrow<AdamwOptions>,
) -> Result<()> {
    let AdamwState { moments, powers, master } = state;
    let op = ctx.op("adamw")?;
    let weight = weight.into().erase();
    ensure!(
        master.is_some() == (W::DTYPE != DType::F32),
        "{op}: a bf16 weight needs a master, and an f32 weight has none; this one is {}",
        W::DTYPE
    );
    let gradient = gradient.into();
    let moments = moments.map(ViewMut::erase);
    update(op, AdamwOperands { gradient, weight, master, moments }, powers, norm, options.borrow())
}

fn update(
    op: Op<'_>,
    operands: AdamwOperands<'_>,
    powers: View<'_, f32>,
    norm: Option<&GradientNorm>,
    options: &AdamwOptions,
) -> Result<()> {
    let AdamwOperands { gradient, weight, master, moments: [moment1, moment2] } = &operands;
    let shape = weight.shape();
    op.expect_here("weight", weight.view())?;
    op.expect("gradient", *gradient, shape)?;
    master.as_ref().map_or(Ok(()), |master| op.expect("master", master.view(), shape))?;
    op.expect("moment1", moment1.view(), shape)?;
    op.expect("moment2", moment2.view(), shape)?;
    op.expect("powers", powers, [1, 2])?;
    options.check().map_err(|error| error.about(op))?;
    let clip = clip_of(op, norm)?;
    let rounded = if master.is_some() { weight.region.bytes() } else { 0 };
    let bytes = 3 * gradient.region.bytes() + 4 * moment1.region.bytes() + rounded;
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::adamw(operands, powers, clip, options),
            Backend::Cuda(cuda) => cuda::adamw(cuda, operands, powers, clip, options),
        },
    )
}

/// Multiplies each row of `powers` `[n, 2]` by the betas, once [`adamw`] has made a step with it.
/// If `norm` is given and is not finite, nothing is written.
pub fn advance_betas<'a>(
    ctx: &Context,
    powers: impl Into<ViewMut<'a, f32>>,
    norm: Option<&GradientNorm>,
    options: impl Borrow<AdamwOptions>,
) -> Result<()> {
    advance(ctx, powers.into(), None, norm, options.borrow())
}

/// Like [`advance_betas`], and counts the step in `steps` `[1, 1]`.
pub(crate) fn advance(
    ctx: &Context,
    powers: ViewMut<'_, f32>,
    steps: Option<ViewMut<'_, i32>>,
    norm: Option<&GradientNorm>,
    options: &AdamwOptions,
) -> Result<()> {
    let op = ctx.op("advance_betas")?;
    op.expect_cols("powers", powers.view(), 2)?;
    steps.as_ref().map_or(Ok(()), |steps| op.expect("steps", steps.view(), [1, 1]))?;
    options.check().map_err(|error| error.about(op))?;
    let clip = clip_of(op, norm)?;
    let bytes = 2 * powers.region.bytes();
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::advance(powers, steps, clip, options.betas),
            Backend::Cuda(cuda) => cuda::advance(cuda, powers, steps, clip, options.betas),
        },
    )
}

/// `ema = ema · decay + master · (1 − decay)`, if the norm is finite and `every`, which is not 0,
/// divides `steps`.
pub(crate) fn ema(
    ctx: &Context,
    ema: ViewMut<'_, f32>,
    master: View<'_, f32>,
    decay: f32,
    every: u32,
    steps: View<'_, i32>,
    norm: &GradientNorm,
) -> Result<()> {
    let op = ctx.op("ema")?;
    op.expect_here("master", master)?;
    op.expect("ema", ema.view(), master.shape())?;
    op.expect("steps", steps, [1, 1])?;
    let clip = clip_of(op, Some(norm))?;
    op.run(
        || Ok(3 * master.region.bytes()),
        |backend| match backend {
            Backend::Cpu => cpu::ema(ema, master, decay, every, steps, clip),
            Backend::Cuda(cuda) => cuda::ema(cuda, ema, master, decay, every, steps, clip),
        },
    )
}
