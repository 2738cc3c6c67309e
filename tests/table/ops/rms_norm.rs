//! `rms_norm` and `rms_norm_bwd`.

use fused_moe::DType::{BF16, F32};
use fused_moe::ops::{self, RmsNormOptions};

use crate::common::gradient::{Exact, exact};
use crate::common::{Array, Outcome, Placed, Stage, tolerance, typed};
use crate::reference::rms_norm::RmsNorm;
use crate::table::cases::Case;
use crate::table::random::{floats, pick, signed};
use crate::table::traffic::{Job, Limits};
use crate::table::{Op, Run};

/// The rows on which costs are counted: enough that the last sum of the weight's gradient is a
/// small part.
const COUNTED_ROWS: usize = 64;

/// The figures that they reach, whose causes are in `suite/traffic/README.md`.
const FORWARD: Limits = Limits { traffic: 2.0, instructions: 5.15, ..Limits::USUAL };
const BACKWARD: Limits = Limits { traffic: 1.4, instructions: 6.4, ..Limits::USUAL };

pub fn rows() -> Vec<Op> {
    let backward = Op::new("rms_norm_bwd", backward)
        .bulk_in_forms("rms_norm_bwd", |job| forms(job, "rms_norm_bwd", backward, BACKWARD));
    vec![
        Op::new("rms_norm", forward)
            .bulk_in_forms("rms_norm", |job| forms(job, "rms_norm", forward, FORWARD)),
        Op { small: &["rms_norm_dweight"], ..backward },
    ]
}

fn forms(job: &mut Job<'_>, name: &str, run: Run, limits: Limits) -> Outcome {
    [F32, BF16].into_iter().try_for_each(|dtype| {
        let name = format!("{name}, {dtype}");
        let rows = if job.is_full_size { job.tokens } else { COUNTED_ROWS };
        let case = Case { rows, ..job.case([dtype; 2]) };
        job.check_with(&job.routing.clone(), limits, name, case, run)
    })
}

/// The operands, and what the gradients hold before the op adds to them. The vectors are rows,
/// whose elements no placement parts.
pub struct Operands {
    pub norm: RmsNorm,
    pub x: Array,
    pub weight: Array,
    pub dout: Array,
    pub dx: Array,
    pub dweight: Array,
}

impl Operands {
    /// Rows differ in magnitude, and in the smallest epsilon matters.
    pub fn draw(stage: &mut Stage<'_>, case: Case) -> Self {
        let rng = &mut stage.rng;
        let norm = RmsNorm { epsilon: pick(rng, &[1e-3, 0.1]), scale: pick(rng, &[1.0, -0.3]) };
        let mut draw = |dtype, rows, factors: [f32; 3]| {
            stage.draw(dtype, [rows, case.cols], |rng, dtype, shape| {
                floats(dtype, shape, |t, _| factors[t % 3] * (0.3 + signed(rng)))
            })
        };
        let dtype = case.types[0];
        Self {
            norm,
            x: draw(dtype, case.rows, [1.0, 30.0, 0.1]),
            weight: draw(F32, 1, [1.0; 3]),
            dout: draw(dtype, case.rows, [1.0; 3]),
            dx: draw(dtype, case.rows, [1.0, 0.03, 10.0]),
            dweight: draw(F32, 1, [1.0; 3]),
        }
    }

    /// Makes every fourth row padding, and leaves the row after it only its last `dout`.
    fn pad(&mut self) {
        let sign = 1 << (8 * self.dout.dtype.size() - 1);
        let nan = Array::dirty(self.x.dtype, [1, self.x.cols]).bits.remove(0);
        for (t, dout) in self.dout.bits.iter_mut().enumerate() {
            if t % 4 == 1 {
                dout.iter_mut().for_each(|bits| *bits &= sign);
                self.x.bits[t].clone_from(&nan);
            } else if t % 4 == 2 {
                dout.iter_mut().rev().skip(1).for_each(|bits| *bits = 0);
            }
        }
    }

    fn options(&self) -> RmsNormOptions {
        RmsNormOptions::new(self.norm.epsilon).scale(self.norm.scale)
    }

