// Quantisation of 128x128 block tiles, for every block shape, as they are and transposed.
//
// Codes pass through shared memory, so that both orientations leave as whole rows of 128 bytes.
#pragma once

#include "quant_axis.cuh"

// A block tile of codes in shared memory. The 8-byte parts of each row are swizzled by the row's
// thread tile and by whether it is odd.
class SharedCodeTile {
 public:
  // `codes[i]` is line i of the caller's thread tile.
  DEVICE void write(uint2 (&codes)[kThreadTileSize], bool rowwise, bool transposed) {
    if (rowwise == transposed) transpose(codes);
    const uint32_t first = (transposed ? thread_tile_col() : thread_tile_row()) * kThreadTileSize;
#pragma unroll
    for (int i = 0; i < kThreadTileSize; ++i)
      parts_[first + i][thread_tile_col() ^ thread_tile_row() ^ i % 2] = codes[i];
  }

  template <bool kWide>
  DEVICE void store(uint8_t* origin, int64_t stride, int rows, int cols) const {
    if constexpr (kWide) {
      // A thread takes a pack from every other row of one thread tile, so its swizzle does not
      // change.
      constexpr int kPacks = kQuantBlock / kPackBytes;
      const uint32_t pack = threadIdx.x % kPacks, odd = threadIdx.x / kPacks % 2;
      const uint32_t first = thread_tile_row() * kThreadTileSize + odd,
                     part = 2 * pack ^ thread_tile_row() ^ odd;
      const int left = pack * kPackBytes < cols ? rows - static_cast<int>(first) : 0;
      uint8_t* address = origin + first * stride + pack * kPackBytes;
#pragma unroll
      for (int i = 0; i < kThreadTileSize; i += 2, address = opaque(address + 2 * stride)) {
        const uint2 low = parts_[first + i][part], high = parts_[first + i][part ^ 1];
        if (i < left) __stwb(reinterpret_cast<uint4*>(address), {low.x, low.y, high.x, high.y});
      }
    } else {
      for (int n = threadIdx.x; n < rows * kQuantBlock; n += kBlockTileThreads) {
        const int row = n / kQuantBlock, col = n % kQuantBlock;
        const int swizzle = (row / kThreadTileSize ^ row % 2) * kThreadTileSize;
        const uint8_t code = reinterpret_cast<const uint8_t*>(parts_[row])[col ^ swizzle];
        if (col < cols) origin[row * stride + col] = code;
      }
    }
  }

 private:
  // Transposes 4x4 bytes.
  static DEVICE void transpose(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
    const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
    a = __byte_perm(ab_low, cd_low, 0x5410);
    b = __byte_perm(ab_low, cd_low, 0x7632);
    c = __byte_perm(ab_high, cd_high, 0x5410);
    d = __byte_perm(ab_high, cd_high, 0x7632);
  }

