// FP8 in blocks along rows: the most common form, in kernels without shared memory or barriers.
// Each element is read once and written once, so memory bounds them: 3 bytes an element for bf16.
#include "abi/quantize.h"
#include "scale.cuh"
#include "unzip.cuh"

// A warp takes a tile.
template <class X, class Code, bool kWide>
DEVICE void quantize_rows(const QuantizeRowsParams& p) {
  using L = RowQuantLayout<X, Code, kWide>;
  const WarpTile tile = tile_of_warp<L::kCols, L::kRows>(p.tile_grid);
  if (!tile.valid) return;
  float values[L::kValues];
  load_tile<L>(TileRef<X>(p.x, tile.row, tile), values);
  store_quantized<L, X, Code>(values, tile, p.out);
}

// A warp takes a tile. Blocks may also be 128x128.
template <class Code, class Out, bool kWide>
DEVICE void dequantize_rows(const DequantizeRowsParams& p) {
  using L = RowQuantLayout<Code, Out, kWide>;
  const WarpTile tile = tile_of_warp<L::kCols, L::kRows>(p.tile_grid);
  if (!tile.valid) return;
  const RowBlocks<L> blocks(p.x.scales, tile);
  const Fragment<L, Code> codes(TileRef<Code>(p.x.codes, tile.row, tile));
  const float scale = blocks.load(tile.row);
  float values[L::kValues];
  codes.decode(values);
  blocks.multiply(values, scale);
  store_tile<L>(TileRef<Out>(p.out, tile.row, tile), values);
}

// A warp quantises a tile of one token, and stores it in each of the token's rows.
template <class X, class Code, bool kWide>
DEVICE void quantize_unzip(const QuantizeUnzipParams& p) {
  using L = TileLayout<X, Code, kWide, kWarpTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.rows.tile_grid);
  if (!tile.valid) return;
  const Destinations destinations(p.rows, tile.row);
  const RowBlocks<L> blocks(p.out.scales, tile);
  float values[L::kValues] = {}, scale = 0.0f;
  if (destinations.token >= 0) {
    load_tile<L>(TileRef<X>(p.x, destinations.token, tile), values);
    scale = blocks.template fit<X, Code>(values);
  }
  Fragment<L, Code> codes(values);
  destinations.for_each([&](int64_t row) {
    codes.store(TileRef<Code>(p.out.codes, row, tile));
    blocks.store(row, scale);
  });
}

FLOAT_TO_FP8_KERNELS(quantize_rows, kMaxWarpTileThreads, QuantizeRowsParams)
FLOAT_TO_FP8_KERNELS(quantize_unzip, kMaxWarpTileThreads, QuantizeUnzipParams)
FP8_TO_FLOAT_KERNELS(dequantize_rows, kMaxWarpTileThreads, DequantizeRowsParams)
