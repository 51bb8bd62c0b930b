#pragma once

#include "kernels/fp8.hpp"
#include "kernels/matrix.hpp"

namespace ftune::kernels {

enum class Activation { silu, gelu_tanh, relu_squared, clamped_swiglu };

// Clamped SwiGLU is (u + 1) · g · σ(alpha · g), with g at most the limit, and u within ± that. Its
// gates and ups take turns in a row.
inline constexpr float kSwigluLimit = 7;
inline constexpr float kSwigluAlpha = 1.702F;

constexpr bool is_gated(Activation activation) { return activation != Activation::relu_squared; }

struct Gate {
  Activation activation;
  Matrix gate_up;  // [tokens, 2 · width], the gate first; without a gate, [tokens, width].
  Matrix output;   // [tokens, width]
  Fp8 quantized;   // Optional: the output again.
};
void gate(const Gate& job, Stream stream);

// Also computes any `forward.output` again, so that nobody has to keep it.
struct GateBackward {
  Gate forward;
  Matrix output_gradient;
  Matrix gate_up_gradient;
  Fp8 quantized_gradient;  // Optional. `forward.quantized` is not written.
};
void gate_backward(const GateBackward& job, Stream stream);

// That activation has a kernel of its own, which writes no FP8. Without `output_gradient` this is
// its forward pass.
void clamped_swiglu(const GateBackward& job, Stream stream);

}  // namespace ftune::kernels
