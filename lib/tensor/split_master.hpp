// An fp32 master as the bf16 value that the model computes with, and an int16 remainder: see
// kernels/rounding.hpp.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune {

// Writes `value` and `remainder`. `master` has any floating-point type.
void split_master(const Tensor& master, const Tensor& value, const Tensor& remainder);

Tensor join_master(const Tensor& value, const Tensor& remainder);

}  // namespace ftune
