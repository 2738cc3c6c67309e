// The arithmetic of the activations, shared by the GEMMs' epilogues and SwiGLU's own kernels.
// CONTRIBUTING.md says how to add one.
#pragma once

#include "abi/gemm.h"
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

struct ActivationGrads {
  float dgate;
  float dup;
  // The forward result.
  float y;
};

// The activation of a row that has this weight. Without kGeneral it is SwiGLU with the weight on
// its output, and reads only the limit.
template <bool kGeneral>
class RowActivation {
 public:
  DEVICE RowActivation(const ActivationArg& arg, float weight) : arg_(arg), weight_(weight) {}

  // If the activation is not gated, `gate` is its input and `up` is ignored.
  DEVICE float activate(float gate, float up) const {
    const float g = clamp_gate(weighted(gate), arg_.limit);
    return g * factor(g) * clamped_up(weighted(up)) * output_weight();
  }

  // `dy` is the gradient of the result, and `up` is zero unless the activation is gated. If
  // `counts`, adds that of the weight to `dweight`.
  DEVICE ActivationGrads differentiate(float gate, float up, float dy, bool counts,
                                       float& dweight) const {
    const float g = clamp_gate(weighted(gate), arg_.limit);
    const float u = clamped_up(weighted(up));
    const float s = factor(g);
    const float h = g * s;
    const float d = dy * output_weight();
    // A product with zero, unlike a plain zero, keeps NaN.
    const float blocked = d * 0.0f;
    const float dgate = (weighted(gate) > arg_.limit ? blocked : d) * u * s * slope(g, h);
    const float dup = (fabsf(weighted(up)) > arg_.limit ? blocked : d) * h;
    const float of_input = fmaf(dgate, gate, fmaf(dup, up, dweight));
    const float of_output = fmaf(dy, h * u, dweight);
    if (counts) dweight = weights_input() ? of_input : of_output;
    return {weighted(dgate), weighted(dup), h * u * output_weight()};
  }

 private:
  // f(g) / g.
  DEVICE float factor(float g) const {
    if (!kGeneral) return sigmoid(g);
    const float smooth = sigmoid(g * fmaf(g * arg_.b, g, arg_.a));
    return arg_.is_relu2 ? fmaxf(g, 0.0f) : smooth;
  }

  // f'(g) / factor(g), where h is f(g).
  DEVICE float slope(float g, float h) const {
    if (!kGeneral) return g - h + 1.0f;
    const float smooth = fmaf(fmaf(g * (3.0f * arg_.b), g, arg_.a), g - h, 1.0f);
    return arg_.is_relu2 ? 2.0f : smooth;
  }

  // With its offset, or 1 if there is no up.
  DEVICE float clamped_up(float up) const {
    const float u = clamp_up(up, arg_.limit);
    if (!kGeneral) return u;
    return is_gated() ? u + arg_.up_offset : 1.0f;
  }

  DEVICE bool is_gated() const { return !kGeneral || arg_.is_gated; }
  DEVICE bool weights_input() const { return kGeneral && arg_.weights_input; }
  DEVICE float output_weight() const { return weights_input() ? 1.0f : weight_; }

  DEVICE float weighted(float input) const {
    return kGeneral ? input * (weights_input() ? weight_ : 1.0f) : input;
  }

  const ActivationArg arg_;
  const float weight_;
};

DEVICE RowActivation<false> row_swiglu(float limit, float weight) { return {{limit}, weight}; }

// Calls `work` with the form that the activation needs.
template <class Work>
DEVICE void with_row_activation(const ActivationArg& arg, float weight, Work work) {
  if (arg.is_general) {
    work(RowActivation<true>(arg, weight));
  } else {
    work(RowActivation<false>(arg, weight));
  }
}
