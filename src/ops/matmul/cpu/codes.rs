//! Decoding the two usual formats of packed weights to bf16 in registers, for the
//! [`skinny`](super::skinny) kernel. It transposes the codes, which are a half or a quarter of the
//! weights' bytes.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x32};

use super::arithmetic::{Arithmetic, Widened, with_arithmetic};
use super::decode::{E4M3_VALUES, MXFP4_VALUES};
use super::kernel::MAX_VECTORS;
use super::skinny::{Decoder, MAX_STEPS, Panel};
use super::transpose::{LINE_WORDS, Line, Squares, zip_bytes};
use crate::device::cpu::{
    LINE_BYTES, MODERATE_SCALES, Pack, Sink, lanewise, unroll, vector, vectorize,
};
use crate::ops::matmul::PackedBlock;
use crate::{DType, PackedCodes, Result, bf16};

/// Runs a panel of the codes of `block`, which has whole rows. Returns whether it could.
pub(super) fn multiply(block: PackedBlock<'_>, panel: Panel<'_, '_>) -> Result<bool> {
    let scales = block.scales()?;
    if !scales.region.is_contiguous() {
        return Ok(false);
    }
    let bytes = scales.reshape([1, scales.region.len()])?.row::<u8>(0);
    if block.stack.format.is_mxfp4() {
        let scales = Squares::new(scales);
        return Ok(with_arithmetic!(bf16: simd, math => {
            let most = bytes.iter().fold(0, |most, scale| scale.wrapping_sub(LEAST_SCALE).max(most));
            let suits = most <= TOP_SCALE - LEAST_SCALE;
            if suits {
                panel.run(simd, math, Mxfp4::new(simd, scales));
            }
            suits
        }));
    }
    let Some(scales) = RowScales::of(block, bytes) else { return Ok(false) };
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = crate::device::cpu::level().bf16 {
        cpu.simd().vectorize(
            #[inline(always)]
            || panel.run(cpu.simd(), cpu, super::lookup::BlockFp8::new(cpu, scales)),
        );
        return Ok(true);
    }
    vectorize!(simd => panel.run(simd, Widened, BlockFp8 { scales, tables: [in_each_block(simd, [0; 16]); 4] }));
    Ok(true)
}

/// The e8m0 scales that make every weight of MXFP4 a normal bf16 or zero.
const LEAST_SCALE: u8 = 2;
const TOP_SCALE: u8 = 252;

/// The codes look up their weights at [`TOP_SCALE`], and the exponents are then lowered. That
/// subtraction saturates, so a zero stays one.
struct Mxfp4<'a, S: Simd> {
    /// The low and the high bytes of the weights.
    tables: [S::u8s; 2],
    scales: Squares<'a>,
    /// A word has the four scales of a line of codes.
    scale_words: [Line; MAX_VECTORS],
    /// For each group of the present line: what to subtract from both halves of a lane.
    drops: [[S::u16s; MAX_VECTORS]; 4],
}

/// A vector with these bytes in each of its 128-bit blocks.
#[inline(always)]
fn in_each_block<S: Simd>(simd: S, bytes: [u8; 16]) -> S::u8s {
    S::u8s::block_splat(u8x16::load_array(simd, bytes))
}

impl<'a, S: Simd> Mxfp4<'a, S> {
    #[inline(always)]
    fn new(simd: S, scales: Squares<'a>) -> Self {
        let weights = &MXFP4_VALUES[usize::from(TOP_SCALE)];
        let low = in_each_block(simd, weights.map(|bits| bits as u8));
        let high = in_each_block(simd, weights.map(|bits| (bits >> 8) as u8));
        Self {
            tables: [low, high],
            scales,
            scale_words: [[[0.0; _]; _]; _],
            drops: [[S::u16s::splat(simd, 0); _]; _],
        }
    }
}

impl<S: Simd, A: Arithmetic<S>> Decoder<S, A> for Mxfp4<'_, S> {
    const STEPS: usize = 8 / A::DEPTH;

    #[inline(always)]
    fn begin_line(&mut self, line: usize) {
        let simd = self.tables[0].token();
        for v in 0..MAX_VECTORS {
            if line.is_multiple_of(LINE_WORDS) {
                self.scales.read_line(
                    simd,
                    v * S::f32s::LEN,
                    line / LINE_WORDS,
                    &mut self.scale_words[v],
                );
            }
            let drops = S::u8s::splat(simd, TOP_SCALE)
                - vector(simd, &self.scale_words[v][line % LINE_WORDS], 0);
            unroll!(group < 4 => {
                let spread = in_each_block(simd, std::array::from_fn(|byte| (byte / 4 * 4 + group) as u8));
                let drops: S::u16s = drops.swizzle_dyn_within_blocks(spread).bitcast();
                self.drops[group][v] = drops >> 8 << 7;
            });
        }
    }

    #[inline(always)]
    fn lanes(&self, words: S::f32s, v: usize, word: usize) -> [S::f32s; MAX_STEPS] {
        let simd = words.token();
        // The zips take a block's first byte of each lane, and then its second.
        let by_place = in_each_block(simd, [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
        let bytes = words.to_bytes().swizzle_dyn_within_blocks(by_place);
        let earlier = bytes & 15;
        let later = (bytes.bitcast::<S::u16s>() >> 4).to_bytes() & 15;
        let codes: [_; 2] = zip_bytes::<S>(later, earlier).into();
        let mut lanes = [words; MAX_STEPS];
        unroll!(half < 2 => {
            let low = self.tables[0].swizzle_dyn_within_blocks(codes[half]);
            let high = self.tables[1].swizzle_dyn_within_blocks(codes[half]);
            let pairs: [_; 2] = zip_bytes::<S>(low, high).into();
            unroll!(i < 2 => {
                let pair = pairs[i].bitcast::<S::u16s>().saturating_sub(self.drops[word / 4][v]);
                let steps = A::split_pair(pair.bitcast());
                lanes[(2 * half + i) * 2 / A::DEPTH..][..2 / A::DEPTH].copy_from_slice(&steps[..2 / A::DEPTH]);
            });
        });
        lanes
    }
}

/// The scales that all rows of a panel of FP8 have.
#[derive(Clone, Copy)]
pub(super) struct RowScales<'a> {
    scales: &'a [[u8; 4]],
    /// Of a row, with one scale.
    group_lines: usize,
}

