// The top-k router, its replay and its gradient. A warp takes a token, whose scores and keys wait
// in shared memory, and lane k takes slot k. They move little data: their instructions bound them.
#include "abi/router.h"
#include "padding.cuh"
#include "score.cuh"
#include "slots.cuh"

// Lies below every key, that of NaN included.
constexpr uint32_t kIneligible = 0;

// The best packed score below `bound` among `count` experts that lie `step` apart and before `end`,
// or 0.
DEVICE PackedScoreIndex best_below(PackedScoreIndex bound, const SharedScores& keys, int first,
                                   int count, int step, int end) {
  PackedScoreIndex best = 0;
  for (int i = 0, e = first; i < count; ++i, e += step) {
    const PackedScoreIndex packed = e < end ? pack_score_index(keys[e].key, e) : 0;
    if (packed < bound && packed > best) best = packed;
  }
  return best;
}

// The sum of the `rated_by` best keys of a subwarp, each of whose lanes has `count` experts from
// `first` on, as far as they lie before `end`.
DEVICE float score_group(const SharedScores& keys, int rated_by, int subwarp, int first, int count,
                         int end) {
  float group_score = 0.0f;
  if (rated_by <= 2) {
    // One pass finds both, and it does not matter whose they are.
    uint32_t best = 0, second = 0;
    const auto offer = [&](uint32_t key) {
      second = max(second, min(best, key));
      best = max(best, key);
    };
    for (int i = 0; i < count; ++i) offer(first + i < end ? keys[first + i].key : 0);
    for (int step = subwarp / 2; step > 0; step /= 2) {
      second = max(second, __shfl_xor_sync(kAllLanes, second, step));
      offer(__shfl_xor_sync(kAllLanes, best, step));
    }
    group_score += value_of(best);
    return rated_by == 2 ? group_score + value_of(second) : group_score;
  }
  PackedScoreIndex best = ~PackedScoreIndex{0};
  for (int n = 0; n < rated_by; ++n) {
    best = best_below(best, keys, first, count, 1, end);
    for (int step = subwarp / 2; step > 0; step /= 2) {
      best = max(best, __shfl_xor_sync(kAllLanes, best, step));
    }
    group_score += value_of(key_in(best));
  }
  return group_score;
}

// Makes the experts of all but the best groups ineligible. A subwarp takes a group, and each of its
// lanes a range of the group's experts. Shared memory: one word per group after the keys.
DEVICE void keep_best_groups(const ExpertGroupsArg& groups, const SharedScores& keys) {
  const int subwarp = 1 << groups.log2_subwarp, sublane = lane_index() & (subwarp - 1);
  const int share = (groups.size + subwarp - 1) >> groups.log2_subwarp;
  const auto for_each_group = [&](auto visit) {
    __syncwarp();
    for (int base = 0; base < groups.count; base += kWarpSize >> groups.log2_subwarp) {
      const int group = base + (lane_index() >> groups.log2_subwarp);
      const int first = group * groups.size + sublane * share;
      visit(group, first, min(first + share, min(group + 1, groups.count) * groups.size));
    }
  };
  SharedScores::Cell* group_scores = keys.end();

  for_each_group([&](int group, int first, int end) {
    const float group_score = score_group(keys, groups.rated_by, subwarp, first, share, end);
    if (sublane == 0 && group < groups.count) group_scores[group].key = key_of(group_score);
  });

  for_each_group([&](int group, int first, int end) {
    if (first >= end) return;
    const PackedScoreIndex own = pack_score_index(group_scores[group].key, group);
    int better = 0;
    for (int other = 0; other < groups.count; ++other) {
      better += pack_score_index(group_scores[other].key, other) > own;
    }
    if (better < groups.kept) return;
    for (int i = 0; i < share; ++i) {
      if (first + i < end) keys[first + i].key = kIneligible;
    }
  });
}

// Gives lane k the expert of the k-th best key. Each lane offers the best of its own experts, and
// after a round the whole warp looks for the next offer of the lane that won.
DEVICE int select_in_rounds(const SharedScores& keys, int topk) {
  const int lane = lane_index();
  const auto best_from = [&](PackedScoreIndex bound, int first, int step) {
    return best_below(bound, keys, first, (keys.experts + step - 1) / step, step, keys.experts);
  };
  __syncwarp();
  PackedScoreIndex offer = best_from(~PackedScoreIndex{0}, lane, kWarpSize);
  int chosen = 0;
#pragma unroll 1
  for (int k = 0; k < topk; ++k) {
    const PackedScoreIndex best = warp_best(offer);
    const int winner = index_in(best) % kWarpSize;
    const PackedScoreIndex next =
        warp_best(best_from(best, winner + lane * kWarpSize, kWarpSize * kWarpSize));
    if (lane == winner) offer = next;
    if (lane == k) chosen = index_in(best);
  }
  return chosen;
}

