// The parameters of the kernels in router.cu.
#pragma once

#include "shared.h"

// What both directions of the router read.
struct RouterInput {
  struct MatrixArg logits;
  struct MatrixArg padding;  // null for none
  int64_t tokens;
  int32_t experts;
  int32_t topk;
  uint32_t score;
  uint32_t normalize;
  // The divisor is max(sum + norm_epsilon, norm_min).
  float norm_epsilon;
  float norm_min;
  float scale;
  // The shared memory of one warp.
  int32_t warp_words;
};

struct ExpertGroupsArg {
  int32_t count;  // 0 if every expert is eligible
  int32_t size;
  int32_t kept;
  int32_t rated_by;
  // A subwarp is the lanes that score one group together.
  int32_t log2_subwarp;
};

struct RouterParams {
  struct RouterInput input;
  struct MatrixArg bias;  // null for none
  struct ExpertGroupsArg groups;
  struct MatrixArg ids;
  struct MatrixArg weights;
};

struct RouterReplayParams {
  struct RouterInput input;
  // Token t has row t of `recorded`, or the row that `token_ids` names, of `vocabulary` in all.
  struct IdsArg recorded;
  struct IndexArg token_ids;  // null for none
  int64_t vocabulary;
  struct FaultArg token_fault;
  struct MatrixArg ids;
  struct MatrixArg weights;
};

struct RouterBwdParams {
  struct RouterInput input;
  struct IdsArg ids;
  struct MatrixArg dweights;
  struct MatrixArg dlogits;
};
