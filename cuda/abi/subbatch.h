// The parameters of the kernels in subbatch.cu.
#pragma once

#include "shared.h"

// Consecutive chunks of one stride, which hold the rows from `first_row` on.
struct ChunkList {
  void* chunks[kListLength];
  int64_t stride;
  int64_t first_row;
  uint32_t chunk_rows;
  uint32_t rows;
};

struct ZipAddParams {
  struct ChunkList acc;
  struct TileGrid tile_grid;
  struct MatrixArg y;
  struct TokenWindow window;
};

struct MergeCastParams {
  struct ChunkList source;
  struct TileGrid tile_grid;
  struct MatrixArg out;
};

struct DistinctParams {
  struct IndexArg index;
  int64_t length;
  int64_t tokens;
  uint32_t* first_use;  // [tokens], all ones beforehand
  int32_t* out;
  struct FaultArg fault;
};
