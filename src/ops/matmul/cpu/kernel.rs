//! One thread's GEMM of f32 or bf16 operands, summed in f32.
//!
//! The blocking and its names are those of BLIS. A KC x NC block of `b` is packed to stay in the
//! second-level cache. MC x KC blocks of `a` pass over it, and each panel of MR rows stays in the
//! first-level cache while it meets every panel of `b`.
//!
//! Every element of the result is made alike, wherever it lies: each block of [`KC`] products is
//! summed in order from zero, with fused multiply-adds if the level has them, and the blocks are
//! added in order. [`Arithmetic`] keeps that order with bf16 instructions too.

use fearless_simd::prelude::*;

use super::arithmetic::{Arithmetic, with_arithmetic};
use super::decode::{STRIP_LEN, STRIP_ROWS, decode};
use super::pack::{pack_a, pack_panels, pack_transposed, panel_step};
use super::prefetch::Prefetcher;
use super::transpose::MAX_LANES;
use crate::device::cpu::{prefetch_bytes, rows_mut, unroll, vector, vectorize};
use crate::ops::matmul::{Accumulate, MatmulOperand, Rows, Stored};
use crate::{DType, Dyn, Result, ViewMut};

/// The length of a block along K. It is the only size here that affects a result's bits.
pub(super) const KC: usize = 256;
/// The most columns of a GEMM.
pub(super) const NC: usize = 256;
/// The rows whose sums are in registers together.
const MR: usize = 6;
/// The most vectors of them in a row.
pub(super) const MAX_VECTORS: usize = 4;
/// The rows of `a` that are packed together.
pub(super) const MC: usize = 48;

const _: () = assert!(MC.is_multiple_of(MR) && MC.is_multiple_of(MAX_LANES));
const _: () = assert!(MC * KC <= STRIP_LEN, "a block of `a` passes through the strip");

/// The values that [`gemm`] needs for a strip and its packed operands, with the narrowest panels.
pub(super) const PACKED_LEN: usize = STRIP_LEN + MC * KC + NC / 8 * panel_step(8);

/// Whether the registers hold MR rows of four vectors, and not only of two.
pub(super) const fn has_32_registers<S: Simd>() -> bool {
    S::f32s::LEN == 16 || cfg!(target_arch = "aarch64")
}

/// The vectors of sums that a kernel has for each row.
pub(super) const fn panel_vectors<S: Simd>() -> usize {
    if has_32_registers::<S>() { MAX_VECTORS } else { 2 }
}

/// The columns of a panel of `b`, which are those of the micro-kernel's accumulators. A GEMM whose
/// `cols` would leave half of them idle, as a low-rank one does, has panels of one vector.
#[inline(always)]
fn panel_width<S: Simd>(_: S, cols: usize) -> usize {
    let widest = S::f32s::LEN * panel_vectors::<S>();
    if cols <= widest / 2 { S::f32s::LEN } else { widest }
}

