use rayon::prelude::*;

use crate::device::Op;
use crate::device::cpu::{self, SharedRows, Stores};
use crate::ops::plan::{Plan, PlanRows, Selection};
use crate::ops::quantize::cpu::{Scales, ScalesMut};
use crate::{Dyn, Operand, OperandMut, Result, ScaleLayout, View, ViewMut};

pub(super) fn unzip(
    op: Op<'_>,
    x: Operand<'_, Dyn>,
    rows: PlanRows<'_>,
    out: OperandMut<'_, Dyn>,
) -> Result<()> {
    let out_rows = out.data.rows();
    let tokens = rows.window(out_rows).host_tokens();
    if let Some((x, (out, scheme))) = x.quantized().zip(out.scales) {
        if [x.scheme.layout(), scheme.layout()] == [ScaleLayout::RowMajor; 2] {
            gather(x.scales, tokens, out.slice_rows(..tokens.len())?);
        } else {
            ScalesMut::new(out, scheme.layout()).gather(
                Scales::of(x),
                x.scheme.blocks(x.shape()),
                tokens,
            );
        }
    }
    let out = out.data.slice_rows(..tokens.len())?;
    match rows.selection {
        Selection::All => {
            scatter(x.data, rows.plan, out);
            rows.plan.check_host_rows(op, "out", out_rows)
        }
        Selection::Part(_) => {
            gather(x.data, tokens, out);
            Ok(())
        }
    }
}

/// The row that an entry of a plan's tables names, unless it is −1 or a buffer of `rows` lacks it.
pub(in crate::ops) fn within(entry: i32, rows: usize) -> Option<usize> {
    usize::try_from(entry).ok().filter(|&row| row < rows)
}

/// Goes through `out` and fetches each row's token.
fn gather(x: View<'_, Dyn>, tokens: &[i32], out: ViewMut<'_, Dyn>) {
    let source = |row| Some(x.row(within(*tokens.get(row)?, x.rows())?));
    cpu::for_each_row(out, x.region.row_bytes(), |row, out| match source(row) {
        Some(bytes) => out.copy(bytes, source(row + 1).unwrap_or(bytes)),
        None => out.zero(),
    });
}

/// Goes through `x` and sends each token to its rows, so that it comes from memory only once.
fn scatter(x: View<'_, Dyn>, plan: &Plan, mut out: ViewMut<'_, Dyn>) {
    if out.region.is_empty() {
        return;
    }
    let slot_row = plan.slot_row();
    let rows = out.rows();
    let row_bytes = x.region.row_bytes();
    let stores = Stores::for_output(out.view());

    let shared = SharedRows::new(out.view_mut());
    cpu::ranges(x.rows(), cpu::task_rows(row_bytes * (1 + plan.topk()))).for_each(|tokens| {
        let writer = stores.writer();
        for token in tokens {
            let bytes = x.row(token);
            let next = x.row((token + 1).min(x.rows() - 1));
            for row in slot_row.row(token).iter().filter_map(|&row| within(row, rows)) {
                // SAFETY: a plan gives each slot a row of its own, and each slot is visited once.
                writer.sink(unsafe { shared.take(row) }).copy(bytes, next);
            }
        }
    });

    clear_padding(plan, stores, out);
}

/// Sets the plan's padding to zero bits. `out` has at most M rows.
pub(in crate::ops) fn clear_padding(plan: &Plan, stores: Stores, out: ViewMut<'_, Dyn>) {
    let row_token = plan.host_row_tokens();
    let row_bytes = out.region.row_bytes();
    if plan.may_have_padding() {
        cpu::row_blocks(out, cpu::task_rows(row_bytes)).for_each(|(rows, out)| {
            let writer = stores.writer();
            let rows = row_token[rows].iter().zip(cpu::rows_mut::<u8, _>(out));
            rows.filter(|&(&token, _)| token < 0).for_each(|(_, out)| writer.sink(out).zero());
        });
    }
}
