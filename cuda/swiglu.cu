// SwiGLU. The gate and up are read once and the result is written once, quantised if need be:
// 5 bytes an element from bf16 to FP8. Memory bounds it only as long as the sigmoid is cheap.
#include "abi/swiglu.h"
#include "activation.cuh"
#include "quantize_block_tile.cuh"

// Computes a warp's tile, which begins at `row` and `col`.
template <class L, class X>
DEVICE void load_activated(const SwigluInputs& x, int64_t row, int64_t col, int rows, int cols,
                           float (&y)[L::kValues]) {
  // Lane i fetches the weight of row i.
  const bool weighted = x.weights.data && lane_index() < min(rows, L::kRows);
  const float own_weight =
      weighted ? __ldg(element<float>(x.weights, row + lane_index(), 0)) : 1.0f;
  const Fragment<L, X> gate_bits(TileRef<X>(x.gate, row, col, rows, cols));
  const Fragment<L, X> up_bits(TileRef<X>(x.up, row, col, rows, cols));
  // A block tile's loads would not all fit in registers.
  if (L::kRows == kRowQuantTileRows) issue_loads(cols);
  float up[L::kValues];
  gate_bits.decode(y);
  up_bits.decode(up);
#pragma unroll
  for (int vec = 0; vec < L::kValues / L::kVecSize; ++vec) {
    const float weight =
        __shfl_sync(kAllLanes, own_weight, L::number(vec, lane_index()) / L::kCols);
#pragma unroll
    for (int i = vec * L::kVecSize; i < (vec + 1) * L::kVecSize; ++i)
      y[i] = row_swiglu(x.limit, weight).activate(y[i], up[i]);
  }
}

// To f32 or bf16: a warp takes a tile.
template <class X, class Out, bool kWide>
DEVICE void swiglu(const SwigluParams& p) {
  using L = TileLayout<X, Out, kWide, kSwigluTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid) return;
  float y[L::kValues];
  load_activated<L, X>(p.x, tile.row, tile.col, tile.rows, tile.cols, y);
  store_tile<L>(TileRef<Out>(p.out.codes, tile.row, tile), y);
}

// To FP8 in blocks along rows: a warp takes a tile.
template <class X, class Code, bool kWide>
DEVICE void swiglu_rows(const SwigluParams& p) {
  using L = RowQuantLayout<X, Code, kWide>;
  const WarpTile tile = tile_of_warp<L::kCols, L::kRows>(p.tile_grid);
  if (!tile.valid) return;
  float y[L::kValues];
  load_activated<L, X>(p.x, tile.row, tile.col, tile.rows, tile.cols, y);
  store_quantized<L, f32, Code>(y, tile, p.out);
}

// To any other FP8 form: a thread block takes a few block tiles in turn.
template <class X, bool kWide>
DEVICE void swiglu_block_tiles(const SwigluBlockTilesParams& p) {
  using L = ThreadTileLayout<kWide>;
  quantize_tile_loop<f32, kWide>(p.outputs, [&](const BlockTileIterator& tiles, auto& y) {
    const TileBounds& tile = tiles.tile;
    const int first = warp_in_block() * L::kRows;
    load_activated<L, X>(p.x, tile.row + first, tile.col, tile.rows - first, tile.cols, y);
  });
}

FLOAT_PAIR_KERNELS(swiglu, SwigluParams)
FLOAT_TO_FP8_KERNELS(swiglu_rows, kMaxWarpTileThreads, SwigluParams)
BLOCK_TILE_KERNELS(swiglu_block_tiles, SwigluBlockTilesParams, f32)
BLOCK_TILE_KERNELS(swiglu_block_tiles, SwigluBlockTilesParams, bf16)
