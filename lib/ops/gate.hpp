#pragma once

#include "kernels/gate.hpp"
#include "ops/fp8.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

using kernels::Activation;

inline std::int64_t inputs_for_each(Activation activation) { return is_gated(activation) ? 2 : 1; }

// `gate`, in plain ATen and fp32.
Tensor gate_reference(Activation activation, const Tensor& gate_up);

// output = activation(gate) · up. `gate_up` is [tokens, 2 · width], the gate first. Without a gate
// it is [tokens, width], and output = activation(up). `quantized`, if defined, gets the output too.
// For clamped SwiGLU, see kernels/gate.hpp.
void gate(Activation activation, const Tensor& gate_up, const Tensor& output,
          const Fp8& quantized = {});

// Writes `gate_up_gradient`, and any `output` again, so that nobody has to keep it. It can work in
// place: `output` may be `output_gradient`, or, if the gate comes first, each may be the first
// columns of its counterpart, `gate_up` and `gate_up_gradient`. `quantized`, if defined, gets the
// gradient too.
void gate_backward(Activation activation, const Tensor& gate_up, const Tensor& output_gradient,
                   const Tensor& gate_up_gradient, const Tensor& output, const Fp8& quantized = {});

}  // namespace ftune::ops
