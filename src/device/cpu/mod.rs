//! What the CPU paths of the ops share.
//!
//! An op cuts its output into tasks of whole rows for rayon, and runs a kernel on each row through
//! [`vectorize!`], which picks the SIMD level. A kernel loads a [`Pack`] of f32 from any
//! [`Format`], computes [`lanewise!`], and pushes the result into a [`Sink`], which converts it
//! again. The end of a row is a pack like any other, padded with zeros, so an element's bits depend
//! neither on its place nor on the level.
//!
//! Kernels are written once for all levels. Only where AVX2 has a much shorter way do they branch,
//! with [`on_avx2!`]. The GEMMs also have ways of their own for AVX-512 BF16.
//!
//! Whatever takes a SIMD token must be `#[inline(always)]`, and must not compute inside a closure:
//! only code that is inlined into `vectorize!` may use the level's instructions.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod format;
mod fp8;
mod level;
mod memory;
mod order;
mod pack;
mod shift;
mod sum;
mod tasks;
#[cfg(test)]
pub(crate) mod testing;
mod unroll;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512Bf16;
use fearless_simd::prelude::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use format::read_unaligned;
pub(crate) use format::{Format, vector};
pub(crate) use fp8::{Code, MODERATE_SCALES, UE8M0_VALUES, with_fp8};
#[cfg(target_arch = "x86_64")]
pub(crate) use level::SimdLevel;
pub(crate) use level::{
    LEVEL_VARIABLE, chosen_level, level, level_name, level_names, on_avx2, vectorize,
};
pub(crate) use memory::{
    AlignedFloats, LINE_BYTES, LOOKAHEAD, Sink, Stores, padded, prefetch, prefetch_across,
    prefetch_ahead, prefetch_bytes,
};
pub(crate) use order::LaneOrder;
pub(crate) use pack::{Pack, QUANT_BLOCK, STEP, at_least, at_most, lanewise};
use rayon::prelude::*;
pub(crate) use shift::{origin, push_shifted, push_unshifted};
pub(crate) use sum::RowSum;
pub(crate) use tasks::{
    SharedRows, for_each_row, ranges, row_blocks, rows_mut, share_tasks, task_rows,
};
pub(crate) use unroll::{by_rows, unroll};

use crate::tensor::with_float;
use crate::{Dyn, View, ViewMut};

/// Copies between host views of one shape. Their types are the same, or else f32 and bf16.
pub(crate) fn copy(from: View<'_, Dyn>, to: ViewMut<'_, Dyn>) {
    let flat = to.view().reshape([1, to.region.len()]).ok().filter(|_| from.region.is_contiguous());
    copy_with(Stores::for_output(flat.unwrap_or(to.view())), from, to);
}

/// Like [`copy`], for a `to` that may be part of a larger output.
pub(crate) fn copy_with(stores: Stores, from: View<'_, Dyn>, to: ViewMut<'_, Dyn>) {
    let element_bytes = from.dtype().size() + to.dtype().size();
    if from.region.is_contiguous() && to.region.is_contiguous() {
        // Without gaps, tasks can be of the best size however short or long the rows are.
        let from = as_column(from);
        let to = as_column_mut(to);
        let whole_lines = task_rows(element_bytes).next_multiple_of(LINE_BYTES);
        row_blocks(to, whole_lines).for_each(|(elements, to)| {
            let shape = [1, elements.len()];
            let from = from.slice_rows(elements).and_then(|from| from.reshape(shape));
            copy_rows(stores, from.expect(NO_GAPS), 0, to.reshape(shape).expect(NO_GAPS));
        });
    } else {
        row_blocks(to, task_rows(element_bytes * from.cols()))
            .for_each(|(rows, to)| copy_rows(stores, from, rows.start, to));
    }
}

const NO_GAPS: &str = "the views have no gaps and one shape";

fn as_column(view: View<'_, Dyn>) -> View<'_, Dyn> {
    view.reshape([view.region.len(), 1]).expect(NO_GAPS)
}

fn as_column_mut(view: ViewMut<'_, Dyn>) -> ViewMut<'_, Dyn> {
    let len = view.region.len();
    view.reshape([len, 1]).expect(NO_GAPS)
}

/// Fills `to` from the rows of `from` that begin at `first`.
fn copy_rows(stores: Stores, from: View<'_, Dyn>, first: usize, to: ViewMut<'_, Dyn>) {
    let writer = stores.writer();
    if from.dtype() == to.dtype() {
        for (row, to) in (first..).zip(rows_mut(to)) {
            writer.sink(to).copy(from.row(row), from.row((row + 1).min(from.rows() - 1)));
        }
        return;
    }
    with_float!(from.dtype(), X => with_float!(to.dtype(), Out => {
        for (row, to) in (first..).zip(rows_mut::<Out, _>(to)) {
            vectorize!(simd => convert(simd, from.row::<X>(row), writer.sink(to)));
        }
    }));
}

#[inline(always)]
fn convert<S: Simd, X: Format, Out: Format>(simd: S, x: &[X], mut out: Sink<'_, Out>) {
    for x in x.chunks(Pack::<S>::LEN) {
        prefetch::<S, _>(x, LOOKAHEAD);
        let x = Pack::load(simd, x);
        let quiet = S::f32s::splat(simd, f32::NAN);
        out.push(lanewise!(x => x.is_nan().select(quiet, x)));
    }
}

pub(super) fn fill(bytes: &mut [u8], byte: u8) {
    bytes.par_chunks_mut(task_rows(1)).for_each(|part| part.fill(byte));
}

#[cfg(test)]
mod tests;
