// The element types. Each converts one 32-bit word at a time, to and from f32.
#pragma once

#include "common.cuh"

// CUDA 12.0 knows them only on Hopper.
#define HAS_FP8_INSTRUCTIONS \
  (__CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 ? 900 : 890))

struct f32 {
  using Bits = uint32_t;
  static constexpr float kLargest = 0x1.FFFFFEp127f;
  static DEVICE void decode(uint32_t word, float* v) { v[0] = __uint_as_float(word); }
  static DEVICE uint32_t encode(const float* v) { return __float_as_uint(v[0]); }
};

struct bf16 {
  using Bits = uint16_t;
  static constexpr float kLargest = 0x1.FEp127f;
  static DEVICE void decode(uint32_t word, float* v) {
    asm("shl.b32 %0, %1, 16;" : "=f"(v[0]) : "r"(word));
    asm("and.b32 %0, %1, 0xFFFF0000;" : "=f"(v[1]) : "r"(word));
  }
  static DEVICE uint32_t encode(const float* v) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(v[1]), "f"(v[0]));
    return word;
  }
};

// FP8 rounds to nearest even and saturates, infinities included. NaN becomes 0x7F.
template <int kFraction>
struct Fp8 {
  using Bits = uint8_t;
  static constexpr bool kE4m3 = kFraction == 3;
  static constexpr float kLargest = kE4m3 ? 448.0f : 57344.0f;

  static DEVICE void decode(uint32_t word, float* v) {
    if constexpr (!kE4m3) {
      widen(upper_bytes(word, 0), v);
      widen(upper_bytes(word, 1), v + 2);
    } else {
#if HAS_FP8_INSTRUCTIONS
      uint16_t codes[2];
      asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));
#endif
#pragma unroll
      for (int pair = 0; pair < 2; ++pair, v += 2) {
#if HAS_FP8_INSTRUCTIONS
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes[pair]));
        widen(halves, v);
#else
        // One more bit of exponent gives an f16 that is 256 times too small. Only the NaN code
        // carries into that bit, which then fills the exponent.
        const uint32_t halves = upper_bytes(word, pair), fields = halves >> 1 & 0x3F803F80u;
        widen(halves & 0x80008000u | fields | (fields + 0x00800080u) & 0x40004000u, v);
        v[0] *= 256.0f, v[1] *= 256.0f;
#endif
      }
    }
  }

  static DEVICE uint32_t encode(const float* v) {
    const uint16_t low = encode_pair(v[0], v[1]), high = encode_pair(v[2], v[3]);
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
    return word;
  }

 private:
  // A pair of codes as the upper bytes of two f16, which for e5m2 are their values.
  static DEVICE uint32_t upper_bytes(uint32_t word, int pair) {
    return __byte_perm(word, 0, pair == 0 ? 0x1404 : 0x3424);
  }

  static DEVICE void widen(uint32_t halves, float* v) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; "
        "cvt.f32.f16 %1, high; }"
        : "=f"(v[0]), "=f"(v[1])
        : "r"(halves));
  }

#if HAS_FP8_INSTRUCTIONS
  static DEVICE uint16_t encode_pair(float low, float high) {
    uint16_t codes;
    if constexpr (kE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    }
    return codes;
  }
#else
  // Ampere has no FP8 instructions, and cuda_fp8.h goes through f64 there.
  static DEVICE uint32_t encode_one(float value) {
    constexpr int kDropped = 23 - kFraction;
    constexpr uint32_t kLeastNormal = (kE4m3 ? 127 - 6 : 127 - 14) << 23;
    const float magnitude = fminf(fabsf(value), kLargest);
    const uint32_t binade = max(__float_as_uint(magnitude) & 0x7F800000u, kLeastNormal);
    // The last bit of `rounder` is worth one step between the codes of this binade.
    const uint32_t rounder = binade + (kDropped << 23);
    const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(rounder)) - rounder;
    const uint32_t code = ((binade - kLeastNormal) >> kDropped) + steps;
    return value == value ? code | __float_as_uint(value) >> 24 & 0x80 : 0x7F;
  }

  static DEVICE uint16_t encode_pair(float low, float high) {
    return encode_one(low) | encode_one(high) << 8;
  }
#endif
};

using e4m3 = Fp8<3>;
using e5m2 = Fp8<2>;

template <class T>
constexpr int kBytes = sizeof(typename T::Bits);
