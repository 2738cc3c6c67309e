//! Quantising takes two passes, for the blocks' largest magnitudes and for the codes. They go
//! through one *panel* at a time, which is rows that share their scales, cut into segments of 128.
//! The second pass finds the panel in the cache, and meanwhile fetches the next.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::amax::{AMAX_BATCH, block_amax};
use super::scales::{ScaleRecipe, spread, with_width};
use crate::device::Place;
use crate::device::cpu::{self, Code, Format, Pack, QUANT_BLOCK, Sink, with_fp8};
use crate::tensor::{Region, with_float};
use crate::{DType, Dyn, Recipe, View};

/// The most scales that a panel has.
pub(super) const MAX_BLOCKS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    values: View<'a, Dyn>,
    rows: usize,
    segments: usize,
    /// The rows and the columns of `values` from one segment to the next.
    step: [usize; 2],
}

impl<'a> Panel<'a> {
    /// The rows of `values` share their scales.
    pub fn side_by_side(values: View<'a, Dyn>) -> Self {
        Self {
            values,
            rows: values.rows(),
            segments: values.cols().div_ceil(QUANT_BLOCK),
            step: [0, QUANT_BLOCK],
        }
    }

    /// Each row of `values` is a segment with scales of its own, as if they made one long row.
    pub fn end_to_end(values: View<'a, Dyn>) -> Self {
        assert!(values.cols() <= QUANT_BLOCK);
        Self { values, rows: 1, segments: values.rows(), step: [1, 0] }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The segments of a row, each with the rest of its row in `values`.
    #[inline(always)]
    pub fn along<X: Format>(&self, row: usize) -> impl Iterator<Item = &'a [X]> + use<'a, X> {
        self.walk([row, 0], false)
    }

    /// The same for one segment of every row.
    #[inline(always)]
    pub fn down<X: Format>(&self, segment: usize) -> impl Iterator<Item = &'a [X]> + use<'a, X> {
        self.walk([0, segment], true)
    }

    /// From a row and a segment to the edge of the panel.
    #[inline(always)]
    fn walk<X: Format>(
        &self,
        [row, segment]: [usize; 2],
        down: bool,
    ) -> impl Iterator<Item = &'a [X]> + use<'a, X> {
        let Region { data, cols, stride, dtype, place, .. } = self.values.region;
        assert!(
            place == Place::Host && dtype == X::DTYPE && row < self.rows && segment < self.segments
        );
        let (count, step) =
            if down { (self.rows - row, [1, 0]) } else { (self.segments - segment, self.step) };
        let row = row + segment * self.step[0];
        let col = segment * self.step[1];
        let start = data.cast::<X>().wrapping_add(row * stride + col);
        let jump = step[0] * stride + step[1];
        // SAFETY: in either arrangement, every row and segment within the counts lies within
        // `values`.
        (0..count).map(move |i| unsafe {
            std::slice::from_raw_parts(start.add(i * jump), cols - col - i * step[1])
        })
    }
}

/// How to quantise, and a task's scratch memory for it.
#[repr(C, align(64))]
pub(super) struct Quantizer {
    multipliers: [f32; MAX_BLOCKS],
    scales: [f32; MAX_BLOCKS],
    origins: [i16; MAX_BLOCKS],
    spec: QuantizeSpec,
}

#[derive(Clone, Copy)]
pub(super) struct QuantizeSpec {
    pub codes: DType,
    pub block_cols: usize,
    pub recipe: Recipe,
    /// The type whose largest value stands in for a multiplier that overflows.
    pub source: DType,
}

/// The fastest encoding that a panel allows.
#[derive(Clone, Copy, PartialEq)]
enum EncodePath {
    /// Shifts the bits of bf16, for multipliers that are powers of two.
    Shift,
    /// Multiplies in f32. All values are finite, so no product needs saturating.
    InRange,
    /// Handles any value.
    Saturate,
}

impl Quantizer {
    pub fn new(spec: QuantizeSpec) -> Self {
        let zeros = [0.0; MAX_BLOCKS];
        Self { multipliers: zeros, scales: zeros, origins: [0; MAX_BLOCKS], spec }
    }

    pub fn block_cols(&self) -> usize {
        self.spec.block_cols
    }

    /// Writes the codes of whole segments, to a sink for each row. One sink will do if rows are one
    /// segment. Returns the scales of those segments. What lies `ahead` bytes after the values is
    /// prefetched.
    pub fn quantize(&mut self, panel: Panel<'_>, ahead: usize, out: &mut [Sink<'_, u8>]) -> &[f32] {
        let QuantizeSpec { codes, block_cols, .. } = self.spec;
        with_float!(panel.values.dtype(), X => with_fp8!(codes, Q => with_width!(block_cols, WIDTH => {
            let blocks = panel.segments * (QUANT_BLOCK / WIDTH);
            let padded = blocks.next_multiple_of(AMAX_BATCH);
            let finite = self.find_amax::<X, WIDTH, false>(panel, padded);
            if !finite {
                // NaN may have hidden a block's amax. That is rare enough to start again.
                self.find_amax::<X, WIDTH, true>(panel, padded);
            }
            let path = self.compute_scales::<Q>(padded, finite, X::IS_BF16);
            cpu::vectorize!(simd => self.encode::<_, X, Q, WIDTH>(simd, panel, path, ahead, out));
            &self.scales[..blocks]
        })))
    }

