// The parameters of the kernels in quantize.cu and quantize_block_tile.cu.
#pragma once

#include "shared.h"

struct QuantizeRowsParams {
  struct TileGrid tile_grid;
  struct MatrixArg x;
  struct QuantizedArg out;
};

struct DequantizeRowsParams {
  struct TileGrid tile_grid;
  struct QuantizedArg x;
  struct MatrixArg out;
};

struct QuantizeUnzipParams {
  struct UnzipRows rows;
  struct MatrixArg x;
  struct QuantizedArg out;
};

// An FP8 input is `x`. Plain inputs have its stride, and are `members`, or, if `member_bytes` is
// not 0, lie that far apart from the first on.
struct QuantizeBlockTilesParams {
  void* members[kListLength];
  int64_t member_bytes;
  struct QuantizedArg x;
  struct QuantAxisArg x_axis;
  struct BlockTileOutputs outputs;
};

struct DequantizeBlockTilesParams {
  struct BlockTileGrid grid;
  struct QuantizedArg x;
  struct QuantAxisArg x_axis;
  struct MatrixArg out;
};
