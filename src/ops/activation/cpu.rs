//! The arithmetic of the activations and their gradients, a pack at a time.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::{Activation, Function, WeightSide};
use crate::device::cpu::{self, Format, LaneOrder, Pack, QUANT_BLOCK, Sink, lanewise};

/// How many gates [`RowActivation::prepare`] takes at a time.
pub(crate) const SIGMOID_CHUNK: usize = 2 * QUANT_BLOCK;

/// Whether kernels need their `GENERAL` form. The other is SwiGLU without options.
pub(crate) fn is_general(activation: Activation, side: WeightSide) -> bool {
    activation != Activation::swiglu() || side == WeightSide::Input
}

/// An activation along a row.
///
/// With 16 registers, a loop that does all the arithmetic spills, and is too long for the CPU to
/// overlap its rounds. So below AVX-512 the exponentials have a loop of their own.
#[repr(C, align(64))]
pub(crate) struct RowActivation<S, const GENERAL: bool> {
    denominators: [f32; SIGMOID_CHUNK],
    simd: S,
    activation: Activation,
    side: WeightSide,
    /// That of the current row.
    pub weight: f32,
}

/// What [`RowActivation::differentiate`] gives.
pub(crate) struct PackGrads<S: Simd> {
    pub dgate: Pack<S>,
    pub dup: Pack<S>,
    /// Each column's part of the weight's gradient.
    pub dweight: Pack<S>,
    /// The forward result.
    pub y: Pack<S>,
}

impl<S: Simd, const GENERAL: bool> RowActivation<S, GENERAL> {
    const STAGED: bool = S::u8s::LEN < 64;

    #[inline(always)]
    pub fn new(simd: S, activation: Activation, side: WeightSide) -> Self {
        Self { denominators: [1.0; SIGMOID_CHUNK], simd, activation, side, weight: 1.0 }
    }

    /// Comes before each chunk, with the gates from there on.
    #[inline(always)]
    pub fn prepare<X: Format>(&mut self, gate: &[X]) {
        if !Self::STAGED || self.is_relu2() {
            return;
        }
        let order = LaneOrder::best_for::<X>(self.simd);
        let len = Pack::<S>::LEN;
        let mut spare = MaybeUninit::uninit();
        let gates = cpu::padded::<X, SIGMOID_CHUNK>(gate, &mut spare);
        for number in 0..gate.len().min(SIGMOID_CHUNK).div_ceil(len) {
            let g = self.clamped_gate(self.weighted(order.load(&gates[number * len..][..len])));
            let denominator = self.sigmoid_input(g).denominator(self.simd);
            Sink::new(&mut self.denominators[number * len..][..len]).push(denominator);
        }
    }

    /// The result for the pack at this column. Without a gate, `gate` is the input, and `up` is
    /// ignored.
    #[inline(always)]
    pub fn activate(&self, col: usize, gate: Pack<S>, up: Pack<S>) -> Pack<S> {
        let weight = self.output_weight();
        let g = self.clamped_gate(self.weighted(gate));
        let u = self.clamped_up(self.weighted(up));
        let factor = self.factor(col, g);
        lanewise!(g, factor, u => g * factor * u * weight)
    }

    /// The gradients of [`activate`](Self::activate), where `dy` is that of its result.
    #[inline(always)]
    pub fn differentiate(
        &self,
        col: usize,
        gate: Pack<S>,
        up: Pack<S>,
        dy: Pack<S>,
    ) -> PackGrads<S> {
        let weight = self.output_weight();
        let weighted_gate = self.weighted(gate);
        let weighted_up = self.weighted(up);
        let g = self.clamped_gate(weighted_gate);
        let u = self.clamped_up(weighted_up);
        let factor = self.factor(col, g);
        let h = lanewise!(g, factor => g * factor);
        let slope = self.slope(g, h);

        let d = lanewise!(dy => dy * weight);
        let to_gate = self.passed(d, weighted_gate);
        let to_up = self.passed(d, lanewise!(weighted_up => weighted_up.abs()));
        let dgate = lanewise!(to_gate, u, factor, slope => to_gate * u * factor * slope);
        let dup = lanewise!(to_up, h => to_up * h);
        let dweight = match self.weights_input() {
            false => lanewise!(dy, h, u => dy * (h * u)),
            true if self.is_gated() => lanewise!(dgate, gate, dup, up => dgate * gate + dup * up),
            true => lanewise!(dgate, gate => dgate * gate),
        };
        let y = lanewise!(h, u => h * u * weight);
        PackGrads { dgate: self.weighted(dgate), dup: self.weighted(dup), dweight, y }
    }

