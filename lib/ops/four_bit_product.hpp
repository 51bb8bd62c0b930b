#pragma once

#include <span>

#include "ops/four_bit.hpp"
#include "ops/matmul.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// As `matmul`, for a few rows of `input` and the transpose of a matrix that is never unpacked:
// `parts` one below the other, with the dense columns `border` beside them unless it is undefined.
// The kernel takes bf16 and fp16.
void four_bit_product(const Tensor& output, const Tensor& input, std::span<const FourBit> parts,
                      const Tensor& border, Blend blend = {});

}  // namespace ftune::ops
