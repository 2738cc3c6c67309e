// The GEMM of sm_90a. One block stays on each multiprocessor, with three warpgroups: a producer
// that fills a ring of stages, and two consumers that each sum 64 rows of a 128x256 tile. The
// producer runs ahead into the next tile while they finish one. Bound by the tensor cores.
//
// Each warp of the producer owns one stage. It loads by TMA what lies in one piece, and by cp.async
// what is gathered or needs zeros inside the matrix. It can then simply wait for its copies and
// fence them, while the other three stages are in flight.
//
// The producer is also the watchdog: its waits are bounded, and it stays until the consumers have
// given back every stage. They cannot trap themselves, or ptxas would ignore their extra registers.
#pragma once

#include "../ptx/barrier.cuh"
#include "../ptx/wgmma.cuh"
#include "finish.cuh"
#include "stage.cuh"

constexpr int kStages = kWgmmaStages;
constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;
static_assert(kStages * kWarpSize == kWarpgroupThreads, "a producer warp for each stage");
static_assert(kWarpgroupThreads * kProducerRegisters + kTileThreads * kConsumerRegisters <=
                  65536 / kWgmmaThreads / 8 * 8 * kWgmmaThreads,
              "the consumers can take only the registers that the producer gives up");

struct SharedStorage {
  uint8_t boxes[kStages][kStageBytes];
  StageScales scales[kStages];
  // The tile that each stage belongs to. After the last, the group is negative.
  GemmTile tiles[kStages];
  // The tile that each warp of the producer has come to, which has too few registers for it.
  GemmTile cursors[kStages];
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

// The swizzle works on address bits.
constexpr uint32_t kSwizzleBytes = 1024;
static_assert(sizeof(SharedStorage) + kSwizzleBytes <= kWgmmaSharedBytes);

// A count of the stages that have passed.
struct PipelineState {
  uint32_t count = 0;

  DEVICE uint32_t stage() const { return count % kStages; }
  DEVICE uint32_t parity() const { return count / kStages % 2; }
};

template <class Traits>
class Producer {
 public:
  DEVICE Producer(const WgmmaParams& params, SharedStorage& shared)
      : params_(params), shared_(shared) {}

  DEVICE void run() {
    const GemmParams& p = params_.gemm;
    GemmTile& tile = shared_.cursors[warp_in_block()];
    // This warp's next step, counted from the tile's first.
    int step = warp_in_block();
    for (TileScheduler scheduler;;) {
      GemmTile next;
      const bool exists = scheduler.next(p, Traits::kEpilogue, Traits::kMajorA, next);
      __syncwarp();
      if (lane_index() == 0) tile = next;
      __syncwarp();
      if (!exists) break;
      const int steps = tile.steps(Traits::kTileK) * p.passes;
#pragma unroll 1
      for (; step < steps; step += kStages) {
        fill(tile, step);
        if (step == steps - 1) prefetch_epilogue<Traits>(p, tile);
      }
      step -= steps;
    }
    if (step == 0) {
      begin(tile, 0);
      end();
    }
    wait_until_empty();
  }

 private:
  using Loader = StepLoader<Traits, kWarpSize>;

  DEVICE uint32_t full() const { return shared_address(shared_.full + warp_in_block()); }

  // A new barrier counts as having completed the phase before its first.
  DEVICE void wait_until_empty() {
    parity_ ^= 1;
    mbarrier_wait_or_trap(shared_address(shared_.empty + warp_in_block()), parity_);
  }

  DEVICE void begin(const GemmTile& tile, uint32_t tma_bytes) {
    wait_until_empty();
    if (lane_index() == 0) {
      shared_.tiles[warp_in_block()] = tile;
      mbarrier_arrive_expect(full(), tma_bytes);
    }
  }

  DEVICE void end() {
    cp_async_commit();
    cp_async_wait<0>();
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive(full());
  }

  // What TMA reads beyond the tile's rows or columns does no harm, since those sums are dropped.
  // But it fills with zeros only beyond the matrix, and the rows after a group's last lie within
  // it.
  static DEVICE bool suits_tma(const GemmOperand& x, Major major, const Loader& loader) {
    return !x.gather && !(major == kMajorMn && loader.is_ragged());
  }

