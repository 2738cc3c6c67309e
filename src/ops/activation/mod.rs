//! The activation between an expert's two GEMMs, as the GEMMs' epilogues and
//! [`swiglu`](super::swiglu) compute it.
//!
//! Each is `g · factor(g)`, whose derivative is `factor(g) · slope(g)`. Clamps, up, weights and
//! rounding are the same for all. `CONTRIBUTING.md` says how to add one.

pub(crate) mod cpu;

use crate::Result;
use crate::device::Op;
use crate::error::ensure;

/// The activation of an expert's MLP, in f32:
///
/// ```text
/// gated    f(min(gate, limit)) · (clip(up, ±limit) + up_offset)    [rows, 2I] → [rows, I]
/// ungated  f(min(x, limit))                                        [rows, I]  → [rows, I]
/// ```
///
/// It starts gated, with the gate first in each row, and with no limit and no offset. An op refuses
/// options that do not fit together.
///
/// ```
/// # use fused_moe::ops::Activation;
/// let gpt_oss = Activation::silu().alpha(1.702).clamp(7.0).up_offset(1.0);
/// let nemotron = Activation::relu2().ungated();
/// assert!(gpt_oss.is_gated() && !nemotron.is_gated());
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Activation {
    pub(super) function: Function,
    is_gated: bool,
    alpha: f32,
    /// Infinity for none.
    pub(super) limit: f32,
    pub(super) up_offset: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Function {
    Silu,
    GeluTanh,
    Relu2,
}

/// Where a row's weight multiplies.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum WeightSide {
    /// The gate and up, before their clamps.
    Input,
    #[default]
    Output,
}

impl Activation {
    fn of(function: Function) -> Self {
        Self { function, is_gated: true, alpha: 1.0, limit: f32::INFINITY, up_offset: 0.0 }
    }

    /// `f(g) = g · σ(g)`.
    pub fn silu() -> Self {
        Self::of(Function::Silu)
    }

    /// That of [`swiglu`](crate::ops::swiglu), which is [`silu`](Self::silu).
    pub fn swiglu() -> Self {
        Self::silu()
    }

    /// `f(g) = g/2 · (1 + tanh(√(2/π) · (g + 0.044715 · g³)))`.
    #[doc(alias("geglu", "gelu_pytorch_tanh"))]
    pub fn gelu_tanh() -> Self {
        Self::of(Function::GeluTanh)
    }

    /// `f(g) = max(g, 0)²`.
    pub fn relu2() -> Self {
        Self::of(Function::Relu2)
    }

    /// There is no up: the input has as many columns as the output.
    pub fn ungated(self) -> Self {
        Self { is_gated: false, ..self }
    }

    /// Makes SiLU `g · σ(alpha · g)`. The other functions have no such factor.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// As [`SwigluOptions::clamp`](crate::ops::SwigluOptions::clamp).
    pub fn clamp(self, limit: f32) -> Self {
        Self { limit, ..self }
    }

    /// Adds `offset` to up, after its clamp.
    pub fn up_offset(self, offset: f32) -> Self {
        Self { up_offset: offset, ..self }
    }

    /// Whether the input is a gate and up, side by side.
    pub fn is_gated(&self) -> bool {
        self.is_gated
    }

    /// The columns of the input, for an output of `cols`.
    pub(crate) fn input_cols(&self, cols: usize) -> usize {
        if self.is_gated { 2 * cols } else { cols }
    }

    /// Whether [`swiglu`](crate::ops::swiglu) has options for it.
    pub(crate) fn is_swiglu(&self) -> bool {
        *self == Self::swiglu().clamp(self.limit)
    }

    /// The `a` and `b` of a function that is `g · σ(g · (a + b · g²))`, since
    /// `(1 + tanh(x)) / 2 = σ(2x)`.
    pub(super) fn sigmoid_coefficients(&self) -> [f32; 2] {
        const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        match self.function {
            Function::GeluTanh => [GELU, GELU * 0.044715],
            Function::Silu | Function::Relu2 => [self.alpha, 0.0],
        }
    }

    pub(crate) fn expect_usable(self, op: Op<'_>) -> Result<()> {
        let Self { function, is_gated, alpha, limit, up_offset } = self;
        let is_positive = limit > 0.0;
        ensure!(is_positive, "{op}: `clamp` is {limit}, expected a positive number");
        for (name, value) in [("alpha", alpha), ("up_offset", up_offset)] {
            ensure!(value.is_finite(), "{op}: `{name}` is {value}, expected a finite number");
        }
        ensure!(
            function == Function::Silu || alpha == 1.0,
            "{op}: `alpha` is {alpha}, but only SiLU has one, not {function:?}"
        );
        ensure!(
            is_gated || up_offset == 0.0,
            "{op}: `up_offset` is {up_offset}, but an ungated activation has no up"
        );
        Ok(())
    }
}
