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

}  // namespace ftune::kernels