/// `out = a · b` or `out += a · b`, for host matrices that are not empty. `following` is
/// likely to be the next `b`.
pub(super) fn gemm(
    [a, b]: [MatmulOperand<'_>; 2],
    mut out: ViewMut<'_, f32>,
    mut accumulate: Accumulate,
    following: Option<MatmulOperand<'_>>,
    packed: &mut [f32],
) -> Result<()> {
    let [rows, k] = a.shape();
    let dtype = a.stored.source().dtype();
    let width = vectorize!(simd => panel_width(simd, out.cols()));
    let panels = out.cols().div_ceil(width);
    let (strip, packed) = packed.split_at_mut(STRIP_LEN);
    let (packed_a, packed_b) = packed.split_at_mut(MC * KC);
    let k_block = |first: usize| first.min(k)..k.min(first + KC);
    let part_of_a = |row: usize, k_index| a.part(row..rows.min(row + MC), k_block(k_index));
    for k_index in (0..k).step_by(KC) {
        let part_of_b = b.part(k_block(k_index), 0..out.cols())?;
        Panels { values: packed_b, width }.fill(part_of_b, dtype, strip)?;
        let next_b = match following {
            Some(next) if k_index + KC >= k => next.corner([KC, NC])?,
            _ => b.part(k_block(k_index + KC), 0..out.cols())?,
        };
        let mut next_b = Prefetcher::of(next_b)?;
        let pace_of_b = next_b.pace(rows.div_ceil(MR) * panels);
        for row in (0..rows).step_by(MC) {
            pack_a(part_of_a(row, k_index)?, strip, packed_a)?;
            let next_a = Prefetcher::of(match row + MC < rows {
                true => part_of_a(row + MC, k_index)?,
                false => part_of_a(0, k_index + KC)?,
            })?;
            let kernel = MacroKernel {
                packed_a,
                packed_b,
                width,
                kc: k_block(k_index).len(),
                out: out.view_mut().slice_rows(row..rows.min(row + MC))?,
                accumulate,
                next_a,
                paces: [next_a.pace(MC / MR * panels), pace_of_b],
            };
            with_arithmetic!(dtype, simd, math => kernel.run(simd, math, &mut next_b));
        }
        accumulate = Accumulate::Yes;
    }
    Ok(())
}

/// Where a block of `b` is packed.
struct Panels<'a> {
    values: &'a mut [f32],
    /// From [`panel_width`].
    width: usize,
}

impl Panels<'_> {
    /// Packed weights pass through `strip` as `dtype`.
    fn fill(self, b: MatmulOperand<'_>, dtype: DType, strip: &mut [f32]) -> Result<()> {
        let block = match b.stored {
            Stored::Packed(block) => block,
            Stored::Plain(rows) => {
                self.copy(rows, b.transposed);
                return Ok(());
            }
        };
        let Self { values, width } = self;
        let [rows, cols] = block.shape;
        let depth = with_arithmetic!(dtype, simd, math => depth(simd, math));
        for first in (0..rows).step_by(STRIP_ROWS) {
            let part = block.part(first..rows.min(first + STRIP_ROWS), 0..cols)?;
            let wide = decode(part, dtype, strip)?;
            let start = if b.transposed {
                first / width * panel_step(width)
            } else {
                first / depth * width
            };
            Panels { values: &mut values[start..], width }.copy(wide.into(), b.transposed);
        }
        Ok(())
    }

    fn copy(self, rows: Rows<'_, Dyn>, transposed: bool) {
        with_arithmetic!(rows.view.dtype(), simd, math => self.copy_with(simd, math, rows, transposed));
    }

    /// Each level compiles only its own two widths.
    #[inline(always)]
    fn copy_with<S: Simd, A: Arithmetic<S>>(
        self,
        simd: S,
        math: A,
        rows: Rows<'_, Dyn>,
        transposed: bool,
    ) {
        macro_rules! widths {
            ($($width:literal),*) => {
                match (self.width, transposed) {
                    $(($width, true) => pack_transposed::<S, A, $width>(simd, math, rows.view, self.values),
                    ($width, false) => _ = pack_panels::<S, A, $width>(simd, math, rows, self.values),)*
                    _ => unreachable!("no panel has this width"),
                }
            };
        }
        if const { S::f32s::LEN == 16 } {
            widths!(16, 64)
        } else if const { S::f32s::LEN == 8 } {
            widths!(8, 16)
        } else if const { has_32_registers::<S>() } {
            widths!(4, 16)
        } else {
            widths!(4, 8)
        }
    }
}

fn depth<S: Simd, A: Arithmetic<S>>(_: S, _: A) -> usize {
    A::DEPTH
}

/// A packed block of `a` times one of `b`. Past their edges they hold anything, and what is made of
/// that is dropped.
struct MacroKernel<'a> {
    packed_a: &'a [f32],
    packed_b: &'a [f32],
    /// Of the panels of `b`.
    width: usize,
    kc: usize,
    out: ViewMut<'a, f32>,
    accumulate: Accumulate,
    next_a: Prefetcher<'a>,
    /// Of the next `a` and `b`, for each call of the micro-kernel.
    paces: [usize; 2],
}

