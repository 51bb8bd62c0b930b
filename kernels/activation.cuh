// SiLU and tanh-GELU are both g·σ(z(g)), for z = g and for z = 2·√(2/π)·(g + 0.044715·g³).
// Squared ReLU is the one that has no gate.
#pragma once

#include <numbers>

#include "kernels/gate.hpp"

namespace ftune::kernels {

struct Curve {
  float value;
  float derivative;
};

// 1 / (1 + 2^exponent). Without `.ftz`, each of the two takes three more instructions.
__device__ inline float falling_sigmoid(float exponent) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(1 + value));
  return value;
}

template <bool kGated>
__device__ Curve activate(Activation activation, float g) {
  if constexpr (!kGated) return g < 0 ? Curve{0, 0} : Curve{g * g, 2 * g};  // NaN stays NaN.
  constexpr float kToExponent = -std::numbers::log2e_v<float>;
  constexpr float kLinear = 1.5957691216057308F;
  constexpr float kCubic = 0.044715F * kLinear;
  const bool silu = activation == Activation::silu;
  const float sigmoid = falling_sigmoid(
      g * (silu ? kToExponent : kToExponent * kLinear + kToExponent * kCubic * (g * g)));
  const float value = g * sigmoid;
  const float steep = silu ? value : value * (kLinear + 3 * kCubic * (g * g));
  return {value, sigmoid + steep * (1 - sigmoid)};
}

}  // namespace ftune::kernels
