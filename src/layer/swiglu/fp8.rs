//! The usual experts with FP8 operands.

use super::{Mlp, Projection, SwigluExperts};
use crate::error::ensure;
use crate::ops;
use crate::ops::gemm::{Weights, WgradPrecision};
use crate::ops::matmul::scaled::{self, SIZE_STEP, ScaledWeight};
use crate::{Block, Context, F8E4M3, Float, Operand, Quantized, Recipe, Result, Scheme, View};

/// With power-of-two scales a code times its scale is exactly a bf16, so a bf16 GEMM of the
/// dequantised operands adds up the very terms that an FP8 GEMM would.
const WEIGHTS: Scheme = Scheme::new(Block::B128x128, Recipe::PaddlePow2);

/// [`SwigluExperts`] for an [FP8](crate::layer::LayerConfig::fp8) layer: a copy of the weights as
/// e4m3 in 128x128 blocks with power-of-two scales.
///
/// All GEMMs take FP8 operands, sum in f32 and round to bf16. On a GPU the weights are kept twice,
/// as they are and transposed, since FP8 tensor cores sum only along rows.
#[derive(Debug)]
pub struct Fp8Experts {
    experts: usize,
    shapes: [[usize; 2]; 2],
    /// `gate_up` and `down`.
    stacks: [Fp8Stack; 2],
}

/// One matrix of all experts.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there are two for each layer")]
enum Fp8Stack {
    Own { codes: Quantized<F8E4M3>, transposed: Option<Quantized<F8E4M3>> },
    ForCublasLt(Vec<ScaledWeight>),
}

impl Fp8Stack {
    fn quantize<W: Float>(&mut self, ctx: &Context, weights: View<'_, W>) -> Result<()> {
        match self {
            Self::Own { codes, transposed: Some(transposed) } => {
                ops::quantize_both(ctx, weights, codes, transposed, Default::default())
            }
            Self::Own { codes, .. } => ops::quantize(ctx, weights, codes, Default::default()),
            Self::ForCublasLt(all) => {
                let rows = weights.rows() / all.len().max(1);
                all.iter_mut().enumerate().try_for_each(|(expert, weight)| {
                    weight.quantize(ctx, weights.slice_rows(expert * rows..(expert + 1) * rows)?)
                })
            }
        }
    }

    fn projection(&self) -> Projection<'_> {
        let stack = |codes| Weights::Stack(Operand::<F8E4M3>::from(codes).erase());
        match self {
            Self::Own { codes, transposed } => {
                Projection { weights: stack(codes), transposed: transposed.as_ref().map(stack) }
            }
            Self::ForCublasLt(all) => {
                Projection { weights: Weights::BlockScaled(all), transposed: None }
            }
        }
    }
}

impl Fp8Experts {
    /// Quantises the weights.
    pub fn new<W: Float>(ctx: &Context, weights: &SwigluExperts<'_, W>) -> Result<Self> {
        let experts = weights.experts();
        let zeros =
            |rows, cols| Quantized::zeros(ctx, [experts * rows, cols], WEIGHTS.stacked(experts));
        Self::of(ctx, weights, |[rows, cols]| {
            let transposed = ctx.is_cuda().then(|| zeros(cols, rows)).transpose()?;
            Ok(Fp8Stack::Own { codes: zeros(rows, cols)?, transposed })
        })
    }

    /// Like [`new`](Self::new), but every GEMM, those of [`ExpertGrads`](super::ExpertGrads)
    /// too, is cuBLASLt's block-scaled FP8 GEMM of the same codes and scales.
    ///
    /// **This has not run on hardware yet**, only against a stand-in that enforces NVIDIA's
    /// documented rules. Compare it with `new` on your GPU before you train with it.
    ///
    /// It fails with [`Unavailable`](crate::ErrorKind::Unavailable) unless the GPU is an sm_90 and
    /// cuBLASLt is at least 12.9. H, I and the layer's
    /// [alignment](crate::layer::LayerConfig::alignment) must be multiples of 16, and the rows of
    /// gradient buffers must start on 16 bytes. Each forward pass then waits for the counts.
    pub fn with_cublaslt<W: Float>(ctx: &Context, weights: &SwigluExperts<'_, W>) -> Result<Self> {
        let op = ctx.op("Fp8Experts")?;
        let [hidden, inner] = weights.shapes()[1];
        scaled::expect_device(op)?;
        ensure!(
            hidden.is_multiple_of(SIZE_STEP) && inner.is_multiple_of(SIZE_STEP),
            "{op}: H is {hidden} and I is {inner}, but cuBLASLt needs multiples of {SIZE_STEP}"
        );
        Self::of(ctx, weights, |shape| {
            let all =
                (0..weights.experts()).map(|_| ScaledWeight::zeros(ctx, shape, WEIGHTS.recipe()));
            all.collect::<Result<_>>().map(Fp8Stack::ForCublasLt)
        })
    }

    fn of<W: Float>(
        ctx: &Context,
        weights: &SwigluExperts<'_, W>,
        zeros: impl Fn([usize; 2]) -> Result<Fp8Stack>,
    ) -> Result<Self> {
        let shapes = weights.shapes();
        let stacks = [zeros(shapes[0])?, zeros(shapes[1])?];
        let mut this = Self { experts: weights.experts(), shapes, stacks };
        this.refresh(ctx, weights)?;
        Ok(this)
    }

    /// Quantises the weights again, in place. Call it after every change to them.
    pub fn refresh<W: Float>(
        &mut self,
        ctx: &Context,
        weights: &SwigluExperts<'_, W>,
    ) -> Result<()> {
        let found = (weights.experts(), weights.shapes());
        let wanted = (self.experts, self.shapes);
        ensure!(
            found == wanted,
            "Fp8Experts: `weights` has {} experts of shapes {:?}, expected {} of {:?}",
            found.0,
            found.1,
            wanted.0,
            wanted.1
        );
        self.stacks[0].quantize(ctx, weights.gate_up)?;
        self.stacks[1].quantize(ctx, weights.down)
    }

    pub(super) fn experts(&self) -> usize {
        self.experts
    }

    pub(super) fn mlp(&self) -> Mlp<'_> {
        let [gate_up, down] = self.stacks.each_ref().map(Fp8Stack::projection);
        let precision = match self.stacks[0] {
            Fp8Stack::Own { .. } => WgradPrecision::Fp8,
            Fp8Stack::ForCublasLt(_) => WgradPrecision::Fp8ByCublasLt,
        };
        let [hidden, inner] = self.shapes[1];
        Mlp { name: "Fp8Experts", gate_up, down, hidden, inner, precision }
    }
}
