// RMS normalisation and its gradients. A block shares a row among its warps, and keeps it in
// registers from its sums to its outputs. So each operand moves once, and memory bounds them. Only
// a row of more than 8,192 columns is loaded a second time.
#include "abi/rms_norm.h"
#include "partials.cuh"
#include "tile.cuh"

// Whether each warp has one tile of a row, and no more.
template <class L>
DEVICE bool fits_registers(const RmsNormInput& in) {
  return in.cols <= warps_of_block() * L::kCols;
}

// Replaces each of `values` by its sum over the block, with the same bits in every thread. A
// barrier must lie between two calls.
template <int kCount>
DEVICE void block_sums(float (&values)[kCount]) {
  __shared__ float warp_sums[kCount][kWarpSize];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float sum = warp_sum(values[i]);
    if (lane_index() == 0) warp_sums[i][warp_in_block()] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = warp_sum(lane_index() < warps_of_block() ? warp_sums[i][lane_index()] : 0.0f);
  }
}

DEVICE float inverse_rms(const RmsNormInput& in, float sum_of_squares) {
  return 1.0f / sqrtf(sum_of_squares / in.cols + in.epsilon);
}

template <class X, class, bool kWide>
DEVICE void rms_norm(const RmsNormParams& p) {
  using L = TileLayout<X, f32, kWide, kWarpTileCols>;
  const RmsNormInput& in = p.input;
  const int64_t row = blockIdx.x;
  float x[L::kValues] = {};
  float squares[1] = {};
  for_each_warp_tile<L::kCols>(row, in.cols, [&](const WarpTile& tile) {
    load_tile<L>(TileRef<X>(in.x, row, tile), x);
#pragma unroll
    for (float value : x) squares[0] = fmaf(value, value, squares[0]);
  });
  block_sums(squares);
  const float factor = inverse_rms(in, squares[0]) * in.scale;

  for_each_warp_tile<L::kCols>(row, in.cols, [&](const WarpTile& tile) {
    if (!fits_registers<L>(in)) load_tile<L>(TileRef<X>(in.x, row, tile), x);
    float weight[L::kValues];
    load_tile<L>(TileRef<f32>(in.weight, 0, tile), weight);
    float out[L::kValues];
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) out[i] = x[i] * factor * weight[i];
    store_tile<L>(TileRef<X>(p.out, row, tile), out);
  });
}

// With fewer than three blocks on a multiprocessor, too few bytes of bf16 would be in flight.
KERNEL_WITH_BOUNDS(rms_norm_bf16_bf16_wide, RmsNormParams, kRowThreads, 3) {
  rms_norm<bf16, bf16, true>(p);
}
KERNEL(rms_norm_bf16_bf16_any, kRowThreads, RmsNormParams) { rms_norm<bf16, bf16, false>(p); }
TILE_KERNELS(rms_norm, kRowThreads, RmsNormParams, f32, f32)

// A tile of a matrix that may be null, and then has no elements.
template <class T>
DEVICE TileRef<T> optional_tile(const MatrixArg& matrix, int64_t row, const WarpTile& tile) {
  return TileRef<T>(matrix, row, tile.col, matrix.data != nullptr, tile.cols);
}

// A lane's share of what the gradients of a tile come from.
template <class L, class X>
struct BwdTile {
  float x[L::kValues];
  // scale * dout.
  float g[L::kValues];
  float weight[L::kValues];
  float dx[L::kValues];

  DEVICE void load_weight(const RmsNormBwdParams& p, const WarpTile& tile) {
    load_tile<L>(TileRef<f32>(p.input.weight, 0, tile), weight);
  }

