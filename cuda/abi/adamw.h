// The parameters of the kernels in adamw.cu.
#pragma once

#include "shared.h"

enum AdamwGeometry {
  // AdamW holds a warp tile of each of four tensors.
  kAdamwTileCols = 512,
};

// In each of these, `clip` is what `norm_finish` wrote, or null for a step without it.
struct AdamwParams {
  struct TileGrid tile_grid;
  struct MatrixArg gradient;
  struct MatrixArg master;  // for f32, the weight itself
  struct MatrixArg weight;
  struct MatrixArg moment1;
  struct MatrixArg moment2;
  const float* powers;
  const float* clip;
  float learning_rate;
  float decay_factor;  // 1 - learning rate * weight decay
  float beta1;
  float beta2;
  float epsilon;
  int32_t follow_weight;  // a weight that is not its rounded master replaces that
};

struct AdvanceParams {
  struct MatrixArg powers;
  int64_t rows;
  uint32_t* steps;  // null for none
  const float* clip;
  float beta1;
  float beta2;
};

struct EmaParams {
  struct TileGrid tile_grid;
  struct MatrixArg ema;
  struct MatrixArg master;
  const uint32_t* steps;
  const float* clip;
  uint32_t every;
  float decay;
};
