//! Decoding to bf16 with AVX-512 BF16. The weights that share a scale have few values, so those are
//! computed once, and the codes look them up.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16, u8x64, u16x32};

use super::codes::{RowScales, fp8_pairs};
use super::decode::{Columns, E2M1_VALUES, E4M3_VALUES, MXFP4_VALUES, RUN, Row, SEGMENT};
use super::skinny::{Decoder, MAX_STEPS};
use super::transpose::zip_bytes;
use crate::PackedCodes;
use crate::device::cpu::{Avx512Bf16, Format, padded, read_unaligned, unroll, vector};

/// Returns whether it has a way for this format. `T` is bf16.
#[inline(always)]
pub(super) fn decode<T: Format>(
    cpu: Avx512Bf16,
    columns: &Columns,
    rows: &mut [Row<'_, T>],
) -> bool {
    match columns.format.codes {
        PackedCodes::E4m3 if columns.has_whole_segments => decode_fp8(cpu, columns, rows),
        PackedCodes::E4m3 => return false,
        PackedCodes::E2m1 if columns.is_mxfp4 => decode_fp4::<T, true>(cpu, columns, rows),
        PackedCodes::E2m1 => decode_fp4::<T, false>(cpu, columns, rows),
    }
    true
}

/// The low and the high bytes of the values of the 128 codes without a sign.
type Fp8Tables = [(u8x64<Avx512>, u8x64<Avx512>); 2];

#[inline(always)]
fn fp8_tables(cpu: Avx512Bf16, scale: f32, row_scale: f32) -> Fp8Tables {
    let simd = cpu.simd();
    let mut values = [u8x64::splat(simd, 0); 4];
    for (out, codes) in values.iter_mut().zip(E4M3_VALUES.as_chunks::<32>().0) {
        let first = f32x16::from_slice(simd, &codes[..16]) * scale * row_scale;
        let second = f32x16::from_slice(simd, &codes[16..]) * scale * row_scale;
        *out = cpu.narrow(first, second).to_bytes();
    }
    [values[0].deinterleave(values[1]), values[2].deinterleave(values[3])]
}

/// The low and the high bytes of the values of some codes.
#[inline(always)]
fn look_up_fp8(tables: Fp8Tables, codes: u8x64<Avx512>) -> [u8x64<Avx512>; 2] {
    let [(low_0, high_0), (low_1, high_1)] = tables;
    // SAFETY: the vectors' token proves the instruction, which ignores the sign.
    let [low, high]: [u8x64<Avx512>; 2] = unsafe {
        [
            _mm512_permutex2var_epi8(low_0.into(), codes.into(), low_1.into())
                .simd_into(codes.simd),
            _mm512_permutex2var_epi8(high_0.into(), codes.into(), high_1.into())
                .simd_into(codes.simd),
        ]
    };
    [low, high ^ (codes & 0x80)]
}

/// Like the portable one, but it looks up all bytes of each weight.
pub(super) struct BlockFp8<'a> {
    cpu: Avx512Bf16,
    scales: RowScales<'a>,
    tables: Fp8Tables,
}

impl<'a> BlockFp8<'a> {
    #[inline(always)]
    pub fn new(cpu: Avx512Bf16, scales: RowScales<'a>) -> Self {
        let zero = u8x64::splat(cpu.simd(), 0);
        Self { cpu, scales, tables: [(zero, zero); 2] }
    }
}

impl Decoder<Avx512, Avx512Bf16> for BlockFp8<'_> {
    const STEPS: usize = 2;

    #[inline(always)]
    fn begin_line(&mut self, line: usize) {
        if let Some(scale) = self.scales.beginning_at(line) {
            self.tables = fp8_tables(self.cpu, scale, 1.0);
        }
    }

    #[inline(always)]
    fn lanes(&self, words: f32x16<Avx512>, _: usize, _: usize) -> [f32x16<Avx512>; MAX_STEPS] {
        let [low, high] = look_up_fp8(self.tables, fp8_pairs::<Avx512>(words));
        let (first, second) = zip_bytes::<Avx512>(low, high);
        let mut lanes = [first.bitcast(); MAX_STEPS];
        lanes[1] = second.bitcast();
        lanes
    }
}

