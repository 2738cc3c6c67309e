// Scales: their recipes, their place in memory, and the blocks of a warp's tile.
#pragma once

#include "tile.cuh"

struct Scale {
  float multiplier;  // applied to the data
  float stored;      // gives the data back
};

// `largest` is a block's `largest_magnitude`. `Source` is the type whose largest value stands in
// for a multiplier that overflows.
template <class Source>
DEVICE Scale choose_scale(float largest, float largest_code, const ScalesArg& scales) {
  float amax = fmaxf(fabsf(largest), 0.0f);
  constexpr uint32_t kExponent = 0x7F800000u;
  const uint32_t recipe = scales.recipe;
  if (recipe == kRecipePaddle || recipe == kRecipeTe) {
    float multiplier = largest_code / amax;
    if (multiplier == INFINITY) multiplier = Source::kLargest;
    if (amax == 0.0f || (amax == INFINITY && recipe == kRecipeTe)) multiplier = 1.0f;
    // The multiplier is zero or normal, so dropping its fraction rounds it down.
    if (scales.pow2) multiplier = __uint_as_float(__float_as_uint(multiplier) & kExponent);
    return {multiplier, 1.0f / multiplier};
  }

  if (recipe != kRecipeMx) amax = fmaxf(amax, 1e-4f);
  const bool divides = recipe == kRecipeDeepSeek || recipe == kRecipeDeepGemm;
  float stored = divides ? amax / largest_code : amax * (1.0f / largest_code);
  if (scales.pow2) {
    const float rounded_up = __uint_as_float((__float_as_uint(stored) + 0x7FFFFF) & kExponent);
    stored = stored <= 0x1p-127f ? 0x1p-127f : rounded_up;
    if (recipe == kRecipeMx) stored = fminf(stored, 0x1p127f);
  }
  const bool inverts = scales.pow2 || recipe == kRecipeDeepGemm;
  return {(inverts ? 1.0f : largest_code) / (inverts ? stored : amax), stored};
}

// The scale of the block that holds an element of the stored matrix.
class ScaleRef {
 public:
  DEVICE ScaleRef(const ScalesArg& scales, int64_t row, int64_t col, int64_t member = 0)
      : packed_(scales.packed) {
    const int64_t i = row >> scales.log2_block_rows, j = col >> scales.log2_block_cols;
    const int64_t word = member * scales.member_step + i * scales.row_step +
                         (packed_ ? j >> 2 : j) * scales.col_step;
    address_ = static_cast<uint8_t*>(scales.data) + 4 * word + (packed_ ? j & 3 : 0);
  }

  DEVICE float load() const {
    if (!packed_) return __ldg(reinterpret_cast<const float*>(address_));
    const uint32_t exponent = __ldg(address_);
    // 2^-127 is subnormal, and the same bit turns infinity into NaN.
    return __uint_as_float(exponent << 23 | (exponent == 0 || exponent == 0xFF ? 0x400000 : 0));
  }

  DEVICE void store(float scale) const {
    if (packed_) {
      __stwb(address_, static_cast<uint8_t>(__float_as_uint(scale) >> 23));
    } else {
      __stwb(reinterpret_cast<float*>(address_), scale);
    }
  }

 private:
  bool packed_;
  uint8_t* address_;
};

// The larger magnitude of two, with either sign. It is NaN only if both are.
DEVICE float larger_magnitude(float a, float b) {
#if __CUDA_ARCH__ >= 860
  float larger;
  asm("max.xorsign.abs.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return fmaxf(fabsf(a), fabsf(b));
#endif
}

// The same among kCount values.
template <int kCount>
DEVICE float largest_magnitude(const float* values, int step = 1) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) largest = larger_magnitude(largest, values[i * step]);
  return largest;
}

// The same among `lanes` neighbouring lanes, a power of two up to kMostLanes, of those that are a
// multiple of kApart apart.
template <int kMostLanes, int kApart = 1>
DEVICE float largest_of_lanes(float value, int lanes = kMostLanes) {
#pragma unroll
  for (int step = kApart; step < kMostLanes; step *= 2) {
    value = larger_magnitude(value, __shfl_xor_sync(kAllLanes, value, step & (lanes - 1)));
  }
  return value;
}

// The blocks along the rows of a warp's tile. A group of lanes shares one block per vector, and the
// group's lane j looks after the scale of vector j. So a tile's scales cost each lane one choice,
// and the warp one request.
template <class L>
class RowBlocks {
 public:
  static_assert(L::kVecs * L::kVecSize <= kNarrowBlock, "a group needs a lane for each vector");

