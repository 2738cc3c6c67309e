//! `swiglu`.

use fused_moe::DType::{BF16, F32};
use fused_moe::{Context, Recipe};

use crate::common::ops::{Gated, Ops, Reference};
use crate::common::{Array, Outcome, Stage, tests, tolerance};
use crate::random;

tests! {
    every_device: more_than_65535_rows,
        each_value_is_within_1e_5, subnormal_results_are_kept;
}

fn more_than_65535_rows(ctx: &Context) -> Outcome {
    let x = random::floats(F32, [66_000, 8], |r, c| (r % 97 + c) as f32 / 16.0 - 3.0);
    let input = Gated::new(&x);
    tolerance::swiglu(&Stage::tight(ctx).swiglu(input, F32)?, &Reference.swiglu(input, F32)?)
}

/// The documented bound, with no allowance for the rest of the row, wherever σ is a normal number.
fn each_value_is_within_1e_5(ctx: &Context) -> Outcome {
    let gate = |r: usize, c: usize| (r * 1024 + c) as f32 / 377.0 - 87.0;
    let x = random::floats(F32, [64, 2048], |r, c| if c < 1024 { gate(r, c) } else { 1.0 });
    let exact = random::floats(F32, [64, 1024], |r, c| {
        let g = f64::from(gate(r, c));
        (g / (1.0 + (-g).exp())) as f32
    });
    let found = Stage::tight(ctx).swiglu(Gated::new(&x), F32)?;
    tolerance::within(&found, &exact, "y", |value, _| 1e-5 * value)
}

/// σ(32) rounds to 1, so the results are exact. Their blocks' multipliers overflow.
fn subnormal_results_are_kept(ctx: &Context) -> Outcome {
    let x = Array::from_fn(BF16, [1, 32], |_, c| if c < 16 { 0x4200 } else { c as u64 % 4 });
    let (stage, input) = (&mut Stage::tight(ctx), Gated::new(&x));
    for to in [F32, BF16] {
        stage.swiglu(input, to)?.expect(&Reference.swiglu(input, to)?, "y")?;
    }
    stage
        .swiglu_fp8(input, Recipe::Paddle)?
        .expect(&Reference.swiglu_fp8(input, Recipe::Paddle)?, "y")
}
