// The sum of each token's rows, and its gradients.
#include "abi/dispatch.h"
#include "dispatch.cuh"
#include "row_block.cuh"
#include "tile.cuh"

// Lane k gets the weight of the token's slot k: 1 if there are no weights or the slot has no row.
DEVICE float weight_of_own_slot(const MatrixArg& weights, int64_t token, int32_t own_row) {
  return weights.data && own_row >= 0 ? __ldg(element<float>(weights, token, lane_index())) : 1.0f;
}

// A warp gathers a tile of each of a token's rows and writes their sum once, with no atomics.
// Bound by the bandwidth of the loads.
template <class Y, class Out, bool kWide>
DEVICE void zip(const ZipParams& p) {
  using L = TileLayout<Y, Out, kWide, kWarpTileCols>;
  check_rows(p.plan, p.y_rows, p.fault);
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid) return;

  const int32_t own_row = row_of_own_slot(p.plan, tile.row, p.y_rows);
  // fma(y, 1, sum) is exactly y + sum, so one loop serves both forms.
  const float own_weight = weight_of_own_slot(p.weights, tile.row, own_row);
  // The slot with the least turn is the next to add. Rows ascend with their experts.
  constexpr uint32_t kDone = ~0u;
  uint32_t own_turn = own_row < 0 ? kDone : p.by_slot ? lane_index() : own_row;

  float sum[L::kValues] = {};
  for (uint32_t turn; (turn = __reduce_min_sync(kAllLanes, own_turn)) != kDone;) {
    const int slot = __ffs(__ballot_sync(kAllLanes, own_turn == turn)) - 1;
    const Fragment<L, Y> y_bits(TileRef<Y>(p.y, __shfl_sync(kAllLanes, own_row, slot), tile));
    const float weight = __shfl_sync(kAllLanes, own_weight, slot);
    if (own_turn == turn) own_turn = kDone;
    float y[L::kValues];
    y_bits.decode(y);
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) sum[i] = fmaf(y[i], weight, sum[i]);
  }
  store_tile<L>(TileRef<Out>(p.out, tile.row, tile), sum);
}

FLOAT_PAIR_KERNELS(zip, ZipParams)

// The block clears the padding of dy among one group of 32 rows.
template <class L, class Y>
DEVICE void clear_padding(const ZipBwdParams& p, int64_t group) {
  const int32_t own_row = own_padding_row(p.plan, group, p.rows);
  const float zeros[L::kValues] = {};
  Fragment<L, Y> zero_bits(zeros);
  for (uint32_t left = __ballot_sync(kAllLanes, own_row >= 0); left; left &= left - 1) {
    const int32_t row = __shfl_sync(kAllLanes, own_row, __ffs(left) - 1);
    for_each_warp_tile<L::kCols>(
        row, p.cols, [&](const WarpTile& tile) { zero_bits.store(TileRef<Y>(p.dy, row, tile)); });
  }
}

// A tile of one of a token's rows, whose y is on its way if the weights need their gradient.
template <class L, class Y>
class RowOfSlot {
 public:
  // Takes the first of the slots that are `left`. If there is none, nothing here has any effect.
  DEVICE RowOfSlot(const ZipBwdParams& p, int32_t own_row, uint32_t& left, const WarpTile& tile)
      : p_(p),
        tile_(tile),
        slot_(__ffs(left) - 1),
        row_(__shfl_sync(kAllLanes, own_row, slot_ & (kWarpSize - 1))),
        y_bits_(TileRef<Y>(p.y, row_, tile.col, left && p.dweights.data, tile.cols)) {
    left &= left - 1;
  }

  DEVICE void store_dy(const float (&dout)[L::kValues], float own_weight) const {
    if (slot_ < 0) return;
    const float weight = __shfl_sync(kAllLanes, own_weight, slot_);
    float dy[L::kValues];
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) dy[i] = dout[i] * weight;
    store_tile<L>(TileRef<Y>(p_.dy, row_, tile_), dy);
  }

  DEVICE void add_dot(const float (&dout)[L::kValues], float& own_dot) const {
    if (!p_.dweights.data) return;
    float y[L::kValues], dot = 0.0f;
    y_bits_.decode(y);
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) dot = fmaf(dout[i], y[i], dot);
    dot = warp_sum(dot);
    if (lane_index() == slot_) own_dot += dot;
  }

 private:
  const ZipBwdParams& p_;
  const WarpTile& tile_;
  int slot_;
  int32_t row_;
  Fragment<L, Y> y_bits_;
};

// The first blocks take a token each, and the rest clear the padding. A warp keeps a tile of dout
// in registers while it visits the token's rows, so dout is read once. Lane k collects the warp's
// share of the gradient of weight k. Bound by memory.
template <class Out, class Y, bool kWide>
DEVICE void zip_bwd(const ZipBwdParams& p) {
  using L = TileLayout<Out, Y, kWide, kZipBwdTileCols>;
  check_rows(p.plan, p.rows, p.fault);
  const int64_t token = blockIdx.x;
  if (token >= p.plan.tokens) return clear_padding<L, Y>(p, token - p.plan.tokens);

  const int32_t own_row = row_of_own_slot(p.plan, token, p.rows);
  const float own_weight = weight_of_own_slot(p.weights, token, own_row);
  const uint32_t slots = __ballot_sync(kAllLanes, own_row >= 0);
  float own_dot = 0.0f;
  for_each_warp_tile<L::kCols>(token, slots ? p.cols : 0, [&](const WarpTile& tile) {
    float dout[L::kValues];
    load_tile<L>(TileRef<Out>(p.dout, token, tile), dout);
#pragma unroll 1
    for (uint32_t left = slots; left;) {
      const RowOfSlot<L, Y> first(p, own_row, left, tile);
      // One tile of bf16 would leave too few bytes in flight.
      if constexpr (kBytes<Y> < 4) {
        const RowOfSlot<L, Y> second(p, own_row, left, tile);
        // The stores of dy go out while the loads are in flight.
        first.store_dy(dout, own_weight);
        second.store_dy(dout, own_weight);
        first.add_dot(dout, own_dot);
        second.add_dot(dout, own_dot);
      } else {
        first.store_dy(dout, own_weight);
        first.add_dot(dout, own_dot);
      }
    }
  });

  if (!p.dweights.data) return;
  own_dot = sum_of_warps(own_dot);
  if (threadIdx.x < p.plan.topk) *element<float>(p.dweights, token, threadIdx.x) = own_dot;
}

TILE_KERNELS(zip_bwd, kRowThreads, ZipBwdParams, f32, f32)
TILE_KERNELS(zip_bwd, kRowThreads, ZipBwdParams, f32, bf16)
TILE_KERNELS(zip_bwd, kRowThreads, ZipBwdParams, bf16, f32)
TILE_KERNELS(zip_bwd, kRowThreads, ZipBwdParams, bf16, bf16)
