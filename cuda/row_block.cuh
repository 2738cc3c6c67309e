// A thread block that shares one row among its warps, a tile at a time, and sums along it.
//
// The host gives the block a warp for each tile, up to kRowThreads. So the order of a sum follows
// from the length of the row and the kernel's types alone.
#pragma once

#include "warp.cuh"

// Calls `visit` with each of this warp's tiles of a row of `cols` columns.
template <int kCols, class Visit>
DEVICE void for_each_warp_tile(int64_t row, int64_t cols, Visit visit) {
  // The shuffle tells the compiler that a warp's lanes go round together. Otherwise it guards each
  // shuffle in the loop, and copies the code behind it for warps that have diverged.
  const int warp = __shfl_sync(kAllLanes, warp_in_block(), 0);
#pragma unroll 1
  for (int64_t col = warp * kCols; col < cols; col += warps_of_block() * kCols) {
    visit(WarpTile{row, col, 1, static_cast<int>(smaller(kCols, cols - col)), true});
  }
}

// In the first warp, lane n gets the sum over lane n of every warp, in ascending order. The whole
// block calls it, once.
DEVICE float sum_of_warps(float value) {
  __shared__ float values[kRowThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  if (warp_in_block() == 0) {
#pragma unroll 1
    for (int warp = 1; warp < warps_of_block(); ++warp) {
      value += values[warp * kWarpSize + lane_index()];
    }
  }
  return value;
}
