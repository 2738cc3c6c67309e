//! `a · b` where `a` has few rows or few columns, as in dgrad and wgrad of a few tokens. Reading `b`
//! is then the cost, or updating the output, and both are fastest in the order of memory.
//!
//! So tiles are wide, and nothing of `b` is packed: a few of its rows at a time pass from end to end.
//! The sums are those of the [`kernel`](super::kernel).

use fearless_simd::prelude::*;

use super::arithmetic::{Arithmetic, with_arithmetic};
use super::decode::{self, STRIP_LEN, decode};
use super::kernel::{KC, MC, has_32_registers, panel_vectors, store};
use super::pack::pack_a;
use super::prefetch::Prefetcher;
use super::transpose::MAX_LANES;
use crate::device::cpu::{LINE_BYTES, by_rows, unroll, vector};
use crate::ops::matmul::{Accumulate, MatmulOperand, Rows, Stored};
use crate::tensor::Region;
use crate::{Dyn, Result, ViewMut};

/// With more rows of `a`, and more than [`MAX_DEPTH`] of `b`, packing pays.
pub(super) const MAX_ROWS: usize = 24;
/// The most columns of a GEMM.
pub(super) const MAX_COLS: usize = 4096;
/// The most rows of `b` that are read side by side, as a strip.
const MAX_DEPTH: usize = 32;
/// Two strips of this size stay in the first-level cache.
const STRIP_BYTES: usize = 12 << 10;
/// The most bytes of a row of `b` that meet one row of sums in registers.
const CHUNK_BYTES: usize = 4 * LINE_BYTES;
/// From one row of unfinished sums to the next. The gap keeps them out of one another's cache sets.
const SUMS_STRIDE: usize = MAX_COLS + 4 * MAX_LANES;
/// What [`gemm`] needs beyond the memory of the kernel.
pub(super) const SUMS_LEN: usize = MAX_ROWS * SUMS_STRIDE;

