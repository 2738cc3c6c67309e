//! Copying a block of an operand to f32, in the order in which the kernel reads it.

use fearless_simd::prelude::*;

use super::kernel::KC;
use crate::device::cpu::prefetch_bytes;
use crate::ops::matmul::MatmulOperand;
use crate::{Element, View, bf16};

/// The most lanes that a vector has at any level.
pub(super) const MAX_LANES: usize = 16;

pub(super) trait Widen: Element {
    fn widen(self) -> f32;
}

impl Widen for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Widen for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// The values from the start of one panel to the start of the next. The gap keeps the panels' rows
/// out of one another's cache sets.
pub(super) const fn panel_step(width: usize) -> usize {
    width * KC + MAX_LANES
}

/// Cuts `operand`, which has at most [`KC`] rows, into panels of `W` columns. A panel's rows follow
/// one another. What lies past the operand's edges is left alone.
#[inline(always)]
pub(super) fn pack<S: Simd, T: Widen, const W: usize>(
    simd: S,
    operand: MatmulOperand<'_, T>,
    out: &mut [f32],
) {
    match (operand.transposed, S::f32s::LEN) {
        (false, _) => untransposed::<T, W>(operand.view, out),
        (true, 4) => transposed::<S, T, W, 4>(simd, operand.view, out),
        (true, 8) => transposed::<S, T, W, 8>(simd, operand.view, out),
        (true, _) => transposed::<S, T, W, MAX_LANES>(simd, operand.view, out),
    }
}

#[inline(always)]
fn widen<T: Widen>(values: &[T], out: &mut [f32]) {
    for (out, value) in out[..values.len()].iter_mut().zip(values) {
        *out = value.widen();
    }
}

#[inline(always)]
fn untransposed<T: Widen, const W: usize>(block: View<'_, T>, out: &mut [f32]) {
    for row in 0..block.rows() {
        prefetch_bytes(block.region.row_start(row + 4), block.region.row_bytes());
        let (whole, rest) = block.row::<T>(row).as_chunks::<W>();
        for (panel, values) in whole.iter().enumerate() {
            widen(values, &mut out[panel * panel_step(W) + row * W..]);
        }
        if !rest.is_empty() {
            widen(rest, &mut out[whole.len() * panel_step(W) + row * W..]);
        }
    }
}

/// `LANES` is the length of a vector.
#[inline(always)]
fn transposed<S: Simd, T: Widen, const W: usize, const LANES: usize>(
    simd: S,
    block: View<'_, T>,
    out: &mut [f32],
) {
    let tiles = block.cols() / LANES;
    let place = |row| row / W * panel_step(W) + row % W;
    let whole_rows = block.rows() / LANES * LANES;
    for first in (0..whole_rows).step_by(LANES) {
        let mut rows: [&[[T; LANES]]; LANES] = [&[]; LANES];
        for (i, row) in rows.iter_mut().enumerate() {
            *row = &block.row(first + i).as_chunks().0[..tiles];
        }
        for at in 0..tiles {
            let mut tile = [S::f32s::splat(simd, 0.0); LANES];
            for (vector, row) in tile.iter_mut().zip(rows) {
                let values = &row[at];
                prefetch_bytes(values.as_ptr().wrapping_add(LANES * block.stride()).cast(), 1);
                widen(values, vector.as_mut_slice());
            }
            // Each round of perfect shuffles moves one bit of a value's row to its column.
            for _ in 0..LANES.ilog2() {
                let old = tile;
                for i in 0..LANES / 2 {
                    (tile[2 * i], tile[2 * i + 1]) = old[i].interleave(old[i + LANES / 2]);
                }
            }
            let out = &mut out[place(first) + at * LANES * W..][..(LANES - 1) * W + LANES];
            for (i, vector) in tile.into_iter().enumerate() {
                vector.store_slice(&mut out[i * W..][..LANES]);
            }
        }
    }
    for row in 0..block.rows() {
        let done = if row < whole_rows { tiles * LANES } else { 0 };
        for (col, value) in block.row::<T>(row).iter().enumerate().skip(done) {
            out[place(row) + col * W] = value.widen();
        }
    }
}
