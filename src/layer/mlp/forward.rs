//! The MLP's forward pass: two grouped GEMMs, of which the first gathers and activates.

use std::sync::Arc;

use super::MlpExperts;
use super::batch::MlpBatch;
use crate::error::ensure;
use crate::layer::config::ACTIVATIONS;
use crate::ops::gemm::WgradPrecision;
use crate::ops::matmul::scaled::SIZE_STEP;
use crate::ops::{self, GemmOptions};
use crate::{Context, Dyn, F8E4M3, Float, Matrix, OperandMut, Quantized, Result, ViewMut};

/// What this crate's experts keep of a batch. That is next to nothing, since all of it can be
/// computed again from the [`Dispatched`](crate::layer::Dispatched) tokens, unless the layer is
/// told to [keep activations](crate::layer::LayerConfig::keep_activations).
#[derive(Debug)]
#[non_exhaustive]
pub struct SwigluSaved {
    pub(super) pre_activation: Option<Matrix<Dyn>>,
    /// `[rows, r]` for each adapter, if the backward pass can use it as it is.
    pub(super) shrunk: [Option<Arc<Matrix<Dyn>>>; 2],
}

impl<T: Float> MlpExperts<'_, T> {
    pub(super) fn expect_batch(&self, batch: &MlpBatch<'_>) -> Result<()> {
        let name = if self.is_fp8() { "Fp8Experts" } else { "SwigluExperts" };
        ensure!(
            batch.x.scales.is_some() == self.is_fp8(),
            "{name} need a layer configured {} `fp8`",
            if self.is_fp8() { "with" } else { "without" }
        );
        let [found, hidden] = [batch.x.data.cols(), self.sizes.hidden];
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

    /// The routing weights times their experts' scales, if there are any: a GEMM with N = K = 1.
    pub(super) fn scaled_weights(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
    ) -> Result<Option<Matrix<f32>>> {
        let Some(scales) = self.scales else { return Ok(None) };
        let mut scaled = Matrix::scratch(ctx, batch.weights.shape())?;
        ops::grouped_gemm(
            ctx,
            batch.weights,
            scales,
            batch.groups,
            &mut scaled,
            Default::default(),
        )?;
        Ok(Some(scaled))
    }

    pub(super) fn run_forward(
        &self,
        ctx: &Context,
        batch: MlpBatch<'_>,
        mut out: ViewMut<'_, T>,
    ) -> Result<SwigluSaved> {
        self.expect_batch(&batch)?;
        let rows = batch.weights.rows();
        let scaled = self.scaled_weights(ctx, batch)?;
        let weights = scaled.as_ref().map_or(batch.weights, Matrix::view);
        let mut shrunk = [None, None];

        let room = || Matrix::scratch_of(ctx, [rows, self.sizes.pre_activation], T::DTYPE);
        let needs_room = batch.keep_activations || self.gate_up.lora.is_some();
        let mut pre_activation = needs_room.then(room).transpose()?;
        let mut options = batch.gemm_options().activation(self.activation);
        if let Some(sums) = &mut pre_activation {
            if let Some(lora) = self.gate_up.lora {
                let low_rank =
                    lora.shrink(ctx, batch.x, batch.groups, rows, batch.gemm_options())?;
                lora.expand(ctx, &low_rank, batch.groups, sums.view_mut())?;
                shrunk[0] = Some(Arc::new(low_rank));
            }
            options = options.pre_activation(sums.view_mut().typed::<T>()?);
        }
        let mut down_options = GemmOptions::default();
        if self.weights_on_input {
            options = options.input_weights(weights);
        } else if self.weights_follow_down() {
            down_options = down_options.row_weights(weights);
        } else {
            options = options.row_weights(weights);
        }

        let shape = [rows, self.sizes.inner];
        let (mut plain, mut codes);
        let mut activated = if self.is_fp8() {
            codes = Quantized::<F8E4M3>::scratch(ctx, shape, ACTIVATIONS)?;
            OperandMut::from(&mut codes).erase()
        } else {
            plain = Matrix::<T>::scratch(ctx, shape)?;
            OperandMut::from(&mut plain).erase()
        };
        self.gate_up.forward(ctx, batch.x, batch.groups, activated.view_mut(), options)?;
        let pre_activation = pre_activation.filter(|_| batch.keep_activations);

        if let Some(lora) = self.down.lora {
            let low_rank =
                lora.shrink(ctx, activated.view(), batch.groups, rows, Default::default())?;
            lora.expand(ctx, &low_rank, batch.groups, out.view_mut().erase())?;
            // wgrad needs it with the routing weights.
            shrunk[1] = (!self.weights_follow_down()).then(|| Arc::new(low_rank));
        }
        let out = OperandMut::from(out).erase();
        self.down.forward(ctx, activated.view(), batch.groups, out, down_options)?;
        Ok(SwigluSaved { pre_activation, shrunk })
    }
}
