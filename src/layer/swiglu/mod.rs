//! The usual experts: two GEMMs with SwiGLU between them.

mod fp8;
mod grads;
mod mlp;

pub use fp8::Fp8Experts;
pub use grads::ExpertGrads;
use mlp::{Mlp, Projection};
pub use mlp::{SwigluPartials, SwigluSaved};

use super::{Batch, Experts, ExpertsBackward, RoutedBatch};
use crate::error::ensure;
use crate::ops::gemm::{Weights, WgradPrecision};
use crate::{Context, Float, Operand, Result, View, ViewMut, bf16};

/// Borrowed experts that compute `down · (swiglu(gate_up · x) · weight)`, rounding to `T` after
/// each of the three steps.
#[derive(Clone, Copy, Debug)]
#[doc(alias("GroupedMLP"))]
pub struct SwigluExperts<'a, T> {
    gate_up: View<'a, T>,
    down: View<'a, T>,
}

impl<'a, T: Float> SwigluExperts<'a, T> {
    /// Borrows this rank's E experts as transformers holds them. `gate_up` is `[E, 2I, H]` with the
    /// gate first, as the matrix `[E·2I, H]`; `down` is `[E, H, I]`, as `[E·H, I]`.
    pub fn new(gate_up: impl Into<View<'a, T>>, down: impl Into<View<'a, T>>) -> Result<Self> {
        let (gate_up, down) = (gate_up.into(), down.into());
        count_stacked("SwigluExperts", gate_up.shape(), down.shape())?;
        Ok(Self { gate_up, down })
    }

    /// The shapes of one expert's two matrices.
    fn shapes(&self) -> [[usize; 2]; 2] {
        let hidden = self.gate_up.cols();
        let inner = self.down.cols();
        [[2 * inner, hidden], [hidden, inner]]
    }

    fn experts(&self) -> usize {
        self.down.rows() / self.gate_up.cols()
    }

    fn mlp(&self) -> Mlp<'a> {
        let [gate_up, down] = [self.gate_up, self.down].map(|stack| Projection {
            weights: Weights::Stack(Operand::from(stack).erase()),
            transposed: None,
        });
        let [hidden, inner] = self.shapes()[1];
        Mlp {
            name: "SwigluExperts",
            gate_up,
            down,
            hidden,
            inner,
            precision: WgradPrecision::Plain,
        }
    }
}

/// Checks that two shapes are `[E·2I, H]` and `[E·H, I]`, and gives E.
fn count_stacked(name: &str, gate_up: [usize; 2], down: [usize; 2]) -> Result<usize> {
    let hidden = gate_up[1];
    let inner = down[1];
    ensure!(
        hidden > 0
            && inner > 0
            && down[0].is_multiple_of(hidden)
            && gate_up[0] == down[0] / hidden * 2 * inner,
        "{name}: `gate_up` is {gate_up:?} and `down` is {down:?}, expected [E·2I, H] and [E·H, I]"
    );
    Ok(down[0] / hidden)
}

/// Implements both traits, for both kinds of batch, by a type's `experts` and `mlp`.
macro_rules! experts_by_mlp {
    (impl[$($generics:tt)*] $T:ty, for $Experts:ty) => {
        impl<$($generics)*> Experts<$T> for $Experts {
            type Saved = SwigluSaved;

            fn count(&self) -> usize {
                self.experts()
            }

            experts_by_mlp!(forward, $T, Batch);
            experts_by_mlp!(forward_routed, $T, RoutedBatch);
        }

        impl<$($generics)*> ExpertsBackward<$T> for $Experts {
            type Partials = SwigluPartials<$T>;

            experts_by_mlp!(partials, input_grads, $T, Batch);
            experts_by_mlp!(partials_routed, input_grads_routed, $T, RoutedBatch);
        }
    };
    ($forward:ident, $T:ty, $Batch:ident) => {
        fn $forward(
            &self,
            ctx: &Context,
            batch: &$Batch<'_, $T>,
            out: ViewMut<'_, $T>,
        ) -> Result<SwigluSaved> {
            self.mlp().forward(ctx, batch.into(), out)
        }
    };
    ($partials:ident, $input_grads:ident, $T:ty, $Batch:ident) => {
        fn $partials(
            &self,
            ctx: &Context,
            batch: &$Batch<'_, $T>,
            saved: &SwigluSaved,
            dout: View<'_, $T>,
            dweights: ViewMut<'_, f32>,
        ) -> Result<Self::Partials> {
            self.mlp().partials(ctx, batch.into(), saved, dout, dweights)
        }

        fn $input_grads(
            &self,
            ctx: &Context,
            batch: &$Batch<'_, $T>,
            partials: &Self::Partials,
            dx: ViewMut<'_, $T>,
        ) -> Result<()> {
            self.mlp().input_grads(ctx, batch.into(), partials, dx)
        }
    };
}

experts_by_mlp!(impl[T: Float] T, for SwigluExperts<'_, T>);
experts_by_mlp!(impl[] bf16, for Fp8Experts);
