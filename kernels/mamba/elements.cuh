// For the stages that work element by element, on matrices that may have any size and alignment.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/mamba/layout.cuh"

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

// Calls `start<T, kWidth>()`, which starts a kernel, with kPacked for the width if `job` allows.
template <int kPacked, typename Start>
void launch_by_width(const char* name, const Mamba& job, Start start) {
  launch(name, job.input.type, [&]<typename T> {
    if constexpr (sizeof(T) == 2) {
      if (job.packed) return start.template operator()<T, kPacked>();
    }
    start.template operator()<T, 1>();
  });
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float silu_derivative(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

struct Step {
  float size;        // Δ
  float derivative;  // dΔ/dδ
};

template <typename T>
__device__ Step step_of(const Mamba& job, int64_t row, int head) {
  const int column = job.sizes.outputs() + job.sizes.channels() + head;
  const float x = static_cast<float>(*element<T>(job.input, row, column)) +
                  weight_at<T>(job.weights.dt_bias, head);
  const float softplus = x > 20 ? x : log1pf(expf(x));
  if (softplus < job.dt_min) return {job.dt_min, 0};
  if (softplus > job.dt_max) return {job.dt_max, 0};
  return {softplus, sigmoid(x)};
}

// The logarithm of the state's decay in a step of 1.
template <typename T>
__device__ float rate_of(const Mamba& job, int head) {
  return -expf(weight_at<T>(job.weights.a_log, head));
}

}  // namespace ftune::kernels::scan
