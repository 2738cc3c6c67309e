//! Calling an op for something other than its values: its argument checks, its traffic or its time.
//!
//! A case of `tests/table` is written once, for a [`Stage`]. Without a probe, the stage draws random
//! inputs and options, and the results are compared with the reference. With one, the options are
//! fixed, floating-point inputs are [blank](Array::blank), and the probe's meter makes the call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use fused_moe::{Context, DType, Float, Matrix, ViewMut, ops};

use super::ops::Routing;
use super::{Array, Outcome, Stage};

/// A call of an op, which can be repeated.
pub type Call<'a> = dyn FnMut() -> fused_moe::Result<()> + 'a;

/// Makes a call, of which it also gets the least bytes that it must read and write.
pub type Meter<'a> = dyn FnMut(&mut Call<'_>, usize) -> Outcome + 'a;

pub struct Probe<'a> {
    pub purpose: Purpose<'a>,
    pub routing: &'a Routing,
    /// Whether the op also gets its optional operands, such as a padding mask.
    pub with_optional: bool,
    pub meter: &'a mut Meter<'a>,
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Spoils the argument of this name, if any, and notes whether an operand is written.
    Arguments(Option<(&'a str, Flaw<'a>)>),
    /// Inputs are zeros, which cost the simulator nothing to make.
    Traffic,
    Time,
}

#[derive(Clone, Copy)]
pub enum Flaw<'a> {
    Shape([usize; 2]),
    /// It lies in the memory of this other context.
    Memory(&'a Context),
}

/// What a case has told its stage.
#[derive(Default)]
pub struct Notes {
    /// Each with its shape, unless it is no matrix.
    pub arguments: Vec<(String, Option<[usize; 2]>)>,
    pub(super) next_name: Option<String>,
    pub(super) least_bytes: usize,
    pub(super) written: Arc<AtomicBool>,
}

impl Notes {
    /// Whether any operand has changed, under [`Purpose::Arguments`].
    pub fn was_written(&self) -> bool {
        self.written.load(Ordering::Relaxed)
    }
}

impl<'a> Stage<'a> {
    pub fn probed(ctx: &'a Context, probe: Probe<'a>) -> Self {
        Self { probe: Some(probe), ..Self::tight(ctx) }
    }

    /// Says what the op's errors call the next operand.
    pub fn named(&mut self, name: impl Into<String>) -> &mut Self {
        self.notes.next_name = Some(name.into());
        self
    }

    /// For an operand that the op may not get.
    pub fn named_if(&mut self, is_passed: bool, name: &str) -> &mut Self {
        if is_passed { self.named(name) } else { self }
    }

    /// The context on which to make an argument that is no matrix, such as a plan.
    pub fn context_of(&mut self, name: &str) -> &'a Context {
        self.notes.arguments.push((name.into(), None));
        match self.flaw_of(name) {
            Some(Flaw::Memory(other)) => other,
            _ => self.ctx,
        }
    }

    /// The context and the shape of the next operand, after its flaw.
    pub(super) fn next_operand(&mut self, shape: [usize; 2]) -> (&'a Context, [usize; 2]) {
        let Some(name) = self.notes.next_name.take() else { return (self.ctx, shape) };
        let flaw = self.flaw_of(&name);
        self.notes.arguments.push((name, Some(shape)));
        match flaw {
            Some(Flaw::Shape(wrong)) => (self.ctx, wrong),
            Some(Flaw::Memory(other)) => (other, shape),
            None => (self.ctx, shape),
        }
    }

    fn flaw_of(&self, name: &str) -> Option<Flaw<'a>> {
        match self.purpose()? {
            Purpose::Arguments(Some((spoiled, flaw))) if spoiled == name => Some(flaw),
            _ => None,
        }
    }

    pub fn purpose(&self) -> Option<Purpose<'a>> {
        self.probe.as_ref().map(|probe| probe.purpose)
    }

    /// Whether a probe asks for the op's optional operands.
    pub fn with_optional(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.with_optional)
    }

    /// A random choice, or `fixed` under a probe.
    pub fn vary<T>(&mut self, fixed: T, draw: impl FnOnce(&mut Rng) -> T) -> T {
        if self.probe.is_some() { fixed } else { draw(&mut self.rng) }
    }

    /// The same for an option, which a probe may leave out.
    pub fn optional<T>(&mut self, fixed: T, draw: impl FnOnce(&mut Rng) -> Option<T>) -> Option<T> {
        self.vary(self.with_optional().then_some(fixed), draw)
    }

    /// Random values, or a blank under a probe.
    pub fn draw(
        &mut self,
        dtype: DType,
        shape: [usize; 2],
        values: impl FnOnce(&mut Rng, DType, [usize; 2]) -> Array,
    ) -> Array {
        self.vary(Array::blank(dtype, shape), |rng| values(rng, dtype, shape))
    }

    /// States what the next call must read and write, at least.
    pub fn least_bytes(&mut self, bytes: usize) {
        self.notes.least_bytes = bytes;
    }

    /// Leaves so many floats in the scratch pool, as an earlier call of the op would have. The count
    /// of its traffic then demands that it allocates no more.
    pub fn warm_scratch(&self, shape: [usize; 2]) -> Outcome {
        if let Some(Purpose::Traffic) = self.purpose() {
            Matrix::<f32>::scratch(self.ctx, shape).map(drop)?;
        }
        Ok(())
    }

    /// Calls the op that is under test.
    pub fn call(&mut self, mut op: impl FnMut(&Context) -> fused_moe::Result<()>) -> Outcome {
        let ctx = self.ctx;
        match &mut self.probe {
            Some(probe) => (probe.meter)(&mut || op(ctx), self.notes.least_bytes),
            None => self.settle(op(ctx)),
        }
    }

    /// Compares results with the reference, unless a probe has made the call.
    pub fn verify(&mut self, compare: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        if self.probe.is_some() { Ok(()) } else { compare(self) }
    }
}

/// Writes values of about unit variance, each the sum of four uniform ones. They repeat every few
/// million.
pub fn fill_gaussian<T: Float>(ctx: &Context, out: ViewMut<'_, T>) -> Outcome {
    let [rows, cols] = out.shape();
    if rows == 0 || cols == 0 {
        return Ok(());
    }
    let mut rng = Rng::with_seed(1);
    let period = rows.min((1usize << 21).div_ceil(cols));
    let normal = |_| ((0..4).map(|_| rng.f32()).sum::<f32>() - 2.0) * 3f32.sqrt();
    let tile =
        Matrix::from_slice(ctx, &Vec::from_iter((0..period * cols).map(normal)), [period, cols])?;
    let tiles =
        (0..rows).step_by(period).map(|row| tile.view().slice_rows(..period.min(rows - row)));
    Ok(ops::merge_subbatch_cast(ctx, tiles.collect::<Result<Vec<_>, _>>()?, out)?)
}
