//! One of the MLP's two linear maps, for all of a rank's experts.

use std::marker::PhantomData;

use crate::error::ensure;
use crate::ops::gemm::{self, Weights};
use crate::ops::{DgradOptions, GemmOptions, Groups};
use crate::{
    Context, Dyn, Float, Matrix, Operand, OperandMut, PackedWeights, Result, View, ViewMut,
};

/// `x · Wᵀ + s · (x · Aᵀ) · Bᵀ + bias` for each of E experts, from K values to N.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "GroupedLinear")]
#[must_use]
pub struct Projection<'a, T> {
    pub(super) weights: Weights<'a>,
    /// FP8 tensor cores need them for dgrad. Square blocks are the same in the transpose, so both
    /// passes see the same values.
    pub(super) transposed: Option<Weights<'a>>,
    /// `[E·N, K]`.
    pub(super) shape: [usize; 2],
    pub(super) bias: Option<View<'a, f32>>,
    pub(super) lora: Option<Lora<'a>>,
    activations: PhantomData<T>,
}

impl<'a, T: Float> Projection<'a, T> {
    /// Borrows `weights` `[E·N, K]`.
    pub fn new(weights: impl Into<View<'a, T>>) -> Self {
        let weights = weights.into();
        Self::of(Weights::Stack(Operand::from(weights).erase()), weights.shape())
    }

    /// Borrows frozen weights in 4 or 8 bits, which the GEMMs widen as they read them.
    pub fn packed(weights: &'a PackedWeights) -> Self {
        let [rows, cols] = weights.shape();
        Self::of(Weights::Packed(weights), [weights.experts() * rows, cols])
    }

    pub(super) fn of(weights: Weights<'a>, shape: [usize; 2]) -> Self {
        Self { weights, transposed: None, shape, bias: None, lora: None, activations: PhantomData }
    }

    /// Adds each expert's row of `bias` `[E, N]`.
    pub fn bias(self, bias: impl Into<View<'a, f32>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds a low-rank adapter with the factors `a` `[E·r, K]` and `b` `[E·N, r]`. Its output joins
    /// the f32 sums of the weights' GEMM, so a small one is not rounded away.
    pub fn lora(self, a: impl Into<View<'a, T>>, b: impl Into<View<'a, T>>, scale: f32) -> Self {
        Self { lora: Some(Lora { a: a.into().erase(), b: b.into().erase(), scale }), ..self }
    }

    pub(super) fn check(&self, name: &str, experts: usize, outputs: usize) -> Result<()> {
        if let Some(bias) = self.bias {
            let [found, wanted] = [bias.shape(), [experts, outputs]];
            ensure!(
                found == wanted,
                "MlpExperts: `{name}` has a bias of {found:?}, expected {wanted:?}"
            );
        }
        let Some(Lora { a, b, scale }) = self.lora else { return Ok(()) };
        let rank = b.cols();
        let found = [a.shape(), b.shape()];
        let wanted = [[experts * rank, self.shape[1]], [self.shape[0], rank]];
        ensure!(
            rank > 0 && found == wanted && scale.is_finite(),
            "MlpExperts: `{name}` has LoRA factors of {found:?} and a scale of {scale}, expected \
             {wanted:?} with a rank above 0, and a finite scale"
        );
        Ok(())
    }

    /// With an adapter, whose output must be in place already.
    pub(super) fn forward(
        &self,
        ctx: &Context,
        x: Operand<'_, Dyn>,
        groups: Groups<'_>,
        out: OperandMut<'_, Dyn>,
        mut options: GemmOptions<'_>,
    ) -> Result<()> {
        if self.lora.is_some() {
            options = options.accumulate();
        }
        match self.bias {
            Some(bias) => gemm::forward(ctx, x, self.weights, groups, out, options.bias(bias)),
            None => gemm::forward(ctx, x, self.weights, groups, out, options),
        }
    }

    /// The same for dgrad.
    pub(super) fn dgrad(
        &self,
        ctx: &Context,
        dout: Operand<'_, Dyn>,
        groups: Groups<'_>,
        dx: ViewMut<'_, Dyn>,
        mut options: DgradOptions<'_>,
    ) -> Result<()> {
        if self.lora.is_some() {
            options = options.accumulate();
        }
        if self.transposed.is_some() {
            options = options.transposed_weights();
        }
        gemm::dgrad(ctx, dout, self.transposed.unwrap_or(self.weights), groups, dx, options)
    }
}

/// A low-rank adapter. Each pass is two skinny GEMMs: down to the rank, with the scale, and up again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lora<'a> {
    a: View<'a, Dyn>,
    b: View<'a, Dyn>,
    scale: f32,
}

fn stack(factor: View<'_, Dyn>) -> Weights<'_> {
    Weights::Stack(Operand::plain(factor))
}

impl Lora<'_> {
    fn low_rank(&self, ctx: &Context, rows: usize) -> Result<Matrix<Dyn>> {
        Matrix::scratch_of(ctx, [rows, self.b.cols()], self.b.dtype())
    }

    /// `s · x · Aᵀ`, `[rows, r]`.
    pub fn shrink(
        &self,
        ctx: &Context,
        x: Operand<'_, Dyn>,
        groups: Groups<'_>,
        rows: usize,
        options: GemmOptions<'_>,
    ) -> Result<Matrix<Dyn>> {
        let mut out = self.low_rank(ctx, rows)?;
        let target = OperandMut::plain(out.view_mut());
        gemm::forward(ctx, x, stack(self.a), groups, target, options.scale(self.scale))?;
        Ok(out)
    }

    /// Writes `shrunk · Bᵀ`.
    pub fn expand(
        &self,
        ctx: &Context,
        shrunk: &Matrix<Dyn>,
        groups: Groups<'_>,
        out: ViewMut<'_, Dyn>,
    ) -> Result<()> {
        let x = Operand::plain(shrunk.view().slice_rows(..out.rows())?);
        gemm::forward(ctx, x, stack(self.b), groups, OperandMut::plain(out), Default::default())
    }

    /// `s · dout · B`, `[rows, r]`.
    pub fn shrink_grad(
        &self,
        ctx: &Context,
        dout: View<'_, Dyn>,
        groups: Groups<'_>,
        rows: usize,
        options: DgradOptions<'_>,
    ) -> Result<Matrix<Dyn>> {
        let mut out = self.low_rank(ctx, rows)?;
        let options = options.scale(self.scale);
        gemm::dgrad(ctx, Operand::plain(dout), stack(self.b), groups, out.view_mut(), options)?;
        Ok(out)
    }

    /// Writes `shrunk_grad · A`.
    pub fn expand_grad(
        &self,
        ctx: &Context,
        shrunk_grad: &Matrix<Dyn>,
        groups: Groups<'_>,
        dx: ViewMut<'_, Dyn>,
    ) -> Result<()> {
        let dout = Operand::plain(shrunk_grad.view().slice_rows(..dx.rows())?);
        gemm::dgrad(ctx, dout, stack(self.a), groups, dx, Default::default())
    }
}