/// It goes down the rows, because a block's scale is the same in all of them.
#[inline(always)]
fn decode_fp8<T: Format>(cpu: Avx512Bf16, columns: &Columns, rows: &mut [Row<'_, T>]) {
    let simd = cpu.simd();
    let mut spare = MaybeUninit::uninit();
    let mut tables = fp8_tables(cpu, 1.0, 1.0);
    let mut tables_scales = [1f32.to_bits(); 2];
    for (segment, groups) in columns.groups[..rows[0].out.len()].iter().enumerate() {
        for row in &mut *rows {
            let scale = columns.scale(row.scales, groups[0]);
            let scales = [scale.to_bits(), row.row_scale.to_bits()];
            if scales != tables_scales {
                tables = fp8_tables(cpu, scale, row.row_scale);
                tables_scales = scales;
            }
            let codes = padded::<u8, SEGMENT>(&row.codes[segment * SEGMENT..], &mut spare)
                .as_chunks::<64>()
                .0;
            let out = bytemuck::cast_slice_mut(&mut row.out[segment]).as_chunks_mut::<128>().0;
            for (codes, out) in codes.iter().zip(out) {
                let [low, high] = look_up_fp8(tables, vector(simd, codes, 0));
                let (first, second) = low.interleave(high);
                first.store_slice(&mut out[..64]);
                second.store_slice(&mut out[64..]);
            }
        }
    }
}

/// A vector is two runs, and so is its table.
#[inline(always)]
fn decode_fp4<T: Format, const IS_MXFP4: bool>(
    cpu: Avx512Bf16,
    columns: &Columns,
    rows: &mut [Row<'_, T>],
) {
    let simd = cpu.simd();
    let values = f32x16::from_slice(simd, &E2M1_VALUES);
    let second_run = u16x32::from_fn(simd, |lane| (lane / RUN * RUN) as u16);
    let mut spare = MaybeUninit::uninit();
    for &mut Row { codes, scales, row_scale, ref mut out } in rows {
        for ((codes, groups), out) in codes.chunks(SEGMENT / 2).zip(&columns.groups).zip(&mut **out)
        {
            let codes = padded::<u8, { SEGMENT / 2 }>(codes, &mut spare).as_chunks::<RUN>().0;
            let out: &mut [[u16; 2 * RUN]] = bytemuck::cast_slice_mut(out);
            unroll!(pair < SEGMENT / RUN / 2 => {
                let codes = spread_nibbles(simd, &codes[pair]);
                let weights = if IS_MXFP4 {
                    let table = &MXFP4_VALUES[usize::from(scales[groups[2 * pair]])];
                    look_up(twice(simd, table), codes)
                } else {
                    let first = values * columns.scale(scales, groups[2 * pair]) * row_scale;
                    let second = values * columns.scale(scales, groups[2 * pair + 1]) * row_scale;
                    look_up(cpu.narrow(first, second), codes & 15 | second_run)
                };
                weights.store_slice(&mut out[pair]);
            });
        }
    }
}

/// Each lane gets a nibble in its low four bits, and anything above.
#[inline(always)]
fn spread_nibbles(simd: Avx512, bytes: &[u8; 16]) -> u16x32<Avx512> {
    // SAFETY: `simd` proves the instructions, and any bytes are a raw vector.
    unsafe {
        let fours = _mm512_cvtepu16_epi64(read_unaligned(bytes));
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x000C_0008_0004_0000), fours)
            .simd_into(simd)
    }
}

#[inline(always)]
fn twice(simd: Avx512, values: &[u16; 16]) -> u16x32<Avx512> {
    // SAFETY: `simd` proves the instruction, and any bytes are a raw vector.
    unsafe { _mm512_broadcast_i64x4(read_unaligned(bytemuck::bytes_of(values))) }.simd_into(simd)
}

/// Only the low five bits of an entry count.
#[inline(always)]
fn look_up(table: u16x32<Avx512>, entries: u16x32<Avx512>) -> u16x32<Avx512> {
    // SAFETY: the vectors' token proves the instruction.
    unsafe { _mm512_permutexvar_epi16(entries.into(), table.into()) }.simd_into(table.simd)
}
