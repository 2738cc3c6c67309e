//! How the kernels hold and multiply each type of operand.
//!
//! They work on 32-bit lanes, and take one *step* along K with each multiply-add. A lane holds one
//! value as an f32 or, with AVX-512 BF16, two bf16 that are neighbours along K.

use fearless_simd::prelude::*;

use crate::{Element, bf16};

pub(super) trait Arithmetic<S: Simd>: Copy {
    /// The type of both operands.
    type Element: Element;

    /// The elements along K that a step covers.
    const DEPTH: usize = 1;
    /// The steps in four bytes of an operand.
    const STEPS_PER_WORD: usize = 4 / size_of::<Self::Element>() / Self::DEPTH;
    /// A lane of `a` that changes no sum when `b` is zero, not even the sign of a zero.
    const NEUTRAL: f32 = -0.0;

    /// Makes lanes of values that run along K.
    fn pack_along(values: &[Self::Element], out: &mut [f32]);

    /// Makes a lane of each column of the rows of one step. `second` counts only at a depth of 2.
    #[inline(always)]
    fn pack_across(first: &[Self::Element], _second: &[Self::Element], out: &mut [f32]) {
        Self::pack_along(first, out);
    }

    /// One step's lanes, from words that each hold four bytes along K.
    fn unpack(words: S::f32s, step: usize) -> S::f32s;

    /// The lanes of one step, from words of its rows: of the column at this place in each word.
    #[inline(always)]
    fn unpack_across(first: S::f32s, _second: S::f32s, place: usize) -> S::f32s {
        Self::unpack(first, place)
    }

    /// The steps of two bf16, of which the earlier is the high half.
    #[inline(always)]
    fn split_pair(pairs: S::f32s) -> [S::f32s; 2] {
        if Self::DEPTH == 2 { [pairs; 2] } else { [Self::unpack(pairs, 1), Self::unpack(pairs, 0)] }
    }

    #[inline(always)]
    fn mul_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        a.mul_add(b, sum)
    }

    /// The same with one lane of `a` for all, in a kernel that has no register to spare for it.
    #[inline(always)]
    fn mul_add_one(self, a: &f32, b: S::f32s, sum: S::f32s) -> S::f32s {
        self.mul_add(S::f32s::splat(b.token(), *a), b, sum)
    }
}

/// Like `vectorize!`, with `$math` as the best [`Arithmetic`] for operands of `$dtype`.
macro_rules! with_arithmetic {
    ($dtype:expr, $simd:ident, $math:ident => $kernel:expr) => {
        if $dtype == $crate::DType::F32 {
            let $math = super::arithmetic::Single;
            $crate::device::cpu::vectorize!($simd => $kernel)
        } else {
            with_arithmetic!(bf16: $simd, $math => $kernel)
        }
    };
    (bf16: $simd:ident, $math:ident => $kernel:expr) => {
        match $crate::device::cpu::level() {
            #[cfg(target_arch = "x86_64")]
            $crate::device::cpu::SimdLevel { bf16: Some($math), .. } => {
                let $simd = $math.simd();
                fearless_simd::Simd::vectorize($simd, #[inline(always)] || $kernel)
            }
            _ => {
                let $math = super::arithmetic::Widened;
                $crate::device::cpu::vectorize!($simd => $kernel)
            }
        }
    };
}
pub(super) use with_arithmetic;

/// f32, as it is.
#[derive(Clone, Copy)]
pub(super) struct Single;

impl<S: Simd> Arithmetic<S> for Single {
    type Element = f32;

    #[inline(always)]
    fn pack_along(values: &[f32], out: &mut [f32]) {
        out[..values.len()].copy_from_slice(values);
    }

    #[inline(always)]
    fn unpack(words: S::f32s, _: usize) -> S::f32s {
        words
    }
}

/// bf16, widened to f32.
#[derive(Clone, Copy)]
pub(super) struct Widened;

impl<S: Simd> Arithmetic<S> for Widened {
    type Element = bf16;

    #[inline(always)]
    fn pack_along(values: &[bf16], out: &mut [f32]) {
        for (out, &value) in out[..values.len()].iter_mut().zip(values) {
            *out = lane(value, bf16::ZERO);
        }
    }

    #[inline(always)]
    fn unpack(words: S::f32s, step: usize) -> S::f32s {
        let bits = words.to_bits();
        S::f32s::from_bits(if step == 0 { bits << 16 } else { bits & 0xFFFF_0000 })
    }
}

/// bf16 in pairs. The instruction adds the high half's product first, so the earlier value goes
/// there, and the sums have the same order as at other levels.
#[cfg(target_arch = "x86_64")]
mod paired {
    use fearless_simd::{Avx512, f32x16};

    use super::*;
    use crate::device::cpu::Avx512Bf16;

    type Vector = f32x16<Avx512>;

    impl Arithmetic<Avx512> for Avx512Bf16 {
        type Element = bf16;

        const DEPTH: usize = 2;
        const NEUTRAL: f32 = lane(bf16::NEG_ZERO, bf16::NEG_ZERO);

        #[inline(always)]
        fn pack_along(values: &[bf16], out: &mut [f32]) {
            let (pairs, odd) = values.as_chunks::<2>();
            for (out, &pair) in out[..pairs.len()].iter_mut().zip(pairs) {
                *out = f32::from_bits(bytemuck::cast::<_, u32>(pair).rotate_left(16));
            }
            if let [last] = *odd {
                out[pairs.len()] = lane(last, bf16::ZERO);
            }
        }

        #[inline(always)]
        fn pack_across(first: &[bf16], second: &[bf16], out: &mut [f32]) {
            let pairs = first.iter().zip(&second[..first.len()]);
            for (out, (&high, &low)) in out[..first.len()].iter_mut().zip(pairs) {
                *out = lane(high, low);
            }
        }

        #[inline(always)]
        fn unpack(words: Vector, _: usize) -> Vector {
            let bits = words.to_bits();
            Vector::from_bits(bits << 16 | bits >> 16)
        }

        #[inline(always)]
        fn unpack_across(first: Vector, second: Vector, place: usize) -> Vector {
            let high = <Widened as Arithmetic<Avx512>>::unpack(first, place).to_bits();
            let low = if place == 0 { second.to_bits() & 0xFFFF } else { second.to_bits() >> 16 };
            Vector::from_bits(high | low)
        }

        #[inline(always)]
        fn mul_add(self, a: Vector, b: Vector, sum: Vector) -> Vector {
            self.dot(a, b, sum)
        }

        #[inline(always)]
        fn mul_add_one(self, a: &f32, b: Vector, sum: Vector) -> Vector {
            self.dot_with_one(a, b, sum)
        }
    }
}

#[inline(always)]
const fn lane(high: bf16, low: bf16) -> f32 {
    f32::from_bits((high.to_bits() as u32) << 16 | low.to_bits() as u32)
}