// The same, and sooner if the sizes are constants. K lanes have a key that reaches the K-th best of
// the lanes' best keys, so no lesser key is chosen. Unless many are equal, few are left, and each
// gets a lane that finds its rank.
DEVICE int select_from_candidates(const SharedScores& keys, int topk) {
  struct Candidates {
    PackedScoreIndex packed_scores[kWarpSize];
    int by_rank[kWarpSize];
  };
  __shared__ Candidates lists[kBlockWarps];
  Candidates& list = lists[warp_in_block()];
  const auto key_at = [&](int e) { return keys[e].key; };
  __syncwarp();

  uint32_t own_best = 0, least = 0;
  keys.for_each(key_at, [&](int, uint32_t key) { own_best = max(own_best, key); });
  for (int k = 0; k < topk; ++k) {
    least = __reduce_max_sync(kAllLanes, own_best);
    if (own_best == least) own_best = 0;
  }
  least = max(least, kIneligible + 1);

  int own = 0;
  keys.for_each(key_at, [&](int, uint32_t key) { own += key >= least; });
  const int through = inclusive_sum(own), listed = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  if (listed > kWarpSize) return select_in_rounds(keys, topk);
  PackedScoreIndex* next = list.packed_scores + through - own;
  keys.for_each(key_at, [&](int e, uint32_t key) {
    if (key >= least) *next++ = pack_score_index(key, e);
  });
  if (lane_index() >= listed) list.packed_scores[lane_index()] = 0;
  __syncwarp();

  const PackedScoreIndex packed = list.packed_scores[lane_index()];
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < listed; first += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rank += list.packed_scores[first + i] > packed;
  }
  if (lane_index() < listed) list.by_rank[rank] = index_in(packed);
  __syncwarp();
  return lane_index() < topk ? list.by_rank[lane_index()] : 0;
}

// Adds up the first `topk` lanes, in order.
DEVICE float sum_of_slots(float value, int topk) {
  float sum = 0.0f;
  for (int k = 0; k < topk; ++k) sum += __shfl_sync(kAllLanes, value, k);
  return sum;
}

// What normalizing divides the scores of a token's slots by.
struct Divisor {
  float value;
  // Whether it is the least allowed, and so does not depend on the scores.
  bool clamped;

  DEVICE Divisor(const RouterInput& in, float score, int topk) {
    const float sum = sum_of_slots(score, topk) + in.norm_epsilon;
    clamped = sum < in.norm_min;
    value = clamped ? in.norm_min : sum;
  }
};

// Lane k turns the score of slot k into its weight.
DEVICE float weight_of(const RouterInput& in, float score, int topk) {
  if (in.normalize) score /= Divisor(in, score, topk).value;
  return score * in.scale;
}

template <bool kConstantSizes = true>
DEVICE void route(const RouterParams& p, uint32_t score, int experts, int topk,
                  const ExpertGroupsArg& groups) {
  const RouterInput& in = p.input;
  const int64_t token = thread_in_grid() / kWarpSize;
  if (token >= in.tokens) return;
  int expert = -1;
  float weight = 0.0f;

  if (!is_padding(in.padding, token)) {
    const float* logits = element<float>(in.logits, token, 0);
    const SharedScores row(experts, in.warp_words);
    const Scorer scorer = load_scores(score, logits, row);
    row.for_each([&](int e) { return p.bias.data ? __ldg(element<float>(p.bias, e, 0)) : 0.0f; },
                 [&](int e, float bias) { row[e].key = key_of(row[e].value + bias); });
    if (groups.count > 0) keep_best_groups(groups, row);
    expert = kConstantSizes ? select_from_candidates(row, topk) : select_in_rounds(row, topk);

    // The weights come from the scores, never from the keys.
    weight = weight_of(in, scorer.score(__ldg(logits + expert)), topk);
  }
  if (lane_index() < topk) {
    *element<int32_t>(p.ids, token, lane_index()) = expert;
    *element<float>(p.weights, token, lane_index()) = weight;
  }
}

