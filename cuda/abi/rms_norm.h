// The parameters of the kernels in rms_norm.cu.
#pragma once

#include "shared.h"

enum RmsNormGeometry {
  // A block has a warp for each tile of a row, up to this many threads.
  kRmsNormTileCols = 512,
  kRmsNormThreads = 512,
  // The rows that one block of the backward kernel takes in turn.
  kRmsNormChunkRows = 16,
};

// What both directions read.
struct RmsNormInput {
  struct MatrixArg x;
  struct MatrixArg weight;  // one row
  int64_t rows;
  int64_t cols;
  float epsilon;
  float scale;
};

struct RmsNormParams {
  struct RmsNormInput input;
  struct MatrixArg out;
};

struct RmsNormBwdParams {
  struct RmsNormInput input;
  struct MatrixArg dout;
  struct MatrixArg dx;  // null for none
  // Each chunk's share of the weight's gradient, and their sum. Null for none.
  struct MatrixArg partials;
  float* dweight;
};
