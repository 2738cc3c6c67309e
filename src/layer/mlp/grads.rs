//! The MLP's wgrad.

use super::backward::LoraPartials;
use super::batch::MlpBatch;
use super::{Sizes, SwigluPartials};
use crate::error::ensure;
use crate::layer::subbatch::PerExpert;
use crate::layer::{Batch, RoutedBatch, WeightGrads};
use crate::ops::{self, BiasOptions, Groups, WgradOptions, gemm};
use crate::{Context, Dyn, Error, ErrorKind, Float, Operand, Result, View, ViewMut};

/// The caller's f32 buffers, to which the weight gradients of [`MlpExperts`](super::MlpExperts) or
/// [`Fp8Experts`](super::Fp8Experts) are **added**. What has no buffer is frozen, and costs nothing.
///
/// In an FP8 layer, both GEMMs take e4m3 operands in blocks of 128 rows, counted from the expert's
/// first.
#[derive(Debug)]
#[doc(alias("wgrad", "main_grad"))]
pub struct ExpertGrads<'a> {
    gate_up: ProjectionGrads<'a>,
    down: ProjectionGrads<'a>,
    scales: Option<ViewMut<'a, f32>>,
    /// How many experts the buffers hold.
    held: usize,
    /// How many the rank has. Derived from `trained`, it compiles to a branch that valgrind reports.
    experts: usize,
    /// Whether each of the rank's experts is among them. Without it, all are.
    trained: Option<PerExpert<bool>>,
}

/// The buffers for one [`Projection`](super::Projection), each in the shape of what it belongs to.
#[derive(Debug, Default)]
pub struct ProjectionGrads<'a> {
    /// `[E·N, K]`.
    pub weights: Option<ViewMut<'a, f32>>,
    /// `[E, N]`.
    pub bias: Option<ViewMut<'a, f32>>,
    /// `[E·r, K]`.
    pub lora_a: Option<ViewMut<'a, f32>>,
    /// `[E·N, r]`.
    pub lora_b: Option<ViewMut<'a, f32>>,
}

/// An operand of wgrad, with a row for each row of the groups, or for each token.
#[derive(Clone, Copy)]
struct WgradOperand<'a> {
    values: Operand<'a, Dyn>,
    by_token: bool,
}

impl<'a> WgradOperand<'a> {
    fn dense<T>(matrix: View<'a, T>, rows: usize) -> Result<Self> {
        Ok(Self { values: Operand::plain(matrix.slice_rows(..rows)?.erase()), by_token: false })
    }
}

