//! A list of matrices travels in the parameters of launches, 256 at a time, and is never copied.

use fused_moe::ScaleLayout::PackedUe8m0;
use fused_moe::ops::{self, PlanOptions, ProbsMove, QuantizeOptions};
use fused_moe::{Context, F8E4M3, Matrix, Quantized, Result, bf16};

use crate::common::ops::Stack;
use crate::common::{Outcome, Sim, tests};
use crate::table::fp8::{COLUMNS, ROWS};
use crate::table::traffic::enqueued;

tests! {
    sim: of_pieces, of_chunks, of_padded_matrices;
}

fn of_pieces(ctx: &Context, sim: &Sim) -> Outcome {
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [257, 1])?, PlanOptions::new(1))?;
    let mut slots = Matrix::<f32>::zeros(ctx, [257, 1])?;
    let rows = Matrix::zeros(ctx, [257, 1])?;
    let pieces =
        (0..257).map(|row| rows.view().slice_rows(row..=row)).collect::<Result<Vec<_>>>()?;
    let direction = ProbsMove::RowsToSlots(&plan, &pieces);
    let moved = enqueued(sim, "a long list", || ops::move_probs(ctx, direction, &mut slots))?;
    assert_eq!(moved.launches, 2);
    Ok(())
}

fn of_chunks(ctx: &Context, sim: &Sim) -> Outcome {
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [257, 1])?, PlanOptions::new(1))?;
    let mut acc =
        (0..257).map(|_| Matrix::<f32>::zeros(ctx, [1, 1])).collect::<Result<Vec<_>>>()?;
    let y = Matrix::<bf16>::zeros(ctx, [257, 1])?;
    let mut out = Matrix::<f32>::zeros(ctx, [257, 1])?;
    let index = plan.expert_rows(0, 0..257)?;
    let add =
        enqueued(sim, "zip_add", || ops::tokens_zip_unique_add_subbatch(ctx, &mut acc, index, &y))?;
    let merge = enqueued(sim, "merge", || ops::merge_subbatch_cast(ctx, &acc, &mut out))?;
    assert_eq!([add.launches, merge.launches], [2; 2]);
    Ok(())
}

/// Padding and gaps are cleared on the device, and a list travels in the launches' parameters.
fn of_padded_matrices(ctx: &Context, sim: &Sim) -> Outcome {
    let x = Matrix::<f32>::zeros(ctx, [3, 5])?;
    let options = QuantizeOptions::default().pad_to_8();
    let scheme = COLUMNS.with_layout(PackedUe8m0).scheme(Stack::List(257));
    let mut out = Quantized::<F8E4M3>::zeros(ctx, [3 * 257, 8], scheme)?;
    let list = enqueued(sim, "a list", || ops::quantize_stack(ctx, [&x; 257], &mut out, options))?;
    assert_eq!(list.launches, 2);
    let mut back = Matrix::<f32>::zeros(ctx, [3 * 257, 8])?;
    enqueued(sim, "dequantize", || ops::dequantize(ctx, &out, &mut back, Default::default()))?;

    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [3, 1])?, PlanOptions::new(1))?;
    let rows = plan.row_range(1..3)?;
    let scheme = ROWS.with_layout(PackedUe8m0).scheme(Stack::Single);
    let mut out = Quantized::<F8E4M3>::zeros(ctx, [2, 5], scheme)?;
    enqueued(sim, "a range", || ops::quantize_unzip(ctx, &x, rows, &mut out)).map(drop)
}
