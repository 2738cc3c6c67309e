// The tile scheduler of every GEMM kernel. The grid is fixed, and block i takes tiles i, i + grid
// and so on, which each warp works out for itself from the offsets in device memory.
//
// Where a tile runs changes no bit of it: its sums never meet another tile's.
#pragma once

#include "../abi/gemm.h"
#include "../warp.cuh"

// What a kernel knows of its GEMM when it is compiled.
template <ValueType kOperandType, Major kMajorOfA, Major kMajorOfB, EpilogueKind kEpilogueKind>
struct GemmTraits {
  static constexpr bool kFp8 = kOperandType == kE4m3;
  static constexpr int kValueBytes = kFp8 ? 1 : 2;
  // The elements of one step along k.
  static constexpr int kTileK = kBoxRowBytes / kValueBytes;
  static constexpr Major kMajorA = kMajorOfA;
  static constexpr Major kMajorB = kMajorOfB;
  static constexpr EpilogueKind kEpilogue = kEpilogueKind;
};

// Defines a kernel for each variant that tensor cores take. FP8 weights come transposed for dgrad,
// which without an activation is then the forward GEMM.
#define FOR_EACH_VARIANT(DEFINE)                                                      \
  DEFINE(bf16, GemmTraits<kBf16, kMajorK, kMajorK, kLinear>)                          \
  DEFINE(activation_bf16, GemmTraits<kBf16, kMajorK, kMajorK, kActivation>)           \
  DEFINE(dgrad_bf16, GemmTraits<kBf16, kMajorK, kMajorMn, kLinear>)                   \
  DEFINE(activation_grad_bf16, GemmTraits<kBf16, kMajorK, kMajorMn, kActivationGrad>) \
  DEFINE(wgrad_bf16, GemmTraits<kBf16, kMajorMn, kMajorMn, kWeightGrad>)              \
  DEFINE(e4m3, GemmTraits<kE4m3, kMajorK, kMajorK, kLinear>)                          \
  DEFINE(activation_e4m3, GemmTraits<kE4m3, kMajorK, kMajorK, kActivation>)           \
  DEFINE(activation_grad_e4m3, GemmTraits<kE4m3, kMajorK, kMajorK, kActivationGrad>)  \
  DEFINE(wgrad_e4m3, GemmTraits<kE4m3, kMajorKBlocks, kMajorKBlocks, kWeightGrad>)

constexpr int kHalfCols = kTileCols / 2;
static_assert(kHalfCols == kQuantBlock && kTileRows == kQuantBlock, "tiles hold whole blocks");

// Whether the two halves of a tile are the gate and up of the same outputs.
DEVICE bool pairs_halves(const GemmParams& p, EpilogueKind epilogue) {
  return epilogue == kActivation && p.epilogue.activation.is_gated;
}

DEVICE uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

// threadIdx.x, read anew. Otherwise the compiler works out all that follows from it before the
// first tile, and keeps that in registers which the sums need.
DEVICE uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

DEVICE int fresh_lane() { return fresh_thread_index() % kWarpSize; }

struct GroupRows {
  int32_t begin;
  int32_t count;
};

// A group beyond the last is empty. One with bad offsets is reported, and has a negative count.
DEVICE GroupRows rows_of_group(const GroupsArg& groups, int32_t group) {
  if (group >= groups.groups) return {0, 0};
  if (!groups.offsets) {
    const int32_t uniform = group - groups.first_group;
    if (uniform < 0 || uniform >= groups.uniform_groups) return {0, 0};
    const int32_t begin = uniform * groups.uniform_rows;
    return {begin, min(groups.uniform_rows, groups.rows - begin)};
  }
  int32_t begin = __ldg(groups.offsets + group);
  int32_t end = __ldg(groups.offsets + group + 1);
  // A plan of fixed rows counts even the tokens that it had no room for.
  if (groups.counts) end = min(end, begin + __ldg(groups.counts + group));
  begin = min(max(begin, groups.window_begin), groups.window_end);
  end = min(max(end, groups.window_begin), groups.window_end);
  if (0 <= begin && begin <= end && end <= groups.rows) return {begin, end - begin};
  if (blockIdx.x == 0) {
    report(groups.fault, kFaultBadGroup, groups.first_group + group, 0, groups.rows);
  }
  return {0, -1};
}

// One of the work items into which a `GroupCursor` cuts the groups.
struct WorkItem {
  // The group's number, not counting frozen ones. Negative if there is no such item.
  int32_t group;
  GroupRows rows;
  // The items and the blocks of 128 rows in all groups before it.
  uint32_t items_before;
  uint32_t blocks_before;
};

