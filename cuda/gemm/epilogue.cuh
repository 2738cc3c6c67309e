// The epilogues of every GEMM kernel: bias, activation, row weights, and the output's type.
//
// The epilogues work on a segment: up to 128 columns of one row, which a quad of lanes holds. In
// each span of 32 columns, lane q of the quad ends up with the vector from column 8q on. Tensor
// cores leave it columns 2q and 2q + 1 of every vector instead, so there the quad trades them
// first.
#pragma once

#include "../activation.cuh"
#include "../ptx/copy.cuh"
#include "../scale.cuh"
#include "schedule.cuh"
#include "vectors.cuh"

constexpr int kQuad = 4;
constexpr int kSpanCols = kQuad * kVecCols;
constexpr int kSegmentSpans = kHalfCols / kSpanCols;

// A lane's accumulators of a segment.
template <int kSpans>
using SegmentAcc = float[kSpans][kVecCols];

// Transposes four words among the four lanes of a quad.
DEVICE void transpose_in_quad(uint32_t (&words)[kQuad]) {
#pragma unroll
  for (int step = 1; step < kQuad; step *= 2) {
    const bool upper = lane_index() & step;
#pragma unroll
    for (int low = 0; low < kQuad; ++low) {
      if (low & step) continue;
      const int high = low + step;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], step);
      words[low] = upper ? received : words[low];
      words[high] = upper ? words[high] : received;
    }
  }
}

// The whole warp calls each method. kTensorCores says that the accumulators lie as those leave
// them, that all matrices are aligned, and that activations are bf16.
template <bool kTensorCores>
class SegmentEpilogue {
 public:
  // `row` and `col` count within the tile.
  DEVICE SegmentEpilogue(const GemmParams& p, EpilogueKind epilogue, const GemmTile& tile, int row,
                         int col)
      : e_(p.epilogue),
        n_(p.n),
        group_(tile.group),
        row_((epilogue == kWeightGrad ? int64_t{tile.group} * p.m : 0) + tile.m + row),
        col_(tile.n + col),
        quad_lane_(fresh_thread_index() % kQuad),
        has_row_(tile.m + row < tile.m_end) {}

  // out = (acc + bias) * row weight, added to out if asked. Tensor-core kernels add only to bf16.
  DEVICE void linear(SegmentAcc<kSegmentSpans>& acc) const {
    add_bias(acc, 0);
    if (e_.row_weights.data) {
      const float weight = row_weight();
#pragma unroll
      for (int i = 0; i < kHalfCols / kQuad; ++i) acc[i / kVecCols][i % kVecCols] *= weight;
    }
    if (e_.out_type == kF32) return store_f32(acc, !kTensorCores && e_.accumulate);
    if (e_.accumulate) return store_acc(acc, kBf16, true);
    store_acc(acc, kBf16, false);
  }

  DEVICE void weight_grad(SegmentAcc<kSegmentSpans>& acc) const { store_f32(acc, e_.accumulate); }

