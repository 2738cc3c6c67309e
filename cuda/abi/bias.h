// The parameters of the kernels in bias.cu.
#pragma once

#include "gemm.h"

enum BiasGeometry {
  // A warp loads this many columns of this many rows at once.
  kBiasTileCols = 512,
  kBiasTileRows = 8,
  // The rows of a group that share a partial sum. With more, 2,048 rows of 4,096 columns would not
  // reach every multiprocessor. With fewer, the partial sums would add over 6% of traffic.
  kBiasChunkRows = 112,
};

// The rows of `dout`, in groups.
struct BiasRows {
  struct GroupsArg groups;
  struct MatrixArg dout;
  // If not null, row r is row gather[r] of `dout`.
  const int32_t* gather;
  int64_t cols;
};

struct BiasGradParams {
  struct BiasRows rows;
  struct MatrixArg row_weights;  // null for none
  // A row for every kBiasChunkRows rows, and one more for each group.
  struct MatrixArg partials;
  struct MatrixArg dbias;
};

struct BiasRowWeightsGradParams {
  struct BiasRows rows;
  struct MatrixArg bias;
  struct MatrixArg drow_weights;
};
