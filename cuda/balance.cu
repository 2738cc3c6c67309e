// Counting each expert's tokens, and evening them out by the bias or by dropping slots. These move
// little data; launch and memory latency bound them.
#include "abi/balance.h"
#include "padding.cuh"
#include "slots.cuh"
#include "warp.cuh"

// A warp takes a row.
KERNEL(clear_counts, kBlockThreads, ClearCountsParams) {
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= p.rows) return;
  for (int col = lane_index(); col < p.cols; col += kWarpSize) {
    *element<int32_t>(p.counts, row, col) = 0;
  }
}

// Adds to counts that have been cleared. Shared memory: one i32 per expert.
KERNEL(count_experts, kBlockThreads, CountExpertsParams) {
  const int64_t sequence = blockIdx.x / p.tiles_per_sequence;
  const int64_t first =
      sequence * p.sequence_len + blockIdx.x % p.tiles_per_sequence * p.tile_tokens;
  const int64_t end =
      smaller(first + p.tile_tokens, smaller((sequence + 1) * p.sequence_len, p.tokens));
  int32_t* totals = static_cast<int32_t*>(p.counts.data) + sequence * p.counts.sequence_stride;
  add_histogram(totals, p.counts.expert_stride, p.ids.experts, [&](int32_t* counts) {
    for_each_slot(p.ids, first, end, [&](const Slot& slot) {
      if (slot.expert >= 0) atomicAdd(counts + slot.expert, 1);
    });
  });
}

// A thread takes an expert, and every warp adds up the counts for itself. The sign of
// sum - E * count is worked out on the upper and lower halves of the counts, so nothing overflows.
KERNEL(update_bias, kBlockThreads, UpdateBiasParams) {
  constexpr int64_t kLowHalf = 0xFFFFFFFF;
  int64_t high = 0, low = 0;
#pragma unroll 8
  for (int e = lane_index(); e < p.experts; e += kWarpSize) {
    const int64_t count = load_index(p.counts, e, 0);
    high += count >> 32;
    low += count & kLowHalf;
  }
  high = warp_sum(high);
  low = warp_sum(low);

  const int64_t expert = thread_in_grid();
  if (expert >= p.experts) return;
  const int64_t count = load_index(p.counts, expert, 0);
  low -= p.experts * (count & kLowHalf);
  high += (low >> 32) - p.experts * (count >> 32);
  if (high == 0 && (low & kLowHalf) == 0) return;
  *element<float>(p.bias, expert, 0) += high < 0 ? -p.rate : p.rate;
}

// The slots of one expert, numbered in the order of their tokens.
struct ExpertSlots {
  const DropParams& p;
  int32_t first_row;
  uint32_t count;

  template <class T>
  DEVICE T* in(const MatrixArg& matrix, uint32_t i) const {
    const int32_t row = first_row + i, token = __ldg(p.plan.row_token + row);
    const int32_t* rows = p.plan.slot_row + token * p.plan.topk;
    int slot = 0;
#pragma unroll 8
    for (int k = 0; k < p.plan.topk; ++k) slot = __ldg(rows + k) == row ? k : slot;
    return element<T>(matrix, token, slot);
  }

  DEVICE PackedScoreIndex packed(uint32_t i) const {
    return pack_score_index(key_of(*in<float>(p.weights, i)), i);
  }
};

// A bound that exactly `wanted` packed scores reach, for 0 < wanted < count. A radix select: each
// pass fixes one more byte of the bound, until no packed score that shares those bytes is unwanted.
DEVICE PackedScoreIndex bound_of_best(const ExpertSlots& slots, int32_t wanted) {
  constexpr int kDigits = 256, kLaneDigits = kDigits / kWarpSize;
  static_assert(kDigits == kDropThreads, "a thread clears one bin");
  // The highest digit comes first.
  __shared__ int32_t bins[kDigits];
  PackedScoreIndex bound = 0;
  for (int shift = 56;; shift -= 8) {
    bins[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < slots.count; i += kDropThreads) {
      const PackedScoreIndex digit = (slots.packed(i) ^ bound) >> shift;
      if (digit < kDigits) atomicAdd(&bins[kDigits - 1 - digit], 1);
    }
    __syncthreads();

    // Every warp finds the bin of the last wanted one for itself.
    int32_t own = 0;
    for (int i = 0; i < kLaneDigits; ++i) own += bins[lane_index() * kLaneDigits + i];
    const int32_t through = inclusive_sum(own);
    const int lane = __popc(__ballot_sync(kAllLanes, through < wanted));
    wanted -= __shfl_sync(kAllLanes, through - own, lane);
    int bin = lane * kLaneDigits;
    for (; bins[bin] < wanted; ++bin) wanted -= bins[bin];
    bound |= static_cast<PackedScoreIndex>(kDigits - 1 - bin) << shift;
    if (bins[bin] == wanted) return bound;
    __syncthreads();
  }
}

// A block takes an expert.
KERNEL(drop_over_capacity, kDropThreads, DropParams) {
  const int32_t first_row = p.offsets[blockIdx.x];
  // A plan that has outgrown its capacity has fewer rows than it counts.
  const uint32_t count = min(p.counts[blockIdx.x], p.offsets[blockIdx.x + 1] - first_row);
  const uint64_t demand = uint64_t{p.factor} * (live_tokens(p.padding, 0) * p.plan.topk);
  const uint64_t supply = uint64_t{kFactorUnit} * p.experts;
  const uint32_t capacity = (demand + supply - 1) / supply;
  if (count <= capacity) return;

  const ExpertSlots slots{p, first_row, count};
  const bool select = p.by_weight && capacity > 0;
  const PackedScoreIndex bound = select ? bound_of_best(slots, capacity) : 0;
  for (uint32_t i = threadIdx.x; i < count; i += kDropThreads) {
    if (select ? slots.packed(i) >= bound : i < capacity) continue;
    *slots.in<int32_t>(p.ids, i) = -1;
    *slots.in<float>(p.weights, i) = 0.0f;
  }
}
