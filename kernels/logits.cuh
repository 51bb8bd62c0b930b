// What the kernels over rows of the output layer's products share. A thread block takes a row.
#pragma once

#include <cfloat>

#include "kernels/device.cuh"

namespace ftune::kernels {

inline constexpr int kRowThreads = 512;

struct Logit {
  float value;
  float derivative;  // By the product.
};

// cap·tanh(scale·product / cap), or scale·product without a cap.
template <bool kCapped>
__device__ Logit logit(float product, float scale, float cap) {
  if constexpr (!kCapped) return {product * scale, scale};
  const float bent = tanhf(product * scale / cap);
  return {cap * bent, scale * (1 - bent * bent)};
}

// Calls `whole(column)` for this thread's packs, and `single(column)` for its share of the fewer
// than kPack elements after the last pack.
template <typename Whole, typename Single>
__device__ void for_own_columns(int64_t columns, Whole whole, Single single) {
  const int64_t packed = columns / kPack * kPack;
#pragma unroll 2
  for (int64_t column = int64_t{kPack} * threadIdx.x; column < packed;
       column += int64_t{kPack} * kRowThreads) {
    whole(column);
  }
  if (packed + threadIdx.x < columns) single(packed + threadIdx.x);
}

// Σ exp z, relative to a running maximum, so that a row is read once.
struct SumOfExponentials {
  float peak = -FLT_MAX;
  float sum = 0;

  __device__ void add(const Pack& z) {
    float highest = peak;
    for (const float z_i : z.values) highest = fmaxf(highest, z_i);
    raise_peak(highest);
    for (const float z_i : z.values) sum += __expf(z_i - peak);
  }

  __device__ void add(float z) {
    raise_peak(fmaxf(peak, z));
    sum += __expf(z - peak);
  }

  // Makes both the whole thread block's.
  __device__ void join() {
    raise_peak(block_reduce(peak, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); }));
    sum = block_sum(sum);
  }

  __device__ void raise_peak(float to) {
    sum *= __expf(peak - to);
    peak = to;
  }
};

}  // namespace ftune::kernels
