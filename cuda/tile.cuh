// Moves a tile of a matrix between memory and a warp's registers, converting to and from f32.
//
// Number the tile's elements row by row and cut them into vectors, each as long as 16 bytes of the
// kernel's widest type. Vector n belongs to lane n % 32, so that type moves in perfectly coalesced
// 16-byte accesses. A type R times narrower would get only 16/R bytes a lane that way. Instead,
// R neighbouring lanes each move 16 bytes that hold R of their vectors, and swap them by shuffles.
// A vector of 32 bytes is two packs, and two lanes swap one each.
// So every request of every type is 16 bytes a lane and fills the sectors that it touches.
#pragma once

#include "formats.cuh"

// How a warp holds a tile of kRows x kCols in a kernel whose two types are A and B. With kWide,
// every row starts on a 16-byte boundary and is a whole number of 16-byte packs; without, elements
// move one at a time.
template <class A, class B, bool kWideAccess, int kTileCols, int kTileRows = 1>
struct TileLayout {
  static constexpr bool kWide = kWideAccess;
  static constexpr int kCols = kTileCols;
  static constexpr int kRows = kTileRows;
  static constexpr int kVecSize = kPackBytes / (kBytes<A> > kBytes<B> ? kBytes<A> : kBytes<B>);
  static constexpr int kValues = kRows * kCols / kWarpSize;
  static constexpr int kVecs = kValues / kVecSize;
  static_assert(kValues % kPackBytes == 0, "a lane must hold whole packs of the narrowest type");

  // The number in the tile of the first element of a lane's vector.
  static DEVICE uint32_t number(uint32_t vec, uint32_t lane) {
    return (vec * kWarpSize + lane) * kVecSize;
  }
};

// Where a tile lies, and how much of it is inside the matrix.
template <class T>
struct TileRef {
  typename T::Bits* origin;
  int64_t stride;
  int rows;
  int cols;

  DEVICE TileRef(const MatrixArg& matrix, int64_t row, int64_t col, int rows, int cols)
      : origin(element<typename T::Bits>(matrix, row, col)),
        stride(matrix.stride),
        rows(rows),
        cols(cols) {}
  // The size and the columns of `tile`, from any row on.
  DEVICE TileRef(const MatrixArg& matrix, int64_t row, const WarpTile& tile)
      : TileRef(matrix, row, tile.col, tile.rows, tile.cols) {}
};

// A lane's share of a tile, as the bits that memory holds. Loading and decoding are two steps, so
// that a kernel can issue all its loads before it waits for the first.
template <class L, class T>
class Fragment {
 public:
  // What lies outside the matrix reads as +0.
  DEVICE explicit Fragment(const TileRef<T>& tile) : words_{} {
    // These kernels read their data once: __ldcs lets the caches drop it first.
    if constexpr (L::kWide) {
      for_each_pack(tile, [&](uint32_t* w, const uint4* address) {
        const uint4 pack = __ldcs(address);
        w[0] = pack.x, w[1] = pack.y, w[2] = pack.z, w[3] = pack.w;
      });
    } else {
      for_each_element(tile, [&](uint32_t& word, int shift, const Bits* address) {
        word |= uint32_t{__ldcs(address)} << shift;
      });
    }
  }

  DEVICE explicit Fragment(const float (&values)[L::kValues]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = T::encode(values + i * kPerWord);
    swap_vecs();
  }

  DEVICE void decode(float (&values)[L::kValues]) const {
    Fragment own = *this;
    own.swap_vecs();
#pragma unroll
    for (int i = 0; i < kWords; ++i) T::decode(own.words_[i], values + i * kPerWord);
  }

  DEVICE void store(const TileRef<T>& tile) {
    // A plain write-back store: the next kernel usually reads the result from L2.
    if constexpr (L::kWide) {
      for_each_pack(tile, [&](const uint32_t* w, uint4* address) {
        __stwb(address, make_uint4(w[0], w[1], w[2], w[3]));
      });
    } else {
      for_each_element(tile, [&](uint32_t word, int shift, Bits* address) {
        __stwb(address, static_cast<Bits>(word >> shift));
      });
    }
  }

 private:
  using Bits = typename T::Bits;
  static constexpr int kPerWord = 4 / kBytes<T>;
  static constexpr int kWords = L::kValues / kPerWord;
  static constexpr int kVecWords = L::kVecSize / kPerWord;
  // The lanes that trade words, and how many words stay together.
  static constexpr int kPartners = kVecWords == 8 ? 2 : 4 / kVecWords;
  static constexpr int kPartWords = kVecWords == 8 ? 4 : kVecWords;