    pub fn forward(&self, stage: &mut Stage<'_>) -> Outcome<Array> {
        let x = stage.named("x").input(&self.x)?;
        let (weight, weight_shape) = place_vector(stage, "weight", &self.weight)?;
        let weight = weight.view().reshape(weight_shape)?;
        let mut out = stage.named("out").output(x.dtype, self.x.shape())?;
        stage.call(|ctx| {
            typed!(float T = x.dtype => {
                ops::rms_norm(ctx, x.view::<T>(), weight, out.view_mut(), self.options())
            })
        })?;
        out.read()
    }

    /// `dx` and `dweight`, of which the op is given those that are `wanted`.
    pub fn backward(&self, stage: &mut Stage<'_>, wanted: [bool; 2]) -> Outcome<[Array; 2]> {
        let x = stage.named("x").input(&self.x)?;
        let (weight, weight_shape) = place_vector(stage, "weight", &self.weight)?;
        let weight = weight.view().reshape(weight_shape)?;
        let dout = stage.named("dout").input(&self.dout)?;
        let mut dx = stage.named("dx").in_place(&self.dx)?;
        let (mut dweight, dweight_shape) = place_vector(stage, "dweight", &self.dweight)?;
        stage.call(|ctx| {
            let dweight = wanted[1].then_some(dweight.view_mut().reshape(dweight_shape)?);
            typed!(float T = x.dtype => {
                let dx = wanted[0].then_some(dx.view_mut::<T>());
                ops::rms_norm_bwd(ctx, x.view(), weight, dout.view(), dx, dweight, self.options())
            })
        })?;
        Ok([dx.read()?, dweight.read()?])
    }

    pub fn exact_forward(&self, x: &Exact, weight: &Exact) -> Exact {
        x.iter().map(|x| self.norm.forward(x, &weight[0])).collect()
    }
}

/// Places a row, and gives the shape in which the op is to get it: a column, unless a probe has
/// spoiled it.
fn place_vector(stage: &mut Stage<'_>, name: &str, row: &Array) -> Outcome<(Placed, [usize; 2])> {
    if stage.probe.is_none() {
        return Ok((stage.in_place(row)?, [row.cols, 1]));
    }
    let placed = stage.named(name).input(&Array::blank(F32, [row.cols, 1]))?;
    let shape = placed.shape;
    Ok((placed, shape))
}

/// Within one rounding to its type, and the error of sums whose terms are as large as `floor` or as
/// the row's largest value.
fn expect_close(found: &Array, wanted: &Exact, name: &str, floor: f32) -> Outcome {
    let wanted = floats(F32, found.shape(), |r, c| wanted[r][c] as f32);
    let rounding = if found.dtype == BF16 { 2f32.powi(-8) } else { 0.0 };
    tolerance::within(found, &wanted, name, |value, largest| {
        rounding * value + 1e-5 * largest.max(floor)
    })
}

pub fn forward(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let operands = Operands::draw(stage, case);
    stage.least_bytes(case.cols * (2 * case.rows * case.types[0].size() + 4));
    let out = operands.forward(stage)?;
    stage.verify(|_| {
        let wanted = operands.exact_forward(&exact(&operands.x), &exact(&operands.weight));
        expect_close(&out, &wanted, "out", 0.0)
    })
}

pub fn backward(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let mut operands = Operands::draw(stage, case);
    if stage.probe.is_none() {
        operands.pad();
    } else if case.rows == COUNTED_ROWS {
        // Where traffic is counted a blank is zeros, whose rows the op would skip.
        operands.dout = floats(case.types[0], case.shape(), |_, _| 1.0);
    }
    stage.least_bytes(case.cols * (4 * case.rows * case.types[0].size() + 12));
    stage.warm_scratch([case.rows.div_ceil(4), case.cols])?;
    let both = operands.backward(stage, [true, true])?;
    stage.verify(|stage| {
        let x = exact(&operands.x);
        let weight = exact(&operands.weight);
        let mut dx = exact(&operands.dx);
        let mut dweight = exact(&operands.dweight);
        for (t, dout) in exact(&operands.dout).iter().enumerate() {
            operands.norm.backward(&x[t], &weight[0], dout, &mut dx[t], &mut dweight[0]);
        }
        // With few columns the terms of dx may all cancel.
        expect_close(&both[0], &dx, "dx", if case.cols < 8 { 10.0 } else { 0.0 })?;
        expect_close(&both[1], &dweight, "dweight", (case.rows as f32).sqrt())?;

        let only = stage.rng.usize(..2);
        let alone = operands.backward(stage, [only == 0, only == 1])?;
        alone[only].expect_bits(&both[only], "a gradient by itself")
    })
}
