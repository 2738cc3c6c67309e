//! A form that is not transposed is made one row of blocks at a time: the rows that share scales,
//! from left to right.

use std::ops::Range;

use rayon::prelude::*;

use super::ScalesMut;
use super::panel::{MAX_BLOCKS, Panel, QuantizeSpec, Quantizer};
use crate::device::cpu::{self, QUANT_BLOCK, Sink, Stores};
use crate::{DType, Dyn, QuantizedViewMut, Result, View};

/// The most columns in a panel.
pub(in crate::ops) const PANEL_COLS: usize = 16 * QUANT_BLOCK;

/// The output for the rows that share scales.
pub(in crate::ops) struct BlockRow<'a, 'b> {
    pub first_row: usize,
    pub(super) cols: usize,
    pub(super) codes: &'a mut [Sink<'b, u8>],
    pub(super) scales: &'a mut [f32],
    pub(super) quantizer: &'a mut Quantizer,
}

/// Has a function produce each block row of the first `rows` rows from values of type `source`, in
/// parallel. It reads `read_bytes` for one row. Each task gets its own from `new_task`, so it can
/// own scratch memory.
pub(in crate::ops) fn for_each_block_row<Write: FnMut(&mut BlockRow) -> Result<()>>(
    out: QuantizedViewMut<'_, Dyn>,
    rows: usize,
    source: DType,
    read_bytes: usize,
    new_task: impl Fn() -> Write + Sync,
) -> Result<()> {
    let codes = out.codes.slice_rows(..rows)?;
    let scheme = out.scheme;
    let all_scales = &ScalesMut::new(out.scales, scheme.layout());
    let [block_rows, block_cols] = scheme.block().shape();
    let spec = QuantizeSpec { codes: codes.dtype(), block_cols, recipe: scheme.recipe(), source };
    let stores = Stores::for_output(codes.view());
    let cols = codes.cols();
    let blocks_down = cpu::task_rows(read_bytes + cols).div_ceil(block_rows);
    let blocks = cols.div_ceil(block_cols);
    let scratch = || (Box::new(Quantizer::new(spec)), Vec::new(), new_task());
    let tasks = cpu::row_blocks(codes, blocks_down * block_rows);
    tasks.try_for_each_init(scratch, |(quantizer, scales, write), (rows, codes)| {
        let writer = stores.writer();
        let is = rows.start / block_rows..rows.end.div_ceil(block_rows);
        let mut sinks: Vec<_> = cpu::rows_mut(codes).map(|row| writer.sink(row)).collect();
        scales.resize(is.len() * blocks, 0.0);
        let block_row_outputs = sinks.chunks_mut(block_rows).zip(scales.chunks_mut(blocks));
        for (first_row, (codes, scales)) in rows.step_by(block_rows).zip(block_row_outputs) {
            write(&mut BlockRow { first_row, cols, codes, scales, quantizer })?;
        }
        all_scales.set_all([is, 0..blocks], scales, [blocks, 1]);
        Ok(())
    })
}

