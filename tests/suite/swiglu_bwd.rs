//! `swiglu_bwd` and `swiglu_bwd_in_place`.

use fused_moe::Context;
use fused_moe::DType::{BF16, F32};

use crate::cases::for_all;
use crate::common::ops::{Backward, Gated, Outputs};
use crate::common::{Array, Outcome, Placement, Stage, tests};
use crate::random::{floats, signed};
use crate::table::ops::swiglu::{expect_gradients, with_dy};

tests! {
    every_device: every_form_has_the_same_bits, more_than_65535_rows,
        long_rows_have_the_same_bits_in_any_place, the_clamp_blocks_only_what_is_beyond_it,
        the_slope_of_a_huge_gate_is_one;
}

/// Also shows that nothing is written from the row to stop at, or where it was not asked for.
fn every_form_has_the_same_bits(ctx: &Context) -> Outcome {
    for_all(ctx, |stage, case| {
        with_dy(stage, case, |stage, input, dy| {
            let all = stage.swiglu_bwd(input, dy, Outputs::ALL)?;
            let live = input.stop_at.map_or(case.rows, |rows| rows.min(case.rows));
            let expect = |found: &Array, all: &Array, before: Option<&Array>, asked, name| {
                let written = if asked { live } else { 0 };
                let dirty = Array::dirty(all.dtype, all.shape());
                let [found_rest, rest] =
                    [found, before.unwrap_or(&dirty)].map(|array| array.slice(written..case.rows));
                found_rest.expect_bits(&rest, &format!("the rest of {name}"))?;
                found.slice(0..written).expect(&all.slice(0..written), name)
            };
            let (dweights, y) = (stage.rng.bool(), stage.rng.bool());
            for (outputs, before, y) in [
                (Outputs::Apart { dweights, y }, [None; 2], y),
                (Outputs::InPlace { dweights }, [Some(input.x), Some(dy)], true),
            ] {
                let found = stage.swiglu_bwd(input, dy, outputs)?;
                expect(&found.dx, &all.dx, before[0], true, "dx")?;
                expect(&found.y, &all.y, before[1], y, "y")?;
                expect(&found.dweights, &all.dweights, None, dweights, "dweights")?;
            }
            Ok(())
        })
    })
}

fn more_than_65535_rows(ctx: &Context) -> Outcome {
    let x = floats(F32, [66_000, 8], |r, c| (r % 97 + c) as f32 / 16.0 - 3.0);
    let dy = floats(F32, [66_000, 4], |r, c| ((r + c) % 7) as f32 - 2.5);
    let found = Stage::tight(ctx).swiglu_bwd(Gated::new(&x), &dy, Outputs::ALL)?;
    expect_gradients(&found, Gated::new(&x), &dy)
}

/// These rows have more strips than a block has warps, and no special value to hide their sums.
fn long_rows_have_the_same_bits_in_any_place(ctx: &Context) -> Outcome {
    let (mut rng, cols) = (fastrand::Rng::with_seed(1), 17 * 512 + 8);
    [BF16, F32].into_iter().try_for_each(|dtype| {
        let [x, dy] =
            [2 * cols, cols].map(|cols| floats(dtype, [3, cols], |_, _| signed(&mut rng)));
        let run =
            |placement| Stage::new(ctx, placement, 1).swiglu_bwd(Gated::new(&x), &dy, Outputs::ALL);
        let (tight, skewed) = (run(Placement::Tight)?, run(Placement::Skewed)?);
        expect_gradients(&tight, Gated::new(&x), &dy)?;
        skewed.dweights.expect_bits(&tight.dweights, "dweights")
    })
}

fn the_clamp_blocks_only_what_is_beyond_it(ctx: &Context) -> Outcome {
    let (beyond, nan) = (2f32.next_up(), f32::NAN);
    // The gate, up and dy; then 0, 1 or NaN for a gradient that is zero, another number or NaN.
    let cases = [
        ([2.0, 2.0, 1.0], [1.0, 1.0]),
        ([-beyond, -2.0, 1.0], [1.0, 1.0]),
        ([beyond, 1.0, 1.0], [0.0, 1.0]),
        ([1.0, beyond, 1.0], [1.0, 0.0]),
        ([f32::INFINITY, -beyond, 1.0], [0.0, 0.0]),
        ([nan, beyond, 1.0], [nan, nan]),
        ([beyond, nan, 1.0], [nan, 1.0]),
        ([beyond, beyond, nan], [nan, nan]),
    ];
    let x = floats(F32, [cases.len(), 2], |r, c| cases[r].0[c]);
    let dy = floats(F32, [cases.len(), 1], |r, _| cases[r].0[2]);
    let input = Gated { clamp: Some(2.0), ..Gated::new(&x) };
    let dx = Stage::tight(ctx).swiglu_bwd(input, &dy, Outputs::ALL)?.dx.floats();
    let kinds =
        floats(F32, x.shape(), |r, c| if dx[r][c] == 0.0 { 0.0 } else { dx[r][c].signum().abs() });
    kinds.expect(&floats(F32, x.shape(), |r, c| cases[r].1[c]), "the kind of dx")
}

/// `(1 + g) − h` would round to zero here.
fn the_slope_of_a_huge_gate_is_one(ctx: &Context) -> Outcome {
    let (x, dy) = (Array::of_floats(F32, 2, &[vec![1e9, 3.0]]), floats(F32, [1, 1], |_, _| 1.0));
    let dx = Stage::tight(ctx).swiglu_bwd(Gated::new(&x), &dy, Outputs::ALL)?.dx;
    dx.expect(&Array::of_floats(F32, 2, &[vec![3.0, 1e9]]), "dx")
}
