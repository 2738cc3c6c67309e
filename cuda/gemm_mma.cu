// The grouped GEMMs by mma.sync.
#include "gemm/few_rows.cuh"
#include "gemm/mma.cuh"

#define MMA_KERNEL(name, ...) \
  KERNEL(gemm_mma_##name, kTileThreads, GemmParams) { gemm_mma<__VA_ARGS__>(p); }
FOR_EACH_VARIANT(MMA_KERNEL)

#define FEW_ROWS_KERNEL(name, ...) \
  KERNEL_WITH_BOUNDS(name, GemmParams, kTileThreads, 2) { gemm_few_rows<__VA_ARGS__>(p); }
FEW_ROWS_KERNEL(gemm_few_rows_bf16, kLinear, PlainRun)
FEW_ROWS_KERNEL(gemm_few_rows_activation_bf16, kActivation, PlainRun)
FEW_ROWS_KERNEL(gemm_few_rows_packed_bf16, kLinear, PackedRun)
FEW_ROWS_KERNEL(gemm_few_rows_packed_activation_bf16, kActivation, PackedRun)
