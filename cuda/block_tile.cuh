// A thread block keeps a 128x128 block tile in registers, as thread tiles of 8x8.
#pragma once

#include "tile.cuh"

constexpr int kThreadTileSize = 8;
constexpr int kThreadTilesAcross = kQuantBlock / kThreadTileSize;
constexpr int kThreadTileValues = kThreadTileSize * kThreadTileSize;
static_assert(kThreadTilesAcross * kThreadTilesAcross == kBlockTileThreads);

DEVICE uint32_t thread_tile_col() { return threadIdx.x % kThreadTilesAcross; }
// The remainder changes nothing, but lets the compiler drop checks of bounds.
DEVICE uint32_t thread_tile_row() { return threadIdx.x / kThreadTilesAcross % kThreadTilesAcross; }

// A warp's two rows of thread tiles. A lane's vector i is row i of its thread tile.
template <bool kWideAccess>
struct ThreadTileLayout {
  static constexpr bool kWide = kWideAccess;
  static constexpr int kCols = kQuantBlock;
  static constexpr int kRows = kWarpSize / kThreadTilesAcross * kThreadTileSize;
  static constexpr int kVecSize = kThreadTileSize;
  static constexpr int kValues = kThreadTileValues;

  static DEVICE uint32_t number(uint32_t vec, uint32_t lane) {
    return (lane / kThreadTilesAcross * kThreadTileSize + vec) * kCols +
           lane % kThreadTilesAcross * kThreadTileSize;
  }
};

// A part of the input: one block tile, or all those that a thread block takes in turn.
struct TileBounds {
  int64_t row;
  int64_t col;
  int rows;
  int cols;

  template <class T>
  DEVICE TileRef<T> warp_ref(const MatrixArg& matrix) const {
    const int first = thread_tile_row() / 2 * ThreadTileLayout<true>::kRows;
    return TileRef<T>(matrix, row + first, col, rows - first, cols);
  }
};

// The block tiles of one thread block, and the one that it has come to.
struct BlockTileIterator {
  TileBounds all;
  TileBounds tile;
  uint32_t member;
  int step = 0;

  DEVICE explicit BlockTileIterator(const BlockTileGrid& grid) {
    const uint32_t tile_row = blockIdx.x / grid.tile_grid.tiles_per_row;
    member = tile_row / grid.blocks_down;
    all.row = uint64_t{tile_row - member * grid.blocks_down} * grid.rows_per_block;
    all.col = uint64_t{blockIdx.x - tile_row * grid.tile_grid.tiles_per_row} * grid.cols_per_block;
    const int64_t rows = live_rows(grid.tile_grid);
    all.rows = smaller(grid.rows_per_block, rows - smaller(all.row, rows));
    all.cols = smaller(grid.cols_per_block, grid.tile_grid.cols - all.col);
    tile = {all.row, all.col, min(all.rows, kQuantBlock), min(all.cols, kQuantBlock)};
  }

  DEVICE bool is_empty() const { return all.rows == 0; }
  DEVICE bool is_at_last() const { return (step + 1) * kQuantBlock >= max(all.rows, all.cols); }

  DEVICE void advance() {
    ++step;
    if (all.rows > kQuantBlock) {
      tile.row += kQuantBlock;
      tile.rows = min(all.rows - step * kQuantBlock, kQuantBlock);
    } else {
      tile.col += kQuantBlock;
      tile.cols = min(all.cols - step * kQuantBlock, kQuantBlock);
    }
  }
};
