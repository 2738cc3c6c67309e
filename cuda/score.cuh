// The scores of one token. A warp takes the token, and lane l its experts l, l + 32 and so on.
//
// Only IEEE operations are used, and src/ops/router/score.rs does the same ones in the same order,
// so both devices choose the same experts even where two scores differ only by rounding.
#pragma once

#include "warp.cuh"

// Added to a sum of scores before dividing by it.
constexpr float kTinySum = 1e-20f;

// e^x for x <= 0, within 2 ulp.
DEVICE float exp_nonpositive(float x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer
  x = x < -110.0f ? -110.0f : x;           // the result is 0 by then; NaN passes
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = (x - n * 0.693359375f) - n * -2.12194440e-4f;
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * (r * r) + r + 1.0f;
  // 2^n in two factors, so that a subnormal result is rounded once.
  return series * __uint_as_float((__float_as_uint(shifted) + 127 + 64) << 23) * 0x1p-64f;
}

// ln(1 + x) for 0 <= x <= 1: the series of 2 atanh(s), with s = x / (2 + x) at most 1/3.
DEVICE float log1p_unit(float x) {
  const float twice_s = x / (1.0f + 0.5f * x);
  const float square = 0.25f * (twice_s * twice_s);
  float series = 0.0f;
#pragma unroll
  for (int odd = 15; odd > 1; odd -= 2) series = (series + 1.0f / odd) * square;
  return twice_s + twice_s * series;
}

// Turns a logit into its score. Only the softmax has a `max_logit` and a `sum_exp`.
struct Scorer {
  uint32_t kind;
  float max_logit, sum_exp;

  DEVICE float score(float logit) const {
    if (kind == kScoreSoftmax) return exp_nonpositive(logit - max_logit) / sum_exp;
    const float exponential = exp_nonpositive(-fabsf(logit));
    return kind == kScoreSigmoid ? sigmoid(logit, exponential)
                                 : sqrtf(fmaxf(logit, 0.0f) + log1p_unit(exponential));
  }

  // The derivative of a score by its own logit, with the softmax's total held fixed.
  DEVICE float derivative(float logit, float score) const {
    if (kind == kScoreSoftmax) return score;
    const float exponential = exp_nonpositive(-fabsf(logit));
    if (kind == kScoreSigmoid) return exponential / ((1.0f + exponential) * (1.0f + exponential));
    return score == 0.0f ? 0.0f : sigmoid(logit, exponential) / (2.0f * score);
  }

  // Of a softmax. The total is at least 1, and is split into 2^n and a factor below 2.
  DEVICE float log_sum_exp() const {
    const int n = static_cast<int>(__float_as_uint(sum_exp) >> 23) - 127;
    const float factor = sum_exp * __uint_as_float(static_cast<uint32_t>(127 - n) << 23);
    return max_logit + (n * 0.693147182f + log1p_unit(factor - 1.0f));
  }

  // `exponential` is e^-|logit|.
  static DEVICE float sigmoid(float logit, float exponential) {
    return (logit >= 0.0f ? 1.0f : exponential) / (1.0f + exponential);
  }
};

// One word for each expert, in a warp's own shared memory. A gap after every 32 keeps the experts
// of one lane in different banks, and so too ranges of experts that lanes read side by side.
struct SharedScores {
  union Cell {
    float value;
    uint32_t key;
  };
  Cell* cells;
  int experts;

  DEVICE SharedScores(int experts, int warp_words) : experts(experts) {
    extern __shared__ Cell block_cells[];
    cells = block_cells + warp_in_block() * warp_words;
  }

  DEVICE Cell& operator[](uint32_t expert) const { return cells[expert + expert / kWarpSize]; }

  // The rest of the warp's memory.
  DEVICE Cell* end() const { return &(*this)[experts]; }

  // Calls `use(e, load(e))` for this lane's experts in ascending order, with the loads of 256
  // experts in flight at once.
  template <class Load, class Use>
  DEVICE void for_each(Load load, Use use) const {
    constexpr int kBatch = 8;
    for (int base = 0; base < experts; base += kBatch * kWarpSize) {
      const int first = base + lane_index();
      decltype(load(0)) loaded[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < experts) loaded[i] = load(first + i * kWarpSize);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < experts) use(first + i * kWarpSize, loaded[i]);
      }
    }
  }

  template <class Use>
  DEVICE void for_each(Use use) const {
    for_each([&](int e) { return (*this)[e].value; }, use);
  }
};

// Leaves e^(logit - max_logit) in `row`.
DEVICE Scorer load_exps(const float* logits, const SharedScores& row) {
  float max_logit = -INFINITY, sum_exp = 0.0f;
  row.for_each(
      [&](int e) { return __ldg(logits + e); },
      [&](int e, float logit) { row[e].value = logit, max_logit = fmaxf(max_logit, logit); });
  max_logit = value_of(__reduce_max_sync(kAllLanes, key_of(max_logit)));
  row.for_each(
      [&](int e, float logit) { sum_exp += row[e].value = exp_nonpositive(logit - max_logit); });
  return {kScoreSoftmax, max_logit, warp_sum(sum_exp)};
}

// Leaves the scores in `row`.
DEVICE Scorer load_scores(uint32_t kind, const float* logits, const SharedScores& row) {
  if (kind == kScoreSoftmax) {
    const Scorer scorer = load_exps(logits, row);
    row.for_each([&](int e, float exponential) { row[e].value = exponential / scorer.sum_exp; });
    return scorer;
  }
  const Scorer scorer{kind};
  row.for_each([&](int e) { return __ldg(logits + e); },
               [&](int e, float logit) { row[e].value = scorer.score(logit); });
  return scorer;
}