/// Whether [`gemm`] takes these operands.
pub(super) fn takes([a, b]: [MatmulOperand<'_>; 2]) -> bool {
    let [rows, k] = a.shape();
    let is_shallow = k <= MAX_DEPTH && matches!(b.stored, Stored::Plain(_));
    !b.transposed && (rows <= MAX_ROWS || is_shallow) && b.shape()[1] >= 2 * MAX_LANES
}

/// Like [`kernel::gemm`](super::kernel::gemm).
pub(super) fn gemm(
    [a, b]: [MatmulOperand<'_>; 2],
    mut out: ViewMut<'_, f32>,
    accumulate: Accumulate,
    following: Option<MatmulOperand<'_>>,
    memory: &mut [f32],
) -> Result<()> {
    let [k, cols] = b.shape();
    let rows = out.rows();
    let dtype = a.stored.source().dtype();
    let (strip, memory) = memory.split_at_mut(STRIP_LEN);
    let (packed_a, sums) = memory.split_at_mut(MC * KC);
    let [step_depth, chunk_cols] = with_arithmetic!(dtype, simd, math => step_shape(simd, math));
    let (depth, span) = match b.stored {
        Stored::Plain(_) if k <= MAX_DEPTH => (k, cols),
        Stored::Plain(_) => {
            // The sums are stored and loaded between strips, which costs more with more rows.
            let depth = (STRIP_BYTES / (cols * dtype.size())).max(2 * rows);
            (depth.next_power_of_two().clamp(4, MAX_DEPTH), cols)
        }
        Stored::Packed(_) => (MAX_LANES, decode::MAX_COLS),
    };
    for row in (0..rows).step_by(MC) {
        let row_block = row..rows.min(row + MC);
        for first in (0..k).step_by(depth) {
            let end = k.min(first + depth);
            if first % KC == 0 {
                pack_a(a.part(row_block.clone(), first..k.min(first + KC))?, strip, packed_a)?;
            }
            let mut ahead = match following {
                // The output is then the larger. Its next four rows come while these are updated.
                _ if rows > k => {
                    let next = Region {
                        data: out.region.row_start(row + 4),
                        rows: row_block.len(),
                        ..out.region
                    };
                    Prefetcher::new(next, None)
                }
                Some(next) if end == k => Prefetcher::of(next.corner([depth, MAX_COLS])?)?,
                _ => Prefetcher::of(b.part(end..k.min(end + depth), 0..cols)?)?,
            };
            let steps = (end - first).div_ceil(step_depth);
            let pace = ahead.pace(steps * cols.div_ceil(chunk_cols) * row_block.len().div_ceil(4));
            for col in (0..cols).step_by(span) {
                let part = col..cols.min(col + span);
                let strip = Strip {
                    a: &packed_a.as_chunks().0[..row_block.len()],
                    k_index: first % KC,
                    b: match b.part(first..end, part.clone())?.stored {
                        Stored::Plain(rows) => rows,
                        Stored::Packed(block) => decode(block, dtype, strip)?.into(),
                    },
                    sums: &mut sums[col..],
                    pace,
                    is_last: end == k || end % KC == 0,
                    out: out.view_mut().slice_rows(row_block.clone())?.slice_cols(part)?,
                    accumulate: if first < KC { accumulate } else { Accumulate::Yes },
                };
                with_arithmetic!(dtype, simd, math => strip.run(simd, math, &mut ahead));
            }
        }
    }
    Ok(())
}

/// The rows and columns of `b` that one step of a chunk takes.
fn step_shape<S: Simd, A: Arithmetic<S>>(_: S, _: A) -> [usize; 2] {
    [A::DEPTH, panel_vectors::<S>() * S::f32s::LEN]
}

/// Some rows of `b`, within one block along K.
struct Strip<'a> {
    /// The whole block.
    a: &'a [[f32; KC]],
    /// Where the strip begins in the block.
    k_index: usize,
    b: Rows<'a, Dyn>,
    /// Those of the block's earlier strips, in the order of the registers.
    sums: &'a mut [f32],
    /// Of the prefetches, for each step of a chunk.
    pace: usize,
    /// Whether it ends the block, whose sums then go to `out`.
    is_last: bool,
    out: ViewMut<'a, f32>,
    accumulate: Accumulate,
}

impl Strip<'_> {
    #[inline(always)]
    fn run<S: Simd, A: Arithmetic<S>>(self, simd: S, math: A, ahead: &mut Prefetcher<'_>) {
        if const { has_32_registers::<S>() } {
            self.run_with_width::<S, A, 4>(simd, math, ahead)
        } else {
            self.run_with_width::<S, A, 2>(simd, math, ahead)
        }
    }

    #[inline(always)]
    fn run_with_width<S: Simd, A: Arithmetic<S>, const V: usize>(
        mut self,
        simd: S,
        math: A,
        ahead: &mut Prefetcher<'_>,
    ) {
        let [depth, cols] = self.b.shape();
        let width = V * S::f32s::LEN;
        let mut b = [&[][..]; MAX_DEPTH];
        let b = &mut b[..depth.next_multiple_of(A::DEPTH)];
        for (row, bytes) in b.iter_mut().enumerate() {
            *bytes = bytemuck::cast_slice::<A::Element, u8>(self.b.row(row));
        }
        // The ragged end of each row, with zeros behind.
        let whole = cols - cols % width;
        let mut ends;
        let mut end_rows = [&[][..]; MAX_DEPTH];
        if whole < cols {
            ends = [[0; CHUNK_BYTES]; MAX_DEPTH];
            for ((end, end_row), row) in ends.iter_mut().zip(&mut end_rows).zip(&*b) {
                let rest = &row[whole * size_of::<A::Element>()..];
                end[..rest.len()].copy_from_slice(rest);
                *end_row = end;
            }
        }

        // A copy can live in registers.
        let mut own = *ahead;
        by_rows!(row, ROWS in self.a.len(), [1 2 3] 4 => {
            for col in (0..cols).step_by(width) {
                let (b, byte) = match col < whole {
                    true => (&*b, col * size_of::<A::Element>()),
                    false => (&end_rows[..b.len()], 0),
                };
                self.add_chunk::<S, A, V, ROWS>(simd, math, b, byte, [row, col], &mut own);
            }
        });
        *ahead = own;
    }

    /// For `ROWS` rows from `row` on, and `V` vectors of columns from `col` on, which `b` has from
    /// `byte` on.
    #[inline(always)]
    fn add_chunk<S: Simd, A: Arithmetic<S>, const V: usize, const ROWS: usize>(
        &mut self,
        simd: S,
        math: A,
        b: &[&[u8]],
        byte: usize,
        [row, col]: [usize; 2],
        ahead: &mut Prefetcher<'_>,
    ) {
        let lanes = S::f32s::LEN;
        let per_word = 4 / size_of::<A::Element>();
        let mut sums = [[S::f32s::splat(simd, 0.0); V]; ROWS];
        unroll!(i < ROWS => {
            if self.k_index > 0 {
                let old = &self.sums[(row + i) * SUMS_STRIDE + col..][..V * lanes];
                unroll!(v < V => { sums[i][v] = vector(simd, old, v).bitcast() });
            }
        });

        let a = &self.a[row..][..ROWS];
        for (step, rows) in (self.k_index / A::DEPTH..KC).zip(b.chunks_exact(A::DEPTH)) {
            ahead.advance(self.pace);
            let len = V / per_word * S::u8s::LEN;
            let first = &rows[0][byte..][..len];
            let second = &rows[A::DEPTH - 1][byte..][..len];
            let mut b = [S::f32s::splat(simd, 0.0); V];
            unroll!(v < V => {
                let first = vector(simd, first, v / per_word).bitcast();
                let second = vector(simd, second, v / per_word).bitcast();
                b[v] = A::unpack_across(first, second, v % per_word);
            });
            unroll!(i < ROWS => {
                let a = S::f32s::splat(simd, a[i][step]);
                unroll!(v < V => { sums[i][v] = math.mul_add(a, b[v], sums[i][v]) });
            });
        }

        if !self.is_last {
            unroll!(i < ROWS => {
                let kept = &mut self.sums[(row + i) * SUMS_STRIDE + col..];
                store::<S, V>(simd, sums[i], &mut kept[..V * lanes], Accumulate::No);
            });
            return;
        }
        unroll!(i < ROWS => {
            // The two halves of a word are neighbouring columns.
            unroll!(v < V / 2 => {
                if per_word == 2 {
                    (sums[i][2 * v], sums[i][2 * v + 1]) = sums[i][2 * v].interleave(sums[i][2 * v + 1]);
                }
            });
            let out = self.out.row_mut::<f32>(row + i);
            store::<S, V>(simd, sums[i], &mut out[col..], self.accumulate);
        });
    }
}
