// From experts to the places that hold them, by a table. A block takes a tile of tokens, and a lane
// a slot. These move little data; launch and memory latency bound them.
#include "abi/placement.h"
#include "slots.cuh"

// The table's entry for a slot, or -1 if the slot is empty or an earlier one of its token has the
// same entry. The whole warp calls it.
DEVICE int32_t distinct_entry(const MatrixArg& table, const Slot& slot) {
  const int32_t entry = slot.expert >= 0 ? __ldg(element<int32_t>(table, slot.expert, 0)) : -1;
  return earlier_slots(__match_any_sync(kAllLanes, entry), slot.k) ? -1 : entry;
}

KERNEL(map_experts, kBlockThreads, MapExpertsParams) {
  const int64_t first = int64_t{blockIdx.x} * p.tile_tokens;
  for_each_slot(p.ids, first, smaller(first + p.tile_tokens, p.tokens), [&](const Slot& slot) {
    const int32_t entry = distinct_entry(p.table, slot);
    if (slot.exists) *element<int32_t>(p.out, slot.token, slot.k) = entry;
  });
}

// Adds to counts that have been cleared. Shared memory: one i32 per rank.
KERNEL(token_ranks, kBlockThreads, TokenRanksParams) {
  const int64_t first = int64_t{blockIdx.x} * p.tile_tokens;
  const int64_t end = smaller(first + p.tile_tokens, p.tokens);
  // The histogram's first barrier puts these stores before those below.
  for (int64_t token = first + warp_in_block(); token < end; token += kBlockWarps) {
    for (int rank = lane_index(); rank < p.ranks; rank += kWarpSize) {
      *element<uint8_t>(p.token_in_rank, token, rank) = 0;
    }
  }
  int32_t* totals = element<int32_t>(p.tokens_per_rank, 0, 0);
  add_histogram(totals, p.tokens_per_rank.stride, p.ranks, [&](int32_t* counts) {
    for_each_slot(p.ids, first, end, [&](const Slot& slot) {
      const int32_t rank = distinct_entry(p.expert_rank, slot);
      if (rank < -1 || rank >= p.ranks) {
        report(p.bad_rank, kFaultOutOfRange, slot.expert, rank, p.ranks);
      } else if (rank >= 0) {
        *element<uint8_t>(p.token_in_rank, slot.token, rank) = 1;
        atomicAdd(counts + rank, 1);
      }
    });
  });
}

// A thread takes a token.
KERNEL(find_padding, kBlockThreads, FindPaddingParams) {
  const int64_t token = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (token >= p.tokens) return;
  bool is_padding = true;
  for (int k = 0; k < p.topk; ++k) is_padding &= __ldg(element<int32_t>(p.ids, token, k)) < 0;
  *element<uint8_t>(p.mask, token, 0) = is_padding;
  *element<int32_t>(p.single_expert, token, 0) = is_padding ? -1 : 0;
}
