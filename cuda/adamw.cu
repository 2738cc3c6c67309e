// An optimizer's step. Each kernel first looks at the gradient norm, and does nothing if that is
// not finite, so the host never has to ask.
#include "abi/adamw.h"
#include "tile.cuh"

DEVICE bool is_skipped(const float* clip) { return clip && !(__ldg(clip) < INFINITY); }

// A warp updates a tile. Bound by memory: 30 bytes an element for bf16 weights and f32 moments.
template <class W, class M, bool kWide>
DEVICE void adamw(const AdamwParams& p) {
  using L = TileLayout<f32, f32, kWide, kAdamwTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid || is_skipped(p.clip)) return;
  const float factor = p.clip ? __ldg(p.clip + 1) : 1.0f;
  const float step_size = p.learning_rate / (1.0f - __ldg(p.powers));
  const float bias_correction = 1.0f / sqrtf(1.0f - __ldg(p.powers + 1));

  const TileRef<f32> master(p.master, tile.row, tile);
  const TileRef<M> moment1(p.moment1, tile.row, tile), moment2(p.moment2, tile.row, tile);
  const Fragment<L, f32> g_bits(TileRef<f32>(p.gradient, tile.row, tile)), w_bits(master);
  const Fragment<L, M> m_bits(moment1), v_bits(moment2);
  // A tile of no rows loads nothing.
  const bool follows = kBytes<W> != kBytes<f32> && p.follow_weight;
  const Fragment<L, W> stored_bits(TileRef<W>(p.weight, tile.row, tile.col, follows, tile.cols));
  issue_loads(tile.cols);
  float g[L::kValues], w[L::kValues], m[L::kValues], v[L::kValues];
  g_bits.decode(g);
  w_bits.decode(w);
  m_bits.decode(m);
  v_bits.decode(v);
  if (follows) {
    float stored[L::kValues];
    stored_bits.decode(stored);
#pragma unroll
    for (int i = 0; i < L::kValues; ++i) {
      const float pair[] = {0.0f, w[i]};
      if (bf16::encode(pair) != __float_as_uint(stored[i])) w[i] = stored[i];
    }
  }
#pragma unroll
  for (int i = 0; i < L::kValues; ++i) {
    const float clipped = g[i] * factor;
    m[i] = m[i] * p.beta1 + clipped * (1.0f - p.beta1);
    v[i] = v[i] * p.beta2 + clipped * clipped * (1.0f - p.beta2);
    w[i] = w[i] * p.decay_factor - m[i] / (sqrtf(v[i]) * bias_correction + p.epsilon) * step_size;
  }
  store_tile<L>(moment1, m);
  store_tile<L>(moment2, v);
  store_tile<L>(master, w);
  if constexpr (kBytes<W> != kBytes<f32>) store_tile<L>(TileRef<W>(p.weight, tile.row, tile), w);
}

FLOAT_PAIR_KERNELS(adamw, AdamwParams)

// A thread for each row of powers, and at least one for the count.
KERNEL(advance_betas, kBlockThreads, AdvanceParams) {
  const int64_t row = thread_in_grid();
  if (is_skipped(p.clip)) return;
  if (row == 0 && p.steps) ++*p.steps;
  if (row >= p.rows) return;
  *element<float>(p.powers, row, 0) *= p.beta1;
  *element<float>(p.powers, row, 1) *= p.beta2;
}

// A warp averages a tile. Bound by memory: 12 bytes an element.
template <class A, class B, bool kWide>
DEVICE void ema(const EmaParams& p) {
  using L = TileLayout<A, B, kWide, kWarpTileCols>;
  const WarpTile tile = tile_of_warp<L::kCols>(p.tile_grid);
  if (!tile.valid || is_skipped(p.clip) || __ldg(p.steps) % p.every != 0) return;
  const TileRef<A> ema_ref(p.ema, tile.row, tile);
  const Fragment<L, A> old_bits(ema_ref);
  const Fragment<L, B> master_bits(TileRef<B>(p.master, tile.row, tile));
  float mean[L::kValues], master[L::kValues];
  old_bits.decode(mean);
  master_bits.decode(master);
#pragma unroll
  for (int i = 0; i < L::kValues; ++i) mean[i] = mean[i] * p.decay + master[i] * (1.0f - p.decay);
  store_tile<L>(ema_ref, mean);
}

TILE_KERNELS(ema, kMaxWarpTileThreads, EmaParams, f32, f32)
