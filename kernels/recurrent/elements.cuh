// For the stages that work element by element.
#pragma once

#include <cstring>
#include <numbers>
#include <type_traits>

#include "kernels/device.cuh"

namespace ftune::kernels::scan {

// One of the two 16-bit elements in a word. A cast takes two instructions for a second bf16.
template <typename T>
__device__ float element_of(std::uint32_t word, int i) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float(i == 0 ? word << 16 : word & 0xffff0000U);
  } else {
    return __half2float(__ushort_as_half(static_cast<std::uint16_t>(word >> 16 * i)));
  }
}

// kWidth neighbouring elements as they are stored, moved in one access.
template <typename T, int kWidth>
class Few {
 public:
  Few() = default;

  // Element i is `function(i)`.
  template <typename Function>
  __device__ explicit Few(Function function) {
    T values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = static_cast<T>(function(i));
    memcpy(static_cast<void*>(&bits_), values, sizeof(bits_));
  }

  __device__ static Few load(const T* from) {
    Few few;
    few.bits_ = *reinterpret_cast<const Bits*>(from);
    return few;
  }

  __device__ static Few load(const Matrix& matrix, int64_t row, int column) {
    return load(element<T>(matrix, row, column));
  }

  __device__ void store_if(bool wanted, T* to) const {
    if (wanted) *reinterpret_cast<Bits*>(to) = bits_;
  }

  template <typename Function>
  __device__ static void store(const Matrix& matrix, int64_t row, int column, Function function) {
    Few(function).store_if(true, element<T>(matrix, row, column));
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<Bits, uint2> && sizeof(T) == 2) {
      return element_of<T>(i < 2 ? bits_.x : bits_.y, i % 2);
    } else {
      T values[kWidth];
      memcpy(static_cast<void*>(values), &bits_, sizeof(bits_));
      return static_cast<float>(values[i]);
    }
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

// __expf and __fdividef without their extra instructions for numbers below 2⁻¹²⁶, which are 0 here.
__device__ inline float exponential(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * std::numbers::log2e_v<float>));
  return power;
}

__device__ inline float sigmoid(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + exponential(-x)));
  return inverse;
}

__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float silu_derivative(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

}  // namespace ftune::kernels::scan
