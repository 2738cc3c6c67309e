//! Transposing a block tile of codes.

use fearless_simd::prelude::*;

use crate::device::cpu::{QUANT_BLOCK, on_avx2};

pub(super) type CodeTile = [[u8; QUANT_BLOCK]; QUANT_BLOCK];

/// Interleaving the two halves of a block tile rotates each byte's index by one bit. After seven
/// rounds, row and column have changed places.
#[inline(always)]
pub(super) fn transpose<S: Simd>(simd: S, [from, spare]: &mut [CodeTile; 2], to: &mut CodeTile) {
    const _: () = assert!(16 * 8 == QUANT_BLOCK);
    on_avx2!(simd, avx2 => return avx2.transpose(from, to));
    interleave::<S, 16>(simd, from.as_flattened(), spare.as_flattened_mut());
    interleave::<S, 8>(simd, spare.as_flattened(), to.as_flattened_mut());
}

/// log₂ N rounds at once, on N vectors that stay in registers.
#[inline(always)]
fn interleave<S: Simd, const N: usize>(simd: S, from: &[u8], to: &mut [u8]) {
    let len = S::u8s::LEN;
    let part = QUANT_BLOCK * QUANT_BLOCK / N;
    for (first, to) in (0..part).step_by(len).zip(to.chunks_exact_mut(N * len)) {
        let mut vectors = [S::u8s::splat(simd, 0); N];
        for (i, vector) in vectors.iter_mut().enumerate() {
            *vector = S::u8s::from_slice(simd, &from[i * part + first..][..len]);
        }
        for _ in 0..N.ilog2() {
            let old = vectors;
            for i in 0..N / 2 {
                (vectors[2 * i], vectors[2 * i + 1]) = old[i].interleave(old[i + N / 2]);
            }
        }
        for (vector, to) in vectors.into_iter().zip(to.chunks_exact_mut(len)) {
            vector.store_slice(to);
        }
    }
}
