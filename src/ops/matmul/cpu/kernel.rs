//! One thread's GEMM of f32 or bf16 operands, summed in f32.
//!
//! The blocking and its names are those of BLIS. A KC x NC block of `b` is packed to stay in the
//! second-level cache. MC x KC blocks of `a` pass over it, and each panel of MR rows stays in the
//! first-level cache while it meets every panel of `b`.
//!
//! Every element of the result is made alike, wherever it lies: each block of [`KC`] products is
//! summed in order from zero, with fused multiply-adds if the level has them, and the blocks are
//! added in order.

use fearless_simd::prelude::*;

use super::decode::{MAX_COLS, decode};
use super::pack::{MAX_LANES, Widen, pack, panel_step};
use crate::device::cpu::{LINE_BYTES, prefetch_bytes, rows_mut, vectorize};
use crate::ops::matmul::{Accumulate, MatmulOperand, Rows, Stored};
use crate::tensor::with_float;
use crate::{DType, Dyn, Result, ViewMut};

/// The length of a block along K. It is the only size here that affects a result's bits.
pub(super) const KC: usize = 256;
/// The most columns of a GEMM.
pub(super) const NC: usize = 256;
/// The rows whose sums are in registers together.
const MR: usize = 6;
/// The rows of `a` that are packed together.
pub(super) const MC: usize = 48;

/// The rows of packed weights that are widened together: whole panels of any width.
const STRIP_ROWS: usize = 4 * MAX_LANES;

const _: () = assert!(MC.is_multiple_of(MR) && MC.is_multiple_of(MAX_LANES));

/// The values that [`gemm`] needs for a strip and its packed operands, with the narrowest panels.
pub(super) const PACKED_LEN: usize = STRIP_ROWS * MAX_COLS + MC * KC + NC / 8 * panel_step(8);

/// Whether the registers hold MR rows of four vectors, and not only of two.
const fn has_32_registers<S: Simd>() -> bool {
    S::f32s::LEN == 16 || cfg!(target_arch = "aarch64")
}

/// The columns of a panel of `b`, which are those of the micro-kernel's accumulators. A GEMM whose
/// `cols` would leave half of them idle, as a low-rank one does, has panels of one vector.
#[inline(always)]
fn panel_width<S: Simd>(_: S, cols: usize) -> usize {
    let widest = S::f32s::LEN * if has_32_registers::<S>() { 4 } else { 2 };
    if cols <= widest / 2 { S::f32s::LEN } else { widest }
}

