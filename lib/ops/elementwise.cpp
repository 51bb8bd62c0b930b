#include "ops/elementwise.hpp"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "kernels/elementwise.hpp"
#include "ops/dispatch.hpp"
#include "support/error.hpp"

namespace ftune::ops {
namespace {

struct Operands {
  Tensor input;
  Tensor output_gradient;  // Only in a backward pass.
  Tensor result;
};

// `reference(x, dy)` gives the result from the first two operands, in fp32.
template <typename Function, typename Reference>
void map(std::string_view op, const Operands& operands, const Function& for_kernel,
         Reference reference) {
  const Tensor& input = operands.input;
  const Tensor& gradient = operands.output_gradient;
  const Tensor& result = operands.result;
  for (const Tensor& other : {gradient, result}) {
    if (!other.defined()) continue;
    expect_shape(other, input.sizes());
    if (other.dtype() != input.dtype())
      throw Error("{}: expected a {}, but got a {}", op, input.toString(), other.toString());
  }
  dispatch(
      op, input, {packable({input, gradient, result}), fp32_copies(5, input)},
      [&] {
        result.copy_(reference(input.to(at::kFloat),
                               gradient.defined() ? gradient.to(at::kFloat) : gradient));
      },
      [&](kernels::Stream stream) {
        kernels::elementwise(for_kernel(), {matrix(input), matrix(gradient), matrix(result)},
                             stream);
      });
}

void map_gelu(const Operands& operands, bool tanh) {
  const char* const form = tanh ? "tanh" : "none";
  map(
      "gelu", operands, [&] { return kernels::Gelu{tanh}; },
      [&](const Tensor& x, const Tensor& dy) {
        return dy.defined() ? at::gelu_backward(dy, x, form) : at::gelu(x, form);
      });
}

void map_clamp(const Operands& operands, const Bounds& bounds) {
  map(
      "clamp", operands,
      [&] { return kernels::Clamp{floats_if_any(bounds.least), floats_if_any(bounds.most)}; },
      [&](const Tensor& x, const Tensor& dy) {
        return dy.defined() ? dy.masked_fill((x < bounds.least) | (x > bounds.most), 0)
                            : x.clamp_min(bounds.least).clamp_max(bounds.most);
      });
}

void map_standardize(const Operands& operands, const Standardization& by) {
  expect_shape(by.bias, {operands.input.size(1)});
  expect_shape(by.scale, by.bias.sizes());
  map(
      "standardize", operands,
      [&] {
        return kernels::Standardize{static_cast<float>(by.factor), floats_if_any(by.bias),
                                    floats_if_any(by.scale)};
      },
      [&](const Tensor& x, const Tensor& dy) {
        return dy.defined() ? dy * (by.scale * by.factor) : (x * by.factor - by.bias) * by.scale;
      });
}

}  // namespace

void gelu(const Tensor& input, bool tanh, const Tensor& output) {
  map_gelu({input, {}, output}, tanh);
}

void gelu_backward(const Tensor& input, bool tanh, const Tensor& output_gradient,
                   const Tensor& input_gradient) {
  map_gelu({input, output_gradient, input_gradient}, tanh);
}

void clamp(const Tensor& input, const Bounds& bounds, const Tensor& output) {
  map_clamp({input, {}, output}, bounds);
}

void clamp_backward(const Tensor& input, const Bounds& bounds, const Tensor& output_gradient,
                    const Tensor& input_gradient) {
  map_clamp({input, output_gradient, input_gradient}, bounds);
}

void standardize(const Tensor& input, const Standardization& standardization,
                 const Tensor& output) {
  map_standardize({input, {}, output}, standardization);
}

// Its derivative is the same for any input.
void standardize_backward(const Standardization& standardization, const Tensor& output_gradient,
                          const Tensor& input_gradient) {
  map_standardize({output_gradient, output_gradient, input_gradient}, standardization);
}

}  // namespace ftune::ops
