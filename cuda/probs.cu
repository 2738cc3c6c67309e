// Moving one value per slot. These kernels move little data; latency bounds them.
#include "abi/dispatch.h"
#include "tile.cuh"

// The slot that thread n of the grid looks after, if any.
struct PlannedSlot {
  uint32_t token;
  uint32_t k;
  int32_t row;
  bool live;
};

DEVICE PlannedSlot slot_of_thread(const PlanArg& plan) {
  const int64_t number = thread_in_grid();
  if (number >= plan.tokens * plan.topk) return {0, 0, -1, false};
  const uint32_t token = static_cast<uint32_t>(number) / plan.topk;
  return {token, static_cast<uint32_t>(number) - token * plan.topk, plan.slot_row[number], true};
}

// Thread n moves slot n, and clears row n if no slot has it.
template <class T>
DEVICE void slots_to_rows(const SlotsToRowsParams& p) {
  using Bits = typename T::Bits;
  check_rows(p.plan, p.num_rows, p.fault);
  const PlannedSlot slot = slot_of_thread(p.plan);
  if (slot.row >= 0 && slot.row < p.num_rows) {
    *element<Bits>(p.rows, slot.row, 0) = *element<Bits>(p.slots, slot.token, slot.k);
  }
  const int64_t row = thread_in_grid();
  if (row < p.num_rows && (row >= p.plan.capacity || p.plan.row_token[row] == kNoToken)) {
    *element<Bits>(p.rows, row, 0) = 0;
  }
}

// Thread n fills slot n, if one of this launch's pieces holds its row.
template <class T>
DEVICE void rows_to_slots(const RowsToSlotsParams& p) {
  using Bits = typename T::Bits;
  check_rows(p.plan, p.total_rows, p.fault);
  const PlannedSlot slot = slot_of_thread(p.plan);
  if (!slot.live) return;
  Bits* target = element<Bits>(p.slots, slot.token, slot.k);
  if (slot.row < 0 || slot.row >= p.total_rows) {
    if (p.fills_gaps) *target = 0;
  } else if (slot.row >= p.starts[0] && slot.row < p.starts[p.num_pieces]) {
    const int piece = find_interval(p.starts, p.num_pieces, slot.row);
    *target = *element<Bits>({p.pieces[piece], p.stride}, slot.row - p.starts[piece], 0);
  }
}

KERNEL(slots_to_rows_f32, kBlockThreads, SlotsToRowsParams) { slots_to_rows<f32>(p); }
KERNEL(slots_to_rows_bf16, kBlockThreads, SlotsToRowsParams) { slots_to_rows<bf16>(p); }
KERNEL(rows_to_slots_f32, kBlockThreads, RowsToSlotsParams) { rows_to_slots<f32>(p); }
KERNEL(rows_to_slots_bf16, kBlockThreads, RowsToSlotsParams) { rows_to_slots<bf16>(p); }

// ---- The dense forms: a warp takes a token, and lane k its slot k --------------------------

DEVICE int64_t token_of_warp() { return thread_in_grid() / kWarpSize; }

// The expert that this lane's slot names, or -1. A bad id is reported and counts as -1.
DEVICE int32_t own_expert(const DenseParams& p, int64_t token) {
  const int64_t id = lane_index() < p.topk ? load_index(p.ids, token, lane_index()) : -1;
  const bool in_range = id >= -1 && id < p.experts;
  if (!in_range) report(p.fault, kFaultOutOfRange, token, id, p.experts);
  const int32_t expert = in_range ? id : -1;
  const bool repeated = (__match_any_sync(kAllLanes, expert) & lanes_below()) && expert >= 0;
  if (repeated) report(p.fault, kFaultRepeated, token, id, p.experts);
  return repeated ? -1 : expert;
}

// Writes the token's dense row: each lane's value at its expert, and `rest` everywhere else.
template <class Bits>
DEVICE void scatter(const DenseParams& p, int64_t token, int32_t expert, Bits value, Bits rest) {
  Bits* row = element<Bits>(p.dense, token, 0);
  for (int col = lane_index(); col < p.experts; col += kWarpSize) row[col] = rest;
  __syncwarp();
  if (expert >= 0) row[expert] = value;
}

template <class T>
DEVICE void slots_to_dense(const DenseParams& p) {
  using Bits = typename T::Bits;
  const int64_t token = token_of_warp();
  if (token >= p.tokens) return;
  const int32_t expert = own_expert(p, token);
  const Bits value = expert >= 0 ? *element<Bits>(p.slots, token, lane_index()) : 0;
  scatter<Bits>(p, token, expert, value, 0);
}

template <class T>
DEVICE void dense_to_slots(const DenseParams& p) {
  using Bits = typename T::Bits;
  const int64_t token = token_of_warp();
  if (token >= p.tokens) return;
  const int32_t expert = own_expert(p, token);
  const Bits value = expert >= 0 ? *element<Bits>(p.dense, token, expert) : 0;
  if (lane_index() < p.topk) *element<Bits>(p.slots, token, lane_index()) = value;
}

KERNEL(slots_to_dense_f32, kBlockThreads, DenseParams) { slots_to_dense<f32>(p); }
KERNEL(slots_to_dense_bf16, kBlockThreads, DenseParams) { slots_to_dense<bf16>(p); }
KERNEL(dense_to_slots_f32, kBlockThreads, DenseParams) { dense_to_slots<f32>(p); }
KERNEL(dense_to_slots_bf16, kBlockThreads, DenseParams) { dense_to_slots<bf16>(p); }

KERNEL(multihot, kBlockThreads, DenseParams) {
  const int64_t token = token_of_warp();
  if (token < p.tokens) scatter<int32_t>(p, token, own_expert(p, token), 1, 0);
}

KERNEL(rowmap, kBlockThreads, DenseParams) {
  const int64_t token = token_of_warp();
  if (token >= p.tokens) return;
  const int32_t row = lane_index() < p.topk ? load_index(p.ids, token, lane_index()) : -1;
  scatter<int32_t>(p, token, row >= 0 ? p.row_expert[row] : -1, row, -1);
}
