// The parameters of the kernels in placement.cu.
#pragma once

#include "shared.h"

// In these two kernels a block takes a tile of tokens.
struct MapExpertsParams {
  struct IdsArg ids;
  struct MatrixArg table;
  struct MatrixArg out;
  int64_t tokens;
  int32_t tile_tokens;
};

struct TokenRanksParams {
  struct IdsArg ids;
  struct MatrixArg expert_rank;
  struct MatrixArg token_in_rank;
  struct MatrixArg tokens_per_rank;
  int64_t tokens;
  int32_t tile_tokens;
  int32_t ranks;
  struct FaultArg bad_rank;
};

struct FindPaddingParams {
  struct MatrixArg ids;
  struct MatrixArg mask;
  struct MatrixArg single_expert;
  int64_t tokens;
  int32_t topk;
};