// The most common sizes, such as those of DeepSeek-V3 and Qwen3, get copies of the code in which
// they are constants, so that loops unroll and bounds checks vanish.
KERNEL(router, kBlockThreads, RouterParams) {
  const uint32_t score = p.input.score;
  const int experts = p.input.experts, topk = p.input.topk;
  const ExpertGroupsArg& groups = p.groups;
  if (topk == 8 && experts == 256 && score == kScoreSigmoid && groups.count == 8 &&
      groups.rated_by == 2) {
    route(p, kScoreSigmoid, 256, 8, {8, 32, groups.kept, 2, 2});
  } else if (topk == 8 && experts == 256 && groups.count == 0) {
    route(p, score, 256, 8, {});
  } else if (topk == 8 && experts == 128 && score == kScoreSoftmax && groups.count == 0) {
    route(p, kScoreSoftmax, 128, 8, {});
  } else {
    route<false>(p, score, experts, topk, groups);
  }
}

// The row of `recorded` that holds a token's ids, or -1 for padding and for a bad token id.
DEVICE int64_t recorded_row(const RouterReplayParams& p, int64_t token) {
  if (is_padding(p.input.padding, token)) return -1;
  if (!p.token_ids.matrix.data) return token;
  const int64_t token_id = load_index(p.token_ids, token, 0);
  if (0 <= token_id && token_id < p.vocabulary) return token_id;
  report(p.token_fault, kFaultOutOfRange, token, token_id, p.vocabulary);
  return -1;
}

// Only the softmax reads more than K logits.
KERNEL(router_replay, kBlockThreads, RouterReplayParams) {
  const RouterInput& in = p.input;
  const int64_t token = thread_in_grid() / kWarpSize;
  if (token >= in.tokens) return;
  const int lane = lane_index();
  int expert = -1;
  float weight = 0.0f;

  if (const int64_t row = recorded_row(p, token); row >= 0) {
    const int64_t id = lane < in.topk ? load_index(p.recorded.index, row, lane) : -1;
    const float* logits = element<float>(in.logits, token, 0);
    const Scorer scorer = in.score == kScoreSoftmax
                              ? load_exps(logits, SharedScores(in.experts, in.warp_words))
                              : Scorer{in.score};
    expert = check_id(id, row, lane, in.experts, p.recorded.fault).expert;
    weight = weight_of(in, expert >= 0 ? scorer.score(__ldg(logits + expert)) : 0.0f, in.topk);
  }
  if (lane < in.topk) {
    *element<int32_t>(p.ids, token, lane) = expert;
    *element<float>(p.weights, token, lane) = expert >= 0 ? weight : 0.0f;
  }
}

// Writes the whole row as if no expert were chosen, and then the chosen ones. Only the softmax
// reads more than K logits.
KERNEL(router_bwd, kBlockThreads, RouterBwdParams) {
  const RouterInput& in = p.input;
  const int64_t token = thread_in_grid() / kWarpSize;
  if (token >= in.tokens) return;
  const int lane = lane_index();
  const float* logits = element<float>(in.logits, token, 0);
  float* dlogits = element<float>(p.dlogits, token, 0);

  const bool padding = is_padding(in.padding, token), coupled = in.score == kScoreSoftmax;
  if (padding || !coupled) {
    for (int e = lane; e < in.experts; e += kWarpSize) dlogits[e] = 0.0f;
  }
  if (padding) return;

  const int64_t id = lane < in.topk ? load_index(p.ids.index, token, lane) : -1;
  const SharedScores row(in.experts, in.warp_words);
  const Scorer scorer = coupled ? load_scores(kScoreSoftmax, logits, row) : Scorer{in.score};
  const int expert = check_id(id, token, lane, in.experts, p.ids.fault).expert;
  const bool chosen = expert >= 0;
  const float logit = chosen ? __ldg(logits + expert) : 0.0f;
  const float score = chosen ? scorer.score(logit) : 0.0f;

  float dscore = chosen ? in.scale * __ldg(element<float>(p.dweights, token, lane)) : 0.0f;
  if (in.normalize) {
    const Divisor divisor(in, score, in.topk);
    const float mean = sum_of_slots(dscore * (score / divisor.value), in.topk);
    dscore = (divisor.clamped ? dscore : dscore - mean) / divisor.value;
  }
  if (coupled) {
    const float mean = sum_of_slots(chosen ? dscore * score : 0.0f, in.topk);
    row.for_each([&](int e, float other) { dlogits[e] = (0.0f - mean) * other; });
    dscore -= mean;
  }
  __syncwarp();
  if (chosen) dlogits[expert] = dscore * scorer.derivative(logit, score);
}
