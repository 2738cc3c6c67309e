//! Copying a block of an operand to f32, in the order in which the kernel reads it.

use fearless_simd::prelude::*;

use super::decode::MAX_COLS;
use super::kernel::KC;
use crate::device::cpu::prefetch_bytes;
use crate::ops::matmul::Rows;
use crate::{Element, bf16};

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

impl<'a, T> Rows<'a, T> {
    /// Where a row starts, whether or not it exists, for prefetching.
    #[inline(always)]
    pub(super) fn address(&self, row: usize) -> *const u8 {
        let source = match self.table {
            Some(table) => table.get(row).map_or(0, |&source| source.max(0) as usize),
            None => row,
        };
        self.view.region.row_start(source)
    }

    /// A row of at most `MAX_COLS` values.
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [T]
    where
        T: Element,
    {
        static ZEROS: [f32; MAX_COLS] = [0.0; MAX_COLS];
        match self.table.map_or(Ok(row), |table| usize::try_from(table[row])) {
            Ok(source) => self.view.row(source),
            Err(_) => &bytemuck::cast_slice(&ZEROS)[..self.view.cols()],
        }
    }
}

/// The values from the start of one panel to the start of the next. The gap keeps the panels' rows
/// out of one another's cache sets.
pub(super) const fn panel_step(width: usize) -> usize {
    width * KC + MAX_LANES
}

/// Cuts `block` or its transpose, which has at most [`KC`] rows, into panels of `W` columns. A
/// panel's rows follow one another. What lies past the block's edges is left alone.
#[inline(always)]
pub(super) fn pack<S: Simd, T: Widen, const W: usize>(
    simd: S,
    block: Rows<'_, T>,
    is_transposed: bool,
    out: &mut [f32],
) {
    if !is_transposed {
        untransposed::<T, W>(block, out);
    } else if const { S::f32s::LEN == 4 } {
        transposed::<S, T, W, 4>(simd, block, out);
    } else if const { S::f32s::LEN == 8 } {
        transposed::<S, T, W, 8>(simd, block, out);
    } else {
        transposed::<S, T, W, MAX_LANES>(simd, block, out);
    }
}

#[inline(always)]
fn widen<T: Widen>(values: &[T], out: &mut [f32]) {
    for (out, value) in out[..values.len()].iter_mut().zip(values) {
        *out = value.widen();
    }
}

#[inline(always)]
fn untransposed<T: Widen, const W: usize>(block: Rows<'_, T>, out: &mut [f32]) {
    for row in 0..block.shape()[0] {
        prefetch_bytes(block.address(row + 4), block.view.region.row_bytes());
        let (whole, rest) = block.row(row).as_chunks::<W>();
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
    block: Rows<'_, T>,
    out: &mut [f32],
) {
    let [height, width] = block.shape();
    let tiles = width / LANES;
    let place = |row| row / W * panel_step(W) + row % W;
    let whole_rows = height / LANES * LANES;
    for first in (0..whole_rows).step_by(LANES) {
        let mut rows: [&[[T; LANES]]; LANES] = [&[]; LANES];
        for (i, row) in rows.iter_mut().enumerate() {
            *row = &block.row(first + i).as_chunks().0[..tiles];
        }
        for at in 0..tiles {
            let mut tile = [S::f32s::splat(simd, 0.0); LANES];
            for (vector, row) in tile.iter_mut().zip(rows) {
                let values = &row[at];
                prefetch_bytes(values.as_ptr().wrapping_add(LANES * block.view.stride()).cast(), 1);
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
    for row in 0..height {
        let done = if row < whole_rows { tiles * LANES } else { 0 };
        for (col, value) in block.row(row).iter().enumerate().skip(done) {
            out[place(row) + col * W] = value.widen();
        }
    }
}
