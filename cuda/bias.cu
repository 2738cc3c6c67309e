// The gradients around the experts' biases. A warp works on some rows of one group, and has a
// tile of 8 of them in flight. Each row is read once, and memory bounds them.
#include "abi/bias.h"
#include "gemm/schedule.cuh"
#include "partials.cuh"
#include "tile.cuh"

// Cuts each group into items of `item_rows` rows, and finds item `number`.
DEVICE WorkItem find_rows(const GroupsArg& groups, uint32_t number, int item_rows) {
  const auto items_of = [&](int32_t rows) { return ceil_div(rows, item_rows); };
  GroupCursor cursor;
  const WorkItem item = cursor.find(groups, nullptr, number, items_of);
  // Only the first block reports bad offsets, so it looks at them all.
  if (blockIdx.x == 0 && item.group >= 0) cursor.find(groups, nullptr, ~0u, items_of);
  return item;
}

// The row of `dout` that a row stands for, or -1 from `end` on.
DEVICE int32_t source_row(const BiasRows& rows, int32_t row, int32_t end) {
  if (row >= end) return -1;
  return rows.gather ? __ldg(rows.gather + row) : row;
}

// Calls `visit(i, values)` with the columns from `col` on of each row that lane `first_lane + i`
// names, in order. A row of -1 has zeros.
template <class L, class T, class Visit>
DEVICE void for_each_row(const BiasRows& rows, int32_t own_source, int first_lane, int64_t col,
                         Visit visit) {
  const int cols = smaller(L::kCols, rows.cols - col);
  const auto load = [&](int i) {
    const int32_t source = __shfl_sync(kAllLanes, own_source, first_lane + i);
    return Fragment<L, T>(TileRef<T>(rows.dout, source, col, source >= 0, cols));
  };
  static_assert(kBiasTileRows == 8);
  const Fragment<L, T> bits[] = {load(0), load(1), load(2), load(3),
                                 load(4), load(5), load(6), load(7)};
  issue_loads(cols);
#pragma unroll
  for (int i = 0; i < kBiasTileRows; ++i) {
    float values[L::kValues];
    bits[i].decode(values);
    visit(i, values);
  }
}

// Where a group's partial sums begin. Those of the groups before it all end by then.
DEVICE int32_t first_partial(int32_t group, GroupRows rows) {
  return rows.begin / kBiasChunkRows + group;
}

// A warp sums one tile's columns down one chunk of rows. It is a block of its own, since larger
// blocks would be too few for the multiprocessors.
template <class T, class, bool kWide>
DEVICE void bias_grad(const BiasGradParams& p) {
  using L = TileLayout<T, T, kWide, kBiasTileCols>;
  const uint32_t warp = blockIdx.x;
  const uint32_t tiles_per_row = (p.rows.cols + L::kCols - 1) / L::kCols;
  const WorkItem item = find_rows(p.rows.groups, warp / tiles_per_row, kBiasChunkRows);
  if (item.group < 0) return;
  const int64_t col = int64_t{warp % tiles_per_row} * L::kCols;
  const int32_t chunk = warp / tiles_per_row - item.items_before;
  const int32_t begin = item.rows.begin + chunk * kBiasChunkRows;
  const int32_t end = min(begin + kBiasChunkRows, item.rows.begin + item.rows.count);

  float sums[L::kValues] = {};
#pragma unroll 1
  for (int32_t first = begin; first < end; first += kWarpSize) {
    const int32_t own_row = first + lane_index();
    const int32_t own_source = source_row(p.rows, own_row, end);
    const bool is_weighted = p.row_weights.data && own_row < end;
    const float own_weight = is_weighted ? __ldg(element<float>(p.row_weights, own_row, 0)) : 1.0f;
#pragma unroll 1
    for (int lane = 0; lane < min(kWarpSize, end - first); lane += kBiasTileRows) {
      for_each_row<L, T>(p.rows, own_source, lane, col, [&](int i, const float* dout) {
        const float weight = __shfl_sync(kAllLanes, own_weight, lane + i);
#pragma unroll
        for (int j = 0; j < L::kValues; ++j) sums[j] += dout[j] * weight;
      });
    }
  }
  const int32_t partial = first_partial(item.group, item.rows) + chunk;
  const int cols = smaller(L::kCols, p.rows.cols - col);
  store_tile<L>(TileRef<f32>(p.partials, partial, col, 1, cols), sums);
}

TILE_KERNELS(bias_grad, kBlockThreads, BiasGradParams, f32, f32)
TILE_KERNELS(bias_grad, kBlockThreads, BiasGradParams, bf16, bf16)

// A block for every 32 columns of each group.
KERNEL(bias_grad_finish, kRowThreads, BiasGradParams) {
  const uint32_t blocks_per_group = (p.rows.cols + kWarpSize - 1) / kWarpSize;
  const int32_t group = blockIdx.x / blocks_per_group;
  __shared__ GroupRows rows;
  if (threadIdx.x == 0) rows = rows_of_group(p.rows.groups, group);
  __syncthreads();
  if (rows.count <= 0) return;
  const int32_t first = first_partial(group, rows);
  add_partials(p.partials, first, first + ceil_div(rows.count, kBiasChunkRows),
               int64_t{blockIdx.x % blocks_per_group} * kWarpSize, p.rows.cols,
               element<float>(p.dbias, group, 0));
}

// A block takes 8 rows, which share each tile of the bias. Lane i collects the warp's share of the
// dot product of row i.
template <class T, class, bool kWide>
DEVICE void bias_row_weights_grad(const BiasRowWeightsGradParams& p) {
  using L = TileLayout<T, T, kWide, kBiasTileCols>;
  const WorkItem item = find_rows(p.rows.groups, blockIdx.x, kBiasTileRows);
  if (item.group < 0) return;
  const int32_t begin = item.rows.begin + (blockIdx.x - item.items_before) * kBiasTileRows;
  const int32_t end = min(begin + kBiasTileRows, item.rows.begin + item.rows.count);
  const int32_t own_row = begin + lane_index();
  const int32_t own_source = source_row(p.rows, own_row, end);

  float dots[kBiasTileRows] = {};
  for_each_warp_tile<L::kCols>(begin, p.rows.cols, [&](const WarpTile& tile) {
    const Fragment<L, f32> bias_bits(TileRef<f32>(p.bias, item.group, tile));
    float bias[L::kValues];
    for_each_row<L, T>(p.rows, own_source, 0, tile.col, [&](int i, const float* dout) {
      // By now every load has been issued.
      if (i == 0) bias_bits.decode(bias);
#pragma unroll
      for (int j = 0; j < L::kValues; ++j) dots[i] = fmaf(dout[j], bias[j], dots[i]);
    });
  });
  float own_dot = 0.0f;
#pragma unroll
  for (int i = 0; i < kBiasTileRows; ++i) {
    const float dot = warp_sum(dots[i]);
    if (lane_index() == i) own_dot = dot;
  }
  own_dot = sum_of_warps(own_dot);
  if (warp_in_block() == 0 && own_row < end) *element<float>(p.drow_weights, own_row, 0) += own_dot;
}

TILE_KERNELS(bias_row_weights_grad, kBlockThreads, BiasRowWeightsGradParams, f32, f32)
TILE_KERNELS(bias_row_weights_grad, kBlockThreads, BiasRowWeightsGradParams, bf16, bf16)
