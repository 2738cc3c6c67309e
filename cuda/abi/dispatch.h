// The parameters of the kernels in dispatch.cu, zip.cu and probs.cu.
#pragma once

#include "shared.h"

enum DispatchGeometry {
  // Accesses per lane of the kernels that copy rows as bits.
  kCopyAccesses = 8,
  // `zip_bwd` holds two tiles and writes a third.
  kZipBwdTileCols = 512,
};

// Columns and strides of x and out count accesses of the kernel's width.
struct UnzipParams {
  struct UnzipRows rows;
  struct MatrixArg x;
  struct MatrixArg out;
  struct MatrixArg x_scales;  // row-major, for blocks along rows
  struct MatrixArg out_scales;
  int64_t scale_cols;
  uint32_t log2_block_cols;
};

struct UnzipScalesParams {
  struct ScalesArg x;
  struct ScalesArg out;
  struct TokenWindow window;
  int64_t rows;
  int64_t blocks;  // in each row
};

struct ZipParams {
  struct TileGrid tile_grid;
  struct MatrixArg y;
  struct MatrixArg weights;  // null for a plain sum
  struct MatrixArg out;
  int64_t y_rows;
  uint32_t by_slot;  // else by expert
  struct PlanArg plan;
  struct FaultArg fault;
};

struct ZipBwdParams {
  struct MatrixArg dout;
  struct MatrixArg weights;  // null for a plain sum
  struct MatrixArg y;        // read only for `dweights`
  struct MatrixArg dy;
  struct MatrixArg dweights;  // null for none
  int64_t rows;               // of y and of dy
  int64_t cols;
  struct PlanArg plan;
  struct FaultArg fault;
};

struct SlotsToRowsParams {
  struct MatrixArg slots;
  struct MatrixArg rows;
  int64_t num_rows;
  struct PlanArg plan;
  struct FaultArg fault;
};

// Piece i holds the rows from starts[i] up to starts[i + 1].
struct RowsToSlotsParams {
  void* pieces[kListLength];
  int32_t starts[kListLength + 1];
  int32_t num_pieces;
  // Set in one launch of a list: it also writes the slots that no piece holds.
  uint32_t fills_gaps;
  int64_t stride;
  int64_t total_rows;
  struct MatrixArg slots;
  struct PlanArg plan;
  struct FaultArg fault;
};

// For `rowmap`, `ids` is the plan's slot_row. Each kernel uses the fields that it needs.
struct DenseParams {
  struct IndexArg ids;
  struct MatrixArg slots;
  struct MatrixArg dense;
  const int32_t* row_expert;
  int64_t tokens;
  int32_t topk;
  int32_t experts;
  struct FaultArg fault;
};
