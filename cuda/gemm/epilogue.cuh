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

  // out = (acc * scale + out + bias) * row weight.
  DEVICE void linear(SegmentAcc<kSegmentSpans>& acc) const {
    if (e_.scale != 1.0f) multiply(acc, e_.scale);
    add_old(acc, e_.out.codes, e_.out_type, 0);
    add_bias(acc, 0);
    if (e_.row_weights.data) multiply(acc, row_weight());
    if (e_.out_type == kF32) return store_f32(acc, false);
    store_acc(acc, kBf16);
  }

  DEVICE void weight_grad(SegmentAcc<kSegmentSpans>& acc) const { store_f32(acc, e_.accumulate); }

  // out = activation(acc + pre-activation + bias), with the row weight. `ups` is left alone unless
  // the activation is gated. Only a whole segment can be quantised.
  template <bool kMayBeFp8, int kSpans>
  DEVICE void activation(SegmentAcc<kSpans>& gates, SegmentAcc<kSpans>& ups) const {
    static_assert(!kMayBeFp8 || kSpans == kSegmentSpans);
    const bool is_fp8 = kMayBeFp8 && e_.out_type == kE4m3;
    const uint32_t type = activation_type();
    const float weight = row_weight();
    const bool is_gated = e_.activation.is_gated;
    add_old(gates, e_.pre_activation, type, 0);
    add_bias(gates, 0);
    if (is_gated) {
      add_old(ups, e_.pre_activation, type, n_);
      add_bias(ups, n_);
    }
    SegmentAcc<kSpans> out = {};
    for_each_span<kSpans>([&](int span, int32_t col, int count) {
      to_vec(gates[span], type);
      if (is_gated) to_vec(ups[span], type);
      if (e_.pre_activation.data) {
        store_vec<kTensorCores>(e_.pre_activation, type, row_, col, count, gates[span]);
        store_vec<kTensorCores>(e_.pre_activation, type, row_, n_ + col, up_count(count),
                                ups[span]);
      }
      with_row_activation(e_.activation, weight, [&](const auto& activation) {
#pragma unroll
        for (int i = 0; i < kVecCols; ++i) {
          const float value = activation.activate(gates[span][i], ups[span][i]);
          out[span][i] = !kMayBeFp8 || is_live(i, count) ? value : 0.0f;
        }
      });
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
      const int32_t col = vec_col(span);
      ups[span].load(e_.pre_activation, type, row_, n_ + col, up_count(count_from(col)));
    };
    load(0);
    add_old(acc, e_.activated, type, 0);
    float dweight = 0.0f;
    for_each_span<kSegmentSpans>([&](int span, int32_t col, int count) {
      float gate[kVecCols], up[kVecCols], activated[kVecCols];
      if (span + 1 < kSegmentSpans) load(span + 1);
      to_vec(acc[span], type);
      gates[span].decode(type, gate);
      ups[span].decode(type, up);
      with_row_activation(e_.activation, weight, [&](const auto& activation) {
#pragma unroll
        for (int i = 0; i < kVecCols; ++i) {
          const ActivationGrads grads =
              activation.differentiate(gate[i], up[i], acc[span][i], is_live(i, count), dweight);
          gate[i] = grads.dgate;
          up[i] = grads.dup;
          activated[i] = grads.y;
        }
      });
      store_vec<kTensorCores>(e_.out.codes, type, row_, col, count, gate);
      store_vec<kTensorCores>(e_.out.codes, type, row_, n_ + col, up_count(count), up);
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

  // The same for up, where the gate has `count`.
  DEVICE int up_count(int count) const { return e_.activation.is_gated ? count : 0; }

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

  static DEVICE void multiply(SegmentAcc<kSegmentSpans>& acc, float factor) {
#pragma unroll
    for (int i = 0; i < kHalfCols / kQuad; ++i) acc[i / kVecCols][i % kVecCols] *= factor;
  }

  // If the epilogue accumulates, adds what a matrix holds from column `skip` on. A lane loads only
  // where it stores later.
  template <int kSpans>
  DEVICE void add_old(SegmentAcc<kSpans>& acc, const MatrixArg& matrix, uint32_t type,
                      int32_t skip) const {
    if (!e_.accumulate) return;
    if (kTensorCores && type == kF32) {
      float2 old[kSpans * kQuad] = {};
      load_pairs(old, pairs_of(matrix, skip), true);
#pragma unroll
      for (int i = 0; i < kSpans * kQuad; ++i) {
        acc[i / kQuad][i % kQuad * 2] += old[i].x;
        acc[i / kQuad][i % kQuad * 2 + 1] += old[i].y;
      }
      return;
    }
    if (kTensorCores) type = kBf16;
    LoadedVec<kTensorCores> old[kSpans];
#pragma unroll
    for (int span = 0; kTensorCores && span < kSpans; ++span)
      load_vec(old[span], matrix, type, span, skip);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      float values[kVecCols];
      // Unaligned vectors take twice the registers, so they are loaded one by one.
      if (!kTensorCores) load_vec(old[span], matrix, type, span, skip);
      from_vec(old[span], type, values);
#pragma unroll
      for (int i = 0; i < kVecCols; ++i) acc[span][i] += values[i];
    }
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
    if (type != kBf16) return;
    uint32_t words[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) words[i] = bf16::encode(acc + 2 * i);
    trade_and_decode(words, acc);
  }

  // The reverse: the values of a vector as the accumulators lie.
  static DEVICE void from_vec(const LoadedVec<kTensorCores>& vec, uint32_t type, float* values) {
    if (!kTensorCores) return vec.decode(type, values);
    uint32_t words[kQuad] = {vec.word(0), vec.word(1), vec.word(2), vec.word(3)};
    trade_and_decode(words, values);
  }

  static DEVICE void trade_and_decode(uint32_t (&words)[kQuad], float* values) {
    if (kTensorCores) transpose_in_quad(words);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) bf16::decode(words[i], values + 2 * i);
  }

  DEVICE void store_acc(SegmentAcc<kSegmentSpans>& acc, uint32_t type) const {
    for_each_span<kSegmentSpans>([&](int span, int32_t col, int count) {
      to_vec(acc[span], type);
      store_vec<kTensorCores>(e_.out.codes, type, row_, col, count, acc[span]);
    });
  }

  // A quad's pairs of f32 fill whole sectors as tensor cores leave them, so they are not traded.
  // The lane has every fourth pair from this one on.
  DEVICE float2* pairs_of(const MatrixArg& matrix, int32_t skip) const {
    return reinterpret_cast<float2*>(element<float>(matrix, row_, skip + col_)) + quad_lane_;
  }

  template <int kPairs>
  DEVICE void load_pairs(float2 (&pairs)[kPairs], const float2* first, bool loads) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (loads && i * kVecCols < count_from(col_)) pairs[i] = first[i * kQuad];
    }
  }

  // Only tensor cores' wgrad accumulates here.
  DEVICE void store_f32(SegmentAcc<kSegmentSpans>& acc, bool accumulate) const {
    if (!kTensorCores) return store_acc(acc, kF32);
    constexpr int kPairs = kHalfCols / kVecCols;
    float2* const first = pairs_of(e_.out.codes, 0);
    const int count = count_from(col_);
    float2 old[kPairs] = {};
    load_pairs(old, first, accumulate);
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