  DEVICE void load_box(const GemmOperand& x, const TensorMap& map, const OperandWindow& window,
                       uint32_t to) const {
    const int32_t row = window.row < window.row_end ? window.row : x.rows;
    tma_load(to, &map, window.col * Traits::kValueBytes, row, full());
  }

  DEVICE void fill(const GemmTile& tile, int step) {
    const GemmParams& p = params_.gemm;
    const Loader loader(p, tile, step);
    float scales_of_a[kTileRows / kWarpSize];
    float scales_of_b[(kScalesOfB<Traits> + kWarpSize - 1) / kWarpSize];
    if constexpr (Traits::kFp8) {
      for_each(scales_of_a, [&](int i) { scales_of_a[i] = loader.scale_of_a(i); });
      for_each(scales_of_b, [&](int i) { scales_of_b[i] = loader.scale_of_b(i); });
    }
    const bool a_by_tma =
        Traits::kMajorA == kMajorKBlocks || suits_tma(p.a, Traits::kMajorA, loader);
    const bool b_by_tma = Traits::kMajorB != kMajorMn || suits_tma(p.b, Traits::kMajorB, loader);
    // A consumer without rows needs no box.
    const int boxes_of_a = tile.m + kBoxRows < tile.m_end ? kBoxesOfA : 1;
    const int tma_boxes_of_a = a_by_tma ? boxes_of_a : 0;
    begin(tile, (tma_boxes_of_a + b_by_tma * kBoxesOfB) * kBoxBytes);

    const uint32_t boxes = shared_address(shared_.boxes[warp_in_block()]);
    if (lane_index() == 0) {
#pragma unroll
      for (int box = 0; box < kBoxesOfA; ++box) {
        if (box >= tma_boxes_of_a) break;
        load_box(p.a, params_.a_map, loader.window_a(box * kBoxRows), boxes + box * kBoxBytes);
      }
#pragma unroll
      for (int box = 0; box < kBoxesOfB; ++box) {
        if (!b_by_tma) break;
        const uint32_t to = boxes + (kBoxesOfA + box) * kBoxBytes;
        load_box(p.b, params_.b_map, loader.window_b(box * kBoxRows), to);
      }
    }
    __syncwarp();
    if constexpr (Traits::kFp8) {
      StageScales& scales = shared_.scales[warp_in_block()];
      for_each(scales_of_a,
               [&](int i) { scales.a[i * kWarpSize + lane_index()] = scales_of_a[i]; });
      for_each(scales_of_b,
               [&](int i) { scales.b[i * kWarpSize + lane_index()] = scales_of_b[i]; });
    }
    if (!a_by_tma) loader.copy_a(boxes);
    if (!b_by_tma) loader.copy_b(boxes);
    end();
  }

  template <int kCount, class Work>
  static DEVICE void for_each(const float (&)[kCount], Work work) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) work(i);
  }

  const WgmmaParams& params_;
  SharedStorage& shared_;
  uint32_t parity_ = 0;
};