  DEVICE RowBlocks(const ScalesArg& scales, const WarpTile& tile)
      : scales_(scales),
        lanes_((1u << scales.log2_block_cols) / L::kVecSize),
        vec_(lane_index() & (lanes_ - 1)) {
    const uint32_t number = L::number(vec_, lane_index() - vec_);
    row_ = number / L::kCols;
    col_ = tile.col + number % L::kCols;
    has_scale_ = row_ < tile.rows && number % L::kCols < tile.cols;
  }

  // `row` is where the tile's first row lies in the matrix.
  DEVICE float load(int64_t row) const {
    return has_scale_ ? ScaleRef(scales_, row + row_, col_).load() : 0.0f;
  }

  DEVICE void store(int64_t row, float scale) const {
    if (has_scale_) ScaleRef(scales_, row + row_, col_).store(scale);
  }

  // Multiplies each vector by the factor of the lane that looks after it.
  DEVICE void multiply(float (&values)[L::kValues], float own_factor) const {
#pragma unroll
    for (int vec = 0; vec < L::kVecs; ++vec) {
      const float factor = __shfl_sync(kAllLanes, own_factor, lane_index() - vec_ + vec);
#pragma unroll
      for (int i = 0; i < L::kVecSize; ++i) values[vec * L::kVecSize + i] *= factor;
    }
  }

  // Scales the values to the range of the codes, and gives the scale that this lane stores.
  template <class Source, class Code>
  DEVICE float fit(float (&values)[L::kValues]) const {
    float largest[L::kVecs];
#pragma unroll
    for (int vec = 0; vec < L::kVecs; ++vec)
      largest[vec] = largest_magnitude<L::kVecSize>(values + vec * L::kVecSize);
    // In each step a lane hands half of its vectors to a partner, until only its own is left.
#pragma unroll
    for (int step = L::kVecs / 2; step > 0; step /= 2) {
      const bool upper = lane_index() & step;
#pragma unroll
      for (int i = 0; i < step; ++i) {
        const float low = largest[i], high = largest[i + step];
        const float received = __shfl_xor_sync(kAllLanes, upper ? low : high, step);
        largest[i] = larger_magnitude(upper ? high : low, received);
      }
    }
    const float own = largest_of_lanes<kQuantBlock / L::kVecSize, L::kVecs>(largest[0], lanes_);
    const Scale scale = choose_scale<Source>(own, Code::kLargest, scales_);
    multiply(values, scale.multiplier);
    return scale.stored;
  }

 private:
  const ScalesArg& scales_;
  int lanes_;
  int vec_;
  int row_;
  int64_t col_;
  bool has_scale_;
};

// The tile of the kernels for blocks along rows. Being four rows high, its scales fill at least a
// quarter of each sector in every layout.
template <class A, class B, bool kWide>
using RowQuantLayout = TileLayout<A, B, kWide, kRowQuantTileCols, kRowQuantTileRows>;

// Quantises a warp's tile in blocks along its rows, and writes the codes and the scales.
template <class L, class Source, class Code>
DEVICE void store_quantized(float (&values)[L::kValues], const WarpTile& tile,
                            const QuantizedArg& out) {
  const RowBlocks<L> blocks(out.scales, tile);
  blocks.store(tile.row, blocks.template fit<Source, Code>(values));
  store_tile<L>(TileRef<Code>(out.codes, tile.row, tile), values);
}

// Defines `TILE_KERNELS` from f32 and from bf16 to each FP8 type.
#define FLOAT_TO_FP8_KERNELS(name, threads, Params) \
  TILE_KERNELS(name, threads, Params, f32, e4m3)    \
  TILE_KERNELS(name, threads, Params, f32, e5m2)    \
  TILE_KERNELS(name, threads, Params, bf16, e4m3)   \
  TILE_KERNELS(name, threads, Params, bf16, e5m2)

#define FP8_TO_FLOAT_KERNELS(name, threads, Params) \
  TILE_KERNELS(name, threads, Params, e4m3, f32)    \
  TILE_KERNELS(name, threads, Params, e5m2, f32)    \
  TILE_KERNELS(name, threads, Params, e4m3, bf16)   \
  TILE_KERNELS(name, threads, Params, e5m2, bf16)