    /// Leaves the amaxes in the place of the multipliers. Returns whether all are finite.
    #[inline(never)]
    fn find_amax<X: Format, const WIDTH: usize, const SKIP_NAN: bool>(
        &mut self,
        panel: Panel<'_>,
        len: usize,
    ) -> bool {
        let out = &mut self.multipliers[..len];
        cpu::vectorize!(simd => {
            block_amax::<_, X, WIDTH, SKIP_NAN>(simd, panel, out);
            are_finite(simd, out)
        })
    }

    #[inline(never)]
    fn compute_scales<Q: Code>(&mut self, len: usize, finite: bool, from_bf16: bool) -> EncodePath {
        let QuantizeSpec { recipe, source, .. } = self.spec;
        let largest_source = with_float!(source, X => X::LARGEST);
        let scale_recipe = ScaleRecipe { recipe, largest_code: Q::LARGEST, largest_source };
        let shifts = finite && from_bf16 && recipe.is_pow2();
        let least_origin =
            cpu::vectorize!(simd => self.compute_batches::<_, Q>(simd, scale_recipe, len, shifts));
        match finite {
            true if shifts && least_origin > 0 => EncodePath::Shift,
            true => EncodePath::InRange,
            false => EncodePath::Saturate,
        }
    }

    /// Returns the least origin, if they are wanted.
    #[inline(always)]
    fn compute_batches<S: Simd, Q: Code>(
        &mut self,
        _: S,
        scale_recipe: ScaleRecipe,
        len: usize,
        shifts: bool,
    ) -> i16 {
        let batches = (self.multipliers[..len].as_chunks_mut::<AMAX_BATCH>().0.iter_mut())
            .zip(self.scales.as_chunks_mut::<AMAX_BATCH>().0)
            .zip(self.origins.as_chunks_mut::<AMAX_BATCH>().0);
        let mut least = [i16::MAX; AMAX_BATCH];
        for ((multipliers, scales), origins) in batches {
            scale_recipe.compute_scales(multipliers, scales);
            if shifts {
                for i in 0..AMAX_BATCH {
                    origins[i] = cpu::origin::<Q>(multipliers[i]);
                    least[i] = least[i].min(origins[i]);
                }
            }
        }
        least.into_iter().fold(i16::MAX, i16::min)
    }

    #[inline(always)]
    fn encode<S: Simd, X: Format, Q: Code, const WIDTH: usize>(
        &self,
        simd: S,
        panel: Panel<'_>,
        path: EncodePath,
        ahead: usize,
        sinks: &mut [Sink<'_, u8>],
    ) {
        let blocks = QUANT_BLOCK / WIDTH;
        let down = sinks.len() < panel.rows;
        let mut spare = MaybeUninit::uninit();
        assert!(if down {
            sinks.len() == 1 && panel.segments == 1
        } else {
            panel.segments * blocks <= MAX_BLOCKS
        });
        for (row, sink) in sinks.iter_mut().enumerate() {
            // A local stays in registers.
            let mut out = std::mem::replace(sink, Sink::new(&mut [])).cast::<Q>();
            for (i, x) in panel.walk::<X>([row, 0], down).enumerate() {
                // The remainder changes nothing, but spares the checks of the index.
                let first_block = i * if down { 0 } else { blocks } % MAX_BLOCKS / blocks * blocks;
                cpu::prefetch_ahead(x, QUANT_BLOCK, ahead);
                let x = cpu::padded::<X, QUANT_BLOCK>(x, &mut spare);
                if X::IS_BF16 && path == EncodePath::Shift {
                    let origins = &self.origins[first_block..][..blocks];
                    if cpu::push_shifted::<S, Q, WIDTH>(
                        simd,
                        bytemuck::cast_slice(x),
                        origins,
                        &mut out,
                    ) {
                        continue;
                    }
                }
                let multipliers = &self.multipliers[first_block..][..blocks];
                let packs = (0..QUANT_BLOCK).step_by(Pack::<S>::LEN);
                if path == EncodePath::Saturate {
                    for first in packs {
                        out.push(scaled_pack::<S, X, WIDTH>(simd, x, multipliers, first));
                    }
                    continue;
                }
                let mut codes = [S::u8s::splat(simd, 0); QUANT_BLOCK / 16];
                let codes = &mut codes[..QUANT_BLOCK / S::u8s::LEN];
                for (first, codes) in packs.zip(&mut *codes) {
                    let factors = spread::<S, WIDTH>(simd, multipliers, first);
                    *codes =
                        Q::encode_in_range(simd, &x[first..], factors, WIDTH >= Pack::<S>::LEN);
                }
                out.push_vectors::<S>(codes);
            }
            *sink = out.cast();
        }
    }
}

/// The pack of a segment that begins at `first`, times the factors of its blocks.
#[inline(always)]
pub(super) fn scaled_pack<S: Simd, X: Format, const WIDTH: usize>(
    simd: S,
    segment: &[X; QUANT_BLOCK],
    factors: &[f32],
    first: usize,
) -> Pack<S> {
    let x = X::widen(simd, &segment[first..]);
    let factors = spread::<S, WIDTH>(simd, factors, first);
    cpu::lanewise!(x, factors => x * factors)
}

#[inline(always)]
fn are_finite<S: Simd>(simd: S, amaxes: &[f32]) -> bool {
    let mut top = S::i32s::splat(simd, 0);
    for amaxes in amaxes.chunks_exact(S::f32s::LEN) {
        top = top.max(S::f32s::from_slice(simd, amaxes).bitcast::<S::i32s>());
    }
    top.simd_lt(f32::INFINITY.to_bits() as i32).all_true()
}
