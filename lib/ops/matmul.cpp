#include "ops/matmul.hpp"

#include "kernels/matmul.hpp"
#include "ops/cpu_matmul.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

kernels::Factor factor(const Tensor& tensor) {
  const bool transposed = tensor.stride(1) != 1;
  return {matrix(transposed ? tensor.t() : tensor), transposed};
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

std::int64_t row_alignment(const at::TensorOptions& options) {
  return options.dtype() == at::kFloat ? 16 : 64;
}

}  // namespace ftune::ops
