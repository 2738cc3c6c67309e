// Sums and rankings across a warp. The whole warp calls each of them.
#pragma once

#include "common.cuh"

// The sum over all lanes, with the same bits in each. Lanes 16 apart are added first, and
// neighbours last.
template <class T>
DEVICE T warp_sum(T value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

// The sum of `value` over this lane and those below it.
template <class T>
DEVICE T inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// A key is a float that orders as an unsigned number, with NaN as -inf and -0 as 0. It is never 0.
DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value == value ? value + 0.0f : -INFINITY);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

// A score's key above its inverted index, so that one comparison breaks ties by the lower index. No
// two are equal.
using PackedScoreIndex = uint64_t;

DEVICE PackedScoreIndex pack_score_index(uint32_t key, uint32_t index) {
  return PackedScoreIndex{key} << 32 | ~index;
}
DEVICE uint32_t key_in(PackedScoreIndex packed) { return packed >> 32; }
DEVICE uint32_t index_in(PackedScoreIndex packed) { return ~static_cast<uint32_t>(packed); }

DEVICE PackedScoreIndex warp_best(PackedScoreIndex own) {
  const uint32_t key = __reduce_max_sync(kAllLanes, key_in(own));
  return pack_score_index(key,
                          __reduce_min_sync(kAllLanes, key_in(own) == key ? index_in(own) : ~0u));
}
