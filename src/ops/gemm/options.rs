//! What the grouped GEMMs do besides multiplying.

use crate::device::Op;
use crate::error::ensure;
use crate::ops::matmul::{Accumulate, Affine};
use crate::{Dyn, Float, Result, View, ViewMut};

/// A gated activation. It takes `[rows, 2I]`, with the gate first, and gives `[rows, I]`.
// mod.rs lists every place that a new activation touches.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Activation {
    pub(super) clamp: f32,
}

impl Activation {
    /// That of [`swiglu`](crate::ops::swiglu).
    pub fn swiglu() -> Self {
        Self { clamp: f32::INFINITY }
    }

    /// As [`SwigluOptions::clamp`](crate::ops::SwigluOptions::clamp).
    pub fn clamp(self, limit: f32) -> Self {
        Self { clamp: limit }
    }

    pub(super) fn expect_usable(self, op: Op<'_>) -> Result<()> {
        let is_positive = self.clamp > 0.0;
        ensure!(is_positive, "{op}: `clamp` is {}, expected a positive number", self.clamp);
        Ok(())
    }
}

/// The options of [`grouped_gemm`](super::grouped_gemm).
#[derive(Debug, Default)]
#[must_use]
pub struct GemmOptions<'a> {
    pub(super) gather: bool,
    pub(super) affine: Affine<'a>,
    pub(super) activation: Option<Activation>,
    pub(super) pre_activation: Option<ViewMut<'a, Dyn>>,
}

impl<'a> GemmOptions<'a> {
    /// `x` has a row for each token of the groups' plan, and each row takes its token's.
    pub fn gather(self) -> Self {
        Self { gather: true, ..self }
    }

    /// Adds its expert's row of `bias` `[E, N]` to each row's sums.
    pub fn bias(mut self, bias: impl Into<View<'a, f32>>) -> Self {
        self.affine.bias = Some(bias.into());
        self
    }

    /// Multiplies each row of the result by its entry of `weights` `[rows, 1]`, after any
    /// activation.
    pub fn row_weights(mut self, weights: impl Into<View<'a, f32>>) -> Self {
        self.affine.row_weights = Some(weights.into());
        self
    }

    /// Rounds the sums to bf16, unless the operands are f32, and activates them. N is then 2I, and
    /// the output is `[rows, I]`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Also writes the activation's input, `[rows, 2I]`, which its gradient needs.
    pub fn pre_activation<T: Float>(self, out: impl Into<ViewMut<'a, T>>) -> Self {
        Self { pre_activation: Some(out.into().erase()), ..self }
    }
}

/// The gradient of an [`Activation`] whose output was the input of the GEMM, for
/// [`DgradOptions::activation`]. Its formulas are those of [`swiglu_bwd`](crate::ops::swiglu_bwd).
#[derive(Debug)]
#[must_use]
pub struct ActivationGrad<'a> {
    pub(super) activation: Activation,
    /// Without it, `dx` holds it.
    pub(super) pre_activation: Option<View<'a, Dyn>>,
    pub(super) row_weights: Option<View<'a, f32>>,
    pub(super) drow_weights: Option<ViewMut<'a, f32>>,
    pub(super) activated: Option<ViewMut<'a, Dyn>>,
}

impl<'a> ActivationGrad<'a> {
    /// `pre_activation` `[rows, 2I]` is what the activation took.
    pub fn new<T: Float>(activation: Activation, pre_activation: impl Into<View<'a, T>>) -> Self {
        Self { pre_activation: Some(pre_activation.into().erase()), ..Self::in_place(activation) }
    }

    /// `dx` holds the pre-activation, and its gradient replaces it.
    pub fn in_place(activation: Activation) -> Self {
        Self {
            activation,
            pre_activation: None,
            row_weights: None,
            drow_weights: None,
            activated: None,
        }
    }

    /// The [row weights](GemmOptions::row_weights) that followed the activation.
    pub fn row_weights(self, weights: impl Into<View<'a, f32>>) -> Self {
        Self { row_weights: Some(weights.into()), ..self }
    }

    /// Also writes their gradient, `[rows, 1]`.
    pub fn drow_weights(self, out: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { drow_weights: Some(out.into()), ..self }
    }

    /// Also writes the weighted activation `[rows, I]` again, which wgrad needs.
    pub fn activated<T: Float>(self, out: impl Into<ViewMut<'a, T>>) -> Self {
        Self { activated: Some(out.into().erase()), ..self }
    }
}

/// The options of [`grouped_gemm_dgrad`](super::grouped_gemm_dgrad).
#[derive(Debug, Default)]
#[must_use]
pub struct DgradOptions<'a> {
    pub(super) gather: bool,
    pub(super) transposed_weights: bool,
    pub(super) activation: Option<ActivationGrad<'a>>,
}

impl<'a> DgradOptions<'a> {
    /// `dout` has a row for each token of the groups' plan, and each row takes its token's.
    pub fn gather(self) -> Self {
        Self { gather: true, ..self }
    }

    /// FP8 weights are given as `[E·K, N]`, each transposed, as
    /// [`quantize_both`](crate::ops::quantize_both) writes them. Tensor cores take them only so.
    pub fn transposed_weights(self) -> Self {
        Self { transposed_weights: true, ..self }
    }

    /// Rounds the sums to the type of `dx`, and takes them on through an activation. K is then I,
    /// and `dx` is `[rows, 2I]`: the gradient of the pre-activation.
    pub fn activation(self, gradient: ActivationGrad<'a>) -> Self {
        Self { activation: Some(gradient), ..self }
    }
}

/// What wgrad multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum WgradPrecision {
    /// The operands as they are.
    #[default]
    Plain,
    Fp8,
    /// The same by cuBLASLt, which only adds, and takes the zeros that pad each group to 16 rows.
    Fp8ByCublasLt,
}

/// The options of [`grouped_gemm_wgrad`](super::grouped_gemm_wgrad).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct WgradOptions<'a> {
    pub(super) gather_dout: bool,
    pub(super) gather_x: bool,
    pub(super) accumulate: Accumulate,
    pub(crate) precision: WgradPrecision,
    pub(super) trained: Option<&'a [bool]>,
}

impl<'a> WgradOptions<'a> {
    /// `dout` has a row for each token of the groups' plan, and each row takes its token's.
    pub fn gather_dout(self) -> Self {
        Self { gather_dout: true, ..self }
    }

    /// The same for `x`.
    pub fn gather_x(self) -> Self {
        Self { gather_x: true, ..self }
    }

    /// **Adds** to `dweights`, and does not touch those of an expert without rows.
    pub fn accumulate(self) -> Self {
        Self { accumulate: Accumulate::Yes, ..self }
    }

    /// First quantises both operands to e4m3, in blocks of 128 rows from each group's first, by
    /// [`Recipe::PaddlePow2`](crate::Recipe::PaddlePow2). That takes scratch memory for both.
    pub fn fp8(self) -> Self {
        Self { precision: WgradPrecision::Fp8, ..self }
    }

    /// `dweights` holds only the experts that are true in `trained`, in order. The rest take no
    /// GEMM.
    pub fn only(self, trained: &'a [bool]) -> Self {
        Self { trained: Some(trained), ..self }
    }

    pub(super) fn is_trained(&self, expert: usize) -> bool {
        self.trained.is_none_or(|trained| trained[expert])
    }
}