/// `out = a · b` or `out += a · b`, for host matrices that are not empty.
pub(super) fn gemm(
    [a, b]: [MatmulOperand<'_>; 2],
    mut out: ViewMut<'_, f32>,
    mut accumulate: Accumulate,
    packed: &mut [f32],
) -> Result<()> {
    let [rows, k] = a.shape();
    let dtype = a.stored.source().dtype();
    let width = vectorize!(simd => panel_width(simd, out.cols()));
    let (strip, packed) = packed.split_at_mut(STRIP_ROWS * MAX_COLS);
    let (packed_a, packed_b) = packed.split_at_mut(MC * KC);
    let k_block = |first: usize| first.min(k)..k.min(first + KC);
    let part_of_a = |row: usize, k_index| a.part(row..rows.min(row + MC), k_block(k_index));
    for k_index in (0..k).step_by(KC) {
        let part_of_b = b.part(k_block(k_index), 0..out.cols())?;
        Panels { values: packed_b, width }.fill(part_of_b, dtype, strip)?;
        for row in (0..rows).step_by(MC) {
            pack_a(part_of_a(row, k_index)?, packed_a);
            let next = match row + MC < rows {
                true => part_of_a(row + MC, k_index)?,
                false => part_of_a(0, k_index + KC)?,
            };
            let kernel = MacroKernel {
                packed_a,
                packed_b,
                width,
                kc: k_block(k_index).len(),
                out: out.view_mut().slice_rows(row..rows.min(row + MC))?,
                accumulate,
                next: Prefetcher { rows: plain_rows(next), row: 0, byte: 0 },
            };
            vectorize!(simd => kernel.run(simd));
        }
        accumulate = Accumulate::Yes;
    }
    Ok(())
}

fn plain_rows(a: MatmulOperand<'_>) -> Rows<'_, Dyn> {
    let Stored::Plain(rows) = a.stored else { unreachable!("only weights are packed") };
    rows
}

fn typed<T: Widen>(Rows { view, table }: Rows<'_, Dyn>) -> Rows<'_, T> {
    Rows { view: view.typed().expect("`T` is its type"), table }
}

fn pack_a(a: MatmulOperand<'_>, out: &mut [f32]) {
    let rows = plain_rows(a);
    with_float!(rows.view.dtype(), T => {
        let rows = typed::<T>(rows);
        vectorize!(simd => pack::<_, T, KC>(simd, rows, a.transposed, out))
    });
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
        let mut strip = ViewMut::new(strip, [STRIP_ROWS, MAX_COLS])?.reinterpret_as(dtype)?;
        for first in (0..rows).step_by(STRIP_ROWS) {
            let part = block.part(first..rows.min(first + STRIP_ROWS), 0..cols)?;
            let mut wide = strip.view_mut().slice_rows(..part.shape[0])?.slice_cols(..cols)?;
            decode(part, wide.view_mut());
            let start =
                if b.transposed { first / width * panel_step(width) } else { first * width };
            Panels { values: &mut values[start..], width }.copy(wide.view().into(), b.transposed);
        }
        Ok(())
    }

    fn copy(self, rows: Rows<'_, Dyn>, transposed: bool) {
        with_float!(rows.view.dtype(), T => {
            let rows = typed::<T>(rows);
            vectorize!(simd => self.copy_as(simd, rows, transposed))
        });
    }

    /// Each level compiles only its own two widths.
    #[inline(always)]
    fn copy_as<S: Simd, T: Widen>(self, simd: S, rows: Rows<'_, T>, transposed: bool) {
        macro_rules! widths {
            ($narrow:literal, $wide:literal) => {
                match self.width {
                    $narrow => pack::<S, T, $narrow>(simd, rows, transposed, self.values),
                    _ => pack::<S, T, $wide>(simd, rows, transposed, self.values),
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

/// The cache lines of a matrix, to be prefetched a few at a time.
struct Prefetcher<'a> {
    rows: Rows<'a, Dyn>,
    row: usize,
    byte: usize,
}

impl Prefetcher<'_> {
    #[inline(always)]
    fn prefetch(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.row >= self.rows.shape()[0] {
                return;
            }
            prefetch_bytes(self.rows.address(self.row).wrapping_add(self.byte), 1);
            self.byte += LINE_BYTES;
            if self.byte >= self.rows.view.region.row_bytes() {
                self.row += 1;
                self.byte = 0;
            }
        }
    }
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
    /// The block of `a` that is packed next.
    next: Prefetcher<'a>,
}

impl MacroKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if self.width == S::f32s::LEN {
            self.run_with_width::<S, 1>(simd)
        } else if const { has_32_registers::<S>() } {
            self.run_with_width::<S, 4>(simd)
        } else {
            self.run_with_width::<S, 2>(simd)
        }
    }

    #[inline(always)]
    fn run_with_width<S: Simd, const V: usize>(mut self, simd: S) {
        let width = V * S::f32s::LEN;
        let [rows, cols] = self.out.shape();
        let (a_panels, _) = self.packed_a.as_chunks::<KC>().0.as_chunks::<MR>();
        let lines_per_panel = (MR * KC * 4 / LINE_BYTES).div_ceil(cols.div_ceil(width));
        let mut out = rows_mut::<f32, _>(self.out);
        for a_panel in &a_panels[..rows.div_ceil(MR)] {
            let mut out: [_; MR] = std::array::from_fn(|_| out.next());
            for col in (0..cols).step_by(width) {
                for row in out.iter().flatten() {
                    prefetch_bytes(row.as_ptr().wrapping_add(col).cast(), 4 * width);
                }
                self.next.prefetch(lines_per_panel);
                let b_panel = &self.packed_b[col / width * panel_step(width)..][..self.kc * width];
                let sums = micro_kernel::<S, V>(simd, a_panel, b_panel);
                for i in 0..MR {
                    if let Some(row) = &mut out[i] {
                        store::<S, V>(simd, sums[i], &mut row[col..], self.accumulate);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn micro_kernel<S: Simd, const V: usize>(
    simd: S,
    a_panel: &[[f32; KC]; MR],
    b_panel: &[f32],
) -> [[S::f32s; V]; MR] {
    let lanes = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    let mut sums = [[zero; V]; MR];
    for (k_index, values) in (0..KC).zip(b_panel.chunks_exact(V * lanes)) {
        let mut b = [zero; V];
        for v in 0..V {
            b[v] = S::f32s::from_slice(simd, &values[v * lanes..][..lanes]);
        }
        for i in 0..MR {
            let a = S::f32s::splat(simd, a_panel[i][k_index]);
            for v in 0..V {
                sums[i][v] = a.mul_add(b[v], sums[i][v]);
            }
        }
    }
    sums
}

/// Stores or adds as many of the sums as `out` has room for.
#[inline(always)]
fn store<S: Simd, const V: usize>(
    simd: S,
    sums: [S::f32s; V],
    out: &mut [f32],
    accumulate: Accumulate,
) {
    let lanes = S::f32s::LEN;
    let Some(out) = out.get_mut(..V * lanes) else {
        let mut staged = [0.0; 4 * MAX_LANES];
        for v in 0..V {
            sums[v].store_slice(&mut staged[v * lanes..][..lanes]);
        }
        return store_part(&staged, out, accumulate);
    };
    for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(lanes)) {
        match accumulate {
            Accumulate::No => sum.store_slice(out),
            Accumulate::Yes => (S::f32s::from_slice(simd, out) + sum).store_slice(out),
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
