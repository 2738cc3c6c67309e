use rayon::prelude::*;

use super::DIGITS;
use crate::ops::elementwise::par_chunks;
use crate::{Result, View, ViewMut};

const BINS: usize = 32;

/// Neighbours mostly share a bin. With a table for each of these, they do not wait for one another.
const COPIES: usize = 4;

/// Squares are made for this many elements at a time, which vectorises, and then sorted into bins.
const BATCH: usize = 256;

pub(super) fn add(x: View<'_, f32>, mut digits: ViewMut<'_, u64>) -> Result<()> {
    let sum = par_chunks([x.region], size_of::<f32>())
        // SAFETY: a chunk is part of `x`.
        .map(|[chunk]| digits_of(unsafe { View::<f32>::wrap(chunk) }.row(0)))
        .reduce(|| [0; DIGITS], |a, b| std::array::from_fn(|i| a[i] + b[i]));
    digits.row_mut::<u64>(0).iter_mut().zip(sum).for_each(|(digit, added)| *digit += added);
    Ok(())
}

/// A chunk has far fewer than the 2²⁵ elements that would fill a bin.
fn digits_of(x: &[u32]) -> [u64; DIGITS] {
    let mut bins = [[0u64; COPIES]; BINS];
    for x in x.chunks(BATCH) {
        let mut squares = [0; BATCH];
        crate::device::cpu::vectorize!(_simd => fill_squares(&mut squares, x));
        for (x, squares) in x.chunks(COPIES).zip(squares.as_chunks::<COPIES>().0) {
            for (copy, (bits, square)) in x.iter().zip(squares).enumerate() {
                let bin = &mut bins[(bits >> 26) as usize % BINS][copy];
                *bin = bin.wrapping_add(*square);
            }
        }
    }
    let mut digits = [0; DIGITS];
    for (bin, copies) in bins.iter().enumerate() {
        let sum: u64 = copies.iter().sum();
        digits[bin] += sum & 0xFFFF_FFFF;
        digits[bin + 2] += sum >> 32;
    }
    digits
}

#[inline(always)]
fn fill_squares(squares: &mut [u64; BATCH], x: &[u32]) {
    for (square, bits) in squares.iter_mut().zip(x) {
        let bits = bits & 0x7FFF_FFFF;
        let exponent = (bits >> 23).max(1);
        let mantissa = u64::from(bits.wrapping_sub((exponent - 1) << 23));
        *square = (mantissa * mantissa).wrapping_add(1 << 22) >> 23 << (exponent % 8 * 2);
    }
}

pub(super) fn finish(all: View<'_, u64>, max_norm: f32, mut clip: ViewMut<'_, f32>) -> Result<()> {
    let mut carry = 0u64;
    let mut window = 0u64;
    let mut top = 0;
    let mut place = 0;
    for digit in 0..DIGITS {
        let ranks = (0..all.rows()).map(|rank| all.row::<u64>(rank)[digit]);
        carry = ranks.fold(carry, u64::wrapping_add);
        window = window >> 16 | carry << 48;
        if carry & 0xFFFF != 0 {
            (top, place) = (window, digit as u32);
        }
        carry >>= 16;
    }
    // The root of 2^(16 · (place − 3) − 278), in two factors that are each within f32.
    let [a, b] = [81, 82].map(|less| f32::from_bits((4 * place + 127 - less) << 23));
    let norm = (2.0 * top as f32).sqrt() * a * b;
    clip.row_mut(0).copy_from_slice(&[norm, (max_norm / (norm + 1e-6)).min(1.0)]);
    Ok(())
}