template <class Traits>
class Consumer {
 public:
  // `index` must be the same in the whole warpgroup.
  DEVICE Consumer(const GemmParams& p, SharedStorage& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  DEVICE void run() {
    for (;;) {
      wait_until_full();
      const GemmTile tile = shared_.tiles[state_.stage()];
      if (tile.group < 0) return release(state_);
      // ptxas keeps wgmmas in flight only across branches that it knows to be uniform.
      const int steps = __shfl_sync(kAllLanes, tile.steps(Traits::kTileK) * p_.passes, 0);
      if (__any_sync(kAllLanes, tile.m + index_ * kBoxRows >= tile.m_end)) {
        skip_stages(steps);
        continue;
      }
      float acc[kAccSize] = {};
      if constexpr (Traits::kFp8) {
        mainloop_e4m3(steps, acc);
      } else {
        mainloop_bf16(steps, acc);
      }
      // Reading the tile again frees its registers for the loop.
      const PipelineState last = {state_.count - 1};
      const GemmTile same = shared_.tiles[last.stage()];
      release(last);
      finish_fragments<Traits>(p_, same, first_row(), 0, acc);
    }
  }

 private:
  static constexpr int kAccSize = kBoxRows * kTileCols / kWarpgroupThreads;
  // A wgmma is 32 bytes deep.
  static constexpr int kMmasAlongK = kBoxRowBytes / 32;

  static DEVICE int first_row() {
    return (fresh_thread_index() - kWarpgroupThreads) / kWarpSize * 16;
  }

  DEVICE void wait_until_full() const {
    mbarrier_wait(shared_address(shared_.full + state_.stage()), state_.parity());
  }

  DEVICE void release(PipelineState state) const {
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive(shared_address(shared_.empty + state.stage()));
  }

  // The operand that starts at `box`, for one of the wgmmas of the current stage.
  DEVICE uint64_t descriptor(Major major, int box, int mma_k) const {
    const uint32_t along_k = major == kMajorMn ? 16 * kBoxRowBytes : 32;
    const uint32_t address = shared_address(shared_.boxes[state_.stage()]) + box * kBoxBytes;
    // The address is the lowest field, in units of 16 bytes.
    return wgmma_descriptor(address, major == kMajorMn ? kBoxBytes : 0) + mma_k * along_k / 16;
  }

  DEVICE void skip_stages(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++state_.count) {
      wait_until_full();
      release(state_);
    }
  }

  // Both loops leave the last stage to be released. Here, one stage's wgmmas stay in flight while
  // the next one's are issued.
  DEVICE void mainloop_bf16(int steps, float (&acc)[kAccSize]) {
    fence_registers(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++state_.count) {
      wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasAlongK; ++i) {
        wgmma_bf16<Traits::kMajorA == kMajorMn, Traits::kMajorB == kMajorMn>(
            acc, descriptor(Traits::kMajorA, index_, i), descriptor(Traits::kMajorB, kBoxesOfA, i));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release({state_.count - 1});
    }
    wgmma_wait<0>();
    fence_registers(acc);
  }

  // Registers hold the partial sums of half a tile. While one consumer promotes them, the other has
  // the tensor cores.
  DEVICE void mainloop_e4m3(int steps, float (&acc)[kAccSize]) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++state_.count) {
      wait_until_full();
      const StageScales& scales = shared_.scales[state_.stage()];
      const int row = first_row() + lane_index() / kQuad;
      const float row_scales[2] = {scales.a[row], scales.a[row + 8]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int box = kBoxesOfA + half * kBoxesOfB / 2;
        float partials[kAccSize / 2];
        wgmma_fence();
        wgmma_e4m3<false>(partials, descriptor(kMajorK, index_, 0), descriptor(kMajorK, box, 0));
#pragma unroll
        for (int i = 1; i < kMmasAlongK; ++i) {
          wgmma_e4m3<true>(partials, descriptor(kMajorK, index_, i), descriptor(kMajorK, box, i));
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(partials);
#pragma unroll
        for (int i = 0; i < kAccSize / 2; i += 4) {
          promote<Traits>(scales, row_scales, half * kHalfCols + 2 * i, partials + i,
                          acc + half * kAccSize / 2 + i);
        }
      }
      if (step + 1 < steps) release(state_);
    }
  }

  const GemmParams& p_;
  SharedStorage& shared_;
  int index_;
  PipelineState state_;
};

template <class Traits>
DEVICE void gemm_wgmma(const WgmmaParams& params) {
  extern __shared__ __align__(16) uint8_t memory[];
  SharedStorage& shared =
      *reinterpret_cast<SharedStorage*>(memory + -shared_address(memory) % kSwizzleBytes);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      // A producer warp arrives when it begins and when it ends, and each consumer warp once.
      mbarrier_init(shared_address(shared.full + stage), 2);
      mbarrier_init(shared_address(shared.empty + stage), kTileThreads / kWarpSize);
    }
    fence_proxy_async();
  }
  __syncthreads();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == 0) {
    setmaxnreg_dec<kProducerRegisters>();
    Producer<Traits>(params, shared).run();
  } else {
    setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Traits>(params.gemm, shared, warpgroup - 1).run();
  }
}
