#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

enum class Activation { silu, gelu_tanh, relu_squared };

constexpr bool is_gated(Activation activation) { return activation != Activation::relu_squared; }

struct Gate {
  Activation activation;
  Matrix gate_up;  // [tokens, 2 · width], the gate first; without a gate, [tokens, width].
  Matrix output;   // [tokens, width]
};
void gate(const Gate& job, Stream stream);

// Also computes `forward.output` again, so that nobody has to keep it.
struct GateBackward {
  Gate forward;
  Matrix output_gradient;
  Matrix gate_up_gradient;
};
void gate_backward(const GateBackward& job, Stream stream);

}  // namespace ftune::kernels
