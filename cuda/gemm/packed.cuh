// Packed weights: (code * scale) * row scale, worked out on the way to shared memory.
#pragma once

#include "../formats.cuh"
#include "operands.cuh"

// The e4m3 codes that have the values of the four e2m1 codes in the low half of a word.
DEVICE uint32_t e2m1_as_e4m3(uint32_t codes) {
  const uint32_t magnitudes = __byte_perm(0x3C383000u, 0x4C484440u, codes & 0x7777u);
  return magnitudes | __byte_perm(0x8000u, 0u, codes >> 3 & 0x1111u);
}

// The scales of one place as they were loaded. Decoding them apart lets several loads be in flight.
class PackedScales {
 public:
  DEVICE void load(const PackedArg& packed, int32_t row, int32_t col) {
    const uint32_t group = static_cast<uint32_t>(col) / packed.group;
    if (packed.scale_type == kF32) {
      bits_ = __ldg(element<uint32_t>(packed.scales, row, group));
    } else {
      bits_ = __ldg(element<uint8_t>(packed.scales, row, group));
    }
    if (packed.row_scales) row_scale_ = __ldg(packed.row_scales + row);
  }

  // Turns kCount decoded codes into weights.
  template <int kCount>
  DEVICE void apply(const PackedArg& packed, float* values) const {
    const float scale = decoded(packed.scale_type);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * scale * row_scale_;
  }

 private:
  DEVICE float decoded(uint32_t type) const {
    if (type == kF32) return __uint_as_float(bits_);
    if (type == kE8m0) {
      // The least code is a subnormal f32 and the last is NaN. The first fraction bit makes both.
      const bool is_special = bits_ == 0 || bits_ == 0xFF;
      return __uint_as_float(bits_ << 23 | uint32_t{is_special} << 22);
    }
    float values[4];
    e4m3::decode(bits_, values);
    return values[0];
  }

  uint32_t bits_ = 0;
  float row_scale_ = 1.0f;
};

// One weight, rounded to the operand's type.
DEVICE float load_packed_value(const GemmOperand& x, int32_t row, int32_t col) {
  const bool is_e2m1 = x.packed.code_type == kE2m1;
  const uint32_t byte = __ldg(element<uint8_t>(x.matrix, row, is_e2m1 ? col / 2 : col));
  PackedScales scales;
  scales.load(x.packed, row, col);
  float values[4];
  e4m3::decode(is_e2m1 ? e2m1_as_e4m3(byte >> col % 2 * 4) : byte, values);
  scales.apply<1>(x.packed, values);
  if (x.type == kBf16) bf16::decode(bf16::encode(values), values);
  return values[0];
}

// kPackedRun neighbours in a row, which share their scales. Zeros, unless they are loaded.
class PackedRun {
 public:
  DEVICE void load(const GemmOperand& x, int32_t row, int32_t col) {
    if (x.packed.code_type == kE2m1) {
      const uint2 codes =
          __ldg(reinterpret_cast<const uint2*>(element<uint8_t>(x.matrix, row, col / 2)));
      codes_.x = codes.x;
      codes_.y = codes.y;
    } else {
      codes_ = __ldg(reinterpret_cast<const uint4*>(element<uint8_t>(x.matrix, row, col)));
    }
    scales_.load(x.packed, row, col);
  }

  // The weights as bf16.
  DEVICE void widen(const PackedArg& packed, uint32_t (&out)[kPackedRun / 2]) const {
    uint32_t codes[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    if (packed.code_type == kE2m1) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes[i] = e2m1_as_e4m3((i < 2 ? codes_.x : codes_.y) >> i % 2 * 16);
    }
    float values[kPackedRun];
#pragma unroll
    for (int i = 0; i < 4; ++i) e4m3::decode(codes[i], values + 4 * i);
    scales_.apply<kPackedRun>(packed, values);
#pragma unroll
    for (int i = 0; i < kPackedRun / 2; ++i) out[i] = bf16::encode(values + 2 * i);
  }

 private:
  static_assert(kPackedRun == sizeof(uint4), "a run of e4m3 is one load");

  uint4 codes_ = {};
  PackedScales scales_;
};
