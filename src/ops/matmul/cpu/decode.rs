//! Widening a few rows of packed weights, on their way into the kernel's panels.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x32};
use smallvec::SmallVec;

use super::kernel::{KC, NC};
use super::transpose::MAX_LANES;
use crate::device::cpu::{
    Code, Format, Pack, Sink, UE8M0_VALUES, on_avx2, padded, vector, vectorize,
};
use crate::ops::matmul::PackedBlock;
use crate::tensor::with_float;
use crate::{DType, Dyn, F8E4M3, PackedCodes, PackedFormat, PackedWeights, Result, View, bf16};

/// The most columns that are decoded together, for [`MAX_LANES`] rows in dgrad.
pub(super) const MAX_COLS: usize = 4 * KC;
/// The most rows, for a block of the kernel: whole panels of any width.
pub(super) const STRIP_ROWS: usize = 4 * MAX_LANES;
/// The room that either takes as f32.
pub(super) const STRIP_LEN: usize = STRIP_ROWS * (KC + GAP);
/// The values that keep decoded rows out of one another's cache sets.
const GAP: usize = 32;
/// The columns that a decoder takes at a time.
pub(super) const SEGMENT: usize = 128;
/// The columns that surely share a scale. No vector has more lanes.
pub(super) const RUN: usize = PackedWeights::GROUP_STEP;

const _: () =
    assert!(KC.is_multiple_of(SEGMENT) && NC == KC, "blocks are whole segments either way");

/// The e4m3 code that has the value of each e2m1 code.
const E2M1_AS_E4M3: [u8; 16] = [
    0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C, //
    0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC,
];

pub(super) static E4M3_VALUES: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut code = 0;
    while code < 128 {
        values[code] = F8E4M3::LAYOUT.magnitude(code as u8);
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

pub(super) const E2M1_VALUES: [f32; 16] = {
    let mut values = [0.0; 16];
    let mut code = 0;
    while code < 16 {
        values[code] = E4M3_VALUES[E2M1_AS_E4M3[code] as usize];
        code += 1;
    }
    values
};

/// The bf16 weights that MXFP4 has for each scale. Both zeros are positive.
pub(super) static MXFP4_VALUES: [[u16; 16]; 256] = {
    let mut values = [[0; 16]; 256];
    let mut i = 0;
    while i < 16 * 256 {
        let value = E2M1_VALUES[i % 16] * UE8M0_VALUES[i / 16] + 0.0;
        values[i / 16][i % 16] = bf16::from_f32_const(value).to_bits();
        i += 1;
    }
    values
};

/// Writes the weights of a block to `strip`, as `dtype`.
pub(super) fn decode<'a>(
    block: PackedBlock<'_>,
    dtype: DType,
    strip: &'a mut [f32],
) -> Result<View<'a, Dyn>> {
    let [height, cols] = block.shape;
    let codes = block.codes()?;
    let stride = cols.next_multiple_of(SEGMENT) + GAP;
    with_float!(dtype, T => {
        let strip: &mut [T] = &mut bytemuck::cast_slice_mut(strip)[..height * stride];
        let mut rows = SmallVec::<[_; STRIP_ROWS]>::new();
        for (row, out) in strip.chunks_exact_mut(stride).enumerate() {
            rows.push(Row::of(&block, codes.row(row), row, out));
        }
        decode_as(&Columns::of(block), &mut rows);
        drop(rows);
        Ok(View::new(strip, [height, stride])?.slice_cols(..cols)?.erase())
    })
}

fn decode_as<T: Format>(columns: &Columns, rows: &mut [Row<'_, T>]) {
    #[cfg(target_arch = "x86_64")]
    if T::IS_BF16
        && let Some(cpu) = crate::device::cpu::level().bf16
        && cpu.simd().vectorize(
            #[inline(always)]
            || super::lookup::decode(cpu, columns, rows),
        )
    {
        return;
    }
    if T::IS_BF16 && columns.is_mxfp4 {
        return vectorize!(simd => decode_mxfp4(simd, columns, rows));
    }
    vectorize!(simd => decode_rows(simd, columns, rows));
}

impl PackedFormat {
    pub(super) fn is_mxfp4(self) -> bool {
        let Self { codes, scales, group, has_row_scales } = self;
        codes == PackedCodes::E2m1 && scales == DType::F8E8M0 && group == 2 * RUN && !has_row_scales
    }
}

impl PackedBlock<'_> {
    /// Whether each segment of the matrix has one scale.
    pub(super) fn has_whole_segments(&self) -> bool {
        let group = self.stack.format.group;
        group.is_multiple_of(SEGMENT) || group >= self.stack.shape[1]
    }
}

/// What all rows of a block have in common.
pub(super) struct Columns {
    pub format: PackedFormat,
    pub is_mxfp4: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub has_whole_segments: bool,
    /// The value of each scale, unless they are f32.
    scale_values: Option<&'static [f32; 256]>,
    /// For each run of each segment. Past the block's edge it is the last.
    pub groups: [[usize; SEGMENT / RUN]; MAX_COLS / SEGMENT],
}

