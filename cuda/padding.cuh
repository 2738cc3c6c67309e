// How many tokens are live, which is to say not padding. With a mask, `count_live` must have run.
#pragma once

#include "common.cuh"

DEVICE bool is_padding(const MatrixArg& mask, int64_t token) {
  return mask.data && __ldg(element<uint8_t>(mask, token, 0)) != 0;
}

// The sum of `term(i)` for i from `first` up to `end`. The whole warp calls it, and all below.
template <class Term>
DEVICE int32_t sum_over(int64_t first, int64_t end, Term term) {
  int32_t sum = 0;
#pragma unroll 4
  for (int64_t i = first + lane_index(); i < end; i += kWarpSize) sum += term(i);
  return __reduce_add_sync(kAllLanes, sum);
}

DEVICE int32_t scan_mask(const MatrixArg& mask, int64_t first, int64_t end) {
  return sum_over(first, end, [&](int64_t token) { return !is_padding(mask, token); });
}

// The live tokens of a sequence: the counts of its whole tiles, and the mask itself on either side.
DEVICE int32_t live_tokens(const PaddingArg& padding, int32_t sequence) {
  const uint32_t first = sequence * padding.sequence_len, tile = padding.tile_tokens;
  const uint32_t end = min(first + padding.sequence_len, static_cast<uint32_t>(padding.tokens));
  if (!padding.mask.data) return end - first;
  const uint32_t first_tile = (first + tile - 1) / tile, end_tile = end / tile;
  if (first_tile >= end_tile) return scan_mask(padding.mask, first, end);
  return scan_mask(padding.mask, first, first_tile * tile) +
         sum_over(first_tile, end_tile, [&](int i) { return padding.workspace->live_tokens[i]; }) +
         scan_mask(padding.mask, end_tile * tile, end);
}

// The sequences that have a live token.
DEVICE int32_t live_sequences(const PaddingArg& padding) {
  if (!padding.mask.data) return padding.sequences;
  return sum_over(0, padding.tiles, [&](int i) { return padding.workspace->live_sequences[i]; });
}
