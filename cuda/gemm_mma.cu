// The grouped GEMMs by mma.sync.
#include "gemm/mma.cuh"

#define MMA_KERNEL(name, ...) \
  KERNEL(gemm_mma_##name, kTileThreads, GemmParams) { gemm_mma<__VA_ARGS__>(p); }
FOR_EACH_VARIANT(MMA_KERNEL)
