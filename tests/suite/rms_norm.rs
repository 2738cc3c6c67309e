//! `rms_norm` and `rms_norm_bwd`, beyond their rows of the table.

use fused_moe::DType::{BF16, F32};
use fused_moe::ops::{self, RmsNormOptions};
use fused_moe::{Context, Matrix};

use crate::arguments::refused;
use crate::cases::Case;
use crate::common::gradient::{self, exact};
use crate::common::{Outcome, Stage, tests};
use crate::random::floats;
use crate::reference::rms_norm::RmsNorm;
use crate::table::ops::rms_norm::{Operands, backward, forward};

tests! {
    every_device: rows_too_long_for_registers, many_chunks_of_rows,
        the_gradients_match_finite_differences, placement_changes_no_bit, bad_arguments_are_refused;
}

fn check(stage: &mut Stage<'_>, case: Case) -> Outcome {
    forward(stage, case)?;
    backward(stage, case)
}

fn rows_too_long_for_registers(ctx: &Context) -> Outcome {
    for dtype in [F32, BF16] {
        for cols in [8192, 8193, 8192 + 520] {
            Case { rows: 6, cols, types: [dtype; 2], ..Case::PLAIN }.run(ctx, check)?;
        }
    }
    Ok(())
}

fn many_chunks_of_rows(ctx: &Context) -> Outcome {
    Case { rows: 2100, cols: 40, ..Case::PLAIN }.run(ctx, check)
}

fn the_gradients_match_finite_differences(ctx: &Context) -> Outcome {
    Case { types: [F32; 2], ..Case::PLAIN }.run(ctx, |stage, case| {
        let mut operands = Operands::draw(stage, case);
        operands.norm = RmsNorm { epsilon: 0.01, scale: 0.7 };
        operands.dx = floats(F32, case.shape(), |_, _| 0.0);
        operands.dweight = operands.dx.slice(0..1);
        let [dx, dweight] = operands.backward(stage, [true, true])?;
        let Operands { x, weight, dout, .. } = &operands;
        gradient::expect(&dx, "dx", x, dout, |x| operands.exact_forward(x, &exact(weight)))?;
        gradient::expect(&dweight, "dweight", weight, dout, |weight| {
            operands.exact_forward(&exact(x), weight)
        })
    })
}

fn placement_changes_no_bit(ctx: &Context) -> Outcome {
    for dtype in [F32, BF16] {
        let case = Case { rows: 3, cols: 1040, types: [dtype; 2], ..Case::PLAIN };
        let tight = &mut Stage::tight(ctx);
        let operands = Operands::draw(tight, case);
        let out = operands.forward(tight)?;
        let [dx, dweight] = operands.backward(tight, [true, true])?;
        case.run_everywhere(ctx, |stage, _| {
            operands.forward(stage)?.expect_bits(&out, "out")?;
            let found = operands.backward(stage, [true, true])?;
            found[0].expect_bits(&dx, "dx")?;
            found[1].expect_bits(&dweight, "dweight")
        })?;
    }
    Ok(())
}

fn bad_arguments_are_refused(ctx: &Context) -> Outcome {
    let x = Matrix::<f32>::zeros(ctx, [3, 2])?;
    let weight = Matrix::zeros(ctx, [2, 1])?;
    let mut out = Matrix::zeros(ctx, [3, 2])?;
    let sound = RmsNormOptions::new(1e-6);
    for (options, problem) in [
        (RmsNormOptions::new(-1.0), "`epsilon` is -1, expected a finite number from 0 up"),
        (RmsNormOptions::new(f32::NAN), "`epsilon` is NaN"),
        (sound.scale(f32::INFINITY), "`scale` is inf, expected a finite number"),
    ] {
        refused(ops::rms_norm(ctx, &x, &weight, &mut out, options), problem);
    }
    let gapped = x.view().slice_rows(..2)?.slice_cols(..1)?;
    refused(ops::rms_norm(ctx, &x, gapped, &mut out, sound), "`weight` has a stride of 2");
    let gapped = Some(out.view_mut().slice_rows(..2)?.slice_cols(..1)?);
    let result = ops::rms_norm_bwd(ctx, &x, &weight, &x, None, gapped, sound);
    refused(result, "`dweight` has a stride of 2");
    Ok(())
}
