use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::ensure;
use super::memory::expect_float;
use crate::interop::DynLayer;

/// The tensors of one MoE block, as transformers holds them. Those that are variables are trained,
/// and the others cost no gradient.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weights {
    /// `[E, H]`, for the experts of all ranks. It may be f32 beside bf16 experts.
    pub router: Tensor,
    /// `[E, 2I, H]` with the gate first, for this rank's experts. Its type is that of the tokens.
    pub gate_up: Tensor,
    /// `[E, H, I]`, for this rank's experts.
    pub down: Tensor,
}

impl Weights {
    /// Shares the tensors, and copies nothing.
    pub fn new(router: &Tensor, gate_up: &Tensor, down: &Tensor) -> Self {
        Self { router: router.clone(), gate_up: gate_up.clone(), down: down.clone() }
    }

    /// Gets `gate.weight`, `experts.gate_up_proj` and `experts.down_proj`, as transformers 5 names
    /// them. New ones are drawn with a deviation of 0.02.
    pub fn from_builder(
        experts: usize,
        hidden: usize,
        inner: usize,
        builder: VarBuilder<'_>,
    ) -> Result<Self> {
        Self::part_from_builder(experts, experts, hidden, inner, builder)
    }

    /// The same for a rank that holds `own` of the experts. The builder's tensors are this rank's, as
    /// those of a `VarMap` are. [`State::load`](super::State::load) then gives each rank its part.
    pub fn part_from_builder(
        experts: usize,
        own: usize,
        hidden: usize,
        inner: usize,
        builder: VarBuilder<'_>,
    ) -> Result<Self> {
        let init = Init::Randn { mean: 0.0, stdev: 0.02 };
        Ok(Self {
            router: builder.get_with_hints((experts, hidden), "gate.weight", init)?,
            gate_up: builder.get_with_hints(
                (own, 2 * inner, hidden),
                "experts.gate_up_proj",
                init,
            )?,
            down: builder.get_with_hints((own, hidden, inner), "experts.down_proj", init)?,
        })
    }

    pub(super) fn named(&self) -> [(&str, &Tensor); 3] {
        [("router", &self.router), ("gate_up", &self.gate_up), ("down", &self.down)]
    }

    pub(super) fn check(&self, layer: &DynLayer) -> Result<()> {
        for ((name, tensor), spec) in self.named().into_iter().zip(&layer.spec().tensors) {
            expect_float("MoeLayer", name, tensor.dtype())?;
            layer.expect_shape(name, spec, tensor.dims())?;
            let is_here = tensor.device().same_device(self.router.device());
            ensure!(is_here, "MoeLayer: `{name}` is not on the device of `router`");
            ensure!(
                tensor.is_variable() || !tensor.track_op(),
                "MoeLayer: `{name}` is computed from variables, and would not follow them: detach it \
                 here, and give it to `with_weights` in each step"
            );
        }
        let [up, down] = [&self.gate_up, &self.down].map(|tensor| tensor.dtype().as_str());
        ensure!(up == down, "MoeLayer: `gate_up` is {up}, but `down` is {down}");
        Ok(())
    }
}