    /// `f(g) / g`, for the pack at this column.
    #[inline(always)]
    fn factor(&self, col: usize, g: Pack<S>) -> Pack<S> {
        if self.is_relu2() {
            return lanewise!(g => cpu::at_least::<S>(g, 0.0));
        }
        if !Self::STAGED {
            return self.sigmoid_input(g).sigmoid(self.simd);
        }
        let denominator = f32::widen(self.simd, &self.denominators[col % SIGMOID_CHUNK..]);
        lanewise!(denominator => denominator.recip())
    }

    /// `f′(g) / factor`, where `h` is `f(g)`.
    #[inline(always)]
    fn slope(&self, g: Pack<S>, h: Pack<S>) -> Pack<S> {
        if self.is_relu2() {
            return Pack::splat(self.simd, 2.0);
        }
        if !GENERAL {
            return lanewise!(g, h => g - h + 1.0);
        }
        let [a, b] = self.activation.sigmoid_coefficients();
        lanewise!(g, h => (g * (3.0 * b) * g + a) * (g - h) + 1.0)
    }

    #[inline(always)]
    fn sigmoid_input(&self, g: Pack<S>) -> Pack<S> {
        match self.activation.sigmoid_coefficients() {
            _ if !GENERAL => g,
            [a, 0.0] => lanewise!(g => g * a),
            [a, b] => lanewise!(g => g * (g * b * g + a)),
        }
    }

    #[inline(always)]
    fn weighted(&self, input: Pack<S>) -> Pack<S> {
        if self.weights_input() { lanewise!(input => input * self.weight) } else { input }
    }

    #[inline(always)]
    fn clamped_gate(&self, gate: Pack<S>) -> Pack<S> {
        let limit = self.activation.limit;
        if GENERAL { lanewise!(gate => cpu::at_most::<S>(gate, limit)) } else { gate }
    }

    /// With its offset, or 1 if there is no up.
    #[inline(always)]
    fn clamped_up(&self, up: Pack<S>) -> Pack<S> {
        let Activation { limit, up_offset, .. } = self.activation;
        if !GENERAL {
            return up;
        }
        if !self.is_gated() {
            return Pack::splat(self.simd, 1.0);
        }
        let u = lanewise!(up => cpu::at_least::<S>(cpu::at_most::<S>(up, limit), -limit));
        // Adding zero would change the sign of −0.
        if up_offset == 0.0 { u } else { lanewise!(u => u + up_offset) }
    }

    /// What the clamp lets through of a gradient. A product with zero, unlike a plain zero, keeps
    /// NaN.
    #[inline(always)]
    fn passed(&self, gradient: Pack<S>, input: Pack<S>) -> Pack<S> {
        if !GENERAL {
            return gradient;
        }
        let limit = self.activation.limit;
        lanewise!(gradient, input => input.simd_gt(limit).select(gradient * 0.0, gradient))
    }

    #[inline(always)]
    fn output_weight(&self) -> f32 {
        if self.weights_input() { 1.0 } else { self.weight }
    }

    #[inline(always)]
    fn weights_input(&self) -> bool {
        GENERAL && self.side == WeightSide::Input
    }

    #[inline(always)]
    fn is_gated(&self) -> bool {
        !GENERAL || self.activation.is_gated()
    }

    #[inline(always)]
    fn is_relu2(&self) -> bool {
        GENERAL && self.activation.function == Function::Relu2
    }
}
