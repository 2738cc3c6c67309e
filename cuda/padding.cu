// Counts the tokens that are not padding, for the kernels that divide by their number. A warp takes
// a tile of tokens. It reads a byte a token; launch latency bounds it.
#include "padding.cuh"

DEVICE bool any_live(const MatrixArg& mask, int64_t first, int64_t end) {
  for (; first < end; first += kWarpSize) {
    const int64_t token = first + lane_index();
    if (__any_sync(kAllLanes, token < end && !is_padding(mask, token))) return true;
  }
  return false;
}

KERNEL(count_live, kBlockThreads, PaddingArg) {
  const int tile = blockIdx.x * kBlockWarps + warp_in_block();
  if (tile >= p.tiles) return;
  const uint32_t first = tile * p.tile_tokens;
  const int64_t end = smaller(first + p.tile_tokens, p.tokens);
  const int32_t tokens = scan_mask(p.mask, first, end);

  int32_t sequences = 0;
  int64_t start = (first + p.sequence_len - 1) / p.sequence_len * p.sequence_len;
  for (; start < end; start += p.sequence_len) {
    sequences += any_live(p.mask, start, smaller(start + p.sequence_len, p.tokens));
  }
  if (lane_index() == 0) {
    p.workspace->live_tokens[tile] = tokens;
    p.workspace->live_sequences[tile] = sequences;
  }
}
