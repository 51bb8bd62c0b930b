#pragma once

#include "kernels/device.cuh"
#include "kernels/rounding.hpp"

namespace ftune::kernels {

// In bf16, the pack that starts at element `first` of a tensor, which is a multiple of 4.
__device__ inline StoredPack<std::uint16_t> round_pack(const Pack& pack, std::uint64_t key,
                                                       int64_t first) {
  StoredPack<std::uint16_t> rounded;
#pragma unroll
  for (int four = 0; four < kPack; four += 4) {
    const std::uint64_t noise = random_bits(key, static_cast<std::uint64_t>(first + four) / 4);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rounded.values[four + i] = round_stochastically(pack[four + i], noise >> (16 * i));
  }
  return rounded;
}

}  // namespace ftune::kernels
