//! The AVX-512 instructions that have no portable form.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16, u16x32};

/// Proves that the CPU has AVX-512 BF16. Its instructions take subnormal inputs and results as
/// zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(super) fn detect(simd: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self(simd))
    }

    #[inline(always)]
    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// Each lane of `a` and `b` is two bf16. Adds the product of the high halves to `sum`, and then
    /// that of the low halves, rounding each time as a fused multiply-add does.
    #[inline(always)]
    pub fn dot(self, a: f32x16<Avx512>, b: f32x16<Avx512>, sum: f32x16<Avx512>) -> f32x16<Avx512> {
        // SAFETY: `self` proves the instruction.
        unsafe { vdpbf16ps(a.into(), b.into(), sum.into()) }.simd_into(self.0)
    }

    /// The same with one lane of `a` for all.
    #[inline(always)]
    pub fn dot_with_one(self, a: &f32, b: f32x16<Avx512>, sum: f32x16<Avx512>) -> f32x16<Avx512> {
        // SAFETY: `self` proves the instruction.
        unsafe { vdpbf16ps_broadcast(a, b.into(), sum.into()) }.simd_into(self.0)
    }

    /// Rounds two vectors to bf16, to nearest even.
    #[inline(always)]
    pub fn narrow(self, first: f32x16<Avx512>, second: f32x16<Avx512>) -> u16x32<Avx512> {
        // SAFETY: `self` proves the instruction.
        unsafe { vcvtne2ps2bf16(first.into(), second.into()) }.simd_into(self.0)
    }
}

// The intrinsics of these could not be inlined into kernels, which are compiled without the
// feature.

/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vdpbf16ps(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: it touches only these registers, and the caller vouches for the CPU.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vdpbf16ps_broadcast(a: &f32, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: it touches only these registers and reads `a`, and the caller vouches for the CPU.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, dword ptr [{}]{{1to16}}", inout(zmm_reg) sum, in(zmm_reg) b, in(reg) a,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    sum
}

/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vcvtne2ps2bf16(first: __m512, second: __m512) -> __m512i {
    let both;
    // SAFETY: it touches only these registers, and the caller vouches for the CPU.
    unsafe {
        asm!(
            "vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) both, in(zmm_reg) second, in(zmm_reg) first,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    both
}
