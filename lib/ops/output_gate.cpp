#include "ops/output_gate.hpp"

#include "kernels/output_gate.hpp"
#include "ops/head_matrix.hpp"

namespace ftune::ops {
namespace {

Tensor reference(const Tensor& values, const Tensor& gates) {
  return values.to(at::kFloat) * gates.to(at::kFloat).sigmoid();
}

}  // namespace

void output_gate(const Tensor& values, const Tensor& gates, const Tensor& output) {
  for (const Tensor& other : {gates, output}) expect_shape(other, values.sizes());
  dispatch(
      "output_gate", values, {heads_are_packable({values, gates, output}), fp32_copies(4, values)},
      [&] { output.copy_(reference(values, gates)); },
      [&](kernels::Stream stream) {
        kernels::output_gate({head_matrix(values), head_matrix(gates), head_matrix(output)},
                             stream);
      });
}

void output_gate_backward(const Tensor& values, const Tensor& gates,
                          const OutputGateGradients& gradients, const Tensor& output) {
  const Tensor& of_values = gradients.of_values;
  const Tensor& of_gates = gradients.of_gates;
  for (const Tensor& other : {gates, output, of_values, of_gates})
    expect_shape(other, values.sizes());
  dispatch(
      "output_gate", values,
      {heads_are_packable({values, gates, output, of_values, of_gates}), fp32_copies(10, values)},
      [&] {
        const Tensor open = gates.to(at::kFloat).sigmoid();
        const Tensor gated = values * open;
        const Tensor dy = of_values.to(at::kFloat);
        output.copy_(gated);
        of_gates.copy_(dy * gated * (1 - open));
        of_values.copy_(dy * open);
      },
      [&](kernels::Stream stream) {
        kernels::output_gate({head_matrix(values), head_matrix(gates), head_matrix(output),
                              head_matrix(of_values), head_matrix(of_gates)},
                             stream);
      });
}

}  // namespace ftune::ops
