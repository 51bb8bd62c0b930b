// For the stages that work element by element, on matrices that may have any size and alignment.
#pragma once

#include "kernels/mamba/layout.cuh"

namespace ftune::kernels::scan {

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

struct Step {
  float size;        // Δ
  float derivative;  // dΔ/dδ
};

template <typename T>
__device__ Step step_of(const Mamba& job, int64_t row, int head) {
  const int column = job.sizes.outputs() + job.sizes.channels() + head;
  const float x = static_cast<float>(*element<T>(job.input, row, column)) +
                  weight_at<T>(job.weights.dt_bias, head);
  const float size = softplus(x);
  if (size < job.dt_min) return {job.dt_min, 0};
  if (size > job.dt_max) return {job.dt_max, 0};
  return {size, sigmoid(x)};
}

// The logarithm of the state's decay in a step of 1.
template <typename T>
__device__ float rate_of(const Mamba& job, int head) {
  return -expf(weight_at<T>(job.weights.a_log, head));
}

}  // namespace ftune::kernels::scan
