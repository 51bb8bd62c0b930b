#include "ops/norm.hpp"

#include <ATen/ops/add.h>

#include "kernels/norm.hpp"
#include "ops/dispatch.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {
namespace {

bool kernel_fits(const Norm& norm) { return norm.weight.size(0) <= kernels::kWidestNorm; }

Tensor inverse_rms(const Tensor& x, double epsilon) {
  return ((x * x).mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
}

}  // namespace

Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, const Norm& settings) {
  const Tensor x = input.to(at::kFloat);
  return x * inverse_rms(x, settings.epsilon) * (weight.to(at::kFloat) + settings.offset);
}

NormBackward rms_norm_reference_backward(const Tensor& input, const Norm& norm,
                                         const Tensor& output_gradient) {
  const Tensor x = input.to(at::kFloat);
  const Tensor dy = output_gradient.to(at::kFloat);
  const Tensor weight = norm.weight.to(at::kFloat) + norm.offset;
  const Tensor factor = inverse_rms(x, norm.epsilon);
  const Tensor unit = x * factor;
  if (norm.weight_gradient.defined()) norm.weight_gradient.add_((dy * unit).flatten(0, -2).sum(0));
  const Tensor of_unit = dy * weight;
  const Tensor along = (of_unit * unit).mean(-1, /*keepdim=*/true);
  return {of_unit.addcmul_(unit, along, -1).mul_(factor), unit * weight};
}

Tensor add(const Tensor& residual, const Tensor& branch) {
  if (!branch.defined()) return residual;
  Tensor sum = scratch_like(residual);
  return at::add_out(sum, residual, branch);
}

Tensor add_norm(const Tensor& residual, const Tensor& branch, const Norm& norm,
                const Tensor& normed, const Fp8& quantized) {
  expect_shape(normed, residual.sizes());
  if (!norm.weight.defined()) {
    Tensor sum = ops::add(residual, branch);
    copy_rows(normed, sum);
    quantize_rows(normed, quantized);
    return sum;
  }
  expect_shape(norm.weight, {residual.size(1)});
  if (branch.defined()) expect_shape(branch, residual.sizes());
  if (quantized.defined()) expect_shape(quantized.codes, residual.sizes());
  Tensor sum = branch.defined() ? scratch_like(residual) : residual;
  dispatch(
      "add_norm", residual,
      {packable({residual, branch, normed}) && packable(quantized) && kernel_fits(norm),
       fp32_copies(4, residual)},
      [&] {
        if (branch.defined()) sum.copy_(residual + branch);
        quantize_rows(normed.copy_(rms_norm_reference(sum, norm.weight, norm)), quantized);
      },
      [&](kernels::Stream stream) {
        kernels::add_norm({.residual = matrix(residual),
                           .branch = matrix(branch),
                           .weight = matrix(norm.weight),
                           .epsilon = static_cast<float>(norm.epsilon),
                           .offset = static_cast<float>(norm.offset),
                           .sum = matrix(sum),
                           .normed = matrix(normed),
                           .quantized = matrix(quantized)},
                          stream);
      });
  return sum;
}

void add_norm_backward(const Tensor& sum, const Norm& norm, const Tensor& normed_gradient,
                       const Tensor& sum_gradient, const Tensor& normed) {
  expect_shape(normed_gradient, sum.sizes());
  expect_shape(sum_gradient, sum.sizes());
  if (normed.defined()) expect_shape(normed, sum.sizes());
  if (!norm.weight.defined()) {
    scaled_sum(sum_gradient, normed_gradient, {}, sum_gradient);
    if (normed.defined()) copy_rows(normed, sum);
    return;
  }
  const Tensor partials = partials_for(norm.weight_gradient, sum.size(0));
  dispatch(
      "add_norm", sum,
      {packable({sum, normed_gradient, sum_gradient}) && kernel_fits(norm), fp32_copies(10, sum)},
      [&] {
        const NormBackward found = rms_norm_reference_backward(sum, norm, normed_gradient);
        sum_gradient.add_(found.input_gradient);
        if (normed.defined()) normed.copy_(found.output);
      },
      [&](kernels::Stream stream) {
        kernels::add_norm_backward({.sum = matrix(sum),
                                    .weight = matrix(norm.weight),
                                    .epsilon = static_cast<float>(norm.epsilon),
                                    .offset = static_cast<float>(norm.offset),
                                    .normed_gradient = matrix(normed_gradient),
                                    .sum_gradient = matrix(sum_gradient),
                                    .normed = matrix(normed),
                                    .weight_partials = matrix(partials)},
                                   stream);
        add_partials(norm.weight_gradient, partials);
      });
}

}  // namespace ftune::ops
