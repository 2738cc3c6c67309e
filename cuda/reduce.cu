// Adds up the partial sums of a tensor, in their order.
#include "abi/reduce.h"
#include "tile.cuh"

// A warp adds a tile of each later row to that of the first. Rows start on 16 bytes.
// Bound by memory: 4 bytes an element of each partial, and 4 for the result.
KERNEL(sum_partials, kMaxWarpTileThreads, SumPartialsParams) {
  using L = TileLayout<f32, f32, true, kWarpTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid) return;
  float sum[L::kValues], partial[L::kValues];
  load_tile<L>(TileRef<f32>(p.partials, 0, tile), sum);
#pragma unroll 1
  for (int64_t row = 1; row < p.count; ++row) {
    load_tile<L>(TileRef<f32>(p.partials, row, tile), partial);
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) sum[i] += partial[i];
  }
  if (p.divisor != 1.0f) {
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) sum[i] /= p.divisor;
  }
  store_tile<L>(TileRef<f32>(p.partials, 0, tile), sum);
}