/// **Adds** `doutᵀ · x` to the buffer, if there is one.
fn add_wgrad(
    ctx: &Context,
    [dout, x]: [WgradOperand<'_>; 2],
    groups: Groups<'_>,
    buffer: &mut Option<ViewMut<'_, f32>>,
    mut options: WgradOptions<'_>,
) -> Result<()> {
    let Some(buffer) = buffer else { return Ok(()) };
    if dout.by_token {
        options = options.gather_dout();
    }
    if x.by_token {
        options = options.gather_x();
    }
    gemm::wgrad(ctx, dout.values, x.values, groups, buffer.view_mut(), options.accumulate())
}

impl ProjectionGrads<'_> {
    /// All but the bias.
    fn add(
        &mut self,
        ctx: &Context,
        [dout, x]: [WgradOperand<'_>; 2],
        lora: Option<&LoraPartials>,
        groups: Groups<'_>,
        rows: usize,
        options: WgradOptions<'_>,
    ) -> Result<()> {
        add_wgrad(ctx, [dout, x], groups, &mut self.weights, options)?;
        if self.lora_a.is_none() && self.lora_b.is_none() {
            return Ok(());
        }
        let LoraPartials { shrunk, shrunk_grad } = lora.ok_or_else(|| lacking("an adapter"))?;
        let shrunk = WgradOperand::dense(shrunk.view(), rows)?;
        let shrunk_grad = WgradOperand::dense(shrunk_grad.view(), rows)?;
        add_wgrad(ctx, [shrunk_grad, x], groups, &mut self.lora_a, options)?;
        add_wgrad(ctx, [dout, shrunk], groups, &mut self.lora_b, options)
    }
}

fn lacking(what: &str) -> Error {
    Error::new(
        ErrorKind::Argument,
        format!("ExpertGrads: it has buffers for {what}, but the experts have none"),
    )
}

impl<'a> ExpertGrads<'a> {
    /// Borrows buffers in the shapes of SwiGLU experts' weights, `[E·2I, H]` and `[E·H, I]`.
    pub fn new(
        gate_up: impl Into<ViewMut<'a, f32>>,
        down: impl Into<ViewMut<'a, f32>>,
    ) -> Result<Self> {
        let (gate_up, down) = (gate_up.into(), down.into());
        let experts = Sizes::of("ExpertGrads", gate_up.shape(), down.shape(), true)?.experts;
        let weights = |weights| ProjectionGrads { weights: Some(weights), ..Default::default() };
        Ok(Self::of(experts, weights(gate_up), weights(down)))
    }

    /// Borrows any buffers for this many experts. The backward pass checks their shapes.
    pub fn of(experts: usize, gate_up: ProjectionGrads<'a>, down: ProjectionGrads<'a>) -> Self {
        Self { gate_up, down, scales: None, held: experts, experts, trained: None }
    }

    /// Adds a buffer `[E, 1]` for the [experts' scales](super::MlpExperts::expert_scales).
    pub fn expert_scales(self, scales: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }

    /// Says that the buffers hold only some experts, in order. `trained` has an entry for each of
    /// the rank's experts. The others are frozen, and cost neither memory nor a GEMM. Biases cannot
    /// be trained for only some.
    pub fn only(self, trained: &[bool]) -> Result<Self> {
        let [found, held] = [trained.iter().filter(|&&is| is).count(), self.held];
        ensure!(
            found == held,
            "ExpertGrads: `trained` names {found} experts, but the buffers hold {held}"
        );
        Ok(Self { experts: trained.len(), trained: Some(trained.into()), ..self })
    }

    fn add_batch<T: Float>(
        &mut self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        dout: View<'_, T>,
        partials: &SwigluPartials<T>,
    ) -> Result<()> {
        let op = ctx.op("ExpertGrads")?;
        let MlpBatch { groups, by_token, .. } = batch;
        for (name, buffer, cols) in [
            ("gate_up", &self.gate_up.weights, dout.cols()),
            ("down", &self.down.weights, partials.activated.cols()),
        ] {
            buffer.as_ref().map_or(Ok(()), |buffer| op.expect_cols(name, buffer.view(), cols))?;
        }
        let rows = batch.rows_shared_with(partials.activated.view());
        let mut plain = WgradOptions::default();
        if let Some(trained) = &self.trained {
            plain = plain.only(trained);
        }
        let mut options = plain;
        options.precision = partials.precision;

        let dgate_up = partials.dgate_up.view().slice_rows(..rows)?;
        let operands =
            [WgradOperand::dense(dgate_up, rows)?, WgradOperand { values: batch.x, by_token }];
        self.gate_up.add(ctx, operands, partials.lora[0].as_ref(), groups, rows, options)?;
        let operands = [
            WgradOperand { values: Operand::from(dout).erase(), by_token },
            WgradOperand::dense(partials.activated.view(), rows)?,
        ];
        self.down.add(ctx, operands, partials.lora[1].as_ref(), groups, rows, options)?;

        if let Some(bias) = &mut self.gate_up.bias {
            ops::bias_grad(ctx, dgate_up, groups, bias, BiasOptions::default())?;
        }
        if let Some(bias) = &mut self.down.bias {
            let weights =
                partials.scaled.as_ref().map_or(batch.weights, |scaled| scaled.weights.view());
            let options = match partials.weights_on_input {
                true => batch.bias_options(),
                false => batch.bias_options().row_weights(weights.slice_rows(..rows)?),
            };
            ops::bias_grad(ctx, dout, groups, bias, options)?;
        }
        if self.scales.is_some() {
            let scaled = partials.scaled.as_ref().ok_or_else(|| lacking("scales"))?;
            let [dscaled, weights] =
                [scaled.gradient.view(), batch.weights].map(|x| WgradOperand::dense(x, rows));
            add_wgrad(ctx, [dscaled?, weights?], groups, &mut self.scales, plain)?;
        }
        Ok(())
    }
}

impl<T: Float> WeightGrads<T, SwigluPartials<T>> for ExpertGrads<'_> {
    fn count(&self) -> usize {
        self.experts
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
