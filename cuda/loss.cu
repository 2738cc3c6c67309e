// The aux loss and the z-loss. A warp takes a range of tokens, one after the other. For a loss it
// leaves its partial sum in the workspace, and `loss_total` adds those up, so the order of every
// sum is fixed. The instructions for the scores bound them.
#include "abi/loss.h"
#include "padding.cuh"
#include "score.cuh"

// What a warp knows of the token at hand.
struct Token {
  int32_t number;
  int32_t sequence;
  const float* logits;
  // The live tokens of its sequence, and the sequences that have any.
  float sequence_len;
  float sequences;
};

DEVICE int partial_of_warp() { return thread_in_grid() / kWarpSize; }

// Visits the live tokens of this warp's range, in order.
template <class Visit>
DEVICE void for_each_token(const LossParams& p, Visit visit) {
  const int64_t first = int64_t{partial_of_warp()} * p.tokens_per_partial;
  const int64_t end = smaller(first + p.tokens_per_partial, p.padding.tokens);
  if (first >= end) return;
  Token token{static_cast<int32_t>(first), -1};
  token.sequences = live_sequences(p.padding);
  for (int64_t sequence_end = 0; token.number < end; ++token.number) {
    if (is_padding(p.padding.mask, token.number)) continue;
    if (token.number >= sequence_end) {
      token.sequence = token.number / p.padding.sequence_len;
      token.sequence_len = live_tokens(p.padding, token.sequence);
      sequence_end = int64_t{token.sequence + 1} * p.padding.sequence_len;
    }
    token.logits = element<float>(p.logits, token.number, 0);
    visit(token);
  }
}

template <class Term>
DEVICE void store_partial(const LossParams& p, Term term) {
  float sum = 0.0f;
  for_each_token(p, [&](const Token& token) { sum += term(token); });
  if (lane_index() == 0 && partial_of_warp() < p.partials) {
    p.padding.workspace->loss_partials[partial_of_warp()] = sum;
  }
}

// One block. A warp adds up 128 partials, and the first warp their sums.
KERNEL(loss_total, kLossTotalThreads, LossParams) {
  constexpr int kShare = kLossPartials / kWarpSize;
  __shared__ float sums[kWarpSize];
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kShare; i += kWarpSize) {
    const int partial = warp_in_block() * kShare + i + lane_index();
    sum += partial < p.partials ? p.padding.workspace->loss_partials[partial] : 0.0f;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) sums[warp_in_block()] = sum;
  __syncthreads();
  sum = warp_sum(sums[lane_index()]);
  if (threadIdx.x == 0) *element<float>(p.out, 0, 0) = sum;
}

DEVICE float load_count(const CountsArg& counts, int32_t sequence, int expert) {
  const int64_t at = sequence * counts.sequence_stride + expert * counts.expert_stride;
  return counts.is_i64 ? static_cast<float>(__ldg(static_cast<const int64_t*>(counts.data) + at))
                       : static_cast<float>(__ldg(static_cast<const int32_t*>(counts.data) + at));
}

// A token's share of the aux loss is `factor * mean_count`.
struct AuxTerm {
  Scorer scorer;
  float factor;
  // The mean of the experts' counts under the token's scores, and the sum that it is divided by.
  float mean_count;
  float divisor;
};

DEVICE AuxTerm aux_term(const LossParams& p, const Token& token, const SharedScores& scores) {
  const Scorer scorer = load_scores(p.score, token.logits, scores);
  float total = 0.0f, weighted = 0.0f;
  scores.for_each(
      [&](int e) { return load_count(p.counts, token.sequence, e); },
      [&](int e, float count) { total += scores[e].value, weighted += count * scores[e].value; });
  const float divisor = warp_sum(total) + kTinySum;
  const float factor = p.scale / (token.sequence_len * token.sequence_len * token.sequences);
  return {scorer, factor, warp_sum(weighted) / divisor, divisor};
}

KERNEL(aux_loss, kBlockThreads, LossParams) {
  const SharedScores scores(p.experts, p.warp_words);
  store_partial(p, [&](const Token& token) {
    const AuxTerm term = aux_term(p, token, scores);
    return term.factor * term.mean_count;
  });
}

// A term is the same for any multiple of the scores, so the softmax's total may be held fixed.
KERNEL(aux_loss_bwd, kBlockThreads, LossParams) {
  struct Inputs {
    float logit, count, dlogit;
  };
  const SharedScores scores(p.experts, p.warp_words);
  for_each_token(p, [&](const Token& token) {
    const AuxTerm term = aux_term(p, token, scores);
    const float factor = term.factor / term.divisor;
    float* dlogits = element<float>(p.out, token.number, 0);
    scores.for_each(
        [&](int e) {
          return Inputs{__ldg(token.logits + e), load_count(p.counts, token.sequence, e),
                        dlogits[e]};
        },
        [&](int e, Inputs in) {
          const float derivative = term.scorer.derivative(in.logit, scores[e].value);
          dlogits[e] = in.dlogit + factor * derivative * (in.count - term.mean_count);
        });
  });
}

KERNEL(z_loss, kBlockThreads, LossParams) {
  const SharedScores exps(p.experts, p.warp_words);
  store_partial(p, [&](const Token& token) {
    const float log_sum = load_exps(token.logits, exps).log_sum_exp();
    return p.scale / token.sequence_len * (log_sum * log_sum);
  });
}

KERNEL(z_loss_bwd, kBlockThreads, LossParams) {
  const SharedScores exps(p.experts, p.warp_words);
  for_each_token(p, [&](const Token& token) {
    const Scorer scorer = load_exps(token.logits, exps);
    const float factor =
        p.scale / token.sequence_len * (2.0f * scorer.log_sum_exp()) / scorer.sum_exp;
    float* dlogits = element<float>(p.out, token.number, 0);
    exps.for_each([&](int e) { return dlogits[e]; },
                  [&](int e, float dlogit) { dlogits[e] = dlogit + factor * exps[e].value; });
  });
}
