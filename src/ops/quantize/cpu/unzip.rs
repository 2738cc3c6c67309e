//! Quantising tokens on their way into expert order.

use rayon::prelude::*;

use super::panel::{QuantizeSpec, Quantizer};
use super::{BlockRow, Scales, ScalesMut, for_each_block_row};
use crate::device::Op;
use crate::device::cpu::{self, AlignedFloats, SharedRows, Sink, Stores};
use crate::ops::Plan;
use crate::ops::dispatch::cpu::{clear_padding, within};
use crate::ops::plan::{PlanRows, Selection};
use crate::{Dyn, Matrix, QuantizedViewMut, Result, ScaleLayout, View};

pub(in crate::ops::quantize) fn quantize_unzip(
    op: Op<'_>,
    x: View<'_, Dyn>,
    rows: PlanRows<'_>,
    out: QuantizedViewMut<'_, Dyn>,
) -> Result<()> {
    let out_rows = out.codes.rows();
    let tokens = rows.window(out_rows).host_tokens();
    match rows.selection {
        Selection::All => {
            scatter(op, x, rows.plan, tokens, out)?;
            rows.plan.check_host_rows(op, "out", out_rows)
        }
        Selection::Part(_) => gather(x, tokens, out),
    }
}

/// Goes through `out` and quantises each row's token.
fn gather(x: View<'_, Dyn>, tokens: &[i32], out: QuantizedViewMut<'_, Dyn>) -> Result<()> {
    let token = |row: usize| within(*tokens.get(row)?, x.rows());
    let write = |block_row: &mut BlockRow| {
        let Some(first) = token(block_row.first_row) else {
            block_row.zero();
            return Ok(());
        };
        block_row.quantize_rows(x, first, token(block_row.first_row + 1).unwrap_or(first))
    };
    for_each_block_row(out, tokens.len(), x.dtype(), x.region.row_bytes(), || write)
}

/// Goes through `x`, quantises each token into the cache, and copies it to its rows from there. The
/// scales follow in a pass of their own, since a row's may lie far apart.
fn scatter(
    op: Op<'_>,
    x: View<'_, Dyn>,
    plan: &Plan,
    tokens: &[i32],
    out: QuantizedViewMut<'_, Dyn>,
) -> Result<()> {
    let mut codes = out.codes.slice_rows(..tokens.len())?;
    let scheme = out.scheme;
    if codes.region.is_empty() {
        return Ok(());
    }
    let [rows, cols] = codes.shape();
    let block_cols = scheme.block().shape()[1];
    let spec = QuantizeSpec {
        codes: codes.dtype(),
        block_cols,
        recipe: scheme.recipe(),
        source: x.dtype(),
    };
    let stores = Stores::for_output(codes.view());
    let blocks = cols.div_ceil(block_cols);
    let slot_row = plan.slot_row();
    let mut token_scales = Matrix::<f32>::scratch(op.context(), [x.rows(), blocks])?;

    let shared = SharedRows::new(codes.view_mut());
    let scratch = || (Box::new(Quantizer::new(spec)), AlignedFloats::new(cols.div_ceil(4)));
    let task_rows = cpu::task_rows(x.region.row_bytes() + plan.topk() * cols);
    let tasks = cpu::row_blocks(token_scales.view_mut(), task_rows);
    tasks.try_for_each_init(scratch, |(quantizer, stage), (tokens, scales)| {
        let writer = stores.writer();
        let stage = &mut bytemuck::cast_slice_mut(stage.as_mut_slice())[..cols];
        for (token, scales) in tokens.zip(cpu::rows_mut(scales)) {
            let mut targets =
                slot_row.row(token).iter().filter_map(|&row| within(row, rows)).peekable();
            if targets.peek().is_none() {
                continue;
            }
            let codes = &mut [Sink::new(stage)];
            BlockRow { first_row: token, cols, codes, scales, quantizer }.quantize_rows(
                x,
                token,
                token + 1,
            )?;
            for row in targets {
                // SAFETY: a plan gives each slot a row of its own, and each slot is visited once.
                writer.sink(unsafe { shared.take(row) }).copy(stage, stage);
            }
        }
        Ok::<_, crate::Error>(())
    })?;

    clear_padding(plan, stores, codes);
    let from = Scales::new(token_scales.view().erase(), ScaleLayout::RowMajor);
    ScalesMut::new(out.scales, scheme.layout()).gather(from, [x.rows(), blocks], tokens);
    Ok(())
}
