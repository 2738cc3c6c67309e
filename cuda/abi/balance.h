// The parameters of the kernels in balance.cu.
#pragma once

#include "shared.h"

struct ClearCountsParams {
  struct MatrixArg counts;
  int64_t rows;
  int64_t cols;
};

// A block takes a tile of tokens. No tile reaches from one sequence into the next.
struct CountExpertsParams {
  struct IdsArg ids;
  struct CountsArg counts;
  int32_t tokens;
  int32_t sequence_len;
  int32_t tile_tokens;
  int32_t tiles_per_sequence;
};

struct UpdateBiasParams {
  struct IndexArg counts;
  struct MatrixArg bias;
  int32_t experts;
  float rate;
};

enum DropGeometry {
  kDropThreads = 256,
  // The capacity factor counts in units of one over this.
  kFactorUnit = 1000000,
};

struct DropParams {
  struct PlanArg plan;
  const int32_t* counts;
  const int32_t* offsets;
  struct MatrixArg ids;
  struct MatrixArg weights;
  struct PaddingArg padding;
  int32_t experts;
  uint32_t factor;
  uint32_t by_weight;
};
