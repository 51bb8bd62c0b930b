#include "ops/gate.hpp"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor clamped_swiglu(const Tensor& pairs) {
  const Tensor gate = pairs.select(2, 0).clamp_max(kernels::kSwigluLimit);
  const Tensor up = pairs.select(2, 1).clamp(-kernels::kSwigluLimit, kernels::kSwigluLimit);
  return (up + 1) * gate * (gate * kernels::kSwigluAlpha).sigmoid();
}

Tensor activated(Activation activation, const Tensor& gate) {
  return activation == Activation::silu ? at::silu(gate) : at::gelu(gate, "tanh");
}

void clamped_swiglu_backward(const Tensor& pairs, const Tensor& dy, const Tensor& of_pairs,
                             const Tensor& output) {
  const Tensor gate = pairs.select(2, 0).clamp_max(kernels::kSwigluLimit);
  const Tensor up = pairs.select(2, 1).clamp(-kernels::kSwigluLimit, kernels::kSwigluLimit);
  const Tensor open = (gate * kernels::kSwigluAlpha).sigmoid();
  const Tensor slope = open * (1 + kernels::kSwigluAlpha * gate * (1 - open));
  of_pairs.select(2, 0).copy_(dy * (up + 1) * slope * (gate == pairs.select(2, 0)));
  of_pairs.select(2, 1).copy_(dy * gate * open * (up == pairs.select(2, 1)));
  if (output.defined()) output.copy_((up + 1) * gate * open);
}

// It may work in place, so nothing is written before the last use of what may lie there.
void reference_backward(Activation activation, const Tensor& gate_up, const Tensor& output_gradient,
                        const Tensor& gate_up_gradient, Tensor output) {
  const Tensor x = gate_up.to(at::kFloat);
  const Tensor dy = output_gradient.to(at::kFloat);
  if (activation == Activation::clamped_swiglu) {
    clamped_swiglu_backward(x.unflatten(1, {-1, 2}), dy, gate_up_gradient.unflatten(1, {-1, 2}),
                            output);
  } else if (is_gated(activation)) {
    const auto halves = x.chunk(2, 1);
    auto of_halves = gate_up_gradient.chunk(2, 1);
    const Tensor active = activated(activation, halves[0]);
    const Tensor of_active = dy * halves[1];
    at::mul_out(of_halves[1], dy, active);
    of_halves[0].copy_(activation == Activation::silu
                           ? at::silu_backward(of_active, halves[0])
                           : at::gelu_backward(of_active, halves[0], "tanh"));
    if (output.defined()) at::mul_out(output, active, halves[1]);
  } else {
    const Tensor positive = x.relu();
    gate_up_gradient.copy_(2 * positive * dy);
    if (output.defined()) output.copy_(positive.square());
  }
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
  return activated(activation, halves[0]) * halves[1];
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
  if (output.defined()) expect_shape(output, output_gradient.sizes());
  if (quantized.defined()) expect_shape(quantized.codes, gate_up.sizes());
  dispatch(
      "gate", gate_up,
      {packable({gate_up, output_gradient, gate_up_gradient, output}) &&
           can_write(activation, quantized),
       fp32_copies(10, gate_up)},
      [&] {
        reference_backward(activation, gate_up, output_gradient, gate_up_gradient, output);
        quantize_rows(gate_up_gradient, quantized);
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
