//! Transposing a square of 32-bit words in registers.

use fearless_simd::prelude::*;

use crate::device::cpu::{LINE_BYTES, prefetch_bytes, unroll, vector};
use crate::{Dyn, View};

/// The most lanes that a vector has at any level.
pub(super) const MAX_LANES: usize = 16;
pub(super) const LINE_WORDS: usize = LINE_BYTES / 4;

/// Room for a vector of any level.
pub(super) type Lanes = [f32; MAX_LANES];
/// The words of a cache line of some rows, with a lane for each row.
pub(super) type Line = [Lanes; LINE_WORDS];

/// A host matrix as bytes, from which squares of words are read.
#[derive(Clone, Copy)]
pub(super) struct Squares<'a> {
    view: View<'a, Dyn>,
    row_bytes: usize,
    stride: usize,
}

impl<'a> Squares<'a> {
    pub fn new(view: View<'a, Dyn>) -> Self {
        // Refuses a view that is not on the host.
        let row_bytes = view.row::<u8>(0).len();
        Self { view, row_bytes, stride: view.region.stride_bytes() }
    }

    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    #[inline(always)]
    fn address(&self, row: usize, byte: usize) -> *const u8 {
        self.view.region.data.wrapping_add(row.wrapping_mul(self.stride)).wrapping_add(byte)
    }

    /// Prefetches a square, whether or not it exists.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, row: usize, byte: usize) {
        for i in 0..S::f32s::LEN {
            prefetch_bytes(self.address(row.wrapping_add(i), byte), 1);
        }
    }

    /// Reads a vector from each row from `row` on, at `byte`, and returns the columns of their
    /// words, one for each lane. Past the edges there are zeros.
    #[inline(always)]
    pub fn columns<S: Simd>(&self, simd: S, row: usize, byte: usize) -> [S::f32s; MAX_LANES] {
        let len = S::u8s::LEN;
        let padded;
        let is_whole = self.view.rows().saturating_sub(row) >= S::f32s::LEN
            && self.row_bytes.saturating_sub(byte) >= len;
        let (start, stride) = if is_whole {
            (self.address(row, byte), self.stride)
        } else {
            padded = self.padded(simd, row, byte);
            (padded.as_ptr().cast::<u8>(), size_of_val(&padded[0]))
        };
        let mut square = [S::f32s::splat(simd, 0.0); MAX_LANES];
        unroll!(i < S::f32s::LEN => {
            // SAFETY: the square lies within the view, which is borrowed and on the host, or else
            // within `padded`.
            let bytes = unsafe { std::slice::from_raw_parts(start.add(stride.wrapping_mul(i)), len) };
            square[i] = vector(simd, bytes, 0).bitcast();
        });
        transpose::<S>(square)
    }

    /// The same for a whole line of each row, or what the rows have of it.
    #[inline(always)]
    pub fn read_line<S: Simd>(&self, simd: S, row: usize, line: usize, words: &mut Line) {
        let bytes = (line * LINE_BYTES..self.row_bytes).step_by(S::u8s::LEN);
        for (words, byte) in words.chunks_exact_mut(S::f32s::LEN).zip(bytes) {
            if row < self.view.rows() {
                let columns = self.columns(simd, row, byte);
                unroll!(word < S::f32s::LEN => { columns[word].store_slice(&mut words[word][..S::f32s::LEN]) });
            }
        }
    }

    #[inline(always)]
    fn padded<S: Simd>(&self, simd: S, row: usize, byte: usize) -> [S::u8s; MAX_LANES] {
        let mut square = [S::u8s::splat(simd, 0); MAX_LANES];
        for (row, out) in (row..self.view.rows()).zip(&mut square[..S::f32s::LEN]) {
            let bytes = &self.view.row::<u8>(row)[byte..];
            *out = load_part(simd, &bytes[..bytes.len().min(S::u8s::LEN)]);
        }
        square
    }
}

/// At most a vector of bytes, with zeros behind.
#[inline(always)]
fn load_part<S: Simd>(simd: S, bytes: &[u8]) -> S::u8s {
    #[cfg(target_arch = "x86_64")]
    if const { S::u8s::LEN == 64 } && simd.level().as_avx512().is_some() {
        let mask = u64::MAX.unbounded_shr(64 - bytes.len() as u32);
        // SAFETY: the level has the instruction, which reads only what the mask names. A raw vector
        // is plain bytes.
        let loaded: [u8; 64] = unsafe {
            std::mem::transmute(std::arch::x86_64::_mm512_maskz_loadu_epi8(
                mask,
                bytes.as_ptr().cast(),
            ))
        };
        return vector(simd, &loaded, 0);
    }
    let mut out = S::u8s::splat(simd, 0);
    out.as_mut_slice()[..bytes.len()].copy_from_slice(bytes);
    out
}

