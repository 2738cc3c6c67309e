// The end of a sum down the columns of a tall matrix, whose chunks of rows each have a row of
// partial sums. src/ops/partials.rs adds them in the same order.
#pragma once

#include "row_block.cuh"

// A block of kRowThreads adds rows `first` up to `end` of `partials` to `out`, in the 32 columns
// from `first_col` on, as far as there are `cols`. Its warps take the rows in turn.
DEVICE void add_partials(const MatrixArg& partials, int32_t first, int32_t end, int64_t first_col,
                         int64_t cols, float* out) {
  const int64_t col = first_col + lane_index();
  float sum = 0.0f;
  if (col < cols) {
#pragma unroll 8
    for (int32_t row = first + warp_in_block(); row < end; row += kRowThreads / kWarpSize) {
      sum += __ldg(element<float>(partials, row, col));
    }
  }
  sum = sum_of_warps(sum);
  if (warp_in_block() == 0 && col < cols) out[col] += sum;
}
