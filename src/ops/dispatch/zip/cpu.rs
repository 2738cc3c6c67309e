use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use rayon::prelude::*;
use smallvec::SmallVec;

use super::{ZipOptions, ZipOrder};
use crate::device::cpu::{
    self, AlignedFloats, Format, LaneOrder, Pack, STEP, Sink, Stores, unroll,
};
use crate::ops::dispatch::cpu::within;
use crate::ops::{MAX_TOPK, Plan};
use crate::tensor::with_float;
use crate::{DType, Dyn, View, ViewMut};

pub(super) fn zip(y: View<'_, Dyn>, plan: &Plan, options: ZipOptions<'_>, out: ViewMut<'_, Dyn>) {
    let slot_row = plan.slot_row();
    sum_token_rows(y.dtype(), plan.topk(), out, &|token, add| {
        let all = slot_row.row(token).iter().enumerate();
        // It is filled and read in place, since each move would copy all its room.
        let mut slots = SmallVec::<[_; MAX_TOPK]>::new();
        slots.extend(all.filter_map(|(k, &row)| Some((within(row, y.rows())?, k))));
        if options.order == ZipOrder::Expert {
            // Rows ascend with their experts.
            slots.sort_unstable_by_key(|&(row, _)| row);
        }
        for &(row, k) in &slots {
            add(y.row(row), options.weights.map(|weights| weights.row(token)[k]));
        }
    });
}

/// Lists a token's rows in the order of their sum: the bytes of each, and any weight.
type RowsOfToken<'a, 'b> = &'b (dyn Fn(usize, &mut dyn FnMut(&'a [u8], Option<f32>)) + Sync);

/// Writes each token's sum of up to `topk` rows, which are of `dtype` and as long as those of `out`.
pub(in crate::ops) fn sum_token_rows(
    dtype: DType,
    topk: usize,
    out: ViewMut<'_, Dyn>,
    rows_of: RowsOfToken<'_, '_>,
) {
    with_float!(dtype, Y => with_float!(out.dtype(), Out => {
        zip_rows::<Y, Out>(topk, out, rows_of);
    }));
}

/// The most rows that are read side by side. More get in each other's way when their length is a
/// multiple of the page size, so a longer sum is made in passes, through a row of f32.
const ROWS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
struct WeightedRow<'a, Y> {
    row: &'a [Y],
    weight: Option<f32>,
    /// The row to prefetch when this one ends.
    next: &'a [Y],
}

fn zip_rows<Y: Format, Out: Format>(
    topk: usize,
    out: ViewMut<'_, Dyn>,
    rows_of: RowsOfToken<'_, '_>,
) {
    if out.region.is_empty() {
        return;
    }
    let [all_tokens, cols] = out.shape();
    let stores = Stores::for_output(out.view());
    let append_rows = |rows: &mut Vec<_>, token| {
        rows_of(token, &mut |bytes, weight| {
            let row: &[Y] = bytemuck::cast_slice(bytes);
            rows.push(WeightedRow { row, weight, next: row });
        });
    };
    let partial_len = if topk > ROWS_AT_ONCE { cols.next_multiple_of(STEP) } else { 0 };
    let scratch =
        || (Vec::with_capacity(2 * topk), [(); 2].map(|()| AlignedFloats::new(partial_len)));

    let task_rows = cpu::task_rows(topk * cols * size_of::<Y>() + out.region.row_bytes());
    cpu::row_blocks(out, task_rows).for_each_init(scratch, |(rows, [a, b]), (tokens, out)| {
        let writer = stores.writer();
        rows.clear();
        append_rows(rows, tokens.start);
        for (token, out) in tokens.zip(cpu::rows_mut::<Out, _>(out)) {
            let count = rows.len();
            if token + 1 < all_tokens {
                append_rows(rows, token + 1);
            }
            let step = count.min(ROWS_AT_ONCE);
            for i in 0..count.min(rows.len() - step) {
                rows[i].next = rows[i + step].row;
            }

            let mut passes = rows[..count].chunks(ROWS_AT_ONCE);
            let last = passes.next_back().unwrap_or_default();
            let mut started = false;
            let (mut partial, mut spare) = (a.as_mut_slice(), b.as_mut_slice());
            for pass in passes {
                sum_rows(started.then_some(partial), pass, cols, false, Sink::new(spare));
                (partial, spare, started) = (spare, partial, true);
            }
            sum_rows(started.then_some(partial), last, cols, true, writer.sink(out));
            rows.drain(..count);
        }
    });
}

/// Adds rows of `cols` elements to a partial sum, or to zeros. All sums but the `last` stay in the
/// kernel's own order.
fn sum_rows<Y: Format, Out: Format>(
    partial: Option<&[f32]>,
    rows: &[WeightedRow<'_, Y>],
    cols: usize,
    last: bool,
    out: Sink<'_, Out>,
) {
    cpu::vectorize!(simd => sum(simd, partial, rows, cols, last, out));
}

#[inline(always)]
fn sum<S: Simd, Y: Format, Out: Format>(
    simd: S,
    partial: Option<&[f32]>,
    rows: &[WeightedRow<'_, Y>],
    cols: usize,
    last: bool,
    mut out: Sink<'_, Out>,
) {
    let order = LaneOrder::best_for::<Y>(simd);
    let len = Pack::<S>::LEN;
    let mut spare = MaybeUninit::uninit();
    // The sums of a third pack would not find registers.
    let step = STEP.min(2 * len);
    // A loop over them would fetch and check each row's address again in every step.
    let rows: [_; ROWS_AT_ONCE] = std::array::from_fn(|i| {
        rows.get(i).map(|&row| WeightedRow { row: &row.row[..cols], ..row })
    });
    for col in (0..cols).step_by(step) {
        let mut sums = [Pack::splat(simd, 0.0); 2];
        let sums = &mut sums[..step / len];
        if let Some(partial) = partial {
            for (sum, partial) in sums.iter_mut().zip(partial[col..][..step].chunks_exact(len)) {
                *sum = Pack::load(simd, partial);
            }
        }
        unroll!(i < ROWS_AT_ONCE => { if let Some(WeightedRow { row, weight, next }) = rows[i] {
            cpu::prefetch_across(row, next.as_ptr(), col, step, cpu::LOOKAHEAD / 2);
            let packs = cpu::padded::<Y, STEP>(&row[col..], &mut spare).chunks_exact(len);
            let pairs = sums.iter_mut().zip(packs);
            if let Some(weight) = weight {
                for (out, y) in pairs {
                    let sum = *out;
                    let y = order.load(y);
                    *out = cpu::lanewise!(y, sum => y.mul_add_precise(weight, sum));
                }
            } else {
                for (out, y) in pairs {
                    let sum = *out;
                    let y = order.load(y);
                    *out = cpu::lanewise!(y, sum => sum + y);
                }
            }
        }});
        for &mut sum in sums {
            if Out::IS_BF16 || last { order.push(&mut out, sum) } else { out.push(sum) }
        }
    }
}

#[cfg(test)]
mod tests;
