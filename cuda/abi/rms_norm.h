// The parameters of the kernels in rms_norm.cu.
#pragma once

#include "shared.h"

enum RmsNormGeometry {
  // The backward kernel keeps more operands in registers, so it has narrower tiles and more warps.
  kRmsNormBwdTileCols = 512,
  kRmsNormBwdThreads = 512,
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
  // A chunk is the rows that one block takes in turn.
  int32_t chunk_rows;
  int32_t chunks;
};
