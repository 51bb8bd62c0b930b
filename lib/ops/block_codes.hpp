// Numbers as a byte each and a scale for each block, on the CPU. All tensors are contiguous.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/code_book.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// Writes each block's largest magnitude to `scales`, and `code_of(number / scale)` to `codes`.
template <typename CodeOf>
void encode_blocks(const Tensor& numbers, std::int64_t block_size, const Tensor& codes,
                   const Tensor& scales, CodeOf code_of) {
  const std::int64_t count = numbers.numel();
  const auto* all = numbers.const_data_ptr<float>();
  auto* next_code = codes.data_ptr<std::uint8_t>();
  auto* next_scale = scales.data_ptr<float>();
  for (std::int64_t first = 0; first < count; first += block_size) {
    const std::span block(all + first, std::min(block_size, count - first));
    float scale = 0;
    for (const float number : block) scale = kernels::larger(scale, std::abs(number));
    *next_scale++ = scale;
    const float inverse = kernels::inverse_scale(scale);
    for (const float number : block) *next_code++ = code_of(number * inverse);
  }
}

// The fp32 numbers that codes of a dynamic book stand for.
inline Tensor decode_blocks(const Tensor& codes, const Tensor& scales,
                            std::span<const float, 256> table) {
  Tensor numbers = scales.new_empty(codes.sizes());
  const auto* code = codes.const_data_ptr<std::uint8_t>();
  const auto* scale = scales.const_data_ptr<float>();
  auto* number = numbers.data_ptr<float>();
  for (std::int64_t i = 0, count = codes.numel(); i < count; ++i) {
    number[i] = table[code[i]] * scale[i / kernels::kDynamicBlock];
  }
  return numbers;
}

}  // namespace ftune::ops
