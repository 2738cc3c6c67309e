// FP8 in any blocks, transposed or in both forms, for stacks and from FP8: a thread block takes a
// few block tiles in turn. Each element is read once, so memory bounds these kernels too.
#include "abi/quantize.h"
#include "quantize_block_tile.cuh"

template <class Code, bool kWide, bool kWholeTiles>
DEVICE void requantize(const QuantizedArg& x, const QuantAxisArg& x_axis,
                       const BlockTileOutputs& outputs) {
  quantize_tile_loop<f32, kWide>(outputs, [&](BlockTileIterator& tiles, auto& values) {
    if constexpr (kWholeTiles) tiles.tile.rows = tiles.tile.cols = kQuantBlock;
    load_dequantized<Code, kWide>(x, x_axis, tiles, values);
  });
}

// Whether the stored matrix has f32 scales for blocks of 1x128.
DEVICE bool is_rowwise_f32(const ScalesArg& scales) {
  return scales.log2_block_rows == 0 && scales.log2_block_cols == kLog2Block && !scales.packed;
}

// Changes nothing if `is_rowwise_f32`, but tells the compiler.
DEVICE void assume_rowwise_f32(ScalesArg& scales, QuantAxisArg& axis, bool transposed) {
  scales.log2_block_rows = 0;
  scales.log2_block_cols = kLog2Block;
  scales.packed = false;
  axis.rowwise = !transposed;
  axis.is_2d = false;
  axis.log2_length = kLog2Block;
}

template <class X, bool kWide>
DEVICE void quantize_block_tiles(const QuantizeBlockTilesParams& p) {
  if constexpr (kBytes<X> == 1) {
    // At two bytes an element, choices made at run time weigh most. So the form that the weight
    // gradients need, in whole block tiles, gets a copy of the code in which they are constants.
    const QuantizedArg(&matrices)[2] = p.outputs.matrices;
    const TileGrid& tile_grid = p.outputs.grid.tile_grid;
    if (!kWide || matrices[0].codes.data || p.outputs.is_e5m2 != !X::kE4m3 ||
        !is_rowwise_f32(p.x.scales) || !is_rowwise_f32(matrices[1].scales) ||
        (live_rows(tile_grid) | tile_grid.cols) % kQuantBlock != 0) {
      return requantize<X, kWide, false>(p.x, p.x_axis, p.outputs);
    }
    QuantizedArg x = p.x;
    QuantAxisArg x_axis = p.x_axis;
    BlockTileOutputs outputs = p.outputs;
    outputs.matrices[0].codes.data = nullptr;
    outputs.is_e5m2 = !X::kE4m3;
    assume_rowwise_f32(x.scales, x_axis, false);
    assume_rowwise_f32(outputs.matrices[1].scales, outputs.axes[1], true);
    requantize<X, kWide, true>(x, x_axis, outputs);
  } else {
    quantize_tile_loop<X, kWide>(p.outputs, [&](const BlockTileIterator& tiles, auto& values) {
      uint8_t* const listed = static_cast<uint8_t*>(p.members[p.member_bytes ? 0 : tiles.member]);
      const MatrixArg x = {listed + tiles.member * p.member_bytes, p.x.codes.stride};
      load_tile<ThreadTileLayout<kWide>>(tiles.tile.warp_ref<X>(x), values);
    });
  }
}

// For blocks along columns. A thread block takes one tile.
template <class Code, class Out, bool kWide>
DEVICE void dequantize_block_tiles(const DequantizeBlockTilesParams& p) {
  const BlockTileIterator tiles(p.grid);
  if (tiles.is_empty()) return;
  float values[kThreadTileValues];
  load_dequantized<Code, kWide>(p.x, p.x_axis, tiles, values);
  store_tile<ThreadTileLayout<kWide>>(tiles.all.warp_ref<Out>(p.out), values);
}

BLOCK_TILE_KERNELS(quantize_block_tiles, QuantizeBlockTilesParams, f32)
BLOCK_TILE_KERNELS(quantize_block_tiles, QuantizeBlockTilesParams, bf16)
BLOCK_TILE_KERNELS(quantize_block_tiles, QuantizeBlockTilesParams, e4m3)
BLOCK_TILE_KERNELS(quantize_block_tiles, QuantizeBlockTilesParams, e5m2)
FP8_TO_FLOAT_KERNELS(dequantize_block_tiles, kBlockTileThreads, DequantizeBlockTilesParams)