  // out = activation(acc + bias) * row weight. Only a whole segment can be quantised.
  template <bool kMayBeFp8, int kSpans>
  DEVICE void activation(SegmentAcc<kSpans>& gates, SegmentAcc<kSpans>& ups) const {
    static_assert(!kMayBeFp8 || kSpans == kSegmentSpans);
    const bool is_fp8 = kMayBeFp8 && e_.out_type == kE4m3;
    const uint32_t type = activation_type();
    const float weight = row_weight();
    add_bias(gates, 0);
    add_bias(ups, n_);
    SegmentAcc<kSpans> out = {};
    for_each_span<kSpans>([&](int span, int32_t col, int count) {
      to_vec(gates[span], type);
      to_vec(ups[span], type);
      if (e_.pre_activation.data) {
        store_vec<kTensorCores>(e_.pre_activation, type, row_, col, count, gates[span]);
        store_vec<kTensorCores>(e_.pre_activation, type, row_, n_ + col, count, ups[span]);
      }
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) {
        const float value = activate(gates[span][i], ups[span][i], weight, e_.clamp);
        out[span][i] = !kMayBeFp8 || is_live(i, count) ? value : 0.0f;
      }
      if (!is_fp8) store_vec<kTensorCores>(e_.out.codes, type, row_, col, count, out[span]);
    });
    if constexpr (kMayBeFp8) {
      if (is_fp8) store_quantized(out);
    }
  }

  // The accumulators are the gradient of the activation's output. A lane stores only where it has
  // loaded, so the gradient may replace the pre-activation.
  DEVICE void activation_grad(SegmentAcc<kSegmentSpans>& acc) const {
    const uint32_t type = activation_type();
    const float weight = row_weight();
    LoadedVec<kTensorCores> gates[kSegmentSpans], ups[kSegmentSpans];
    const auto load = [&](int span) {
      load_vec(gates[span], e_.pre_activation, type, span, 0);
      load_vec(ups[span], e_.pre_activation, type, span, n_);
    };
    load(0);
    float dweight = 0.0f;
    for_each_span<kSegmentSpans>([&](int span, int32_t col, int count) {
      float gate[kVecCols], up[kVecCols], activated[kVecCols];
      if (span + 1 < kSegmentSpans) load(span + 1);
      to_vec(acc[span], type);
      gates[span].decode(type, gate);
      ups[span].decode(type, up);
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) {
        const float dy = acc[span][i];
        const ActivationGrads grads = differentiate(gate[i], up[i], dy * weight, e_.clamp);
        gate[i] = grads.dgate;
        up[i] = grads.dup;
        activated[i] = grads.unweighted * weight;
        if (is_live(i, count)) dweight = fmaf(dy, grads.unweighted, dweight);
      }
      store_vec<kTensorCores>(e_.out.codes, type, row_, col, count, gate);
      store_vec<kTensorCores>(e_.out.codes, type, row_, n_ + col, count, up);
      if (e_.activated.data)
        store_vec<kTensorCores>(e_.activated, type, row_, col, count, activated);
    });
    dweight += __shfl_xor_sync(kAllLanes, dweight, 1);
    dweight += __shfl_xor_sync(kAllLanes, dweight, 2);
    if (e_.drow_weights.data && leads_quad()) {
      *element<float>(e_.drow_weights, col_ / kHalfCols, row_) = dweight;
    }
  }

 private:
  DEVICE uint32_t activation_type() const { return kTensorCores ? kBf16 : e_.activation_type; }
  DEVICE bool leads_quad() const { return has_row_ && col_ < n_ && quad_lane_ == 0; }
  static DEVICE bool is_live(int i, int count) { return (kTensorCores ? 0 : i) < count; }

  DEVICE int32_t vec_col(int span) const { return col_ + span * kSpanCols + quad_lane_ * kVecCols; }

  // How many of the columns from `col` on exist.
  DEVICE int count_from(int32_t col) const { return has_row_ ? n_ - col : 0; }

  DEVICE float row_weight() const {
    return e_.row_weights.data && has_row_ ? __ldg(element<float>(e_.row_weights, row_, 0)) : 1.0f;
  }

  // Calls `work(span, first column, count)` for the lane's vector in each span that has columns.
  template <int kSpans, class Work>
  DEVICE void for_each_span(Work work) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (col_ + span * kSpanCols < n_) work(span, vec_col(span), count_from(vec_col(span)));
    }
  }

  DEVICE void load_vec(LoadedVec<kTensorCores>& vec, const MatrixArg& matrix, uint32_t type,
                       int span, int32_t skip) const {
    vec.load(matrix, type, row_, skip + vec_col(span), count_from(vec_col(span)));
  }

  template <int kSpans>
  DEVICE void add_bias(SegmentAcc<kSpans>& acc, int32_t skip) const {
    if (!e_.bias.data) return;
    const int32_t first = col_ + quad_lane_ * (kTensorCores ? 2 : kVecCols);
    const float* const bias = element<float>(e_.bias, group_, skip + first);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) {
        const int col = span * kSpanCols + (kTensorCores ? i / 2 * kVecCols + i % 2 : i);
        if (col < n_ - first) acc[span][i] += __ldg(bias + col);
      }
    }
  }

  // Turns a lane's accumulators of one span into its vector, rounded to `type`.
  static DEVICE void to_vec(float (&acc)[kVecCols], uint32_t type) {
    uint32_t words[kQuad];
    if (type == kBf16) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) words[i] = bf16::encode(acc + 2 * i);
      if (kTensorCores) transpose_in_quad(words);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) bf16::decode(words[i], acc + 2 * i);
    } else if (kTensorCores) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) words[i] = f32::encode(acc + 2 * i + odd);
        transpose_in_quad(words);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) f32::decode(words[i], acc + 2 * i + odd);
      }
    }
  }

  DEVICE void store_acc(SegmentAcc<kSegmentSpans>& acc, uint32_t type, bool accumulate) const {
    LoadedVec<kTensorCores> old[kSegmentSpans];
#pragma unroll
    for (int span = 0; span < kSegmentSpans; ++span) {
      if (accumulate) load_vec(old[span], e_.out.codes, type, span, 0);
    }
    for_each_span<kSegmentSpans>([&](int span, int32_t col, int count) {
      to_vec(acc[span], accumulate ? kF32 : type);
      if (accumulate) {
        float values[kVecCols];
        old[span].decode(type, values);
#pragma unroll
        for (int i = 0; i < kVecCols; ++i) acc[span][i] += values[i];
      }
      store_vec<kTensorCores>(e_.out.codes, type, row_, col, count, acc[span]);
    });
  }

  // A quad's pairs of f32 fill whole sectors as tensor cores leave them, so they are not traded.
  DEVICE void store_f32(SegmentAcc<kSegmentSpans>& acc, bool accumulate) const {
    if (!kTensorCores) return store_acc(acc, kF32, accumulate);
    constexpr int kPairs = kHalfCols / kVecCols;
    float2* const first =
        reinterpret_cast<float2*>(element<float>(e_.out.codes, row_, col_)) + quad_lane_;
    const int count = count_from(col_);
    float2 old[kPairs] = {};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (accumulate && i * kVecCols < count) old[i] = first[i * kQuad];
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float* const pair = acc[i / kQuad] + i % kQuad * 2;
      if (i * kVecCols < count) __stwb(first + i * kQuad, {pair[0] + old[i].x, pair[1] + old[i].y});
    }
  }

  // A segment is one block of 1x128.
  DEVICE void store_quantized(SegmentAcc<kSegmentSpans>& values) const {
    float largest = 0.0f;
#pragma unroll
    for (auto& vec : values) largest = larger_magnitude(largest, largest_magnitude<kVecCols>(vec));
    const Scale scale =
        choose_scale<f32>(largest_of_lanes<kQuad>(largest), e4m3::kLargest, e_.out.scales);
    if (leads_quad()) ScaleRef(e_.out.scales, row_, col_).store(scale.stored);
    for_each_span<kSegmentSpans>([&](int span, int32_t col, int count) {
#pragma unroll
      for (float& value : values[span]) value *= scale.multiplier;
      store_vec_as<e4m3, kTensorCores>(e_.out.codes, row_, col, count, values[span]);
    });
  }

  const EpilogueArg& e_;
  int32_t n_;
  int32_t group_;
  int64_t row_;
  int32_t col_;
  int quad_lane_;
  bool has_row_;
};

