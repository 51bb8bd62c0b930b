#pragma once

#include <cstdint>

#include "kernels/rounding.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// Rounds fp32 `numbers` into bf16, on the CPU. Both are contiguous, and start at element `first` of
// the tensor that `key` gives the noise for.
inline void round_stochastically(const Tensor& rounded, const Tensor& numbers, std::uint64_t key,
                                 std::int64_t first) {
  const auto* from = numbers.const_data_ptr<float>();
  auto* to = rounded.data_ptr<at::BFloat16>();
  for (std::int64_t i = 0, count = numbers.numel(); i < count; ++i)
    to[i].x = kernels::round_stochastically(from[i], kernels::rounding_noise(key, first + i));
}

}  // namespace ftune::ops
