//! Both passes of the usual experts, in any precision, as grouped GEMMs.

use crate::error::ensure;
use crate::layer::config::ACTIVATIONS;
use crate::layer::{Batch, BatchInput, RoutedBatch};
use crate::ops::gemm::{self, Weights, WgradPrecision};
use crate::ops::matmul::scaled::SIZE_STEP;
use crate::ops::{
    self, Activation, ActivationGrad, DgradOptions, GemmOptions, Groups, QuantizeOptions,
};
use crate::{
    Context, Dyn, F8E4M3, Float, Matrix, Operand, OperandMut, Quantized, Result, View, ViewMut,
};

/// What this crate's experts keep of a batch. That is nothing, since all of it can be computed again
/// from the [`Dispatched`](crate::layer::Dispatched) tokens, unless the layer is told to
/// [keep activations](crate::layer::LayerConfig::keep_activations).
#[derive(Debug)]
#[non_exhaustive]
pub struct SwigluSaved {
    /// `[rows, 2I]`, as bytes.
    pre_activation: Option<Matrix<u8>>,
}

/// What both kinds of gradient of this crate's experts are made from: 3I values for each row.
#[derive(Debug)]
pub struct SwigluPartials<T> {
    /// `[rows, 2I]`: the gradient of the pre-activation.
    pub(super) dgate_up: Matrix<T>,
    /// `[rows, I]`: the input of the second GEMM.
    pub(super) activated: Matrix<T>,
    pub(super) precision: WgradPrecision,
}

/// A batch of either kind. Experts that wrap ours may mix the kinds, so what one step has kept may
/// have more or fewer rows to spare than the next step's batch.
#[derive(Clone, Copy)]
pub(super) struct MlpBatch<'a> {
    pub x: Operand<'a, Dyn>,
    /// Whether `x` and the output's gradient have a row for each token.
    pub by_token: bool,
    pub groups: Groups<'a>,
    weights: View<'a, f32>,
    keep_activations: bool,
    alignment: usize,
}

fn operand<T: Float>(x: BatchInput<'_, T>) -> Operand<'_, Dyn> {
    match x {
        BatchInput::Plain(x) => Operand::from(x).erase(),
        BatchInput::Fp8(x) => Operand::from(x).erase(),
    }
}

impl<'a, T: Float> From<&Batch<'a, T>> for MlpBatch<'a> {
    fn from(batch: &Batch<'a, T>) -> Self {
        Self {
            x: operand(batch.x),
            by_token: false,
            groups: batch.device_groups,
            weights: batch.weights,
            keep_activations: batch.keep_activations,
            alignment: batch.alignment,
        }
    }
}

impl<'a, T: Float> From<&RoutedBatch<'a, T>> for MlpBatch<'a> {
    fn from(batch: &RoutedBatch<'a, T>) -> Self {
        Self {
            x: operand(batch.tokens),
            by_token: true,
            groups: batch.groups,
            weights: batch.weights,
            keep_activations: batch.keep_activations,
            alignment: batch.alignment(),
        }
    }
}

impl MlpBatch<'_> {
    /// The rows that both this batch and a kept matrix have.
    pub fn rows_shared_with<T>(&self, kept: View<'_, T>) -> usize {
        self.weights.rows().min(kept.rows())
    }

    fn gemm_options<'b>(&self) -> GemmOptions<'b> {
        if self.by_token { GemmOptions::default().gather() } else { GemmOptions::default() }
    }
}

/// One of an expert's two matrices.
#[derive(Clone, Copy)]
pub(super) struct Projection<'a> {
    pub weights: Weights<'a>,
    /// FP8 tensor cores need them for dgrad. Square blocks are the same in the transpose, so both
    /// passes see the same values.
    pub transposed: Option<Weights<'a>>,
}

impl Projection<'_> {
    fn dgrad(
        self,
        ctx: &Context,
        dout: Operand<'_, Dyn>,
        groups: Groups<'_>,
        dx: ViewMut<'_, Dyn>,
        options: DgradOptions<'_>,
    ) -> Result<()> {
        match self.transposed {
            Some(weights) => {
                gemm::dgrad(ctx, dout, weights, groups, dx, options.transposed_weights())
            }
            None => gemm::dgrad(ctx, dout, self.weights, groups, dx, options),
        }
    }
}

/// The experts of one rank: `down · (swiglu(gate_up · x) · weight)`.
pub(super) struct Mlp<'a> {
    /// For messages.
    pub name: &'static str,
    pub gate_up: Projection<'a>,
    pub down: Projection<'a>,
    pub hidden: usize,
    pub inner: usize,
    pub precision: WgradPrecision,
}