  // The number in the tile of the first element of a lane's pack i.
  static DEVICE uint32_t pack_number(int i, uint32_t lane) {
    const uint32_t partner = lane % kPartners, leader = lane & ~(kPartners - 1);
    return kVecWords == 8 ? L::number(i / 2, leader + i % 2) + partner * 4 * kPerWord
                          : L::number(i * kPartners + partner, leader);
  }

  // Calls `visit` with the address of the tile's element `number` and the columns left from there,
  // if the matrix has that element.
  template <class Visit>
  static DEVICE void if_inside(const TileRef<T>& tile, uint32_t number, Visit visit) {
    const int row = L::kRows == 1 ? 0 : number / L::kCols;
    const int col = L::kRows == 1 ? number : number % L::kCols;
    if (row < tile.rows && col < tile.cols)
      visit(tile.origin + row * tile.stride + col, tile.cols - col);
  }

  // Every lane's packs lie as far from its first as those of lane 0 do, so all but the address of
  // the first is known at compile time.
  template <class Visit>
  DEVICE void for_each_pack(const TileRef<T>& tile, Visit visit) {
    const uint32_t first = pack_number(0, lane_index());
    const int first_row = L::kRows == 1 ? 0 : first / L::kCols, first_col = first % L::kCols;
    const int rows = tile.rows - first_row, cols = tile.cols - first_col;
    Bits* address = opaque(tile.origin + first_row * tile.stride + first_col);
#pragma unroll
    for (int i = 0, last_row = 0; i < kWords / 4; ++i) {
      const int row = pack_number(i, 0) / L::kCols, col = pack_number(i, 0) % L::kCols;
      if (row != last_row) address = opaque(address + (row - last_row) * tile.stride);
      last_row = row;
      if (row < (col < cols ? rows : 0))
        visit(words_ + 4 * i, reinterpret_cast<uint4*>(address + col));
    }
  }

  template <class Visit>
  DEVICE void for_each_element(const TileRef<T>& tile, Visit visit) {
#pragma unroll
    for (int vec = 0; vec < L::kValues / L::kVecSize; ++vec) {
      if_inside(tile, L::number(vec, lane_index()), [&](Bits* address, int cols) {
#pragma unroll
        for (int j = 0; j < L::kVecSize; ++j) {
          const int i = vec * L::kVecSize + j;
          if (j < cols) visit(words_[i / kPerWord], i % kPerWord * 8 * kBytes<T>, address + j);
        }
      });
    }
  }

  // Transposes each pack's vectors among the lanes that share them. It is its own inverse.
  DEVICE void swap_vecs() {
#pragma unroll
    for (int step = 1; L::kWide && step < kPartners; step *= 2) {
      const bool upper = lane_index() & step;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (i & (step * kPartWords)) continue;
        const uint32_t low = words_[i], high = words_[i + step * kPartWords];
        const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, step);
        words_[i] = upper ? received : low;
        words_[i + step * kPartWords] = upper ? high : received;
      }
    }
  }

  uint32_t words_[kWords];
};

// Goes between the loads of a tile of `cols` columns and their first use. No tile is empty, but
// ptxas cannot move a use across this exit to before the last load.
DEVICE void issue_loads(int cols) {
  if (cols <= 0) asm volatile("exit;");
}

template <class L, class T>
DEVICE void load_tile(const TileRef<T>& tile, float (&values)[L::kValues]) {
  Fragment<L, T>(tile).decode(values);
}

template <class L, class T>
DEVICE void store_tile(const TileRef<T>& tile, const float (&values)[L::kValues]) {
  Fragment<L, T>(values).store(tile);
}

// Defines the kernels `name_A_B_wide` and `name_A_B_any` from `name<A, B, kWide>(p)`.
#define TILE_KERNELS(name, threads, Params, A, B)                           \
  KERNEL(name##_##A##_##B##_wide, threads, Params) { name<A, B, true>(p); } \
  KERNEL(name##_##A##_##B##_any, threads, Params) { name<A, B, false>(p); }

// The same, for every pair of f32 and bf16.
#define FLOAT_PAIR_KERNELS(name, Params)                     \
  TILE_KERNELS(name, kMaxWarpTileThreads, Params, f32, f32)  \
  TILE_KERNELS(name, kMaxWarpTileThreads, Params, f32, bf16) \
  TILE_KERNELS(name, kMaxWarpTileThreads, Params, bf16, f32) \
  TILE_KERNELS(name, kMaxWarpTileThreads, Params, bf16, bf16)
