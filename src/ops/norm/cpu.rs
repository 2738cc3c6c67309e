use rayon::prelude::*;

use super::DIGITS;
use crate::device::cpu::{LOOKAHEAD, prefetch_ahead, vectorize};
use crate::ops::elementwise::par_chunks;
use crate::{Result, View, ViewMut};

const BINS: usize = 32;
const MAGNITUDE: u32 = 0x7FFF_FFFF;

/// The elements of a batch nearly all fall in so many neighbouring bins, which are summed in vectors.
const NEAR_BINS: usize = 3;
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
    let mut bins = [0; BINS];
    vectorize!(_simd => for batch in x.chunks(BATCH) {
        prefetch_ahead(batch, BATCH, LOOKAHEAD);
        add_batch(&mut bins, batch);
    });
    let mut digits = [0; DIGITS];
    for (bin, sum) in bins.into_iter().enumerate() {
        digits[bin] += sum & 0xFFFF_FFFF;
        digits[bin + 2] += sum >> 32;
    }
    digits
}

#[inline(always)]
fn add_batch(bins: &mut [u64; BINS], x: &[u32]) {
    let mut largest = 0;
    // Zeros wrap around. They add nothing to any bin.
    let mut below_least = u32::MAX;
    for bits in x {
        largest = largest.max(bits & MAGNITUDE);
        below_least = below_least.min((bits & MAGNITUDE).wrapping_sub(1));
    }
    let first = bin(largest).saturating_sub(NEAR_BINS as u64 - 1);
    let mut sums = [0u64; NEAR_BINS];
    for &bits in x {
        for (place, sum) in sums.iter_mut().enumerate() {
            let is_own = bin(bits) == first.wrapping_add(place as u64);
            *sum = sum.wrapping_add(if is_own { square(bits) } else { 0 });
        }
    }
    bins[first as usize..].iter_mut().zip(sums).for_each(|(bin, sum)| *bin += sum);
    if bin(below_least) < first {
        for &bits in x.iter().filter(|&&bits| bin(bits) < first) {
            bins[bin(bits) as usize] += square(bits);
        }
    }
}

#[inline(always)]
fn bin(bits: u32) -> u64 {
    u64::from((bits & MAGNITUDE) >> 26)
}

/// In the units of its bin.
#[inline(always)]
fn square(bits: u32) -> u64 {
    let exponent = ((bits & MAGNITUDE) >> 23).max(1);
    let mantissa = u64::from((bits & MAGNITUDE).wrapping_sub((exponent - 1) << 23));
    (mantissa * mantissa).wrapping_add(1 << 22) >> 23 << (exponent % 8 * 2)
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

#[cfg(test)]
mod tests;
