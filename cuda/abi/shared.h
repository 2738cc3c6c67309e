// What the Rust launch code and the kernels of several families agree on. Every kernel takes one
// struct, which is in its family's header beside this one.
//
// bindgen makes each header's Rust form: src/device/cuda/abi.rs of this one, and
// src/ops/FAMILY/abi.rs of the others. After a change, run
// `FUSED_MOE_BLESS=1 cargo test -p fused-moe-bindings`.
#pragma once

#include <stdint.h>

enum Geometry {
  kWarpSize = 32,
  // Block size of every kernel that names no other.
  kBlockThreads = 128,
  // Kernels in which each warp takes a tile by itself run in blocks of any size up to this.
  kMaxWarpTileThreads = 256,
  // Elements of one row that one warp handles.
  kWarpTileCols = 1024,
  // The most threads of a block that shares one row among its warps.
  kRowThreads = 256,
  // Bytes of the widest access.
  kPackBytes = 16,
  // Side of a quantisation block.
  kQuantBlock = 128,
  // The shorter kind of block along a row or a column.
  kNarrowBlock = 32,
  // The tile of a warp that quantises blocks along rows.
  kRowQuantTileRows = 4,
  kRowQuantTileCols = 256,
  // Scales per row or column that a thread block stages: the 32-wide blocks of one block tile, or
  // the 128-wide ones of all its tiles.
  kStagedScales = 4,
  // Block size of the kernels that hold a 128x128 block tile in registers.
  kBlockTileThreads = 256,
  // Buffers of a list that one launch can take.
  kListLength = 256,
  // A token's slots must fit in one warp, and a table per expert in shared memory.
  kMaxTopk = 32,
  kMaxExperts = 4096,
};

// A row-major matrix. The stride counts elements.
struct MatrixArg {
  void* data;
  int64_t stride;
};

// A matrix of i32 or i64.
struct IndexArg {
  struct MatrixArg matrix;
  uint32_t is_i64;
};

// A matrix cut into warp tiles of one or a few rows, numbered row by row. Warp n takes tile n.
struct TileGrid {
  int64_t rows;
  int64_t cols;
  uint32_t tiles_per_row;
  // If not null, rows from this one on are left alone.
  const int32_t* row_limit;
};

// Row r of an op has the token tokens[*begin + skip + r], unless that position is *end or later.
// With null bounds it is tokens[skip + r].
struct TokenWindow {
  const int32_t* tokens;
  const int32_t* begin;
  const int32_t* end;
  int64_t skip;
};

enum FaultKind {
  kFaultNone,
  // `value`, found in row `position`, is neither -1 nor below `limit`.
  kFaultOutOfRange,
  // `value` in row `position` was named before.
  kFaultRepeated,
  // `value` rows are needed where there are only `limit`.
  kFaultTooFewRows,
  // The offsets of group `position` descend, or lie outside the `limit` rows.
  kFaultBadGroup,
};

// Lives in mapped host memory. The thread that wins `claimed` fills it in and writes `kind` last.
struct FaultRecord {
  uint32_t claimed;
  uint32_t kind;
  uint64_t site;
  int64_t position;
  int64_t value;
  int64_t limit;
};

// Where to report, and the number that the host gave this op and argument.
struct FaultArg {
  struct FaultRecord* record;
  uint64_t site;
};

// The tables of a finished plan.
struct PlanArg {
  const int32_t* slot_row;
  const int32_t* row_token;
  const int32_t* num_rows;
  int64_t capacity;
  int64_t tokens;
  int32_t topk;
};

enum Recipe {
  kRecipePaddle,
  kRecipeTe,
  kRecipeDeepSeek,
  kRecipeDeepGemm,
  kRecipeDeepEp,
  kRecipeMx,
};

// The scales of a quantised matrix. Steps count words of 4 bytes. Packed scales are bytes, and four
// neighbours along a row share a word.
struct ScalesArg {
  void* data;
  int64_t row_step;
  int64_t col_step;
  int64_t member_step;  // to the next matrix of a stack
  uint8_t log2_block_rows;
  uint8_t log2_block_cols;
  uint8_t packed;
  uint8_t recipe;
  uint8_t pow2;
};

struct QuantizedArg {
  struct MatrixArg codes;
  struct ScalesArg scales;
};

// The rows of a plan that a kernel fills: the window's, or all if that has no tokens.
struct UnzipRows {
  struct TileGrid tile_grid;
  int64_t out_rows;
  struct PlanArg plan;
  struct TokenWindow window;
  struct FaultArg fault;
};

// Matrices of one shape, cut into 128x128 block tiles. A thread block takes a few in turn, which
// lie in one row or one column of tiles. `tiles_per_row` counts the thread blocks across.
struct BlockTileGrid {
  struct TileGrid tile_grid;
  uint32_t blocks_down;
  uint32_t rows_per_block;
  uint32_t cols_per_block;
};

// The axis along which a matrix is quantised, in a block tile of the input: see quant_axis.cuh.
struct QuantAxisArg {
  uint32_t rowwise;
  uint32_t is_2d;        // blocks are 128x128
  uint32_t log2_length;  // of a block
  // Whether the scales of all a thread block's tiles move together, and not each tile's. Either
  // way, 2^log2_staged scales of each line move at once.
  uint32_t batches_scales;
  uint32_t log2_staged;
  // Whether memory holds those side by side, and not the scales of neighbouring lines.
  uint32_t line_major;
};

struct BlockTileOutputs {
  struct BlockTileGrid grid;
  struct QuantizedArg matrices[2];  // as it is, and transposed; null codes for none
  struct QuantAxisArg axes[2];
  const int32_t* group_offsets;  // null unless the transposed form is grouped
  int32_t groups;
  uint32_t is_e5m2;
  struct FaultArg fault;
};

enum Score {
  kScoreSoftmax,
  kScoreSigmoid,
  kScoreSqrtSoftplus,
};

// A [tokens, topk] matrix of ids that nothing has checked yet.
struct IdsArg {
  struct IndexArg index;
  int32_t topk;
  int32_t experts;
  struct FaultArg fault;
};

enum WorkspaceSizes {
  kPaddingTiles = 1024,
  kLossPartials = 4096,
};

// What the launches of one op hand to one another. Each context has one.
struct Workspace {
  // Of each tile of tokens: those that are not padding, and the sequences that begin there and have
  // any.
  int32_t live_tokens[kPaddingTiles];
  int32_t live_sequences[kPaddingTiles];
  float loss_partials[kLossPartials];
};

// Tokens in sequences of `sequence_len`, of which some may be padding.
struct PaddingArg {
  struct MatrixArg mask;  // null for none
  struct Workspace* workspace;
  int32_t tokens;
  int32_t sequence_len;
  int32_t sequences;
  int32_t tile_tokens;
  int32_t tiles;
};

// Expert e's count in sequence s is element s * sequence_stride + e * expert_stride.
struct CountsArg {
  void* data;
  int64_t sequence_stride;
  int64_t expert_stride;
  uint32_t is_i64;
};
