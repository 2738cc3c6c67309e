//! The outputs of all groups are cut into tiles, which the threads share out.

mod kernel;
mod pack;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;

use kernel::{MC, NC, PACKED_LEN};
use rayon::prelude::*;

use super::{Accumulate, Affine, GroupedGemm, MatmulOperand};
use crate::device::cpu::{AlignedFloats, Pack, Sink, rows_mut, vectorize};
use crate::{DType, Dyn, Result, ViewMut, bf16};

/// The most rows of a tile. Each tile packs its columns of `b` again, so tall ones are better.
const TILE_ROWS: usize = 16 * MC;
/// The multiply-adds that take about as long as waking a thread.
const TASK_FMAS: usize = 1 << 20;

thread_local! {
    /// The packed operands, and the f32 sums of a bf16 tile. Nothing yields to rayon while it has
    /// them.
    static MEMORY: RefCell<AlignedFloats> = RefCell::new(AlignedFloats::new(PACKED_LEN + TILE_ROWS * NC));
}

/// The groups' rows must not overlap.
pub(super) fn grouped_gemm(problem: GroupedGemm<'_>) -> Result<()> {
    let GroupedGemm { groups, a, b, out, accumulate, affine } = problem;
    let k = a.shape()[1];
    let cols = out.cols();
    let all_rows: usize = groups.iter().map(|group| group.rows.len()).sum();
    let across = cols.div_ceil(NC);
    let share = (all_rows * across).div_ceil(2 * rayon::current_num_threads());
    let least = TASK_FMAS / (k * cols.min(NC));
    let most_rows = share.max(least).next_multiple_of(MC).clamp(MC, TILE_ROWS);

    // Small GEMMs stay on the caller's thread.
    let tasks = |count: usize| if all_rows * across <= least { count.max(1) } else { 1 };
    let per_task = tasks(groups.len());
    let out = out.region;
    groups.par_iter().with_min_len(per_task).with_max_len(per_task).try_for_each(|group| {
        let b = b(group.expert)?;
        let rows = &group.rows;
        let height = rows.len().div_ceil(rows.len().div_ceil(most_rows).max(1));
        let height = height.max(1).next_multiple_of(MC);
        let down = rows.len().div_ceil(height);
        let tiles = (0..down * across).into_par_iter();
        let per_task = tasks(down * across);
        tiles.with_min_len(per_task).with_max_len(per_task).try_for_each(|number| {
            let row = rows.start + number / across * height;
            let col = number % across * NC;
            let rows = row..rows.end.min(row + height);
            let cols = col..cols.min(col + NC);
            let operands = [a.part(rows.clone(), 0..k)?, b.part(0..k, cols.clone())?];
            let affine = affine.part(group.expert, rows.clone(), cols.clone())?;
            let out = out.slice_rows(rows)?.slice_cols(cols)?;
            // SAFETY: the output was lent uniquely, the tiles are disjoint, and each is made once.
            let out = unsafe { ViewMut::wrap(out) };
            MEMORY.with_borrow_mut(|memory| {
                tile(operands, out, accumulate, affine, memory.as_mut_slice())
            })
        })
    })
}

fn tile(
    operands: [MatmulOperand<'_, Dyn>; 2],
    out: ViewMut<'_, Dyn>,
    accumulate: Accumulate,
    affine: Affine<'_>,
    memory: &mut [f32],
) -> Result<()> {
    let (packed, sums) = memory.split_at_mut(PACKED_LEN);
    if out.dtype() == DType::F32 {
        let mut out = out.typed()?;
        kernel::gemm(operands, out.view_mut(), accumulate, packed)?;
        rows_mut(out).enumerate().for_each(|(row, sums)| affine.apply(row, sums));
        return Ok(());
    }
    let [rows, cols] = out.shape();
    let out = out.typed::<bf16>()?;
    let sums = &mut sums[..rows * cols];
    kernel::gemm(operands, ViewMut::new(sums, [rows, cols])?, Accumulate::No, packed)?;
    for (row, (sums, out)) in sums.chunks_mut(cols).zip(rows_mut(out)).enumerate() {
        affine.apply(row, sums);
        vectorize!(simd => narrow(simd, sums, Sink::new(out)));
    }
    Ok(())
}

impl Affine<'_> {
    /// What concerns one tile.
    fn part(self, expert: usize, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let bias = self.bias.map(|bias| bias.slice_rows(expert..=expert)?.slice_cols(cols));
        let row_weights = self.row_weights.map(|weights| weights.slice_rows(rows));
        Ok(Self { bias: bias.transpose()?, row_weights: row_weights.transpose()? })
    }

    fn apply(self, row: usize, sums: &mut [f32]) {
        if let Some(bias) = self.bias {
            sums.iter_mut().zip(bias.row::<f32>(0)).for_each(|(sum, bias)| *sum += bias);
        }
        if let Some(weights) = self.row_weights {
            let weight = weights.row::<f32>(row)[0];
            sums.iter_mut().for_each(|sum| *sum *= weight);
        }
    }
}

#[inline(always)]
fn narrow<S: fearless_simd::Simd>(simd: S, sums: &[f32], mut out: Sink<'_, bf16>) {
    for sums in sums.chunks(Pack::<S>::LEN) {
        out.push(Pack::load(simd, sums));
    }
}
