// The arithmetic of SwiGLU, shared by its own kernels and the GEMMs' epilogues.
// src/ops/gemm/mod.rs lists every place that a new activation touches.
#pragma once

#include "common.cuh"

// Five instructions. The error stays under 1e-5 of the result wherever that is a normal number.
// The forms that flush subnormals need no code around them, and here lose nothing: a subnormal
// power vanishes beside 1, and the reciprocal is taken four times too large.
DEVICE float sigmoid(float g) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(g * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fmaf(power, 0.25f, 0.25f)));
  return reciprocal * 0.25f;
}

// Unlike fminf and fmaxf, these keep NaN.
DEVICE float clamp_gate(float g, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(g) : "f"(limit));
  return g;
}

// The limit is positive, so the result has the sign of u.
DEVICE float clamp_up(float u, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(u) : "f"(limit));
  return u;
#else
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(u) : "f"(-limit));
  return clamp_gate(u, limit);
#endif
}

DEVICE float activate(float g, float u, float weight, float limit) {
  g = clamp_gate(g, limit);
  return g * sigmoid(g) * clamp_up(u, limit) * weight;
}

struct ActivationGrads {
  float dgate;
  float dup;
  // The activation's output, before its weight.
  float unweighted;
};

// `d` is the gradient of the output, times its weight.
DEVICE ActivationGrads differentiate(float gate, float up, float d, float limit) {
  const float g = clamp_gate(gate, limit), u = clamp_up(up, limit);
  const float s = sigmoid(g), h = g * s;
  // A product with zero, unlike a plain zero, keeps NaN.
  const float blocked = d * 0.0f;
  return {(gate > limit ? blocked : d) * u * s * (g - h + 1.0f),
          (fabsf(up) > limit ? blocked : d) * h, h * u};
}