impl Columns {
    fn of(block: PackedBlock<'_>) -> Self {
        let PackedBlock { stack, origin: [_, first], shape: [_, cols], .. } = block;
        let format = stack.format;
        let scale_values = match format.scales {
            DType::F8E8M0 => Some(&UE8M0_VALUES),
            DType::F8E4M3 => Some(&E4M3_VALUES),
            _ => None,
        };
        let mut groups = [[(first + cols - 1) / format.group; _]; _];
        let shift = format.group.is_power_of_two().then(|| format.group.ilog2());
        for (run, group) in groups.as_flattened_mut()[..cols.div_ceil(RUN)].iter_mut().enumerate() {
            let col = first + run * RUN;
            *group = shift.map_or_else(|| col / format.group, |shift| col >> shift);
        }
        let has_whole_segments = block.has_whole_segments();
        Self { format, is_mxfp4: format.is_mxfp4(), has_whole_segments, scale_values, groups }
    }

    #[inline(always)]
    pub fn scale(&self, scales: &[u8], group: usize) -> f32 {
        match self.scale_values {
            Some(values) => values[usize::from(scales[group])],
            None => f32::from_ne_bytes(scales.as_chunks().0[group]),
        }
    }
}

/// One row of a block.
pub(super) struct Row<'a, T> {
    pub codes: &'a [u8],
    /// All those of the matrix's row.
    pub scales: &'a [u8],
    pub row_scale: f32,
    pub out: &'a mut [[T; SEGMENT]],
}

impl<'a, T> Row<'a, T> {
    #[inline(always)]
    fn of(block: &PackedBlock<'a>, codes: &'a [u8], row: usize, out: &'a mut [T]) -> Self {
        let stack = block.stack;
        let row_scale = |scales: View<'_, f32>| scales.row::<f32>(block.stack_row(row))[0];
        Self {
            codes,
            scales: stack.scales.row(block.scale_row(row)),
            row_scale: stack.row_scales.map_or(1.0, row_scale),
            out: out.as_chunks_mut().0,
        }
    }
}

#[inline(always)]
fn decode_rows<S: Simd, T: Format>(simd: S, columns: &Columns, rows: &mut [Row<'_, T>]) {
    let mut spare = MaybeUninit::uninit();
    let mut expanded = [0; SEGMENT];
    let segment_bytes = SEGMENT / columns.format.codes.per_byte();
    for row in rows {
        let segments = row.codes.chunks(segment_bytes).zip(&columns.groups);
        for ((codes, groups), out) in segments.zip(&mut *row.out) {
            let codes = match columns.format.codes {
                PackedCodes::E4m3 => padded(codes, &mut spare),
                PackedCodes::E2m1 => expand_e2m1(simd, codes, &mut expanded),
            };
            let codes: &[F8E4M3; SEGMENT] = bytemuck::cast_ref(codes);
            let mut out = Sink::new(out);
            on_avx2!(simd, avx2 => {
                let has_one_scale = columns.has_whole_segments && row.row_scale == 1.0;
                if T::IS_BF16 && has_one_scale && avx2.push_rescaled(codes, columns.scale(row.scales, groups[0]), &mut out) {
                    continue;
                }
            });
            for pack in 0..SEGMENT / Pack::<S>::LEN {
                let mut values = Pack::load(simd, &codes[pack * Pack::<S>::LEN..]);
                for (i, vector) in values.0.iter_mut().enumerate() {
                    let group = groups[(4 * pack + i) * S::f32s::LEN / RUN];
                    *vector = *vector * columns.scale(row.scales, group) * row.row_scale;
                }
                out.push(values);
            }
        }
    }
}

/// Looks up the two bytes of each weight. `T` is bf16.
#[inline(always)]
fn decode_mxfp4<S: Simd, T: Format>(simd: S, columns: &Columns, rows: &mut [Row<'_, T>]) {
    let mut spare = MaybeUninit::uninit();
    for row in rows {
        let groups = columns.groups.as_flattened().iter().step_by(2);
        let out: &mut [[u8; 64]] = bytemuck::cast_slice_mut(row.out);
        for ((pairs, &group), out) in row.codes.chunks(RUN).zip(groups).zip(out) {
            let table = bytemuck::cast_ref(&MXFP4_VALUES[usize::from(row.scales[group])]);
            let (first, second) = u8x32::load_array_ref(simd, table).split();
            let (low, high) = first.deinterleave(second);
            let pairs = u8x16::load_array_ref(simd, padded(pairs, &mut spare));
            let (first, second) = (pairs & 15).interleave(pairs >> 4);
            for (codes, out) in [first, second].into_iter().zip(out.as_chunks_mut::<32>().0) {
                let low = low.swizzle_dyn_within_blocks(codes);
                let (first, second) = low.interleave(high.swizzle_dyn_within_blocks(codes));
                first.store_slice(&mut out[..16]);
                second.store_slice(&mut out[16..]);
            }
        }
    }
}

/// Turns a segment of e2m1 codes into e4m3 codes.
#[inline(always)]
fn expand_e2m1<'a, S: Simd>(
    simd: S,
    pairs: &[u8],
    out: &'a mut [u8; SEGMENT],
) -> &'a [u8; SEGMENT] {
    let table = S::u8s::block_splat(u8x16::load_array(simd, E2M1_AS_E4M3));
    let mut spare = MaybeUninit::uninit();
    let pairs = padded::<u8, { SEGMENT / 2 }>(pairs, &mut spare);
    let mut sink = Sink::new(out.as_mut_slice());
    for number in 0..pairs.len() / S::u8s::LEN {
        let bytes = vector(simd, pairs, number);
        let low = table.swizzle_dyn_within_blocks(bytes & 15);
        let high = table.swizzle_dyn_within_blocks(bytes >> 4);
        let (first, second) = low.interleave(high);
        sink.push_vectors::<S>(&[first, second]);
    }
    out
}
