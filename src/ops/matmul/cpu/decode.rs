//! Widening a few rows of packed weights, on their way into the kernel's panels.

use fearless_simd::prelude::*;
use fearless_simd::u8x16;

use super::kernel::{KC, NC};
use crate::device::cpu::{Code, Format, Pack, Sink, prefetch_bytes, rows_mut, vector, vectorize};
use crate::ops::matmul::PackedBlock;
use crate::tensor::with_float;
use crate::{DType, Dyn, F8E4M3, PackedCodes, PackedWeights, ViewMut};

/// The most columns of a block.
pub(super) const MAX_COLS: usize = if KC > NC { KC } else { NC };
/// The columns that surely share a scale. No vector has more lanes.
const RUN: usize = PackedWeights::GROUP_STEP;

const _: () = assert!(KC.is_multiple_of(RUN) && NC.is_multiple_of(RUN), "blocks begin with a run");

/// The e4m3 code that has the value of each e2m1 code.
const E2M1_AS_E4M3: [u8; 16] = [
    0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C, //
    0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC,
];

static E4M3_VALUES: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut code = 0;
    while code < 128 {
        values[code] = F8E4M3::LAYOUT.magnitude(code as u8);
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

/// Writes the weights of a block to `out`, which has its shape.
pub(super) fn decode(block: PackedBlock<'_>, out: ViewMut<'_, Dyn>) {
    with_float!(out.dtype(), T => vectorize!(simd => decode_rows::<_, T>(simd, block, out)));
}

#[inline(always)]
fn decode_rows<S: Simd, T: Format>(simd: S, block: PackedBlock<'_>, out: ViewMut<'_, Dyn>) {
    let PackedBlock { weights, origin: [first_row, first_col], shape: [_, cols] } = block;
    let format = weights.format();
    let per_byte = format.codes.per_byte();
    let group_of_run: [usize; MAX_COLS / RUN] =
        std::array::from_fn(|run| (first_col + run * RUN) / format.group);
    let mut scales = [0.0; MAX_COLS / RUN];
    let mut expanded = [0; MAX_COLS];

    for (row, out) in (first_row..).zip(rows_mut::<T, _>(out)) {
        let bytes = &weights.codes().row::<u8>(row)[first_col / per_byte..][..cols / per_byte];
        prefetch_bytes(bytes.as_ptr().wrapping_add(8 * weights.codes().stride()), bytes.len());
        let codes: &[F8E4M3] = bytemuck::cast_slice(match format.codes {
            PackedCodes::E4m3 => bytes,
            PackedCodes::E2m1 => expand_e2m1(simd, bytes, &mut expanded),
        });
        read_scales(weights, row, &group_of_run[..cols.div_ceil(RUN)], &mut scales);
        let row_scale = weights.row_scales().map_or(1.0, |scales| scales.row::<f32>(row)[0]);

        let mut out = Sink::new(out);
        for col in (0..cols).step_by(Pack::<S>::LEN) {
            let mut values = Pack::load(simd, &codes[col..]);
            for (i, vector) in values.0.iter_mut().enumerate() {
                *vector = *vector * scales[(col + i * S::f32s::LEN) / RUN] * row_scale;
            }
            out.push(values);
        }
    }
}

/// Turns pairs of e2m1 codes into e4m3 codes, at the start of `out`.
#[inline(always)]
fn expand_e2m1<'a, S: Simd>(simd: S, pairs: &[u8], out: &'a mut [u8; MAX_COLS]) -> &'a [u8] {
    let table = S::u8s::block_splat(u8x16::load_array(simd, E2M1_AS_E4M3));
    let mut spare = std::mem::MaybeUninit::uninit();
    let padded = crate::device::cpu::padded::<u8, { MAX_COLS / 2 }>(pairs, &mut spare);
    let mut sink = Sink::new(out.as_mut_slice());
    for number in 0..pairs.len().div_ceil(S::u8s::LEN) {
        let bytes = vector(simd, padded, number);
        let low = table.swizzle_dyn_within_blocks(bytes & 15);
        let high = table.swizzle_dyn_within_blocks(bytes >> 4);
        let (first, second) = low.interleave(high);
        sink.push_vectors::<S>(&[first, second]);
    }
    &out[..2 * pairs.len()]
}

/// The scales of some groups of a row, as f32.
#[inline]
fn read_scales(weights: &PackedWeights, row: usize, groups: &[usize], out: &mut [f32]) {
    let scales = weights.scales();
    let bytes = scales.row::<u8>(row);
    for (out, &group) in out.iter_mut().zip(groups) {
        *out = match scales.dtype() {
            DType::F8E8M0 => e8m0_value(bytes[group]),
            DType::F8E4M3 => E4M3_VALUES[usize::from(bytes[group])],
            _ => f32::from_ne_bytes(bytes.as_chunks().0[group]),
        };
    }
}

/// `2^(code − 127)`, or NaN for the last code.
#[inline]
fn e8m0_value(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}
