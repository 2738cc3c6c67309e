// The grouped GEMMs by wgmma. build.rs compiles a file of this name for sm_90a alone.
#include "gemm/wgmma.cuh"

#define WGMMA_KERNEL(name, ...) \
  KERNEL(gemm_wgmma_##name, kWgmmaThreads, WgmmaParams) { gemm_wgmma<__VA_ARGS__>(p); }
FOR_EACH_VARIANT(WGMMA_KERNEL)