impl MacroKernel<'_> {
    #[inline(always)]
    fn run<S: Simd, A: Arithmetic<S>>(self, simd: S, math: A, next_b: &mut Prefetcher<'_>) {
        if self.width == S::f32s::LEN {
            self.run_with_width::<S, A, 1>(simd, math, next_b)
        } else if const { has_32_registers::<S>() } {
            self.run_with_width::<S, A, 4>(simd, math, next_b)
        } else {
            self.run_with_width::<S, A, 2>(simd, math, next_b)
        }
    }

    #[inline(always)]
    fn run_with_width<S: Simd, A: Arithmetic<S>, const V: usize>(
        mut self,
        simd: S,
        math: A,
        next_b: &mut Prefetcher<'_>,
    ) {
        let width = V * S::f32s::LEN;
        let [rows, cols] = self.out.shape();
        let (a_panels, _) = self.packed_a.as_chunks::<KC>().0.as_chunks::<MR>();
        let steps = self.kc.div_ceil(A::DEPTH);
        let mut out = rows_mut::<f32, _>(self.out);
        for a_panel in &a_panels[..rows.div_ceil(MR)] {
            let mut out: [_; MR] = std::array::from_fn(|_| out.next());
            for col in (0..cols).step_by(width) {
                for row in out.iter().flatten() {
                    prefetch_bytes(row.as_ptr().wrapping_add(col).cast(), 4 * width);
                }
                self.next_a.advance(self.paces[0]);
                next_b.advance(self.paces[1]);
                let b_panel = &self.packed_b[col / width * panel_step(width)..][..steps * width];
                let sums = micro_kernel::<S, A, V>(simd, math, a_panel, b_panel);
                unroll!(i < MR => {
                    if let Some(row) = &mut out[i] {
                        store::<S, V>(simd, sums[i], &mut row[col..], self.accumulate);
                    }
                });
            }
        }
    }
}

#[inline(always)]
fn micro_kernel<S: Simd, A: Arithmetic<S>, const V: usize>(
    simd: S,
    math: A,
    a_panel: &[[f32; KC]; MR],
    b_panel: &[f32],
) -> [[S::f32s; V]; MR] {
    let lanes = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    let mut sums = [[zero; V]; MR];
    for (k_index, values) in (0..KC).zip(b_panel.chunks_exact(V * lanes)) {
        let mut b = [zero; V];
        for (v, b) in b.iter_mut().enumerate() {
            *b = vector(simd, values, v).bitcast();
        }
        unroll!(i < MR => {
            let a = S::f32s::splat(simd, a_panel[i][k_index]);
            for (sum, &b) in sums[i].iter_mut().zip(&b) {
                *sum = math.mul_add(a, b, *sum);
            }
        });
    }
    sums
}

/// Stores or adds as many of the sums as `out` has room for.
#[inline(always)]
pub(super) fn store<S: Simd, const V: usize>(
    simd: S,
    sums: [S::f32s; V],
    out: &mut [f32],
    accumulate: Accumulate,
) {
    let lanes = S::f32s::LEN;
    let Some(out) = out.get_mut(..V * lanes) else {
        let mut staged = [0.0; MAX_VECTORS * MAX_LANES];
        for v in 0..V {
            sums[v].store_slice(&mut staged[v * lanes..][..lanes]);
        }
        return store_part(&staged, out, accumulate);
    };
    for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(lanes)) {
        match accumulate {
            Accumulate::No => sum.store_slice(out),
            Accumulate::Yes => (vector(simd, out, 0).bitcast::<S::f32s>() + sum).store_slice(out),
        }
    }
}

#[cold]
#[inline(never)]
fn store_part(sums: &[f32], out: &mut [f32], accumulate: Accumulate) {
    for (sum, out) in sums.iter().zip(out) {
        *out = if accumulate == Accumulate::Yes { *out + sum } else { *sum };
    }
}
