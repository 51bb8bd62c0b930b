#include "ops/encoder.hpp"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "kernels/encoder.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

struct Standardized {
  Tensor values;
  Tensor inverse_deviation;
};

Standardized standardize(const Tensor& input, double epsilon) {
  const Tensor x = input.to(at::kFloat);
  const Tensor centred = x - x.mean(1, /*keepdim=*/true);
  const Tensor inverse = (centred.square().mean(1, /*keepdim=*/true) + epsilon).rsqrt();
  return {centred * inverse, inverse};
}

}  // namespace

Tensor layer_norm(const Tensor& input, const LayerNorm& norm) {
  const Tensor& weight = norm.weight.value;
  const Tensor& bias = norm.bias.value;
  expect_shape(input, {input.size(0), weight.size(0)});
  Tensor output = scratch_like(input);
  dispatch(
      "layer_norm", input, {packable({input, weight, bias}), fp32_copies(5, input)},
      [&] { output.copy_(standardize(input, norm.epsilon).values * weight + bias); },
      [&](kernels::Stream stream) {
        kernels::layer_norm({matrix(input), matrix(weight), matrix(bias), matrix(output),
                             static_cast<float>(norm.epsilon)},
                            stream);
      });
  return output;
}

// It has no kernel.
Tensor layer_norm_backward(const Tensor& input, const LayerNorm& norm, const Tensor& gradient) {
  expect_shape(gradient, input.sizes());
  Tensor input_gradient = scratch_like(input);
  dispatch(
      "layer_norm_backward", input, {false, fp32_copies(8, input)},
      [&] {
        const auto [x, inverse] = standardize(input, norm.epsilon);
        const Tensor dy = gradient.to(at::kFloat);
        if (norm.weight.gradient.defined()) norm.weight.gradient.add_((dy * x).sum(0));
        if (norm.bias.gradient.defined()) norm.bias.gradient.add_(dy.sum(0));
        const Tensor dx = dy * norm.weight.value;
        input_gradient.copy_(
            (dx - dx.mean(1, /*keepdim=*/true) - x * (dx * x).mean(1, /*keepdim=*/true)) * inverse);
      },
      [](kernels::Stream /*stream*/) {});
  return input_gradient;
}

Tensor gelu(const Tensor& input, bool tanh, const Tensor& gradient) {
  if (gradient.defined()) expect_shape(gradient, input.sizes());
  Tensor output = scratch_like(input);
  dispatch(
      "gelu", input, {packable({input, gradient}), fp32_copies(3, input)},
      [&] {
        const char* const form = tanh ? "tanh" : "none";
        const Tensor x = input.to(at::kFloat);
        output.copy_(gradient.defined() ? at::gelu_backward(gradient.to(at::kFloat), x, form)
                                        : at::gelu(x, form));
      },
      [&](kernels::Stream stream) {
        kernels::gelu({matrix(input), matrix(gradient), matrix(output), tanh}, stream);
      });
  return output;
}

}  // namespace ftune::ops
