//! Copying a block of an operand to lanes, in the order in which the kernel reads them.

use fearless_simd::prelude::*;

use super::arithmetic::{Arithmetic, Single, with_arithmetic};
use super::direct::MAX_COLS;
use super::kernel::{KC, MC};
use super::prefetch::row_address;
use super::transpose::{MAX_LANES, Squares};
use crate::device::cpu::{prefetch_bytes, unroll, vectorize};
use crate::ops::matmul::{MatmulOperand, Rows, Stored};
use crate::{Dyn, Element, Result, View};

impl<'a> Rows<'a, Dyn> {
    /// Whether or not it exists.
    #[inline(always)]
    fn prefetch(&self, row: usize) {
        prefetch_bytes(
            row_address(self.view.region, self.table, row),
            self.view.region.row_bytes(),
        );
    }

    /// A row of a block, or zeros past the last.
    #[inline(always)]
    pub(super) fn row<T: Element>(&self, row: usize) -> &'a [T] {
        static ZEROS: [f32; MAX_COLS] = [0.0; _];
        let source = match self.table {
            Some(table) => table.get(row).and_then(|&source| usize::try_from(source).ok()),
            None => Some(row).filter(|&row| row < self.view.rows()),
        };
        match source {
            Some(source) => self.view.row(source),
            None => &bytemuck::cast_slice(&ZEROS)[..self.view.cols()],
        }
    }
}

/// Copies a block of at most [`MC`] rows of `a` to rows of [`KC`] lanes. A transposed one passes
/// through `strip`.
pub(super) fn pack_a(a: MatmulOperand<'_>, strip: &mut [f32], out: &mut [f32]) -> Result<()> {
    let Stored::Plain(block) = a.stored else { unreachable!("only weights are packed") };
    let dtype = block.view.dtype();
    if !a.transposed {
        with_arithmetic!(dtype, simd, math => pack_rows(simd, math, block, out));
        return Ok(());
    }
    let steps =
        with_arithmetic!(dtype, simd, math => pack_panels::<_, _, MC>(simd, math, block, strip));
    let lanes = View::new(&strip[..steps * MC], [steps, MC])?;
    let lanes = lanes.slice_cols(..block.view.cols().next_multiple_of(MAX_LANES))?.erase();
    vectorize!(simd => pack_transposed::<_, _, KC>(simd, Single, lanes, out));
    Ok(())
}

#[inline(always)]
fn pack_rows<S: Simd, A: Arithmetic<S>>(_: S, _: A, block: Rows<'_, Dyn>, out: &mut [f32]) {
    for (row, out) in (0..block.shape()[0]).zip(out.as_chunks_mut::<KC>().0) {
        block.prefetch(row + 4);
        A::pack_along(block.row(row), out);
    }
}

/// The lanes from the start of one panel to the start of the next. The gap keeps the panels' rows
/// out of one another's cache sets.
#[inline]
pub(super) const fn panel_step(width: usize) -> usize {
    width * KC + MAX_LANES
}

/// Cuts `block`, which has at most [`KC`] rows, into panels of `W` columns, and returns the steps of
/// each. A panel's steps follow one another.
#[inline(always)]
pub(super) fn pack_panels<S: Simd, A: Arithmetic<S>, const W: usize>(
    _: S,
    _: A,
    block: Rows<'_, Dyn>,
    out: &mut [f32],
) -> usize {
    let steps = block.shape()[0].div_ceil(A::DEPTH);
    for step in 0..steps {
        let row = step * A::DEPTH;
        for ahead in 4..4 + A::DEPTH {
            block.prefetch(row + ahead);
        }
        let (first, first_rest) = block.row(row).as_chunks::<W>();
        let (second, second_rest) = block.row(row + A::DEPTH - 1).as_chunks::<W>();
        let mut panels = out[step * W..].chunks_mut(panel_step(W));
        for ((first, second), out) in first.iter().zip(second).zip(&mut panels) {
            A::pack_across(first, second, out);
        }
        if let Some(out) = panels.next().filter(|_| !first_rest.is_empty()) {
            A::pack_across(first_rest, second_rest, out);
        }
    }
    steps
}

/// The same for the transpose of `block`.
#[inline(always)]
pub(super) fn pack_transposed<S: Simd, A: Arithmetic<S>, const W: usize>(
    simd: S,
    _: A,
    block: View<'_, Dyn>,
    out: &mut [f32],
) {
    let lanes = S::f32s::LEN;
    let squares = Squares::new(block);
    let row_bytes = block.region.row_bytes();
    let steps = lanes * A::STEPS_PER_WORD;
    for row in (0..block.rows()).step_by(lanes) {
        let out = &mut out[row / W * panel_step(W) + row % W..];
        for number in 0..row_bytes.div_ceil(S::u8s::LEN) {
            let byte = number * S::u8s::LEN;
            squares.prefetch::<S>(row + lanes, byte);
            let columns = squares.columns(simd, row, byte);
            let out = &mut out[number * steps * W..][..(steps - 1) * W + lanes];
            unroll!(word < S::f32s::LEN => {
                for step in 0..A::STEPS_PER_WORD {
                    let out = &mut out[(word * A::STEPS_PER_WORD + step) * W..][..lanes];
                    A::unpack(columns[word], step).store_slice(out);
                }
            });
        }
    }
}
