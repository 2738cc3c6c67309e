//! `bias_grad` and `bias_row_weights_grad`, beyond their rows of the table.

use fastrand::Rng;
use fused_moe::ops::{self, BiasOptions, Groups};
use fused_moe::{Context, ErrorKind, Matrix};

use crate::arguments::refused;
use crate::cases::Case;
use crate::common::{Outcome, expect_error, tests};
use crate::random::signed;
use crate::table::ops::bias::{Kind, bias_grad, row_weights_grad};

tests! {
    every_device: groups_of_many_chunks, the_sum_has_the_documented_order_anywhere,
        bad_offsets_are_reported, bad_options_are_refused;
}

fn groups_of_many_chunks(ctx: &Context) -> Outcome {
    for kind in [Kind::Offsets, Kind::Whole, Kind::Plan, Kind::Gathered] {
        Case { rows: 1500, cols: 24, experts: 3, topk: 2, ..Case::PLAIN }.run(
            ctx,
            |stage, case| {
                bias_grad(stage, case, kind)?;
                row_weights_grad(stage, case, kind)
            },
        )?;
    }
    Ok(())
}

/// The same rows are the second of three groups, from several rows on.
fn the_sum_has_the_documented_order_anywhere(ctx: &Context) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    let mut draw = |len| Vec::from_iter((0..len).map(|_| signed(rng) * 2f32.powi(rng.i32(-8..8))));
    let count = 10 * 112 + 77;
    for cols in [4, 3] {
        let values = draw(count * cols);
        let weights = draw(count);
        let column_sum = |col: usize| {
            let mut running = [0.0f32; 8];
            for (i, first) in (0..count).step_by(112).enumerate() {
                let chunk = first..count.min(first + 112);
                running[i % 8] += chunk.map(|r| values[r * cols + col] * weights[r]).sum::<f32>();
            }
            running.iter().sum::<f32>()
        };
        let wanted = Vec::from_iter((0..cols).map(column_sum));
        for first in [0, 1, 127, 300] {
            let rows = first + count + 5;
            let dout = [draw(first * cols), values.clone(), draw(5 * cols)].concat();
            let dout = Matrix::from_slice(ctx, &dout, [rows, cols])?;
            let row_weights = [draw(first), weights.clone(), draw(5)].concat();
            let row_weights = Matrix::from_slice(ctx, &row_weights, [rows, 1])?;
            let offsets = [0, first, first + count, rows].map(|row| row as i32);
            let offsets = Matrix::from_slice(ctx, &offsets, [4, 1])?;
            let mut dbias = Matrix::zeros(ctx, [3, cols])?;
            let options = BiasOptions::default().row_weights(&row_weights);
            ops::bias_grad(ctx, &dout, Groups::from_offsets(&offsets), &mut dbias, options)?;
            assert_eq!(dbias.to_vec(ctx)?[cols..2 * cols], wanted);
        }
    }
    Ok(())
}

/// A warp sees 32 groups at a time, and the first group has rows.
fn bad_offsets_are_reported(ctx: &Context) -> Outcome {
    let dout = Matrix::<f32>::zeros(ctx, [600, 4])?;
    let mut bias = Matrix::zeros(ctx, [40, 4])?;
    let mut drow_weights = Matrix::zeros(ctx, [600, 1])?;
    let options = BiasOptions::default();
    for group in [0, 39] {
        for end in [-1, 601, i32::MAX] {
            let offset = |e| if e == group + 1 { end } else { 15 * e };
            let offsets = Matrix::from_slice(ctx, &Vec::from_iter((0..=40).map(offset)), [41, 1])?;
            let groups = Groups::from_offsets(&offsets);
            let expect_fault = |result: fused_moe::Result<()>| {
                let problem = format!("`groups` has offsets for group {group} that descend");
                expect_error(result.and_then(|()| ctx.wait()), ErrorKind::Index, &[&problem])?;
                anyhow::Ok(ctx.clear_fault()?)
            };
            expect_fault(ops::bias_grad(ctx, &dout, groups, &mut bias, options))?;
            let out = &mut drow_weights;
            expect_fault(ops::bias_row_weights_grad(ctx, &dout, &bias, groups, out, options))?;
        }
    }
    Ok(())
}

fn bad_options_are_refused(ctx: &Context) -> Outcome {
    let dout = Matrix::<f32>::zeros(ctx, [3, 1])?;
    let mut bias = Matrix::zeros(ctx, [1, 1])?;
    let mut out = Matrix::zeros(ctx, [3, 1])?;
    let plain = BiasOptions::default();
    let result = ops::bias_grad(ctx, &dout, Groups::whole(3), &mut bias, plain.gather());
    refused(result, "only the groups of a plan can gather");
    refused(ops::bias_grad(ctx, &dout, Groups::whole(4), &mut bias, plain), "has 4 rows");
    let weighted = plain.row_weights(&dout);
    let result =
        ops::bias_row_weights_grad(ctx, &dout, &bias, Groups::whole(3), &mut out, weighted);
    refused(result, "`row_weights` play no part");
    Ok(())
}