impl<'a> RowScales<'a> {
    /// `bytes` are the scales of all rows of `block`.
    fn of(block: PackedBlock<'_>, bytes: &'a [u8]) -> Option<Self> {
        let format = block.stack.format;
        let (first, others) = bytes.split_at(block.stack.scales.region.row_bytes());
        let scales = first.as_chunks().0;
        let suits = format.codes == PackedCodes::E4m3
            && format.scales == DType::F32
            && !format.has_row_scales
            && block.has_whole_segments()
            && bytes.starts_with(others)
            && scales.iter().all(|&scale| MODERATE_SCALES.contains(&f32::from_ne_bytes(scale)));
        suits.then_some(Self { scales, group_lines: format.group.div_ceil(LINE_BYTES) })
    }

    #[inline(always)]
    pub fn beginning_at(&self, line: usize) -> Option<f32> {
        line.is_multiple_of(self.group_lines)
            .then(|| f32::from_ne_bytes(self.scales[line / self.group_lines]))
    }
}

/// The codes in the order that a zip makes pairs of: a block's first of each lane, and then its
/// second, each with the earlier code behind.
#[inline(always)]
pub(super) fn fp8_pairs<S: Simd>(words: S::f32s) -> S::u8s {
    let by_place = [1, 0, 5, 4, 9, 8, 13, 12, 3, 2, 7, 6, 11, 10, 15, 14];
    words.to_bytes().swizzle_dyn_within_blocks(in_each_block(words.token(), by_place))
}

/// Codes that differ only in the upper bits of their exponents have products that round alike, so
/// those of the first 32 give all.
struct BlockFp8<'a, S: Simd> {
    scales: RowScales<'a>,
    /// The low and the high bytes of the first 16, and then of the next.
    tables: [S::u8s; 4],
}

impl<S: Simd> Decoder<S, Widened> for BlockFp8<'_, S> {
    const STEPS: usize = 4;

    #[inline(always)]
    fn begin_line(&mut self, line: usize) {
        let Some(scale) = self.scales.beginning_at(line) else { return };
        let simd = self.tables[0].token();
        let mut weights = [bf16::ZERO; 32];
        let mut sink = Sink::new(&mut weights);
        for values in E4M3_VALUES[..32].chunks(Pack::<S>::LEN) {
            let values = Pack::load(simd, values);
            sink.push(lanewise!(values => values * scale));
        }
        let halves: [[u8; 32]; 2] = bytemuck::cast(weights);
        for (half, tables) in halves.iter().zip(self.tables.as_chunks_mut::<2>().0) {
            let (first, second) = u8x32::load_array_ref(simd, half).split();
            let (low, high) = first.deinterleave(second);
            *tables = [S::u8s::block_splat(low), S::u8s::block_splat(high)];
        }
    }

    #[inline(always)]
    fn lanes(&self, words: S::f32s, _: usize, _: usize) -> [S::f32s; MAX_STEPS] {
        // What a code's high four bits add to the high byte: its sign, and pairs of binades.
        let raises = [0, 0, 1, 2, 3, 4, 5, 6, 0x80, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86];
        let simd = words.token();
        let codes = fp8_pairs::<S>(words);
        let [least_low, least_high, next_low, next_high] = self.tables;
        let entries = codes & 15;
        let is_least = (codes & 0x70).simd_eq(0);
        let low = is_least.select(
            least_low.swizzle_dyn_within_blocks(entries),
            next_low.swizzle_dyn_within_blocks(entries),
        );
        let high = is_least.select(
            least_high.swizzle_dyn_within_blocks(entries),
            next_high.swizzle_dyn_within_blocks(entries),
        );
        let upper = (codes.bitcast::<S::u16s>() >> 4).to_bytes() & 15;
        let high = high + in_each_block(simd, raises).swizzle_dyn_within_blocks(upper);
        let ones = S::u8s::splat(simd, 0xFF);
        let nans = (codes | 0x80).simd_eq(ones).select(ones, S::u8s::splat(simd, 0));
        let (first, second) = zip_bytes::<S>(low | nans, high | nans);
        let mut lanes = [words; MAX_STEPS];
        [lanes[0], lanes[1]] = <Widened as Arithmetic<S>>::split_pair(first.bitcast());
        [lanes[2], lanes[3]] = <Widened as Arithmetic<S>>::split_pair(second.bitcast());
        lanes
    }
}
