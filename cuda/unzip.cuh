// Which token a warp of an unzipping kernel reads, and which rows it writes.
#pragma once

#include "dispatch.cuh"

// For a whole plan, the tile grid's first rows are the tokens, each read once and stored in all its
// rows; each later one clears the padding among 32 rows. For a window, a row of the grid is an
// output row.
class Destinations {
 public:
  // Negative if the rows, if any, are padding.
  int32_t token = kNoToken;

  DEVICE Destinations(const UnzipRows& rows, int64_t grid_row) {
    if (rows.window.tokens) {
      token = window_token(rows.window, grid_row);
      if (token != kPastWindow && lane_index() == 0) own_row_ = grid_row;
      return;
    }
    check_rows(rows.plan, rows.out_rows, rows.fault);
    if (grid_row < rows.plan.tokens) {
      own_row_ = row_of_own_slot(rows.plan, grid_row, rows.out_rows);
      if (__any_sync(kAllLanes, own_row_ >= 0)) token = grid_row;
    } else {
      own_row_ = own_padding_row(rows.plan, grid_row - rows.plan.tokens, rows.out_rows);
    }
  }

  template <class Store>
  DEVICE void for_each(Store store) const {
    for (uint32_t left = __ballot_sync(kAllLanes, own_row_ >= 0); left; left &= left - 1) {
      store(__shfl_sync(kAllLanes, own_row_, __ffs(left) - 1));
    }
  }

 private:
  int32_t own_row_ = -1;
};
