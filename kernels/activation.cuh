// SiLU and tanh-GELU are both g·σ(z(g)), for z = g and for z = 2·√(2/π)·(g + 0.044715·g³).
// Squared ReLU is the one that has no gate.
#pragma once

#include "kernels/gate.hpp"

namespace ftune::kernels {

struct Curve {
  float value;
  float derivative;
};

template <bool kGated>
__device__ Curve activate(Activation activation, float g) {
  if constexpr (!kGated) return g < 0 ? Curve{0, 0} : Curve{g * g, 2 * g};  // NaN stays NaN.
  const float linear = activation == Activation::silu ? 1 : 1.5957691216057308F;
  const float cubic = activation == Activation::silu ? 0 : 0.044715F * linear;
  const float sigmoid = __fdividef(1, 1 + __expf(-g * (linear + cubic * g * g)));
  return {g * sigmoid, sigmoid + g * sigmoid * (1 - sigmoid) * (linear + 3 * cubic * g * g)};
}

}  // namespace ftune::kernels