impl BlockRow<'_, '_> {
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.codes.len()
    }

    /// A panel of many rows is narrower, so that it fits the L2 cache together with the next.
    fn panel_cols(&self) -> usize {
        let cols = if self.codes.len() == 1 { PANEL_COLS } else { PANEL_COLS / 2 };
        cols.min(MAX_BLOCKS * self.quantizer.block_cols())
    }

    /// The columns of each panel.
    pub fn panels(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let cols = self.cols;
        let step = self.panel_cols();
        (0..cols).step_by(step).map(move |start| start..cols.min(start + step))
    }

    /// Writes the next panel. What lies `ahead` bytes after its values is prefetched.
    pub fn quantize(&mut self, cols: Range<usize>, values: View<'_, Dyn>, ahead: usize) {
        let block_cols = self.quantizer.block_cols();
        let scales = self.quantizer.quantize(Panel::side_by_side(values), ahead, self.codes);
        let out = &mut self.scales[cols.start / block_cols..cols.end.div_ceil(block_cols)];
        out.copy_from_slice(&scales[..out.len()]);
    }

    /// Writes the whole block row from the rows of `x` that begin at `first`. Those at `next`
    /// follow.
    pub(super) fn quantize_rows(
        &mut self,
        x: View<'_, Dyn>,
        first: usize,
        next: usize,
    ) -> Result<()> {
        let size = x.dtype().size();
        let rows = self.codes.len();
        let to_next = next.wrapping_sub(first).wrapping_mul(x.region.stride_bytes());
        let x = x.slice_rows(first..first + rows)?;
        // The whole next panel must arrive in time.
        let ahead = self.panel_cols() * size + if rows == 1 { cpu::LOOKAHEAD / 2 } else { 0 };
        for cols in self.panels() {
            let jumps = cols.end == self.cols && to_next != x.region.row_bytes();
            let ahead = if jumps { to_next.wrapping_sub(cols.start * size) } else { ahead };
            self.quantize(cols.clone(), x.slice_cols(cols)?, ahead);
        }
        Ok(())
    }

    /// Makes the block row padding.
    pub(super) fn zero(&mut self) {
        self.codes.iter_mut().for_each(|sink| std::mem::replace(sink, Sink::new(&mut [])).zero());
        self.scales.fill(0.0);
    }
}

#[cfg(test)]
mod tests {
    use crate::device::cpu::testing::{assert_same_bits, at_each_level, converted, values};
    use crate::{Block, Context, F8E4M3, Matrix, Quantized, Recipe, Scheme, View, ops};

    #[test]
    fn blocks_round_trip_by_the_formula_at_each_level() {
        let ctx = Context::cpu();
        let shape @ [rows, cols] = [131, 1219];
        let mut x = values::<f32>(rows * cols);
        // One huge value would leave nothing to see in the rest of a 128x128 block.
        x[cols..].iter_mut().filter(|x| x.abs() > 8.0).for_each(|x| *x = 1.0);
        for block in [Block::B1x128, Block::B1x32, Block::B128x1, Block::B32x1, Block::B128x128] {
            let scheme = Scheme::new(block, Recipe::Paddle);
            let [blocks_down, blocks] = scheme.scale_shape(shape);
            let block_of =
                |i: usize| i / cols / block.shape()[0] * blocks + i % cols / block.shape()[1];
            let mut amax = vec![0.0; blocks_down * blocks];
            for (i, x) in x.iter().enumerate().filter(|(_, x)| !x.is_nan()) {
                amax[block_of(i)] = x.abs().max(amax[block_of(i)]);
            }
            let scaled = |x: &[f32], by: &[f32]| -> Vec<f32> {
                x.iter().enumerate().map(|(i, x)| x * by[block_of(i)]).collect()
            };
            let multipliers: Vec<_> = amax.iter().map(|amax| 448.0 / amax).collect();
            let scales: Vec<_> = multipliers.iter().map(|m| 1.0 / m).collect();
            let codes: Vec<F8E4M3> = converted(&scaled(&x, &multipliers));
            let restored = scaled(&converted(&codes), &scales);

            at_each_level(|| {
                let mut q = Quantized::<F8E4M3>::zeros(&ctx, shape, scheme).unwrap();
                let x = View::new(&x, shape).unwrap();
                ops::quantize(&ctx, x, &mut q, Default::default()).unwrap();
                assert_same_bits(&q.view().scales::<f32>().unwrap().to_vec(&ctx).unwrap(), &scales);
                assert_same_bits(&q.view().codes().to_vec(&ctx).unwrap(), &codes);
                let mut out = Matrix::<f32>::zeros(&ctx, shape).unwrap();
                ops::dequantize(&ctx, &q, &mut out, Default::default()).unwrap();
                assert_same_bits(&out.to_vec(&ctx).unwrap(), &restored);
            });
        }
    }
}
