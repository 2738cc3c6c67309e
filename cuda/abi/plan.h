// The parameters of the kernels in plan.cu.
#pragma once

#include "shared.h"

enum PlanGeometry {
  // About four warps for each of an H100's multiprocessors. `plan_scan` has a thread for each.
  kPlanTiles = 512,
  kPlanFillThreads = 256,
};

struct PlanParams {
  struct IndexArg ids;
  int32_t tokens;
  int32_t topk;
  int32_t experts;
  int32_t alignment;
  uint32_t fixed;  // each expert has `alignment` rows
  int32_t capacity;
  // A tile is the range of tokens that one warp counts.
  int32_t tiles;
  int32_t tile_tokens;
  int32_t* tile_counts;  // [experts, tiles]
  int32_t* counts;
  int32_t* offsets;
  int32_t* slot_row;
  int32_t* row_token;
  int32_t* row_expert;
  struct FaultArg bad_id;
  struct FaultArg overflow;
  struct FaultArg crowded;
};
