#include "ops/layer_norm.hpp"

#include <ATen/ops/layer_norm.h>

#include "kernels/layer_norm.hpp"
#include "kernels/norm.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

bool kernel_fits(const LayerNorm& norm) {
  return packable({norm.weight.value, norm.bias.value}) &&
         norm.weight.value.size(0) <= kernels::kWidestNorm;
}

Tensor reference(const Tensor& sum, const LayerNorm& norm) {
  return at::layer_norm(sum.to(at::kFloat), {sum.size(1)}, norm.weight.value.to(at::kFloat),
                        norm.bias.value.to(at::kFloat), norm.epsilon);
}

Tensor reference_backward(const Tensor& sum, const LayerNorm& norm, const Tensor& normed_gradient) {
  const auto mean = [](const Tensor& rows) { return rows.mean(1, /*keepdim=*/true); };
  const Tensor x = sum.to(at::kFloat);
  const Tensor dy = normed_gradient.to(at::kFloat);
  const Tensor centred = x - mean(x);
  const Tensor factor = (mean(centred * centred) + norm.epsilon).rsqrt();
  const Tensor unit = centred * factor;
  if (norm.weight.gradient.defined()) norm.weight.gradient.add_((dy * unit).sum(0));
  if (norm.bias.gradient.defined()) norm.bias.gradient.add_(dy.sum(0));
  const Tensor of_unit = dy * norm.weight.value;
  return (of_unit - mean(of_unit)).addcmul_(unit, mean(of_unit * unit), -1).mul_(factor);
}

}  // namespace

Tensor add_layer_norm(const Tensor& residual, const Tensor& branch, const LayerNorm& norm,
                      const Tensor& normed) {
  expect_shape(residual, {residual.size(0), norm.weight.value.size(0)});
  expect_shape(normed, residual.sizes());
  if (branch.defined()) expect_shape(branch, residual.sizes());
  Tensor sum = branch.defined() ? scratch_like(residual) : residual;
  dispatch(
      "add_layer_norm", residual,
      {packable({residual, branch, normed}) && kernel_fits(norm), fp32_copies(4, residual)},
      [&] {
        if (branch.defined()) sum.copy_(residual + branch);
        normed.copy_(reference(sum, norm));
      },
      [&](kernels::Stream stream) {
        kernels::add_layer_norm({.residual = matrix(residual),
                                 .branch = matrix(branch),
                                 .weight = matrix(norm.weight.value),
                                 .bias = matrix(norm.bias.value),
                                 .epsilon = static_cast<float>(norm.epsilon),
                                 .sum = matrix(sum),
                                 .normed = matrix(normed)},
                                stream);
      });
  return sum;
}

void add_layer_norm_backward(const Tensor& sum, const LayerNorm& norm,
                             const Tensor& normed_gradient, const Tensor& sum_gradient) {
  expect_shape(sum, {sum.size(0), norm.weight.value.size(0)});
  expect_shape(normed_gradient, sum.sizes());
  expect_shape(sum_gradient, sum.sizes());
  const Tensor weight_partials = partials_for(norm.weight.gradient, sum.size(0));
  const Tensor bias_partials = partials_for(norm.bias.gradient, sum.size(0));
  dispatch(
      "add_layer_norm", sum,
      {packable({sum, normed_gradient, sum_gradient}) && kernel_fits(norm), fp32_copies(10, sum)},
      [&] { sum_gradient.add_(reference_backward(sum, norm, normed_gradient)); },
      [&](kernels::Stream stream) {
        kernels::add_layer_norm_backward({.sum = matrix(sum),
                                          .weight = matrix(norm.weight.value),
                                          .epsilon = static_cast<float>(norm.epsilon),
                                          .normed_gradient = matrix(normed_gradient),
                                          .sum_gradient = matrix(sum_gradient),
                                          .weight_partials = matrix(weight_partials),
                                          .bias_partials = matrix(bias_partials)},
                                         stream);
        add_partials(norm.weight.gradient, weight_partials);
        add_partials(norm.bias.gradient, bias_partials);
      });
}

}  // namespace ftune::ops
