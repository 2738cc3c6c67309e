// The GEMM of sm_80 and later. One block of eight warps stays on each multiprocessor. All warps
// copy by cp.async into two to four stages, and all multiply by mma.sync. Bound
// by the tensor cores, or where FP8 or packed weights must be widened, by that.
#pragma once

#include "../ptx/mma.cuh"
#include "finish.cuh"
#include "stage.cuh"

// Loads 16 rows of a, or 16 columns of b, 32 bytes deep, as mma.sync takes them.
template <Major kMajor, bool kIsA>
DEVICE void load_fragment(uint32_t box, int first, int mma_k, uint32_t lane,
                          uint32_t (&fragment)[4]) {
  const int matrix = lane / 8, row = lane % 8;
  const int along_mn = kIsA ? matrix % 2 : matrix / 2;
  const int along_k = 2 * mma_k + (kIsA ? matrix / 2 : matrix % 2);
  if constexpr (kMajor == kMajorMn) {
    ldmatrix<true>(box + 8 * along_k * kBoxRowBytes + swizzled(row, first / 8 + along_mn),
                   fragment);
  } else {
    ldmatrix<false>(box + (first + 8 * along_mn) * kBoxRowBytes + swizzled(row, along_k), fragment);
  }
}

// A warp's part of a tile: 32 rows of two boxes of b. Quantising an activation takes a row's 128
// gates and ups in one warp, so there it is 16 rows of all four.
template <class Traits>
class WarpMma {
 public:
  DEVICE WarpMma(const GemmParams& p, const GemmTile& tile)
      : live_cols_(tile.m + first_row() < tile.m_end ? p.n - tile.n - first_col() : 0) {}

  DEVICE void add_stage(uint32_t boxes, const StageScales<>& scales) {
    if (live_cols_ <= 0) return;
    thread_ = fresh_thread_index();
    if constexpr (Traits::kFp8) {
      add_e4m3(boxes, scales);
    } else {
      add_bf16(boxes);
    }
  }

  DEVICE void finish(const GemmParams& p, const GemmTile& tile) {
    if (live_cols_ <= 0) return;
    thread_ = fresh_thread_index();
#pragma unroll
    for (int mma_m = 0; mma_m < kMmasAlongM; ++mma_m) {
      finish_fragments<Traits>(p, tile, first_row() + 16 * mma_m, first_col(), acc_[mma_m]);
    }
  }

 private:
  static constexpr bool kGated = Traits::kEpilogue == kActivation;
  // Of 16 rows each.
  static constexpr int kMmasAlongM = Traits::kFp8 && kGated ? 1 : 2;
  static constexpr int kCols = kTileCols / kMmasAlongM;
  static constexpr int kMmasAlongK = kBoxRowBytes / 32;

  DEVICE int first_row() const { return thread_ / kWarpSize / kMmasAlongM * kMmasAlongM * 16; }
  DEVICE int first_col() const {
    return thread_ / kWarpSize % kMmasAlongM * (kGated ? kCols / 2 : kCols);
  }

  // The column of the tile that is the warp's own column `col`.
  DEVICE int tile_col(int col) const {
    return first_col() + (kGated && col >= kCols / 2 ? kHalfCols + col - kCols / 2 : col);
  }

  DEVICE void load_a(uint32_t boxes, int mma_m, int mma_k, uint32_t (&a)[4]) const {
    const int row = first_row() + 16 * mma_m;
    load_fragment<Traits::kMajorA, true>(boxes + row / kBoxRows * kBoxBytes, row % kBoxRows, mma_k,
                                         thread_ % kWarpSize, a);
  }

  DEVICE void load_b(uint32_t boxes, int col, int mma_k, uint32_t (&b)[4]) const {
    const int box = kBoxesOfA + tile_col(col - col % kBoxRows) / kBoxRows;
    load_fragment<Traits::kMajorB, false>(boxes + box * kBoxBytes, col % kBoxRows, mma_k,
                                          thread_ % kWarpSize, b);
  }

  DEVICE void add_bf16(uint32_t boxes) {
#pragma unroll
    for (int mma_k = 0; mma_k < kMmasAlongK; ++mma_k) {
      uint32_t a[kMmasAlongM][4], b[kCols / 16][4];
#pragma unroll
      for (int mma_m = 0; mma_m < kMmasAlongM; ++mma_m) load_a(boxes, mma_m, mma_k, a[mma_m]);
#pragma unroll
      for (int col = 0; col < kCols; col += 16) load_b(boxes, col, mma_k, b[col / 16]);
#pragma unroll
      for (int col = 0; col < kCols; col += 8) {
#pragma unroll
        for (int mma_m = 0; mma_m < kMmasAlongM; ++mma_m) {
          mma_bf16(acc_[mma_m] + col / 2, a[mma_m], b[col / 16] + col % 16 / 4);
        }
      }
    }
  }