// Walks through the groups, 32 at a time, a lane for each.
class GroupCursor {
 public:
  // Finds item `number`, where a group has `items_of(its rows)` items, or none if its bit of
  // `frozen` is set. The numbers of successive calls must not descend.
  template <class ItemsOf>
  DEVICE WorkItem find(const GroupsArg& groups, const uint32_t* frozen, uint32_t number,
                       ItemsOf items_of) {
    for (; first_ < groups.groups; first_ += kWarpSize) {
      const uint32_t frozen_lanes = frozen ? frozen[first_ / kWarpSize] : 0;
      const int32_t group = first_ + lane_index();
      const GroupRows rows = rows_of_group(groups, group);
      // The walk ends at a bad group, since later ones could overlap earlier ones.
      const uint32_t bad_lanes = __ballot_sync(kAllLanes, rows.count < 0);
      const bool has_items =
          group < groups.groups && !((frozen_lanes | bad_lanes | -bad_lanes) >> lane_index() & 1);
      const uint32_t items = has_items ? items_of(rows.count) : 0;
      const uint32_t blocks = ceil_div(max(rows.count, 0), kQuantBlock);
      const uint32_t items_end = items_ + inclusive_sum(items);
      const uint32_t blocks_end = blocks_ + inclusive_sum(blocks);
      if (const uint32_t beyond = __ballot_sync(kAllLanes, number < items_end)) {
        const int lane = __ffs(beyond) - 1;
        const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
        return {of_lane(group - frozen_ - __popc(frozen_lanes & lanes_below())),
                {of_lane(rows.begin), of_lane(rows.count)},
                of_lane(items_end - items),
                of_lane(blocks_end - blocks)};
      }
      if (bad_lanes) break;
      items_ = __shfl_sync(kAllLanes, items_end, kWarpSize - 1);
      blocks_ = __shfl_sync(kAllLanes, blocks_end, kWarpSize - 1);
      frozen_ += __popc(frozen_lanes);
    }
    return {-1};
  }

 private:
  int32_t first_ = 0;
  // Totals of the groups before `first_`.
  uint32_t items_ = 0;
  uint32_t blocks_ = 0;
  int32_t frozen_ = 0;
};

// What tile 2i has in common with tile 2i + 1.
enum SharedOperand { kSharesNothing, kSharesA, kSharesB };

// The outputs of rows m..m_end, as far as a tile reaches, and of the columns from n on.
struct GemmTile {
  int32_t group;
  int32_t m;
  int32_t m_end;
  int32_t n;
  int32_t k;
  int32_t k_end;
  SharedOperand shares;

  // An empty group takes one step of zeros.
  DEVICE int steps(int tile_k) const { return max(ceil_div(k_end - k, tile_k), 1u); }
};

class TileScheduler {
 public:
  // Gives the block's next tile, if it has one. The whole warp calls it.
  DEVICE bool next(const GemmParams& p, EpilogueKind epilogue, Major major_a, GemmTile& tile) {
    const uint32_t tile_cols = pairs_halves(p, epilogue) ? kHalfCols : kTileCols;
    const uint32_t across = ceil_div(p.n, tile_cols);
    const uint32_t number = next_;
    next_ += gridDim.x;

    uint32_t within;
    if (epilogue == kWeightGrad) {
      const uint32_t per_group = ceil_div(p.m, kTileRows) * across;
      const WorkItem item = cursor_.find(p.groups, p.frozen, number / per_group, [&](int32_t rows) {
        return rows > 0 || !p.epilogue.accumulate;
      });
      const int32_t k =
          major_a == kMajorKBlocks ? item.blocks_before * kQuantBlock : item.rows.begin;
      tile = {item.group, 0, p.m, 0, k, k + item.rows.count};
      within = number % per_group;
    } else {
      const WorkItem item = cursor_.find(p.groups, nullptr, number / across,
                                         [](int32_t rows) { return ceil_div(rows, kTileRows); });
      tile = {item.group, item.rows.begin, item.rows.begin + item.rows.count, 0, 0, p.k};
      within = number - item.items_before * across;
    }
    if (tile.group < 0) return false;

    // Grouped rasterisation: tiles cross a band of kBandTiles before they go along it, so that
    // those in flight share what they read from L2. Neighbours then have the same b, unless that is
    // gathered: TMA could not load it for both.
    constexpr uint32_t kBandTiles = 16;
    const uint32_t down = ceil_div(tile.m_end - tile.m, kTileRows);
    const bool keeps_a = epilogue == kWeightGrad && p.b.gather;
    const uint32_t length = keeps_a ? down : across;
    const uint32_t breadth = keeps_a ? across : down;
    // A narrow rest joins the last band, or it would read the other operand once more for little.
    const uint32_t last = max(breadth + kBandTiles / 2, kBandTiles) / kBandTiles - 1;
    const uint32_t band = min(within / (kBandTiles * length), last), first = band * kBandTiles;
    const uint32_t width = band == last ? breadth - first : kBandTiles;
    const uint32_t along = (within - first * length) / width;
    const uint32_t in_band = (within - first * length) % width;
    tile.m += (keeps_a ? along : first + in_band) * kTileRows;
    tile.n = (keeps_a ? first + in_band : along) * tile_cols;

    // Two blocks that share must have taken equally many steps, which in wgrad depend on the group.
    const bool in_lockstep = epilogue != kWeightGrad || down * across % 2 == 0;
    const bool has_neighbour = number % 2 ? in_band > 0 : in_band + 1 < width;
    if (in_lockstep && has_neighbour) tile.shares = keeps_a ? kSharesA : kSharesB;
    return true;
  }

 private:
  uint32_t next_ = blockIdx.x;
  GroupCursor cursor_;
};
