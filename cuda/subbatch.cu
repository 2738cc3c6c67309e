// The accumulator of sub-batched experts, held as a list of chunks. The list travels in the
// kernel's parameters, so nothing is uploaded and nothing waits.
#include "abi/subbatch.h"
#include "tile.cuh"

// The columns of `tile` in the list's row `row`.
template <class T>
DEVICE TileRef<T> chunk_tile(const ChunkList& list, uint32_t row, const WarpTile& tile) {
  const uint32_t chunk = row / list.chunk_rows;
  return TileRef<T>({list.chunks[chunk], list.stride}, row - chunk * list.chunk_rows, tile);
}

// A warp adds a tile of y to its token's row. Tokens are distinct, so no atomics are needed.
// Bound by memory: 10 bytes an element for bf16 into f32.
template <class Y, class Acc, bool kWide>
DEVICE void zip_add(const ZipAddParams& p) {
  using L = TileLayout<Y, Acc, kWide, kWarpTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid) return;
  const int64_t row = window_token(p.window, tile.row) - p.acc.first_row;
  if (row < 0 || row >= p.acc.rows) return;  // no token, or one for another launch

  const TileRef<Acc> acc = chunk_tile<Acc>(p.acc, row, tile);
  const Fragment<L, Y> y_bits(TileRef<Y>(p.y, tile.row, tile));
  const Fragment<L, Acc> acc_bits(acc);
  issue_loads(tile.cols);
  float sum[L::kValues], y[L::kValues];
  y_bits.decode(y);
  acc_bits.decode(sum);
#pragma unroll
  for (int i = 0; i < L::kValues; ++i) sum[i] += y[i];
  store_tile<L>(acc, sum);
}

// A warp converts a tile. Bound by memory: 6 bytes an element from f32 to bf16.
template <class X, class Out, bool kWide>
DEVICE void merge_cast(const MergeCastParams& p) {
  using L = TileLayout<X, Out, kWide, kWarpTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid) return;
  float values[L::kValues];
  load_tile<L>(chunk_tile<X>(p.source, tile.row, tile), values);
  store_tile<L>(TileRef<Out>(p.out, p.source.first_row + tile.row, tile), values);
}

FLOAT_PAIR_KERNELS(zip_add, ZipAddParams)
FLOAT_PAIR_KERNELS(merge_cast, MergeCastParams)

// Checking indices takes two launches with a thread per index. The first finds each token's first
// use, so which of two equal indices survives does not depend on timing.
KERNEL(distinct_claim, kBlockThreads, DistinctParams) {
  const int64_t row = thread_in_grid();
  if (row >= p.length) return;
  const int64_t token = load_index(p.index, row, 0);
  if (token >= 0 && token < p.tokens) atomicMin(p.first_use + token, static_cast<uint32_t>(row));
}

KERNEL(distinct_keep, kBlockThreads, DistinctParams) {
  const int64_t row = thread_in_grid();
  if (row >= p.length) return;
  int64_t token = load_index(p.index, row, 0);
  if (token < kNoToken || token >= p.tokens) {
    report(p.fault, kFaultOutOfRange, row, token, p.tokens);
    token = kNoToken;
  } else if (token >= 0 && p.first_use[token] != row) {
    report(p.fault, kFaultRepeated, row, token, p.tokens);
    token = kNoToken;
  }
  p.out[row] = token;
}