  // Loads a row's values, and the weight unless it has stayed. Says whether any of this lane's dout
  // is not zero.
  DEVICE bool load(const RmsNormBwdParams& p, const WarpTile& tile) {
    const Fragment<L, X> x_bits(TileRef<X>(p.input.x, tile.row, tile));
    const Fragment<L, X> dout_bits(TileRef<X>(p.dout, tile.row, tile));
    const Fragment<L, X> dx_bits(optional_tile<X>(p.dx, tile.row, tile));
    issue_loads(tile.cols);
    if (!fits_registers<L>(p.input)) load_weight(p, tile);
    dx_bits.decode(dx);
    x_bits.decode(x);
    dout_bits.decode(g);
    bool nonzero = false;
#pragma unroll
    for (float& value : g) {
      nonzero |= value != 0.0f;
      value *= p.input.scale;
    }
    return nonzero;
  }
};

// A block takes a chunk of rows in turn. If a row fits in registers, the weight and the block's
// share of its gradient stay there too. Otherwise that share is summed in its row of the partials.
template <class X, class, bool kWide>
DEVICE void rms_norm_bwd(const RmsNormBwdParams& p) {
  using L = TileLayout<X, X, kWide, kRmsNormBwdTileCols>;
  enum { kSquares, kDot, kSums };
  const RmsNormInput& in = p.input;
  const int64_t first = int64_t{blockIdx.x} * p.chunk_rows;
  const int64_t end = smaller(first + p.chunk_rows, in.rows);
  BwdTile<L, X> own = {};
  float dweight[L::kValues] = {};
  const auto store_dweight = [&](const WarpTile& tile) {
    store_tile<L>(optional_tile<f32>(p.partials, blockIdx.x, tile), dweight);
  };
  if (fits_registers<L>(in)) {
    const int64_t col = warp_in_block() * L::kCols;
    own.load_weight(p,
                    WarpTile{0, col, 1, static_cast<int>(smaller(L::kCols, in.cols - col)), true});
  } else {
    for_each_warp_tile<L::kCols>(0, in.cols, store_dweight);
  }

#pragma unroll 1
  for (int64_t row = first; row < end; ++row) {
    float sums[kSums] = {};
    bool nonzero = false;
    for_each_warp_tile<L::kCols>(row, in.cols, [&](const WarpTile& tile) {
      nonzero |= own.load(p, tile);
#pragma unroll
      for (int i = 0; i < L::kValues; ++i) {
        sums[kSquares] = fmaf(own.x[i], own.x[i], sums[kSquares]);
        sums[kDot] = fmaf(own.g[i] * own.weight[i], own.x[i], sums[kDot]);
      }
    });
    if (!__syncthreads_or(nonzero)) continue;
    block_sums(sums);
    const float r = inverse_rms(in, sums[kSquares]);
    const float mean = sums[kDot] * r / in.cols;

    for_each_warp_tile<L::kCols>(row, in.cols, [&](const WarpTile& tile) {
      if (!fits_registers<L>(in)) {
        own.load(p, tile);
        load_tile<L>(optional_tile<f32>(p.partials, blockIdx.x, tile), dweight);
      }
#pragma unroll
      for (int i = 0; i < L::kValues; ++i) {
        const float normalized = own.x[i] * r;
        own.dx[i] += r * (own.g[i] * own.weight[i] - normalized * mean);
        dweight[i] += own.g[i] * normalized;
      }
      store_tile<L>(optional_tile<X>(p.dx, row, tile), own.dx);
      if (!fits_registers<L>(in)) store_dweight(tile);
    });
  }
  if (fits_registers<L>(in)) for_each_warp_tile<L::kCols>(0, in.cols, store_dweight);
}

TILE_KERNELS(rms_norm_bwd, kRmsNormBwdThreads, RmsNormBwdParams, f32, f32)
TILE_KERNELS(rms_norm_bwd, kRmsNormBwdThreads, RmsNormBwdParams, bf16, bf16)

// A block for every 32 columns.
KERNEL(rms_norm_dweight, kRowThreads, RmsNormBwdParams) {
  add_partials(p.partials, 0, p.chunks, int64_t{blockIdx.x} * kWarpSize, p.input.cols, p.dweight);
}