impl Mlp<'_> {
    fn is_fp8(&self) -> bool {
        self.precision != WgradPrecision::Plain
    }

    fn expect_batch(&self, batch: &MlpBatch<'_>) -> Result<()> {
        let Self { name, hidden, .. } = *self;
        ensure!(
            batch.x.scales.is_some() == self.is_fp8(),
            "{name} need a layer configured {} `fp8`",
            if self.is_fp8() { "with" } else { "without" }
        );
        let found = batch.x.data.cols();
        ensure!(
            found == hidden,
            "{name}: the tokens have {found} values, but `gate_up` takes {hidden}"
        );
        ensure!(
            self.precision != WgradPrecision::Fp8ByCublasLt
                || batch.alignment.is_multiple_of(SIZE_STEP),
            "{name}: the layer's `alignment` is {}, but cuBLASLt needs a multiple of {SIZE_STEP}",
            batch.alignment
        );
        Ok(())
    }

    pub fn forward<T: Float>(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        out: ViewMut<'_, T>,
    ) -> Result<SwigluSaved> {
        self.expect_batch(&batch)?;
        let shape = [batch.weights.rows(), self.inner];
        let room = || Matrix::<u8>::scratch(ctx, [shape[0], 2 * self.inner * size_of::<T>()]);
        let mut pre_activation = batch.keep_activations.then(room).transpose()?;
        let mut options =
            batch.gemm_options().activation(Activation::swiglu()).row_weights(batch.weights);
        if let Some(bytes) = &mut pre_activation {
            options = options.pre_activation(bytes.view_mut().reinterpret::<T>()?);
        }

        let (mut plain, mut codes);
        let mut activated = if self.is_fp8() {
            codes = Quantized::<F8E4M3>::scratch(ctx, shape, ACTIVATIONS)?;
            OperandMut::from(&mut codes).erase()
        } else {
            plain = Matrix::<T>::scratch(ctx, shape)?;
            OperandMut::from(&mut plain).erase()
        };
        gemm::forward(
            ctx,
            batch.x,
            self.gate_up.weights,
            batch.groups,
            activated.view_mut(),
            options,
        )?;
        let out = OperandMut::from(out).erase();
        gemm::forward(
            ctx,
            activated.view(),
            self.down.weights,
            batch.groups,
            out,
            Default::default(),
        )?;
        Ok(SwigluSaved { pre_activation })
    }

    /// Gives the pre-activation again, with the forward pass's bits. `spare` may be overwritten.
    fn recompute<T: Float>(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        pre_activation: &mut Matrix<T>,
        spare: &mut Matrix<T>,
    ) -> Result<()> {
        let weights = self.gate_up.weights;
        let options = batch.gemm_options();
        // With other sizes, tensor cores may take the GEMM alone but not with its activation.
        let (out, options) = match ctx.fuses_gemms() && !self.inner.is_multiple_of(32) {
            true => {
                (spare, options.activation(Activation::swiglu()).pre_activation(pre_activation))
            }
            false => (pre_activation, options),
        };
        gemm::forward(ctx, batch.x, weights, batch.groups, OperandMut::from(out).erase(), options)
    }

    pub fn partials<T: Float>(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        saved: &SwigluSaved,
        dout: View<'_, T>,
        dweights: ViewMut<'_, f32>,
    ) -> Result<SwigluPartials<T>> {
        self.expect_batch(&batch)?;
        let kept = saved.pre_activation.as_ref().map(Matrix::view);
        let rows = kept.map_or(batch.weights.rows(), |kept| batch.rows_shared_with(kept));
        let mut dgate_up = Matrix::<T>::scratch(ctx, [rows, 2 * self.inner])?;
        let mut activated = Matrix::<T>::scratch(ctx, [rows, self.inner])?;
        let gradient = match kept {
            Some(bytes) => ActivationGrad::new(
                Activation::swiglu(),
                bytes.slice_rows(..rows)?.reinterpret::<T>()?,
            ),
            None => {
                self.recompute(ctx, batch, &mut dgate_up, &mut activated)?;
                ActivationGrad::in_place(Activation::swiglu())
            }
        };
        let gradient = gradient
            .row_weights(batch.weights.slice_rows(..rows)?)
            .drow_weights(dweights.slice_rows(..rows)?)
            .activated(&mut activated);

        let mut gather = batch.by_token;
        let mut codes;
        let dout = if !self.is_fp8() {
            Operand::from(dout).erase()
        } else if batch.by_token && batch.groups.whole_plan().is_none() {
            // A sub-batch has few of the tokens.
            codes = Quantized::<F8E4M3>::scratch(ctx, [rows, self.hidden], ACTIVATIONS)?;
            let own = batch.groups.plan_rows(ctx.op(self.name)?, rows)?;
            ops::quantize_unzip(ctx, dout, own, &mut codes)?;
            gather = false;
            Operand::from(&codes).erase()
        } else {
            codes = quantized(ctx, dout, QuantizeOptions::default())?;
            Operand::from(&codes).erase()
        };
        let options = DgradOptions::default().activation(gradient);
        let options = if gather { options.gather() } else { options };
        self.down.dgrad(ctx, dout, batch.groups, dgate_up.view_mut().erase(), options)?;
        Ok(SwigluPartials { dgate_up, activated, precision: self.precision })
    }

    pub fn input_grads<T: Float>(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        partials: &SwigluPartials<T>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        let rows = batch.rows_shared_with(partials.dgate_up.view());
        let dgate_up = partials.dgate_up.view().slice_rows(..rows)?;
        let codes;
        let dout = if self.is_fp8() {
            let all = QuantizeOptions::default();
            let options = batch.groups.whole_plan().map_or(all, |plan| all.stop_at(plan));
            codes = quantized(ctx, dgate_up, options)?;
            Operand::from(&codes).erase()
        } else {
            Operand::from(dgate_up).erase()
        };
        self.gate_up.dgrad(
            ctx,
            dout,
            batch.groups,
            dx.slice_rows(..rows)?.erase(),
            Default::default(),
        )
    }
}

fn quantized<T: Float>(
    ctx: &Context,
    x: View<'_, T>,
    options: QuantizeOptions<'_>,
) -> Result<Quantized<F8E4M3>> {
    let mut codes = Quantized::scratch(ctx, x.shape(), ACTIVATIONS)?;
    ops::quantize(ctx, x, &mut codes, options).map(|()| codes)
}
