//! The gradients of the usual experts' weights.

use super::mlp::MlpBatch;
use super::{SwigluPartials, count_stacked};
use crate::error::ensure;
use crate::layer::subbatch::PerExpert;
use crate::layer::{Batch, RoutedBatch, WeightGrads};
use crate::ops::{WgradOptions, gemm};
use crate::{Context, Float, Operand, Result, View, ViewMut};

/// The caller's f32 buffers, to which the weight gradients of
/// [`SwigluExperts`](super::SwigluExperts) or [`Fp8Experts`](super::Fp8Experts) are **added**.
///
/// In an FP8 layer, both GEMMs take e4m3 operands in blocks of 128 rows, counted from the
/// expert's first.
#[derive(Debug)]
#[doc(alias("wgrad", "main_grad"))]
pub struct ExpertGrads<'a> {
    gate_up: ViewMut<'a, f32>,
    down: ViewMut<'a, f32>,
    /// How many experts the buffers hold.
    held: usize,
    /// Whether each of the rank's experts is among them. Without it, all are.
    trained: Option<PerExpert<bool>>,
}

impl<'a> ExpertGrads<'a> {
    /// Borrows buffers in the shapes of the weights, `[E·2I, H]` and `[E·H, I]`.
    pub fn new(
        gate_up: impl Into<ViewMut<'a, f32>>,
        down: impl Into<ViewMut<'a, f32>>,
    ) -> Result<Self> {
        let (gate_up, down) = (gate_up.into(), down.into());
        let held = count_stacked("ExpertGrads", gate_up.shape(), down.shape())?;
        Ok(Self { gate_up, down, held, trained: None })
    }

    /// Says that the buffers hold only some experts, in order. `trained` has an entry for each of
    /// the rank's experts. The others are frozen, and cost neither memory nor a GEMM.
    pub fn only(self, trained: &[bool]) -> Result<Self> {
        let found = trained.iter().filter(|&&is| is).count();
        let held = self.held;
        ensure!(
            found == held,
            "ExpertGrads: `trained` names {found} experts, but the buffers hold {held}"
        );
        Ok(Self { trained: Some(trained.into()), ..self })
    }

    fn add_batch<T: Float>(
        &mut self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        dout: View<'_, T>,
        partials: &SwigluPartials<T>,
    ) -> Result<()> {
        let op = ctx.op("ExpertGrads")?;
        op.expect_cols("gate_up", self.gate_up.view(), dout.cols())?;
        op.expect_cols("down", self.down.view(), partials.activated.cols())?;
        let rows = batch.rows_shared_with(partials.activated.view());
        let dgate_up = Operand::from(partials.dgate_up.view().slice_rows(..rows)?).erase();
        let activated = Operand::from(partials.activated.view().slice_rows(..rows)?).erase();

        let mut dense = WgradOptions::default().accumulate();
        dense.precision = partials.precision;
        if let Some(trained) = &self.trained {
            dense = dense.only(trained);
        }
        let [of_gate_up, of_down] =
            if batch.by_token { [dense.gather_x(), dense.gather_dout()] } else { [dense; 2] };
        gemm::wgrad(ctx, dgate_up, batch.x, batch.groups, self.gate_up.view_mut(), of_gate_up)?;
        let dout = Operand::from(dout).erase();
        gemm::wgrad(ctx, dout, activated, batch.groups, self.down.view_mut(), of_down)
    }
}

impl<T: Float> WeightGrads<T, SwigluPartials<T>> for ExpertGrads<'_> {
    fn count(&self) -> usize {
        self.trained.as_ref().map_or(self.held, PerExpert::len)
    }

    fn add(
        &mut self,
        ctx: &Context,
        batch: &Batch<'_, T>,
        dout: View<'_, T>,
        partials: &SwigluPartials<T>,
    ) -> Result<()> {
        self.add_batch(ctx, batch.into(), dout, partials)
    }

    fn add_routed(
        &mut self,
        ctx: &Context,
        batch: &RoutedBatch<'_, T>,
        dout: View<'_, T>,
        partials: &SwigluPartials<T>,
    ) -> Result<()> {
        self.add_batch(ctx, batch.into(), dout, partials)
    }
}
