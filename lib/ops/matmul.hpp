#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Blend {
  double scale = 1;
  double keep = 0;
};

// output = scale · left · right + keep · output. Any of them may be a slice of a wider matrix, and
// the factors may be transposed views. The output has the factors' type, or fp32.
void matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend = {});

// output = left · right + bias + addend, where on a GPU the last two cost no pass of their own.
// `bias` is [columns], in the factors' type. `addend` is like the output, and may be it. Either may
// be undefined.
void biased_matmul(const Tensor& output, const Tensor& left, const Tensor& right,
                   const Tensor& bias, const Tensor& addend = {});

// output = tanh-GELU(left · right + bias), all of one type, and likewise in one pass.
void gelu_matmul(const Tensor& output, const Tensor& left, const Tensor& right, const Tensor& bias);

// Products are fastest when rows are a multiple of this many elements apart.
std::int64_t row_alignment(const at::TensorOptions& options);

}  // namespace ftune::ops
