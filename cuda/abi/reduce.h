// The parameters of the kernels in reduce.cu.
#pragma once

#include "shared.h"

struct SumPartialsParams {
  struct TileGrid tile_grid;  // of the first row
  struct MatrixArg partials;
  int64_t count;
  float divisor;
};