  static DEVICE void transpose(uint2 (&r)[kThreadTileSize]) {
#pragma unroll
    for (int i = 0; i < kThreadTileSize; i += 4) {
      transpose(r[i].x, r[i + 1].x, r[i + 2].x, r[i + 3].x);
      transpose(r[i].y, r[i + 1].y, r[i + 2].y, r[i + 3].y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t upper_right = r[i].y;
      r[i].y = r[i + 4].x;
      r[i + 4].x = upper_right;
    }
  }

  uint2 parts_[kQuantBlock][kThreadTilesAcross];
};

// Where a block tile's codes go.
struct alignas(16) CodeTarget {
  uint8_t* origin;
  int64_t stride;
};

DEVICE CodeTarget find_target(const BlockTileOutputs& outputs, bool transposed,
                              const BlockTileIterator& tiles) {
  const TileBounds& tile = tiles.tile;
  const int64_t rows = outputs.grid.tile_grid.rows, cols = outputs.grid.tile_grid.cols;
  const MatrixArg& codes = outputs.matrices[transposed].codes;
  if (!transposed)
    return {element<uint8_t>(codes, tiles.member * rows + tile.row, tile.col), codes.stride};
  if (!outputs.group_offsets)
    return {element<uint8_t>(codes, tiles.member * cols + tile.col, tile.row), codes.stride};
  // Groups are multiples of 128 rows, so a block tile lies in one.
  const int32_t* bounds =
      outputs.group_offsets + find_interval(outputs.group_offsets, outputs.groups, tile.row);
  const int64_t first = bounds[0], width = bounds[1] - first;
  return {static_cast<uint8_t*>(codes.data) + first * cols + tile.col * width + (tile.row - first),
          width};
}

template <class Code>
DEVICE void encode_thread_tile(const QuantAxis& axis, const float (&values)[kThreadTileValues],
                               const float (&multipliers)[kThreadTileSize],
                               uint2 (&codes)[kThreadTileSize]) {
  axis.for_each([&](int i, int first, int step) {
    float scaled[kThreadTileSize];
#pragma unroll
    for (int j = 0; j < kThreadTileSize; ++j) scaled[j] = values[first + j * step] * multipliers[i];
    codes[i] = {Code::encode(scaled), Code::encode(scaled + 4)};
  });
}

// Quantises a block tile to one of its two forms. The whole thread block calls it.
template <class Source, bool kWide>
DEVICE void quantize_and_store(const BlockTileOutputs& outputs, bool transposed,
                               const BlockTileIterator& tiles,
                               const float (&values)[kThreadTileValues]) {
  __shared__ LineValues maxima[kThreadTilesAcross];
  __shared__ StagedScales multipliers, scales[2];
  __shared__ SharedCodeTile codes;
  __shared__ CodeTarget target;
  const ScalesArg& scales_arg = outputs.matrices[transposed].scales;
  const QuantAxisArg& axis_arg = outputs.axes[transposed];
  const QuantAxis axis(axis_arg, scales_arg, transposed, tiles);

  // Each thread's maxima.
  float per_line[kThreadTileSize];
  axis.for_each([&](int i, int first, int step) {
    per_line[i] = largest_magnitude<kThreadTileSize>(values + first, step);
  });
  if (axis_arg.is_2d) {
    const float largest =
        largest_of_lanes<kThreadTilesAcross>(largest_magnitude<kThreadTileSize>(per_line));
#pragma unroll
    for (float& line : per_line) line = largest;
  }
  maxima[axis.along()].store(axis.across(), per_line);
  __syncthreads();

  // A thread per block chooses its scale. The last, which often has none, finds the target.
  const uint32_t line = threadIdx.x % kQuantBlock;
#pragma unroll 1
  for (uint32_t block = threadIdx.x / kQuantBlock; block < axis.blocks();
       block += kBlockTileThreads / kQuantBlock) {
    constexpr int kNarrowThreads = kNarrowBlock / kThreadTileSize;
    LineValues* shares = maxima + block * axis.block_threads();
    float largest = shares[0][line];
#pragma unroll
    for (int i = 1; i < kThreadTilesAcross; ++i) {
      if (i == kNarrowThreads && axis.block_threads() == i) break;
      largest = larger_magnitude(largest, shares[i][line]);
    }
    const Scale scale = choose_scale<Source>(
        largest, outputs.is_e5m2 ? e5m2::kLargest : e4m3::kLargest, scales_arg);
    multipliers[block][line] = scale.multiplier;
    scales[transposed][axis.first_staged() + block][line] = scale.stored;
  }
  if (threadIdx.x == kBlockTileThreads - 1) target = find_target(outputs, transposed, tiles);
  __syncthreads();

  multipliers[axis.own_block()].load(axis.across(), per_line);
  uint2 own_codes[kThreadTileSize];
  if (outputs.is_e5m2) {
    encode_thread_tile<e5m2>(axis, values, per_line, own_codes);
  } else {
    encode_thread_tile<e4m3>(axis, values, per_line, own_codes);
  }
  codes.write(own_codes, axis_arg.rowwise, transposed);
  axis.store(scales[transposed]);
  __syncthreads();

  const TileBounds& tile = tiles.tile;
  codes.store<kWide>(target.origin, target.stride, transposed ? tile.cols : tile.rows,
                     transposed ? tile.rows : tile.cols);
}

// The body of a kernel that quantises what `load(tiles, values)` gives for each block tile.
template <class Source, bool kWide, class Load>
DEVICE void quantize_tile_loop(const BlockTileOutputs& outputs, Load load) {
  if (outputs.group_offsets) {
    // A group that is cut short would have no place for its codes.
    const int32_t needed = __ldg(outputs.grid.tile_grid.row_limit);
    if (needed > outputs.grid.tile_grid.rows) {
      if (thread_in_grid() == 0)
        report(outputs.fault, kFaultTooFewRows, 0, needed, outputs.grid.tile_grid.rows);
      return;
    }
  }
  BlockTileIterator tiles(outputs.grid);
  if (tiles.is_empty()) return;
#pragma unroll 1
  for (;; tiles.advance()) {
    float values[kThreadTileValues];
    load(tiles, values);
    int transposed = !outputs.matrices[0].codes.data;
#pragma unroll 1
    do {
      quantize_and_store<Source, kWide>(outputs, transposed, tiles, values);
    } while (transposed++ == 0 && outputs.matrices[1].codes.data);
    if (tiles.is_at_last()) return;
  }
}

// Two thread blocks per multiprocessor let one load while the other computes. With f32 input, and
// on sm_10x, the registers do not suffice for that.
#if __CUDA_ARCH__ / 100 == 10
#define BLOCK_TILE_MIN_BLOCKS(X) 1
#else
#define BLOCK_TILE_MIN_BLOCKS(X) (kBytes<X> < 4 ? 2 : 1)
#endif

// Defines `name_X_fp8_wide` and `name_X_fp8_any`, which write either FP8 type.
#define BLOCK_TILE_KERNELS(name, Params, X)                                                        \
  KERNEL_WITH_BOUNDS(name##_##X##_fp8_wide, Params, kBlockTileThreads, BLOCK_TILE_MIN_BLOCKS(X)) { \
    name<X, true>(p);                                                                              \
  }                                                                                                \
  KERNEL(name##_##X##_fp8_any, kBlockTileThreads, Params) { name<X, false>(p); }
