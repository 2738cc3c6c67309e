//! Dequantising to bf16 by look-up. Codes that differ only in the upper bits of their exponents
//! have products that round alike, so 32 products give those of all codes.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;

use super::Avx2;
use crate::device::cpu::format::vector;
use crate::device::cpu::{Code, Format, MODERATE_SCALES, QUANT_BLOCK, Sink, lanewise};

impl<S: Simd> Avx2<S> {
    /// Appends the bytes of a segment of codes times `scale` as bf16. If a code is not finite or
    /// the scale is extreme, it appends nothing and returns false.
    #[inline(always)]
    pub fn push_rescaled<Q: Code, Out: Format>(
        self,
        codes: &[Q; QUANT_BLOCK],
        scale: f32,
        out: &mut Sink<'_, Out>,
    ) -> bool {
        let mut top = S::u8s::splat(self.0, 0);
        for i in 0..QUANT_BLOCK / 32 {
            top = top.max(vector(self.0, codes, i) & 0x7F);
        }
        if !MODERATE_SCALES.contains(&scale) || !top.simd_le(Q::LAYOUT.largest_code).all_true() {
            return false;
        }

        let values = f32::widen(self.0, &const { values::<Q>() });
        let [a, b, c, d] = lanewise!(values => values * scale).0;
        let first = self.round_to_bf16(a, b);
        let second = self.round_to_bf16(c, d);
        // SAFETY: `self` proves AVX2.
        unsafe {
            let low = self.raw(self.bytes([first & 0xFF, second & 0xFF]));
            let high = self.raw(self.bytes([first >> 8, second >> 8]));
            let [least_low, least_high] =
                [_mm256_permute4x64_epi64::<0x44>(low), _mm256_permute4x64_epi64::<0x44>(high)];
            let [next_low, next_high] =
                [_mm256_permute4x64_epi64::<0xEE>(low), _mm256_permute4x64_epi64::<0xEE>(high)];
            let raises = _mm256_broadcastsi128_si256(bytemuck::cast(const { raises::<Q>() }));
            for i in 0..QUANT_BLOCK / 32 {
                let codes = self.ordered(vector(self.0, codes, i));
                // A look-up gives zero where the index has its top bit set.
                let least = self.raw((codes & 0x7F) + 0x70);
                let next = self.raw((codes & 0x7F) - 16);
                let low = _mm256_or_si256(
                    _mm256_shuffle_epi8(least_low, least),
                    _mm256_shuffle_epi8(next_low, next),
                );
                let high = _mm256_or_si256(
                    _mm256_shuffle_epi8(least_high, least),
                    _mm256_shuffle_epi8(next_high, next),
                );
                let high = _mm256_add_epi8(high, _mm256_shuffle_epi8(raises, self.raw(codes >> 4)));
                out.push_vectors::<S>(&[
                    self.vector(_mm256_unpacklo_epi8(low, high)),
                    self.vector(_mm256_unpackhi_epi8(low, high)),
                ]);
            }
        }
        true
    }
}

/// The values of the first 32 codes, so arranged that 16 end up in each half of a vector.
const fn values<Q: Code>() -> [f32; 32] {
    let mut values = [0.0; 32];
    let mut i = 0;
    while i < 32 {
        values[i] = Q::LAYOUT.magnitude((i / 4 % 2 * 16 + i / 8 * 4 + i % 4) as u8);
        i += 1;
    }
    values
}

/// What the high four bits of a code add to the high byte of the product: its sign, and the binades
/// beyond the first 32 codes. That byte counts pairs of them.
const fn raises<Q: Code>() -> [u8; 16] {
    let mut raises = [0; 16];
    let mut i = 0;
    while i < 16 {
        raises[i as usize] =
            i / 8 * 0x80 + (i % 8u8).saturating_sub(1) * (8 >> Q::LAYOUT.mantissa_bits);
        i += 1;
    }
    raises
}
