#include "ops/matmul.hpp"

#include "kernels/matmul.hpp"
#include "ops/cpu_matmul.hpp"
#include "ops/dispatch.hpp"
#include "ops/elementwise.hpp"

namespace ftune::ops {
namespace {

Tensor as_stored(const Tensor& tensor) { return tensor.stride(1) == 1 ? tensor : tensor.t(); }

kernels::Factor factor(const Tensor& tensor) {
  return {matrix(as_stored(tensor)), tensor.stride(1) != 1};
}

// Puts bias + addend in `output`, for a product to keep.
Blend start_from(const Tensor& bias, const Tensor& addend, const Tensor& output) {
  if (!bias.defined() && !addend.defined()) return {};
  if (!output.is_meta()) {
    output.copy_(addend.defined() ? addend : bias);
    if (addend.defined() && bias.defined()) output.add_(bias);
  }
  return {.keep = 1};
}

}  // namespace

void matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend) {
  expect_shape(left, {output.size(0), right.size(0)});
  expect_shape(right, {left.size(1), output.size(1)});
  dispatch(
      "matmul", output, kAllInputs,
      [&] { plain_matmul(output, left.to(output.dtype()), right.to(output.dtype()), blend); },
      [&](kernels::Stream stream) {
        kernels::matmul({factor(left), factor(right), static_cast<float>(blend.scale),
                         static_cast<float>(blend.keep), matrix(output)},
                        stream);
      });
}

void biased_matmul(const Tensor& output, const Tensor& left, const Tensor& right,
                   const Tensor& bias, const Tensor& addend) {
  expect_shape(left, {output.size(0), right.size(0)});
  expect_shape(right, {left.size(1), output.size(1)});
  if (bias.defined()) expect_shape(bias, {output.size(1)});
  if (addend.defined()) expect_shape(addend, output.sizes());
  const bool one_type =
      output.dtype() == left.dtype() && (!addend.defined() || addend.dtype() == left.dtype());
  if (!one_type || !packable({output, as_stored(left), as_stored(right), bias, addend})) {
    matmul(output, left, right, start_from(bias, addend, output));
    return;
  }
  dispatch(
      "biased_matmul", output, kAllInputs,
      [&] { plain_matmul(output, left, right, start_from(bias, addend, output)); },
      [&](kernels::Stream stream) {
        kernels::biased_matmul(
            {factor(left), factor(right), matrix(bias), matrix(addend), matrix(output)}, stream);
      });
}

void gelu_matmul(const Tensor& output, const Tensor& left, const Tensor& right,
                 const Tensor& bias) {
  expect_shape(left, {output.size(0), right.size(0)});
  expect_shape(right, {left.size(1), output.size(1)});
  const auto in_turn = [&] {
    biased_matmul(output, left, right, bias);
    gelu(output, /*tanh=*/true, output);
  };
  // cuBLAS's tanh is too coarse for fp32.
  if (output.dtype() == at::kFloat ||
      !packable({output, as_stored(left), as_stored(right), bias})) {
    in_turn();
    return;
  }
  dispatch("biased_matmul", output, kAllInputs, in_turn, [&](kernels::Stream stream) {
    kernels::biased_matmul({factor(left), factor(right), matrix(bias), matrix(Tensor()),
                            matrix(output), /*gelu=*/true},
                           stream);
  });
}

std::int64_t row_alignment(const at::TensorOptions& options) {
  return options.dtype() == at::kFloat ? 16 : 64;
}

}  // namespace ftune::ops
