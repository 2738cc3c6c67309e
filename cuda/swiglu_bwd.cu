// The gradients of SwiGLU. A block takes a row and a warp a tile of it at a time: three loads and
// up to three stores, 12 bytes an element in bf16. Bound by memory.
//
// A lane stores only to places that it has loaded itself, so the outputs may lie over the inputs.
#include "abi/swiglu.h"
#include "activation.cuh"
#include "row_block.cuh"
#include "tile.cuh"

template <class T, class, bool kWide>
DEVICE void swiglu_bwd(const SwigluBwdParams& p) {
  using L = TileLayout<T, T, kWide, kSwigluTileCols>;
  const int64_t row = blockIdx.x;
  if (row >= live_rows(p.tile_grid)) return;

  const float weight = p.weights.data ? __ldg(element<float>(p.weights, row, 0)) : 1.0f;
  float dweight = 0.0f;
  for_each_warp_tile<L::kCols>(row, p.tile_grid.cols, [&](const WarpTile& tile) {
    const Fragment<L, T> gate_bits(TileRef<T>(p.gate, row, tile));
    const Fragment<L, T> up_bits(TileRef<T>(p.up, row, tile));
    const Fragment<L, T> dy_bits(TileRef<T>(p.dy, row, tile));
    float gate[L::kValues], up[L::kValues], dy[L::kValues];
    gate_bits.decode(gate);
    up_bits.decode(up);
    dy_bits.decode(dy);

    float dgate[L::kValues], dup[L::kValues], y[L::kValues];
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) {
      const ActivationGrads grads =
          row_swiglu(p.limit, weight).differentiate(gate[i], up[i], dy[i], true, dweight);
      dgate[i] = grads.dgate;
      dup[i] = grads.dup;
      y[i] = grads.y;
    }
    store_tile<L>(TileRef<T>(p.dgate, row, tile), dgate);
    store_tile<L>(TileRef<T>(p.dup, row, tile), dup);
    if (p.y.data) store_tile<L>(TileRef<T>(p.y, row, tile), y);
  });

  if (!p.dweights.data) return;
  dweight = sum_of_warps(warp_sum(dweight));
  if (threadIdx.x == 0) *element<float>(p.dweights, row, 0) = dweight;
}

TILE_KERNELS(swiglu_bwd, kRowThreads, SwigluBwdParams, f32, f32)
TILE_KERNELS(swiglu_bwd, kRowThreads, SwigluBwdParams, bf16, bf16)
