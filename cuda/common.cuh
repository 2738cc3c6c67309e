// Thread coordinates, arguments and fault reports: what every kernel file needs.
#pragma once

#include "abi/shared.h"

#define DEVICE __device__ __forceinline__

// Opens a kernel whose parameter struct is `p`, and of which a multiprocessor can hold `blocks`.
#define KERNEL_WITH_BOUNDS(name, Params, threads, blocks)       \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Params p)

// Asking for only one block per multiprocessor keeps ptxas from saving registers by issuing each
// load only after the one before it has been used.
#define KERNEL(name, threads, Params) KERNEL_WITH_BOUNDS(name, Params, threads, 1)

constexpr uint32_t kAllLanes = 0xFFFFFFFFu;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;

DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
DEVICE int warp_in_block() { return threadIdx.x / kWarpSize; }
DEVICE int warps_of_block() { return blockDim.x / kWarpSize; }
DEVICE uint32_t lanes_below() { return (1u << lane_index()) - 1; }
DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
DEVICE T* element(const MatrixArg& matrix, int64_t row, int64_t col) {
  return static_cast<T*>(matrix.data) + row * matrix.stride + col;
}

DEVICE int64_t load_index(const IndexArg& index, int64_t row, int64_t col) {
  return index.is_i64 ? *element<int64_t>(index.matrix, row, col)
                      : *element<int32_t>(index.matrix, row, col);
}

DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The i with starts[i] <= position < starts[i + 1], for a position below starts[intervals].
DEVICE int find_interval(const int32_t* starts, int intervals, int32_t position) {
  int low = 0;
  for (int high = intervals; high - low > 1;) {
    const int middle = (low + high) >> 1;
    if (starts[middle] <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Keeps the first fault since the host last cleared the record.
DEVICE void report(const FaultArg& fault, FaultKind kind, int64_t position, int64_t value,
                   int64_t limit) {
  if (atomicCAS(&fault.record->claimed, 0u, 1u) != 0) return;
  volatile FaultRecord* record = fault.record;
  record->site = fault.site;
  record->position = position;
  record->value = value;
  record->limit = limit;
  __threadfence_system();
  record->kind = kind;
}

// Reports, from one thread of the grid, a buffer that is shorter than the plan.
DEVICE void check_rows(const PlanArg& plan, int64_t available, const FaultArg& fault) {
  if (blockIdx.x == 0 && threadIdx.x == 0 && *plan.num_rows > available) {
    report(fault, kFaultTooFewRows, 0, *plan.num_rows, available);
  }
}

// The part of one row, or of a few, that a warp works on.
struct WarpTile {
  int64_t row;
  int64_t col;
  int rows;
  int cols;
  bool valid;
};

DEVICE int64_t live_rows(const TileGrid& tile_grid) {
  return tile_grid.row_limit ? smaller(tile_grid.rows, __ldg(tile_grid.row_limit)) : tile_grid.rows;
}

// The same value, of which the compiler knows nothing more. Otherwise it takes an address apart,
// and works it out anew for each access.
template <class T>
DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

template <int kCols, int kRows = 1>
DEVICE WarpTile tile_of_warp(const TileGrid& tile_grid) {
  const uint32_t number = blockIdx.x * warps_of_block() + warp_in_block();
  const uint32_t tile_row = number / tile_grid.tiles_per_row;
  const int64_t row = int64_t{tile_row} * kRows, rows = live_rows(tile_grid) - row;
  const int64_t col = int64_t{number - tile_row * tile_grid.tiles_per_row} * kCols;
  return {row, col, kRows == 1 ? 1 : static_cast<int>(smaller(kRows, rows)),
          static_cast<int>(smaller(kCols, tile_grid.cols - col)), rows > 0};
}

constexpr int32_t kNoToken = -1;
constexpr int32_t kPastWindow = -2;

// The token of an op's row, kNoToken or kPastWindow. The whole warp calls it.
DEVICE int32_t window_token(const TokenWindow& window, int64_t row) {
  int64_t position = window.skip + row;
  if (window.begin) {
    // One request fetches both bounds.
    const int32_t bound = __ldg(lane_index() == 0 ? window.begin : window.end);
    position += __shfl_sync(kAllLanes, bound, 0);
    if (position >= __shfl_sync(kAllLanes, bound, 1)) return kPastWindow;
  }
  return __ldg(window.tokens + position);
}