  // 16 columns at a time go through the whole stage, so their partial sums take few registers.
  DEVICE void add_e4m3(uint32_t boxes, const StageScales<>& scales) {
    uint32_t a[kMmasAlongM][kMmasAlongK][4];
    float row_scales[kMmasAlongM][2];
#pragma unroll
    for (int mma_m = 0; mma_m < kMmasAlongM; ++mma_m) {
      const int row = first_row() + 16 * mma_m + thread_ % kWarpSize / kQuad;
      row_scales[mma_m][0] = scales.a[row];
      row_scales[mma_m][1] = scales.a[row + 8];
#pragma unroll
      for (int mma_k = 0; mma_k < kMmasAlongK; ++mma_k) {
        load_a(boxes, mma_m, mma_k, a[mma_m][mma_k]);
      }
    }
#pragma unroll
    for (int col = 0; col < kCols; col += 16) {
      // The branch also keeps ptxas from starting on later columns, for which it lacks registers.
      if (col % (kGated ? kCols / 2 : kCols) >= live_cols_) continue;
      float partials[kMmasAlongM][2][4] = {};
#pragma unroll
      for (int mma_k = 0; mma_k < kMmasAlongK; ++mma_k) {
        uint32_t b[4];
        load_b(boxes, col, mma_k, b);
#pragma unroll
        for (int i = 0; i < 2 * kMmasAlongM; ++i) {
          mma_e4m3(partials[i / 2][i % 2], a[i / 2][mma_k], b + i % 2 * 2);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kMmasAlongM; ++i) {
        const int own = col + i % 2 * 8;
        promote<Traits>(scales.b, row_scales[i / 2], tile_col(own), partials[i / 2][i % 2],
                        acc_[i / 2] + own / 2);
      }
    }
  }

  uint32_t thread_ = fresh_thread_index();
  // The outputs from the warp's first column on, if it has any rows.
  int32_t live_cols_;
  float acc_[kMmasAlongM][kCols / 2] = {};
};

// Sums one tile. With kPacked, a step's weights are loaded before the multiplication of an earlier
// step, and widened after it.
template <class Traits, bool kPacked>
DEVICE void mainloop(const GemmParams& p, const GemmTile& tile, WarpMma<Traits>& warp_mma) {
  extern __shared__ __align__(128) uint8_t memory[];
  StageScales<>* const scales = reinterpret_cast<StageScales<>*>(memory + p.stages * kStageBytes);
  const auto boxes = [&](int stage) { return shared_address(memory) + stage * kStageBytes; };
  const auto after = [&](int stage) { return stage + 1 == p.stages ? 0 : stage + 1; };

  const int steps = tile.steps(Traits::kTileK) * p.passes;
  // Each iteration fills one stage and multiplies the next, which was filled `stages - 1`
  // iterations ago.
  int stage = 0;
#pragma unroll 1
  for (int step = 1 - p.stages; step < steps; ++step, stage = after(stage)) {
    const int ahead = step + p.stages - 1;
    const StepLoader<Traits, kTileThreads> loader(p, tile, min(ahead, steps - 1));
    if (p.stages == 2) {
      cp_async_wait<0>();
    } else if (p.stages == 3) {
      cp_async_wait<1>();
    } else {
      cp_async_wait<2>();
    }
    __syncthreads();

    float scale_of_a = 0.0f, scale_of_b = 0.0f;
    PackedLoader packed;
    if (ahead < steps) {
      loader.copy_a(boxes(stage));
      if constexpr (kPacked) {
        packed.load(p.b, loader);
      } else {
        loader.copy_b(boxes(stage));
      }
      if constexpr (Traits::kFp8) {
        scale_of_a = loader.scale_of_a(0);
        scale_of_b = loader.scale_of_b(0);
      }
    }
    cp_async_commit();

    if (step >= 0) warp_mma.add_stage(boxes(after(stage)), scales[after(stage)]);
    if constexpr (Traits::kFp8) {
      if (threadIdx.x < kTileRows) scales[stage].a[threadIdx.x] = scale_of_a;
      scales[stage].b[threadIdx.x] = scale_of_b;
    }
    if (kPacked && ahead < steps) packed.store(p.b.packed, memory + stage * kStageBytes);
  }
}

// Packed weights have a main loop of their own, and share the far larger epilogue.
template <class Traits>
DEVICE void gemm_mma(const GemmParams& p) {
  constexpr bool kMayBePacked = !Traits::kFp8 && Traits::kEpilogue != kWeightGrad;
  GemmTile tile;
  for (TileScheduler scheduler; scheduler.next(p, Traits::kEpilogue, Traits::kMajorA, tile);) {
    WarpMma<Traits> warp_mma(p, tile);
    if (kMayBePacked && p.b.packed.group) {
      mainloop<Traits, kMayBePacked>(p, tile, warp_mma);
    } else {
      mainloop<Traits, false>(p, tile, warp_mma);
    }
    warp_mma.finish(p, tile);
  }
}
