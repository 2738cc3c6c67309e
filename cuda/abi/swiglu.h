// The parameters of the kernels in swiglu.cu and swiglu_bwd.cu.
#pragma once

#include "shared.h"

enum SwigluGeometry {
  // SwiGLU reads two warp tiles at once, so its tiles are half as long.
  kSwigluTileCols = 512,
};

struct SwigluInputs {
  struct MatrixArg gate;
  struct MatrixArg up;
  struct MatrixArg weights;  // null for none
  float limit;               // infinity for no clamp
};

struct SwigluParams {
  struct TileGrid tile_grid;
  struct SwigluInputs x;
  struct QuantizedArg out;  // without scales for f32 and bf16
};

struct SwigluBlockTilesParams {
  struct SwigluInputs x;
  struct BlockTileOutputs outputs;
};

// Block n takes row n. Each output may be the same memory as its input: gate, up, and dy for y.
struct SwigluBwdParams {
  struct TileGrid tile_grid;
  struct MatrixArg gate;
  struct MatrixArg up;
  struct MatrixArg dy;
  struct MatrixArg weights;  // null for none, like y and dweights
  struct MatrixArg dgate;
  struct MatrixArg dup;
  struct MatrixArg y;
  struct MatrixArg dweights;
  float limit;  // infinity for no clamp
};
