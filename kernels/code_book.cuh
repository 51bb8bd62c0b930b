// What the kernels that write codes share.
#pragma once

#include "kernels/code_book.hpp"
#include "kernels/device.cuh"

namespace ftune::kernels {

// Gives each lane the largest magnitude in its warp.
__device__ inline float warp_largest(float magnitude) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    magnitude = larger(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
  }
  return magnitude;
}

// The thread block copies a book to shared memory, and must synchronise before it reads it.
template <unsigned kSize>
__device__ void share_book(CodeBook<kSize>& copy, const CodeBook<kSize>& book) {
  for (unsigned i = threadIdx.x; i < kSize; i += blockDim.x) {
    copy.values[i] = book.values[i];
    copy.splits[i] = book.splits[i];
  }
}

}  // namespace ftune::kernels
