#include "ops/gate.hpp"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor clamped_swiglu(const Tensor& pairs) {
  const Tensor gate = pairs.select(2, 0).clamp_max(kernels::kSwigluLimit);
  const Tensor up = pairs.select(2, 1).clamp(-kernels::kSwigluLimit, kernels::kSwigluLimit);
  return (up + 1) * gate * (gate * kernels::kSwigluAlpha).sigmoid();
}

bool can_write(Activation activation, const Fp8& quantized) {
  return activation == Activation::clamped_swiglu ? !quantized.defined() : packable(quantized);
}

}  // namespace

Tensor gate_reference(Activation activation, const Tensor& gate_up) {
  if (activation == Activation::clamped_swiglu)
    return clamped_swiglu(gate_up.to(at::kFloat).unflatten(1, {-1, 2}));
  if (!is_gated(activation)) return gate_up.to(at::kFloat).relu().square();
  const auto halves = gate_up.to(at::kFloat).chunk(2, 1);
  return (activation == Activation::silu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh")) *
         halves[1];
}

void gate(Activation activation, const Tensor& gate_up, const Tensor& output,
          const Fp8& quantized) {
  expect_shape(gate_up, {output.size(0), inputs_for_each(activation) * output.size(1)});
  if (quantized.defined()) expect_shape(quantized.codes, output.sizes());
  dispatch(
      "gate", gate_up,
      {packable({gate_up, output}) && can_write(activation, quantized), fp32_copies(5, gate_up)},
      [&] { quantize_rows(output.copy_(gate_reference(activation, gate_up)), quantized); },
      [&](kernels::Stream stream) {
        kernels::gate({activation, matrix(gate_up), matrix(output), matrix(quantized)}, stream);
      });
}

void gate_backward(Activation activation, const Tensor& gate_up, const Tensor& output_gradient,
                   const Tensor& gate_up_gradient, const Tensor& output, const Fp8& quantized) {
  expect_shape(gate_up,
               {output_gradient.size(0), inputs_for_each(activation) * output_gradient.size(1)});
  expect_shape(gate_up_gradient, gate_up.sizes());
  expect_shape(output, output_gradient.sizes());
  if (quantized.defined()) expect_shape(quantized.codes, gate_up.sizes());
  dispatch(
      "gate", gate_up,
      {packable({gate_up, output_gradient, gate_up_gradient, output}) &&
           can_write(activation, quantized),
       fp32_copies(10, gate_up)},
      [&] {
        const auto forward = [&](const auto& in) { return gate_reference(activation, in[0]); };
        gate_up_gradient.copy_(vjp(forward, {gate_up}, output_gradient)[0]);
        quantize_rows(gate_up_gradient, quantized);
        output.copy_(gate_reference(activation, gate_up));
      },
      [&](kernels::Stream stream) {
        kernels::gate_backward({.forward = {activation, matrix(gate_up), matrix(output)},
                                .output_gradient = matrix(output_gradient),
                                .gate_up_gradient = matrix(gate_up_gradient),
                                .quantized_gradient = matrix(quantized)},
                               stream);
      });
}

}  // namespace ftune::ops
