//! The input and the options of SwiGLU on a device, for its forward and backward ops.

use fused_moe::Element;
use fused_moe::ops::{GateUp, GateUpMut, Plan, SwigluOptions};

use super::{Array, Gated, Outcome};
use crate::common::probe::Purpose;
use crate::common::{Placed, Stage};

/// A gate and up, in one matrix or in two.
pub struct PlacedGateUp(Placed, Option<Placed>);

impl PlacedGateUp {
    pub fn view<T: Element>(&self) -> GateUp<'_, T> {
        match self {
            Self(gate, Some(up)) => (gate.view::<T>(), up.view::<T>()).into(),
            Self(both, None) => both.view().into(),
        }
    }

    pub fn view_mut<T: Element>(&mut self) -> GateUpMut<'_, T> {
        match self {
            Self(gate, Some(up)) => (gate.view_mut::<T>(), up.view_mut::<T>()).into(),
            Self(both, None) => both.view_mut().into(),
        }
    }

    /// Both, side by side.
    pub fn read(&self) -> Outcome<Array> {
        let mut both = self.0.read()?;
        if let Some(up) = &self.1 {
            both.bits.iter_mut().zip(up.read()?.bits).for_each(|(gate, up)| gate.extend(up));
            both.cols *= 2;
        }
        Ok(both)
    }
}

/// What [`SwigluOptions`] borrow.
pub struct PlacedOptions {
    weights: Option<Placed>,
    clamp: Option<f32>,
    plan: Option<Plan>,
}

impl PlacedOptions {
    pub fn get(&self) -> SwigluOptions<'_> {
        let options = self.plan.iter().fold(SwigluOptions::default(), SwigluOptions::stop_at);
        let options = self.clamp.into_iter().fold(options, SwigluOptions::clamp);
        self.weights.iter().map(Placed::view).fold(options, SwigluOptions::weights)
    }
}

impl Stage<'_> {
    /// Places `x` whole or, as often, its two halves apart.
    pub(super) fn gate_up(
        &mut self,
        name: &str,
        x: &Array,
        place: impl Fn(&mut Self, &Array) -> Outcome<Placed>,
    ) -> Outcome<PlacedGateUp> {
        let apart = matches!(self.purpose(), Some(Purpose::Arguments(_))) && self.with_optional();
        if self.vary(!apart, |rng| rng.bool()) {
            return Ok(PlacedGateUp(place(self.named(name), x)?, None));
        }
        let shape = [x.rows(), x.cols / 2];
        let [gate, up] = [0, shape[1]].map(|first| {
            self.draw(x.dtype, shape, |_, _, _| {
                Array::from_fn(x.dtype, shape, |r, c| x.bits[r][first + c])
            })
        });
        let gate = place(self.named(name), &gate)?;
        Ok(PlacedGateUp(gate, Some(place(self.named(format!("{name}.1")), &up)?)))
    }

    pub(super) fn swiglu_options(&mut self, input: Gated<'_>) -> Outcome<PlacedOptions> {
        let weights = self.optional_input("weights", input.weights)?;
        Ok(PlacedOptions { weights, clamp: input.clamp, plan: self.limit(input.stop_at)? })
    }
}
