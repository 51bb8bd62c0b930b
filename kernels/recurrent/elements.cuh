// For the stages that work element by element.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/device.cuh"

namespace ftune::kernels::scan {

// kWidth neighbouring elements as they are stored, moved in one access.
template <typename T, int kWidth>
class Few {
 public:
  __device__ static Few load(const Matrix& matrix, int64_t row, int column) {
    Few few;
    few.bits_ = *reinterpret_cast<const Bits*>(element<T>(matrix, row, column));
    return few;
  }

  // Element i is `function(i)`.
  template <typename Function>
  __device__ static void store(const Matrix& matrix, int64_t row, int column, Function function) {
    T values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = static_cast<T>(function(i));
    Bits bits;
    memcpy(&bits, values, sizeof(bits));
    *reinterpret_cast<Bits*>(element<T>(matrix, row, column)) = bits;
  }

  __device__ float operator[](int i) const {
    T values[kWidth];
    memcpy(static_cast<void*>(values), &bits_, sizeof(bits_));
    return static_cast<float>(values[i]);
  }

 private:
  using Bits =
      std::conditional_t<kWidth == 1, T, std::conditional_t<sizeof(T) * kWidth == 8, uint2, uint4>>;
  static_assert(sizeof(Bits) == sizeof(T) * kWidth);

  Bits bits_{};
};

template <typename T>
__device__ float weight_at(const void* weights, int index) {
  return static_cast<float>(static_cast<const T*>(weights)[index]);
}

__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float silu_derivative(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

}  // namespace ftune::kernels::scan
