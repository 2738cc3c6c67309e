// The forward GEMM of bf16 tokens for few rows, as in decoding. The usual tiles would be too few
// to fill the GPU, and each would wait for its loads in every step. Here a warp takes 8 columns
// through all of k, with the next 256 of k on their way. It makes the mma.sync calls of mma.cuh in
// the same order, so a row has the same bits. Bound by widening the weights, or by reading them.
#pragma once

#include "mma.cuh"

// What PackedRun is for packed weights. Rows end on half a run or a whole one.
class PlainRun {
 public:
  DEVICE void load(const GemmOperand& x, int32_t row, int32_t col) {
    const uint4* const packs =
        reinterpret_cast<const uint4*>(element<uint16_t>(x.matrix, row, col));
    packs_[0] = __ldg(packs);
    if (col + kVecCols < x.cols) packs_[1] = __ldg(packs + 1);
  }

  DEVICE void widen(const PackedArg&, uint32_t (&out)[kPackedRun / 2]) const {
    memcpy(out, packs_, sizeof(out));
  }

 private:
  uint4 packs_[2] = {};
};

template <EpilogueKind kEpilogue, class Run>
class FewRowsTile {
 public:
  DEVICE FewRowsTile(const GemmParams& p, const GemmTile& tile) : p_(p), tile_(tile) {
    const int half = warp_in_block() / kSpanWarps;
    const int32_t col = tile.n + (is_gated() ? 0 : half * kSpanCols) +
                        warp_in_block() % kSpanWarps * 8 + lane_index() / kQuad;
    weight_row_ =
        col < p.n ? tile.group * p.b.group_rows + (is_gated() ? half * p.n : 0) + col : -1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int32_t row = tile.m + 8 * i + warp_in_block();
      token_rows_[i] = row >= tile.m_end ? -1 : p.a.gather ? __ldg(p.a.gather + row) : row;
    }
  }

  DEVICE void run() {
    __shared__ alignas(128) uint8_t tokens[2][kSteps][kFewRows * kBoxRowBytes];
    __shared__ alignas(128) uint8_t weights[kTileThreads / kWarpSize][8 * kBoxRowBytes];
    Chunk chunk = load(0, shared_address(tokens[0]));
#pragma unroll 1
    for (int32_t k = 0, stage = 0; k < p_.k; k += kSteps * kStepK, stage ^= 1) {
      cp_async_wait<0>();
      __syncthreads();
      const Chunk next = load(k + kSteps * kStepK, shared_address(tokens[stage ^ 1]));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        add_step(chunk.runs[step], shared_address(tokens[stage][step]), weights[warp_in_block()]);
      }
      chunk = next;
    }
    cp_async_wait<0>();
    finish();
  }

 private:
  static constexpr int kStepK = kQuad * kPackedRun;
  static constexpr int kSteps = 4;
  static constexpr int kSpanWarps = kSpanCols / 8;
  static_assert(kFewRows == 2 * kTileThreads / kWarpSize && kFewRowsCols == 2 * kSpanCols);

  struct Chunk {
    Run runs[kSteps];
  };

  DEVICE bool is_gated() const { return pairs_halves(p_, kEpilogue); }

  // Starts the loads from `k` on. Each warp copies two of the rows, and a lane has a run of each
  // step.
  DEVICE Chunk load(int32_t k, uint32_t boxes) const {
    const int32_t token_col = k + lane_index() * kVecCols;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t box = boxes + lane_index() / 8 * kFewRows * kBoxRowBytes;
      cp_async(box + swizzled(8 * i + warp_in_block(), lane_index() % 8),
               element<uint16_t>(p_.a.matrix, token_rows_[i], token_col),
               token_rows_[i] >= 0 && token_col < p_.k);
    }
    cp_async_commit();
    Chunk chunk;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int32_t col = k + step * kStepK + lane_index() % kQuad * kPackedRun;
      if (weight_row_ >= 0 && col < p_.k) chunk.runs[step].load(p_.b, weight_row_, col);
    }
    return chunk;
  }

  // The weights pass through the warp's own `box`, which puts them as mma.sync takes them.
  DEVICE void add_step(const Run& run, uint32_t tokens, uint8_t* box) {
    uint32_t words[kPackedRun / 2];
    run.widen(p_.b.packed, words);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* const pack = words + 4 * half;
      const uint32_t place = swizzled(lane_index() / kQuad, lane_index() % kQuad * 2 + half);
      *reinterpret_cast<uint4*>(box + place) = {pack[0], pack[1], pack[2], pack[3]};
    }
    __syncwarp();
#pragma unroll
    for (int mma_k = 0; mma_k < kQuad; mma_k += 2) {
      uint32_t a[4], b[4];
      ldmatrix<false>(
          shared_address(box) + swizzled(lane_index() % 8, 2 * mma_k + lane_index() / 8), b);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_fragment<kMajorK, true>(tokens, 0, mma_k + i, lane_index(), a);
        mma_bf16(acc_, a, b + 2 * i);
      }
    }
  }

  // The epilogue takes a span of 32 columns in one warp, and with a gate those of up too.
  DEVICE void finish() const {
    __shared__ float2 sums[2][kTileThreads];
    sums[0][threadIdx.x] = {acc_[0], acc_[1]};
    sums[1][threadIdx.x] = {acc_[2], acc_[3]};
    __syncthreads();
    const int lower = warp_in_block() % 2;
    const int half = warp_in_block() / 2;
    if (half >= (is_gated() ? 1 : 2) || tile_.m + 8 * lower >= tile_.m_end) return;
    float spans[2][1][kVecCols];
#pragma unroll
    for (int i = 0; i < 2 * kSpanWarps; ++i) {
      const float2 pair = sums[lower][(i ^ half * kSpanWarps) * kWarpSize + lane_index()];
      spans[i / kSpanWarps][0][i % kSpanWarps * 2] = pair.x;
      spans[i / kSpanWarps][0][i % kSpanWarps * 2 + 1] = pair.y;
    }
    const SegmentEpilogue<true> segment(p_, kEpilogue, tile_, 8 * lower + lane_index() / kQuad,
                                        half * kSpanCols);
    if constexpr (kEpilogue == kLinear) {
      segment.linear_span(spans[0]);
    } else {
      segment.template activation<false>(spans[0], spans[1]);
    }
  }

  const GemmParams& p_;
  const GemmTile& tile_;
  int32_t weight_row_;
  int32_t token_rows_[2];
  float acc_[4] = {};
};

// A block takes one tile.
template <EpilogueKind kEpilogue, class Run>
DEVICE void gemm_few_rows(const GemmParams& p) {
  const uint32_t cols = pairs_halves(p, kEpilogue) ? kSpanCols : kFewRowsCols;
  const uint32_t across = ceil_div(p.n, cols);
  const WorkItem item = GroupCursor().find(p.groups, nullptr, blockIdx.x / across,
                                           [](int32_t rows) { return ceil_div(rows, kFewRows); });
  if (item.group < 0) return;
  const int32_t m = item.rows.begin + (blockIdx.x / across - item.items_before) * kFewRows;
  const int32_t n = blockIdx.x % across * cols;
  const GemmTile tile = {item.group, m, min(m + kFewRows, item.rows.begin + item.rows.count), n};
  FewRowsTile<kEpilogue, Run>(p, tile).run();
}
