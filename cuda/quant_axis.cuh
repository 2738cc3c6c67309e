// The quantisation axis of a block tile, and its scales.
//
// Quantisation is rowwise or columnwise. A *line* is a row of the tile in the first case, and a
// column in the second; so a thread has 8 values in each of 8 lines, and a block is 4 or 16
// threads' shares of one line. Maxima, multipliers and scales pass through shared memory by line,
// which treats both directions alike.
#pragma once

#include "block_tile.cuh"
#include "scale.cuh"

constexpr uint32_t kLog2Block = 7;
static_assert(1 << kLog2Block == kQuantBlock);

// A number for each line. A thread's 8 lines are two packs, placed so that no access by thread
// tile, by line, or down an array of these has a bank conflict.
class alignas(16) LineValues {
 public:
  DEVICE float& operator[](uint32_t line) {
    return values_[line % kThreadTileSize / 4 * kSecondPack + line / kThreadTileSize * 4 +
                   line % 4];
  }

  DEVICE void store(uint32_t thread_tile, const float (&v)[kThreadTileSize]) {
    pack(thread_tile, 0) = {v[0], v[1], v[2], v[3]};
    pack(thread_tile, 1) = {v[4], v[5], v[6], v[7]};
  }

  DEVICE void load(uint32_t thread_tile, float (&v)[kThreadTileSize]) {
    const float4 a = pack(thread_tile, 0), b = pack(thread_tile, 1);
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
  }

 private:
  static constexpr int kSecondPack = 80;
  DEVICE float4& pack(uint32_t thread_tile, int half) {
    return *reinterpret_cast<float4*>(values_ + half * kSecondPack + thread_tile * 4);
  }
  float values_[148];
};

// The scales of a block tile, or of all a thread block's tiles, on their way from or to memory.
using StagedScales = LineValues[kStagedScales];

// The blocks of one quantised matrix, as they lie in a thread block's current tile.
class QuantAxis {
 public:
  DEVICE QuantAxis(const QuantAxisArg& arg, const ScalesArg& scales, bool transposed,
                   const BlockTileIterator& tiles)
      : arg_(arg), scales_(scales), transposed_(transposed), tiles_(tiles) {}

  // Blocks in each line of a block tile, and the threads that share one.
  DEVICE uint32_t blocks() const { return kQuantBlock >> arg_.log2_length; }
  DEVICE uint32_t block_threads() const { return (1u << arg_.log2_length) / kThreadTileSize; }
  // This thread's place along its lines, and across them.
  DEVICE uint32_t along() const { return arg_.rowwise ? thread_tile_col() : thread_tile_row(); }
  DEVICE uint32_t across() const { return arg_.rowwise ? thread_tile_row() : thread_tile_col(); }
  DEVICE uint32_t own_block() const { return along() * kThreadTileSize >> arg_.log2_length; }
  DEVICE uint32_t first_staged() const { return arg_.batches_scales ? spread(tiles_.step) : 0; }

  // Calls `visit(i, first, step)` for each line i of a thread tile, whose values are those at
  // `first`, `first + step` and so on. Each direction has its own code, in which all three are
  // constants.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    if (arg_.rowwise) {
#pragma unroll
      for (int i = 0; i < kThreadTileSize; ++i) visit(i, i * kThreadTileSize, 1);
    } else {
#pragma unroll
      for (int i = 0; i < kThreadTileSize; ++i) visit(i, i, kThreadTileSize);
    }
  }

  // The whole thread block calls these for each of its tiles, with a barrier between them and
  // other uses of `staged`.
  DEVICE void load(StagedScales& staged) const {
    if (first_staged() != 0) return;
    for_each_scale(staged, kQuantBlock, [](float& value, const ScaleRef& scale, bool exists) {
      value = exists ? scale.load() : 0.0f;
    });
  }

  DEVICE void store(StagedScales& staged) const {
    if (arg_.batches_scales && !tiles_.is_at_last()) return;
    for_each_scale(staged, arg_.is_2d ? 1 : kQuantBlock,
                   [](float& value, const ScaleRef& scale, bool exists) {
                     if (exists) scale.store(value);
                   });
  }

 private:
  // Two staged scales lie apart, or their lines would share banks.
  DEVICE uint32_t spread(uint32_t index) const { return index * kStagedScales >> arg_.log2_staged; }

  // Neighbouring threads take scales that are neighbours in memory.
  template <class Visit>
  DEVICE void for_each_scale(StagedScales& staged, uint32_t num_lines, Visit visit) const {
#pragma unroll 1
    for (uint32_t n = threadIdx.x; n < num_lines << arg_.log2_staged; n += kBlockTileThreads) {
      const uint32_t log2_inner = arg_.line_major ? arg_.log2_staged : kLog2Block;
      const uint32_t outer = n >> log2_inner, inner = n - (outer << log2_inner);
      const uint32_t line = arg_.line_major ? outer : inner;
      const uint32_t index = arg_.line_major ? inner : outer;
      const uint32_t start = index << arg_.log2_length;
      const uint32_t down = arg_.rowwise ? line : start, across = arg_.rowwise ? start : line;
      const TileBounds bounds = arg_.batches_scales ? tiles_.all : tiles_.tile;
      const int64_t row = bounds.row + down, col = bounds.col + across;
      visit(staged[spread(index)][line],
            ScaleRef(scales_, transposed_ ? col : row, transposed_ ? row : col, tiles_.member),
            down < bounds.rows && across < bounds.cols);
    }
  }

  const QuantAxisArg& arg_;
  const ScalesArg& scales_;
  bool transposed_;
  const BlockTileIterator& tiles_;
};

// Reads a block tile of FP8 codes and multiplies them by their scales. The whole thread block calls
// it.
template <class Code, bool kWide>
DEVICE void load_dequantized(const QuantizedArg& x, const QuantAxisArg& x_axis,
                             const BlockTileIterator& tiles, float (&values)[kThreadTileValues]) {
  __shared__ StagedScales staged;
  const Fragment<ThreadTileLayout<kWide>, Code> codes(tiles.tile.warp_ref<Code>(x.codes));
  const QuantAxis axis(x_axis, x.scales, false, tiles);
  axis.load(staged);
  __syncthreads();
  float factors[kThreadTileSize];
  staged[axis.first_staged() + axis.own_block()].load(axis.across(), factors);
  codes.decode(values);
  axis.for_each([&](int i, int first, int step) {
  // nvcc would merge the two directions of a plain product, and select each factor.
#pragma unroll
    for (int j = 0; j < kThreadTileSize; ++j)
      asm("mul.rn.f32 %0, %0, %1;" : "+f"(values[first + j * step]) : "f"(factors[i]));
  });
}
