use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::panel::scaled_pack;
use super::scales::with_width;
use super::{Scales, live_rows};
use crate::device::cpu::{self, Code, Format, Pack, QUANT_BLOCK, Sink, on_avx2, with_fp8};
use crate::ops::Plan;
use crate::tensor::with_float;
use crate::{Dyn, QuantizedView, Result, ViewMut};

pub(in crate::ops::quantize) fn dequantize(
    x: QuantizedView<'_, Dyn>,
    out: ViewMut<'_, Dyn>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    let [rows, cols] = x.shape();
    let out = out.slice_rows(..live_rows(rows, stop_at))?;
    with_float!(out.dtype(), Out => cpu::for_each_row::<Out>(out, cols, |row, out| {
        rescale(&x, [row..row + 1, 0..cols], cpu::LOOKAHEAD, out);
    }));
    Ok(())
}

/// Whether the values of this part are all bf16, because its scales are moderate powers of two, or
/// the zeros of padding.
pub(super) fn fits_bf16(x: &QuantizedView<'_, Dyn>, [rows, cols]: [Range<usize>; 2]) -> bool {
    let [block_rows, block_cols] = x.scheme.block().shape();
    let scales = Scales::of(*x);
    let fits = |scale: f32| {
        scale.to_bits() << 9 == 0 && (scale == 0.0 || cpu::MODERATE_SCALES.contains(&scale))
    };
    let is = rows.start / block_rows..rows.end.div_ceil(block_rows);
    (cols.start / block_cols..cols.end.div_ceil(block_cols))
        .all(|j| is.clone().all(|i| fits(scales.get(i, j))))
}

/// Dequantises a part whose columns begin on a multiple of 128, each row padded to whole segments.
/// What lies `ahead` bytes after its codes is prefetched.
pub(super) fn rescale<Out: Format>(
    x: &QuantizedView<'_, Dyn>,
    part: [Range<usize>; 2],
    ahead: usize,
    out: Sink<'_, Out>,
) {
    with_fp8!(x.codes.dtype(), Q => with_width!(x.scheme.block().shape()[1], WIDTH => {
        cpu::vectorize!(simd => rescale_rows::<_, Q, Out, WIDTH>(simd, *x, part, ahead, out));
    }));
}

#[inline(always)]
fn rescale_rows<S: Simd, Q: Code, Out: Format, const WIDTH: usize>(
    simd: S,
    x: QuantizedView<'_, Dyn>,
    [rows, cols]: [Range<usize>; 2],
    ahead: usize,
    mut out: Sink<'_, Out>,
) {
    let all_scales = Scales::of(x);
    let row_shift = x.scheme.block().shape()[0].ilog2();
    let mut spare = MaybeUninit::uninit();
    let mut spare_scales = [0.0; QUANT_BLOCK];
    for row in rows {
        let parts = x.codes.row::<Q>(row)[cols.clone()].chunks(QUANT_BLOCK * WIDTH);
        for (j, codes) in (cols.start / WIDTH..).step_by(QUANT_BLOCK).zip(parts) {
            let js = j..j + codes.len().div_ceil(WIDTH);
            let scales = all_scales.segment(row >> row_shift, js, &mut spare_scales);
            for (codes, scales) in
                codes.chunks(QUANT_BLOCK).zip(scales.chunks_exact(QUANT_BLOCK / WIDTH))
            {
                cpu::prefetch_ahead(codes, QUANT_BLOCK, ahead);
                let codes = cpu::padded::<Q, QUANT_BLOCK>(codes, &mut spare);
                if Out::IS_BF16 && WIDTH == 32 && cpu::push_unshifted(simd, codes, scales, &mut out)
                {
                    continue;
                }
                on_avx2!(simd, avx2 => {
                    if Out::IS_BF16 && WIDTH == QUANT_BLOCK && avx2.push_rescaled(codes, scales[0], &mut out) {
                        continue;
                    }
                });
                for first in (0..QUANT_BLOCK).step_by(Pack::<S>::LEN) {
                    out.push(scaled_pack::<S, Q, WIDTH>(simd, codes, scales, first));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cpu::testing::{assert_same_bits, at_each_level, converted};
    use crate::{Block, Context, F8E4M3, F8E5M2, Fp8, Recipe, Scheme, View, bf16, ops};

    /// A row for each scale, and in it a segment for each code, whose other codes are normal.
    fn check<Q: Code + Fp8>(block: Block) {
        let ordinary = [1.0, 0.5, 0.3, 1.996, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 77.7];
        let edges = [1e-30, 9.9e29, 2f32.powi(-99), 2f32.powi(99), 2f32.powi(-120), 2f32.powi(125)];
        let others = [0.0, -2.0, 1e-37, 1e-40, 1e37, f32::INFINITY, f32::NAN];
        let firsts = [&ordinary[..], &edges, &others].concat();
        let shape @ [rows, cols] = [firsts.len(), 256 * QUANT_BLOCK];
        let width = block.shape()[1];
        let code = |i: usize| match (i % cols / QUANT_BLOCK, i % QUANT_BLOCK) {
            (segment, place) if place == segment % QUANT_BLOCK => segment as u8,
            (_, place) => (8 + place * 5 % 113 + place % 2 * 0x80) as u8,
        };
        let codes: Vec<Q> = bytemuck::cast_vec(Vec::from_iter((0..rows * cols).map(code)));
        let scale = |i: usize| {
            firsts[i * width / cols] * if width < QUANT_BLOCK { (1 << (i % 3)) as f32 } else { 1.0 }
        };
        let scales = Vec::from_iter((0..rows * cols / width).map(scale));
        let values = converted::<Q, f32>(&codes).into_iter().enumerate();
        let expected = Vec::from_iter(values.map(|(i, x)| bf16::from_f32(x * scales[i / width])));

        let codes = View::new(&codes, shape).unwrap();
        let scales = View::new(&scales, [rows, cols / width]).unwrap();
        let x = QuantizedView::new(codes, scales, Scheme::new(block, Recipe::Paddle)).unwrap();
        at_each_level(|| {
            let mut found = vec![bf16::ONE; rows * cols];
            let out = ViewMut::new(&mut found, shape).unwrap();
            ops::dequantize(&Context::cpu(), x, out, Default::default()).unwrap();
            assert_same_bits(&found, &expected);
        });
    }

    #[test]
    fn every_code_times_any_kind_of_scale_rounds_to_bf16_at_each_level() {
        for block in [Block::B1x128, Block::B1x32] {
            check::<F8E4M3>(block);
            check::<F8E5M2>(block);
        }
    }
}
