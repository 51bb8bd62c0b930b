// Attention's output gate. All tensors are [tokens, heads, head_size].
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

// output = values · sigmoid(gates)
void output_gate(const Tensor& values, const Tensor& gates, const Tensor& output);

struct OutputGateGradients {
  Tensor of_values;  // It comes with the output's, and is changed in place.
  Tensor of_gates;   // Is written.
};
// Writes `output` again, so that nobody has to keep it.
void output_gate_backward(const Tensor& values, const Tensor& gates,
                          const OutputGateGradients& gradients, const Tensor& output);

}  // namespace ftune::ops
