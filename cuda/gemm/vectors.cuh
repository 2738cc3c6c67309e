// Vectors of 8 neighbouring columns: the unit in which a lane reads and writes a matrix whose type
// is known at run time. With kAligned a vector moves whole, and otherwise value by value.
#pragma once

#include "../abi/gemm.h"
#include "../formats.cuh"

DEVICE float load_value(const MatrixArg& matrix, uint32_t type, int64_t row, int64_t col) {
  if (type == kF32) return *element<float>(matrix, row, col);
  if (type == kBf16) return __uint_as_float(uint32_t{*element<uint16_t>(matrix, row, col)} << 16);
  float values[4];
  e4m3::decode(*element<uint8_t>(matrix, row, col), values);
  return values[0];
}

// A vector as it was loaded. Decoding it apart lets several loads be in flight.
template <bool kAligned>
class LoadedVec {
 public:
  // Columns from the first `count` on are zeros.
  DEVICE void load(const MatrixArg& matrix, uint32_t type, int64_t row, int64_t col, int count) {
    if constexpr (!kAligned) {
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) {
        if (i < count) words_[i] = __float_as_uint(load_value(matrix, type, row, col + i));
      }
    } else if (count <= 0) {
      return;
    } else if (type == kE4m3) {
      const uint2 codes = *reinterpret_cast<const uint2*>(element<uint8_t>(matrix, row, col));
      words_[0] = codes.x, words_[1] = codes.y;
    } else if (type == kBf16) {
      load_pack(element<uint16_t>(matrix, row, col), words_);
    } else {
      load_pack(element<float>(matrix, row, col), words_);
      load_pack(element<float>(matrix, row, col + 4), words_ + 4);
    }
  }

  DEVICE void decode(uint32_t type, float* values) const {
    if (!kAligned || type == kF32) {
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) f32::decode(words_[i], values + i);
    } else if (type == kBf16) {
#pragma unroll
      for (int i = 0; i < kVecCols / 2; ++i) bf16::decode(words_[i], values + 2 * i);
    } else {
#pragma unroll
      for (int i = 0; i < kVecCols / 4; ++i) e4m3::decode(words_[i], values + 4 * i);
    }
  }

  // Of an aligned vector, as it lay in memory.
  DEVICE uint32_t word(int i) const { return words_[i]; }

 private:
  static DEVICE void load_pack(const void* from, uint32_t* words) {
    const uint4 pack = *static_cast<const uint4*>(from);
    words[0] = pack.x, words[1] = pack.y, words[2] = pack.z, words[3] = pack.w;
  }

  uint32_t words_[kVecCols] = {};
};

// Stores the first `count` values of a vector as T.
template <class T, bool kAligned>
DEVICE void store_vec_as(const MatrixArg& matrix, int64_t row, int64_t col, int count,
                         const float* values) {
  constexpr int kPerWord = 4 / kBytes<T>, kWords = kVecCols / kPerWord;
  uint32_t words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = T::encode(values + i * kPerWord);
  typename T::Bits* const to = element<typename T::Bits>(matrix, row, col);
  if constexpr (!kAligned) {
#pragma unroll
    for (int i = 0; i < kVecCols; ++i) {
      if (i < count) to[i] = words[i / kPerWord] >> i % kPerWord * 8 * kBytes<T>;
    }
  } else if (count <= 0) {
    return;
  } else if constexpr (kWords == 2) {
    __stwb(reinterpret_cast<uint2*>(to), {words[0], words[1]});
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      __stwb(reinterpret_cast<uint4*>(to) + i / 4,
             {words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
}

// The same as f32 or bf16.
template <bool kAligned>
DEVICE void store_vec(const MatrixArg& matrix, uint32_t type, int64_t row, int64_t col, int count,
                      const float* values) {
  if (type == kBf16) {
    store_vec_as<bf16, kAligned>(matrix, row, col, count, values);
  } else {
    store_vec_as<f32, kAligned>(matrix, row, col, count, values);
  }
}