// Finishes 16 rows of tensor-core accumulators, which are four for each 8 columns. `row` and `col`
// count within the tile. With an activation, the first half of the accumulators is the gate and the
// second is up.
template <class Traits, int kCount>
DEVICE void finish_fragments(const GemmParams& p, const GemmTile& tile, int row, int col,
                             const float (&acc)[kCount]) {
  constexpr int kSpanAccSize = 2 * kVecCols, kSpans = kCount / kSpanAccSize;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (tile.m + row + 8 * lower >= tile.m_end) break;
    const int own_row = row + 8 * lower + fresh_thread_index() % kWarpSize / kQuad;
    const auto take = [&](auto& segment, int first_span) {
#pragma unroll
      for (int i = 0; i < sizeof segment / sizeof(float); ++i) {
        segment[i / kVecCols][i % kVecCols] =
            acc[first_span * kSpanAccSize + i / 2 * 4 + 2 * lower + i % 2];
      }
    };
    if constexpr (Traits::kEpilogue == kActivation) {
      SegmentAcc<kSpans / 2> gates, ups;
      take(gates, 0);
      take(ups, kSpans / 2);
      SegmentEpilogue<true>(p, kActivation, tile, own_row, col)
          .template activation<Traits::kFp8>(gates, ups);
    } else {
#pragma unroll
      for (int span = 0; span < kSpans; span += kSegmentSpans) {
        SegmentAcc<kSegmentSpans> own;
        take(own, span);
        const SegmentEpilogue<true> segment(p, Traits::kEpilogue, tile, own_row,
                                            col + span * kSpanCols);
        if constexpr (Traits::kEpilogue == kLinear) segment.linear(own);
        if constexpr (Traits::kEpilogue == kActivationGrad) segment.activation_grad(own);
        if constexpr (Traits::kEpilogue == kWeightGrad) segment.weight_grad(own);
      }
    }
  }
}

// Brings what a tile's epilogue will read into L2, so that tensor cores idle for less. A warp calls
// it, and a lane takes one 128-byte line of a row at a time.
template <class Traits>
DEVICE void prefetch_epilogue(const GemmParams& p, const GemmTile& tile) {
  constexpr int kLines = 8;
  const EpilogueArg& e = p.epilogue;
  const int lane = fresh_thread_index() % kWarpSize, line = lane % kLines;
  const int32_t end = min(tile.m + kTileRows, tile.m_end);
#pragma unroll 1
  for (int32_t row = tile.m + lane / kLines; row < end; row += kWarpSize / kLines) {
    if constexpr (Traits::kEpilogue == kActivationGrad) {
      const int32_t col = tile.n + line / 2 * 64;
      if (col < p.n) prefetch_l2(element<uint16_t>(e.pre_activation, row, line % 2 * p.n + col));
    } else if constexpr (Traits::kEpilogue == kWeightGrad) {
      const int32_t col = tile.n + line * 32;
      if (!e.accumulate || col >= p.n) return;
      prefetch_l2(element<float>(e.out.codes, int64_t{tile.group} * p.m + row, col));
    }
  }
}
