//! The forms in which the grouped GEMMs take the experts' weights.

use std::marker::PhantomData;

use crate::error::ensure;
use crate::ops::matmul::scaled::ScaledWeight;
use crate::{
    Block, Context, DType, Dyn, F8E4M3, Float, Matrix, Operand, PackedCodes, PackedFormat,
    PackedWeights, QuantizedViewMut, Recipe, Result, Scheme, View, ops,
};

/// The experts' weights.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Weights<'a> {
    Stack(Operand<'a, Dyn>),
    Packed(&'a PackedWeights),
    /// In the forms that cuBLASLt takes, which checks their shapes.
    BlockScaled(&'a [ScaledWeight]),
}

/// The weights of a [`grouped_gemm`](super::grouped_gemm) whose activations are `X`.
///
/// They convert from whatever an [`Operand`] of `X` does, and, for f32 or bf16 activations, from a
/// `&`[`PackedWeights`].
#[derive(Clone, Copy, Debug)]
pub struct GemmWeights<'a, X> {
    pub(super) weights: Weights<'a>,
    activations: PhantomData<X>,
}

impl<'a, X: 'a, W: Into<Operand<'a, X>>> From<W> for GemmWeights<'a, X> {
    fn from(stack: W) -> Self {
        Self { weights: Weights::Stack(stack.into().erase()), activations: PhantomData }
    }
}

impl<'a, X: Float> From<&'a PackedWeights> for GemmWeights<'a, X> {
    fn from(packed: &'a PackedWeights) -> Self {
        Self { weights: Weights::Packed(packed), activations: PhantomData }
    }
}

impl PackedWeights {
    /// Quantises a stack `[E·rows, cols]` to e4m3, each expert in 128x128 blocks of its own, with
    /// the f32 scales of [`Recipe::PaddlePow2`]. Waits for the device.
    pub fn quantize_fp8<W: Float>(
        ctx: &Context,
        stack: View<'_, W>,
        experts: usize,
    ) -> Result<Self> {
        let [all_rows, cols] = stack.shape();
        ensure!(
            all_rows.is_multiple_of(experts),
            "PackedWeights: {all_rows} rows are not a stack of {experts} matrices"
        );
        let rows = all_rows / experts.max(1);
        let scheme = Scheme::new(Block::B128x128, Recipe::PaddlePow2).stacked(experts);
        let [block_rows, group] = scheme.block().shape();
        let codes = PackedCodes::E4m3;
        let format = PackedFormat { codes, scales: DType::F32, group, has_row_scales: false };
        let mut packed = Self::zeros(ctx, format, experts, [rows, cols])?;
        if stack.region.is_empty() {
            return Ok(packed);
        }

        let mut block_scales = Matrix::<f32>::zeros(ctx, scheme.scale_shape(stack.shape()))?;
        let codes = packed.codes_mut().reinterpret::<F8E4M3>()?;
        let quantized = QuantizedViewMut::new(codes, &mut block_scales, scheme)?;
        ops::quantize(ctx, stack, quantized, Default::default())?;

        let [all_blocks, across] = block_scales.shape();
        let block_scales = block_scales.to_vec(ctx)?;
        let mut scales = Vec::with_capacity(all_rows * across);
        for of_expert in block_scales.chunks(all_blocks / experts * across) {
            for row in 0..rows {
                scales.extend_from_slice(&of_expert[row / block_rows * across..][..across]);
            }
        }
        ctx.copy(View::new(&scales, [all_rows, across])?.erase(), packed.scales_mut())?;
        Ok(packed)
    }
}
