// The parameters of the kernels in loss.cu.
#pragma once

#include "shared.h"

enum LossGeometry {
  kLossTotalThreads = kWarpSize * kWarpSize,
};

struct LossParams {
  struct MatrixArg logits;
  struct CountsArg counts;  // for the aux loss
  struct MatrixArg out;     // the loss, or dlogits
  struct PaddingArg padding;
  int32_t experts;
  uint32_t score;
  float scale;
  // Each warp takes consecutive tokens, and makes one partial sum.
  int32_t partials;
  int32_t tokens_per_partial;
  // The shared memory of one warp.
  int32_t warp_words;
};
