// What cuBLAS needs on the device, besides the matrices. Both kernels take their lists by value, so
// nothing is uploaded, and the stream orders each after the last reader of its output.
#include "abi/matmul.h"
#include "common.cuh"

// A thread stores one pointer.
KERNEL(store_pointers, kBlockThreads, StorePointersParams) {
  const int64_t i = thread_in_grid();
  if (i < p.count) p.table[i] = p.pointers[i];
}

// Transposes each group's rows of row-major scales by themselves. A thread takes a row. The scales
// are a thirty-second of their codes' bytes.
KERNEL(transpose_scales, kBlockThreads, TransposeScalesParams) {
  const int64_t row = p.starts[0] + thread_in_grid();
  if (row >= p.starts[p.groups]) return;
  const int group = find_interval(p.starts, p.groups, static_cast<int32_t>(row));
  const int64_t first = p.starts[group], rows = p.rows[group];
  if (row - first >= rows) return;
  const float* from = element<float>(p.scales, row, 0);
  float* to = p.out + first * p.cols + (row - first);
  for (int32_t col = 0; col < p.cols; ++col) to[col * rows] = __ldg(from + col);
}