/// Two rounds transpose each 4x4 part within its 128-bit block, where shuffles are cheapest. The
/// others transpose the blocks.
#[inline(always)]
fn transpose<S: Simd>(mut square: [S::f32s; MAX_LANES]) -> [S::f32s; MAX_LANES] {
    let half = S::f32s::LEN / 2;
    unroll!(_round < 2 => {
        let old = square;
        unroll!(i < S::f32s::LEN / 2 => {
            let first = i / 2 * 4 + i % 2;
            (square[2 * i], square[2 * i + 1]) =
                zip_within_blocks::<S>(old[first], old[first + 2]);
        });
    });
    unroll!(_round < (S::f32s::LEN / 4).ilog2() => {
        let old = square;
        unroll!(i < S::f32s::LEN / 2 => {
            let first = i / 4 * 8 + i % 4;
            (square[i], square[i + half]) =
                unzip_blocks::<S>(old[first], old[first + 4]);
        });
    });
    square
}

/// Runs two x86 shuffles on two vectors of their width, and returns the results.
#[cfg(target_arch = "x86_64")]
macro_rules! return_shuffled {
    ($a:ident, $b:ident, $as_level:ident, $Raw:ident, $first:expr, $second:expr) => {{
        use std::arch::x86_64::*;

        use crate::device::cpu::read_unaligned;
        let simd = $a.token();
        if const { S::u8s::LEN == size_of::<$Raw>() } && simd.level().$as_level().is_some() {
            // SAFETY: the level has these instructions, and any bytes are a raw vector.
            return unsafe {
                let a: $Raw = read_unaligned($a.to_bytes().as_slice());
                let b: $Raw = read_unaligned($b.to_bytes().as_slice());
                let both: [[f32; size_of::<$Raw>() / 4]; 2] =
                    std::mem::transmute([$first(a, b), $second(a, b)]);
                (vector(simd, &both, 0).bitcast(), vector(simd, &both, 1).bitcast())
            };
        }
    }};
}

/// Interleaves the lanes of each 128-bit block of `a` with those of the same block of `b`.
#[inline(always)]
fn zip_within_blocks<S: Simd>(a: S::f32s, b: S::f32s) -> (S::f32s, S::f32s) {
    #[cfg(target_arch = "x86_64")]
    {
        return_shuffled!(a, b, as_avx512, __m512, _mm512_unpacklo_ps, _mm512_unpackhi_ps);
        return_shuffled!(a, b, as_avx2, __m256, _mm256_unpacklo_ps, _mm256_unpackhi_ps);
    }
    a.interleave(b)
}

/// The even 128-bit blocks of `a` and `b`, and the odd ones.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn unzip_blocks<S: Simd>(a: S::f32s, b: S::f32s) -> (S::f32s, S::f32s) {
    #[cfg(target_arch = "x86_64")]
    {
        return_shuffled!(
            a,
            b,
            as_avx512,
            __m512,
            _mm512_shuffle_f32x4::<0x88>,
            _mm512_shuffle_f32x4::<0xDD>
        );
        return_shuffled!(
            a,
            b,
            as_avx2,
            __m256,
            _mm256_permute2f128_ps::<0x20>,
            _mm256_permute2f128_ps::<0x31>
        );
    }
    unreachable!("at other levels a vector is one block")
}

/// Interleaves the bytes of each 128-bit block of `a` with those of the same block of `b`.
#[inline(always)]
pub(super) fn zip_bytes<S: Simd>(a: S::u8s, b: S::u8s) -> (S::u8s, S::u8s) {
    #[cfg(target_arch = "x86_64")]
    {
        return_shuffled!(a, b, as_avx512, __m512i, _mm512_unpacklo_epi8, _mm512_unpackhi_epi8);
        return_shuffled!(a, b, as_avx2, __m256i, _mm256_unpacklo_epi8, _mm256_unpackhi_epi8);
    }
    a.interleave(b)
}
