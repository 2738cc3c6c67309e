// A stable counting sort of slots by expert, in three launches: count each tile of tokens, add up
// the tiles, write the tables. It moves little data; launch and memory latency bound it.
#include "abi/plan.h"
#include "slots.cuh"
#include "warp.cuh"

// A block is one warp and counts one tile, as many whole tokens a step as fit in 32 lanes. It
// leaves in `slot_row` how many earlier slots of the tile name the same expert, or -1.
// Shared memory: one i32 per expert.
KERNEL(plan_count, kWarpSize, PlanParams) {
  extern __shared__ int32_t seen[];
  const int lane = lane_index();
  for (int expert = lane; expert < p.experts; expert += kWarpSize) seen[expert] = 0;
  __syncwarp();

  const int step_tokens = kWarpSize / p.topk;
  const int own_token = lane / p.topk, k = lane % p.topk;
  const int64_t first = int64_t{blockIdx.x} * p.tile_tokens;
  const int64_t end = smaller(first + p.tile_tokens, p.tokens);

  // The ids of several steps are loaded at once: those of a whole tile, up to 65,536 slots.
  constexpr int kBatch = 4;
  for (int64_t batch = first; batch < end; batch += kBatch * step_tokens) {
    const int tokens = own_token < step_tokens ? end - batch : 0;
    int64_t ids[kBatch];
#pragma unroll
    for (int i = 0, n = own_token; i < kBatch; ++i, n += step_tokens) {
      ids[i] = n < tokens ? load_index(p.ids, batch + n, k) : -1;
    }
#pragma unroll
    for (int i = 0, n = own_token; i < kBatch; ++i, n += step_tokens) {
      const auto [expert, peers] = check_id(ids[i], batch + n, k, p.experts, p.bad_id);
      const int rank = expert >= 0 ? seen[expert] + __popc(peers & lanes_below()) : -1;
      if (n < tokens) p.slot_row[(batch + n) * p.topk + k] = rank;
      __syncwarp();
      if (expert >= 0 && peers >> lane == 1) seen[expert] = rank + 1;  // the last of the peers
      __syncwarp();
    }
  }

  for (int expert = lane; expert < p.experts; expert += kWarpSize) {
    p.tile_counts[expert * p.tiles + blockIdx.x] = seen[expert];
  }
}

// The sum of `value` over the threads before this one. The whole block calls it, once.
DEVICE int32_t sum_before(int32_t value) {
  __shared__ int32_t warp_sums[kWarpSize];
  const int32_t through = inclusive_sum(value);
  if (lane_index() == kWarpSize - 1) warp_sums[warp_in_block()] = through;
  __syncthreads();
  const int32_t earlier = lane_index() < warp_in_block() ? warp_sums[lane_index()] : 0;
  return __reduce_add_sync(kAllLanes, earlier) + through - value;
}

// A block turns one expert's count in each tile into its count before that tile, a thread each.
KERNEL(plan_scan, kPlanTiles, PlanParams) {
  int32_t* own = p.tile_counts + blockIdx.x * p.tiles + threadIdx.x;
  const bool has_tile = threadIdx.x < p.tiles;
  const int32_t count = has_tile ? *own : 0, before = sum_before(count), total = before + count;
  if (has_tile) *own = before;
  if (threadIdx.x != blockDim.x - 1) return;
  p.counts[blockIdx.x] = total;
  if (p.fixed && total > p.alignment) report(p.crowded, kFaultTooFewRows, 0, total, p.alignment);
}

// Fills offsets[0..=experts], not yet cut off at the capacity, and a copy of the counts. The whole
// block calls it.
DEVICE void scan_offsets(const PlanParams& p, int32_t* offsets, int32_t* counts) {
  const int share = (p.experts + kPlanFillThreads - 1u) / kPlanFillThreads;
  const int first = threadIdx.x * share, end = min(first + share, p.experts);

  int32_t own_rows = 0;
#pragma unroll 1
  for (int expert = first; expert < end; ++expert) {
    const uint32_t count = counts[expert] = p.counts[expert];
    own_rows += (p.fixed ? 1 : (count + p.alignment - 1) / p.alignment) * p.alignment;
    offsets[expert + 1] = own_rows;
  }
  const int32_t before = sum_before(own_rows);
#pragma unroll 1
  for (int expert = first; expert < end; ++expert) offsets[expert + 1] += before;
  if (threadIdx.x == 0) offsets[0] = 0;
  __syncthreads();
}

// What `plan_count` left for a slot. The id has been checked if the rank is not negative.
struct CountedSlot {
  int32_t rank = -1;
  uint32_t token;
  int64_t id;

  DEVICE CountedSlot(const PlanParams& p, uint32_t slot) {
    if (slot >= p.tokens * p.topk) return;
    rank = p.slot_row[slot];
    token = slot / p.topk;
    id = load_index(p.ids, token, slot - token * p.topk);
  }
};

// Every block works out the offsets for itself, which is cheaper than another launch. Then the
// grid strides over the slots and over the rows. Shared memory: two i32 per expert, and one more.
KERNEL(plan_fill, kPlanFillThreads, PlanParams) {
  extern __shared__ int32_t offsets[];
  int32_t* counts = offsets + p.experts + 1;
  // Sizes are below 2^31, so no index here wraps.
  const uint32_t thread = thread_in_grid(), threads = gridDim.x * kPlanFillThreads;
  // The first slot is on its way during the scan.
  CountedSlot counted(p, thread);
  scan_offsets(p, offsets, counts);
  const int32_t rows = offsets[p.experts];

  if (thread == 0 && rows > p.capacity) report(p.overflow, kFaultTooFewRows, 0, rows, p.capacity);
#pragma unroll 1
  for (uint32_t expert = thread; expert <= p.experts; expert += threads) {
    p.offsets[expert] = min(offsets[expert], p.capacity);
  }

#pragma unroll 1
  for (uint32_t slot = thread; slot < p.tokens * p.topk; counted = {p, slot += threads}) {
    if (counted.rank < 0) continue;
    const int32_t expert = counted.id;
    const int64_t row = int64_t{offsets[expert]} + counted.rank +
                        p.tile_counts[expert * p.tiles + counted.token / p.tile_tokens];
    const bool fits = row < min(offsets[expert + 1], p.capacity);
    p.slot_row[slot] = fits ? row : -1;
    if (fits) p.row_token[row] = counted.token;
  }

#pragma unroll 1
  for (uint32_t row = thread; row < p.capacity; row += threads) {
    int32_t expert = -1;
    if (row < rows) {
      expert = find_interval(offsets, p.experts, row);
      if (row - offsets[expert] >= counts[expert]) expert = -1;
    }
    p.row_expert[row] = expert;
    if (expert < 0) p.row_token[row] = kNoToken;
  }
}
