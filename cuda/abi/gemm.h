// The parameters of the kernels in gemm_*.cu.
//
// Each computes acc[m, n] = sum over k of a(m, k) * b(n, k), tile by tile. In the forward GEMM and
// in dgrad, the groups divide m, and each has its own b. In wgrad they divide k, and each has its
// own output.
#pragma once

#ifndef __cplusplus
#include <stdalign.h>
#endif

#include "shared.h"

enum GemmGeometry {
  kTileRows = 128,
  kTileCols = 256,
  // A box is what one TMA load moves: rows of 128 bytes, swizzled in shared memory.
  kBoxRows = 64,
  kBoxRowBytes = 128,
  // One step along k: the boxes of both operands, and in FP8 their scales.
  kStageBytes = (kTileRows + kTileCols) * kBoxRowBytes,
  kStageScaleBytes = (kTileRows + kTileCols) * 4,
  // The threads that hold a tile's accumulators.
  kTileThreads = 256,
  kWgmmaThreads = kTileThreads + 128,
  // The blocks of a cluster, which share loads.
  kWgmmaClusterBlocks = 2,
  // All that a block can have.
  kWgmmaSharedBytes = 227 * 1024,
  // Tensor-core kernels move outputs in vectors of this many columns.
  kVecCols = 8,
  // The columns of a weight that share a scale in shared memory.
  kScaleCols = 32,
  // An f32 is the exact sum of this many bf16.
  kSplitComponents = 3,
  // Every group of packed weights begins on a multiple of this many columns.
  kPackedRun = 16,
  // The tile of the kernels for few rows: 8 columns for each warp.
  kFewRows = 16,
  kFewRowsCols = kTileThreads / kWarpSize * 8,
  // The runs that a thread of `widen_weights` takes.
  kWidenedRuns = 4,
};

enum ValueType {
  kF32,
  kBf16,
  kE4m3,
  // Only of packed weights.
  kE2m1,
  kE8m0,
};

// Which index of an operand runs along the rows in memory.
enum Major {
  kMajorK,
  kMajorMn,
  // k, in blocks of 128 that lie one below the other: what `quantize_groups` writes.
  kMajorKBlocks,
};

enum EpilogueKind {
  kLinear,
  kActivation,
  kActivationGrad,
  // Linear, for wgrad.
  kWeightGrad,
};

// Group g has counts[g] rows from offsets[g] on, or without counts all up to offsets[g + 1].
// Without offsets, `uniform_groups` groups from `first_group` on have `uniform_rows` each.
// With offsets, only the rows from `window_begin` up to `window_end` count, and reports number the
// groups from `first_group` on.
struct GroupsArg {
  const int32_t* offsets;
  const int32_t* counts;
  int32_t groups;
  int32_t rows;
  int32_t first_group;
  int32_t uniform_groups;
  int32_t uniform_rows;
  int32_t window_begin;
  int32_t window_end;
  struct FaultArg fault;
};

// What makes weights of an operand's codes. Each row has a scale for each `group` columns.
struct PackedArg {
  struct MatrixArg scales;
  // Null for none.
  const float* row_scales;
  // 0 if the operand is not packed.
  uint32_t group;
  uint32_t code_type;
  uint32_t scale_type;
};

// Of packed weights, `matrix` is the codes' bytes, and `cols` and `type` are as if they were
// widened.
struct GemmOperand {
  struct MatrixArg matrix;
  struct ScalesArg scales;
  struct PackedArg packed;
  // If not null, row r is row gather[r] of the matrix, or zeros for -1.
  const int32_t* gather;
  int32_t rows;
  int32_t cols;
  // From one group's weight to the next, and from one component of a split matrix to the next.
  int32_t group_rows;
  int32_t component_rows;
  // The component of each pass, in 4 bits each.
  uint32_t pass_components;
  uint32_t type;
  uint32_t major;
};

// f(min(gate, limit)) * (clip(up, limit) + up_offset), where f(g) is g * sigmoid(g * (a + b * g^2))
// or max(g, 0)^2.
struct ActivationArg {
  // Infinity for none.
  float limit;
  // If 0, this is SwiGLU with weights on its output, and the other fields say so too.
  uint32_t is_general;
  uint32_t is_gated;
  uint32_t is_relu2;
  // Whether the row weights multiply the gate and up instead of the output.
  uint32_t weights_input;
  float a;
  float b;
  float up_offset;
};

struct EpilogueArg {
  uint32_t kind;
  uint32_t out_type;
  // What an activation's inputs are rounded to, and the type of its other matrices.
  uint32_t activation_type;
  // Adds `out` to the sums. The activation adds `pre_activation`, and its gradient `activated`.
  uint32_t accumulate;
  // Of a linear epilogue's sums.
  float scale;
  struct ActivationArg activation;
  // For the activation's gradient, that of the pre-activation.
  struct QuantizedArg out;
  struct MatrixArg bias;
  struct MatrixArg row_weights;
  // The gate, with any up beside it. The activation writes it, and its gradient reads it.
  struct MatrixArg pre_activation;
  // The gradient also writes the activation's output, and, for each 128 columns, one row of partial
  // sums of the row weights' gradient.
  struct MatrixArg activated;
  struct MatrixArg drow_weights;
};

struct GemmParams {
  struct GroupsArg groups;
  struct GemmOperand a;
  struct GemmOperand b;
  struct EpilogueArg epilogue;
  // Of m and k, one is the groups'. With an activation, n counts its outputs.
  int32_t m;
  int32_t n;
  int32_t k;
  // With an activation, the right half of the tile at column c takes the columns of b from
  // right_first + c up to right_end: the up of its left half's gates, or without those further
  // outputs.
  int32_t right_first;
  int32_t right_end;
  // The passes along k, one for each pair of components: 1, unless an operand is split.
  int32_t passes;
  // Of the mma.sync kernels: 2 to 4.
  int32_t stages;
  // Bits of the groups that get no weight gradient, and have no place in the output.
  uint32_t frozen[kMaxExperts / 32];
};

// A CUtensorMap.
struct TensorMap {
  alignas(64) uint64_t opaque[16];
};

struct WgmmaParams {
  struct TensorMap a_map;
  struct TensorMap b_map;
  struct GemmParams gemm;
};

// The outputs are a stack of transposed matrices, one for each 128 rows of each group.
struct QuantizeGroupsParams {
  struct GroupsArg groups;
  struct GemmOperand x;
  struct BlockTileOutputs outputs;
};

struct SplitMatrix {
  struct MatrixArg from;
  // Null, or [kSplitComponents * rows, cols] without gaps.
  uint16_t* components;
  // Null, or each row's own number, and -1 if it is all zeros.
  int32_t* nonzero_rows;
  int32_t rows;
  int32_t cols;
};

struct SplitParams {
  struct SplitMatrix matrices[2];
};

// The packed weights `x` of the first `groups.groups` groups, as bf16 without gaps.
struct WidenWeightsParams {
  struct GroupsArg groups;
  struct GemmOperand x;
  uint16_t* out;
  // The row of `x` at which group 0 begins, and the blocks that share a group.
  int32_t first_row;
  uint32_t group_blocks;
};

// out is x in f32, but with zeros in the rows that it gathers as -1.
struct WidenRowsParams {
  struct GemmOperand x;
  struct MatrixArg out;
};

// out[r, c] becomes, or has added to it, the sum of partials[p * rows + r, c] over p.
struct SumGemmPartialsParams {
  struct MatrixArg partials;
  struct MatrixArg out;
  int32_t count;
  int32_t rows;
  int32_t cols;
  uint32_t accumulate;
};
