// The norms' layout: a thread block keeps one row in its registers, two packs a thread.
#pragma once

#include "kernels/device.cuh"
#include "kernels/norm.hpp"

namespace ftune::kernels {

inline constexpr int kPacksEach = 2;
inline constexpr int kMostThreads = kWidestNorm / (kPack * kPacksEach);

inline int threads_for(int64_t width) {
  return static_cast<int>(divide_up(width, int64_t{kPack} * kPacksEach * kWarp) * kWarp);
}

// Calls `visit(slot, column)` for each of this thread's packs.
template <typename Visit>
__device__ void for_own_packs(int64_t width, Visit visit) {
#pragma unroll
  for (int slot = 0; slot < kPacksEach; ++slot) {
    const int64_t column = int64_t{kPack} * (slot * blockDim.x + threadIdx.x);
    if (column < width) visit(slot, column);
  }
}

}  // namespace ftune::kernels
