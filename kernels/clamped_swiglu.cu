// Clamped SwiGLU: y = (u + 1)·g·σ(αg). No gradient passes an input that is beyond its limit.
//
// A thread takes one pack of the output, and so two of the input. Memory bandwidth is the bound.
#include "kernels/device.cuh"
#include "kernels/gate.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads) clamped_swiglu_kernel(const GateBackward job) {
  const Matrix& output = kBackward ? job.output_gradient : job.forward.output;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  const int64_t row = first / output.columns;
  const int64_t column = first % output.columns;
  if (row >= output.rows) return;
  Pack pairs[]{load<T>(job.forward.gate_up, row, 2 * column),
               load<T>(job.forward.gate_up, row, 2 * column + kPack)};
  const Pack dy = kBackward ? load<T>(job.output_gradient, row, column) : Pack{};
  Pack y;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    float& gate = pairs[2 * i / kPack][2 * i % kPack];
    float& up = pairs[2 * i / kPack][2 * i % kPack + 1];
    const bool gate_beyond = gate > kSwigluLimit;  // NaN stays NaN.
    const bool up_beyond = fabsf(up) > kSwigluLimit;
    const float g = gate_beyond ? kSwigluLimit : gate;
    const float u = 1 + (up_beyond ? copysignf(kSwigluLimit, up) : up);
    const float sigmoid = __fdividef(1, 1 + __expf(-kSwigluAlpha * g));
    y[i] = u * g * sigmoid;
    gate = gate_beyond ? 0 : dy[i] * u * sigmoid * (1 + kSwigluAlpha * g * (1 - sigmoid));
    up = up_beyond ? 0 : dy[i] * g * sigmoid;
  }
  if (job.forward.output.data != nullptr) store<T>(job.forward.output, row, column, y);
  if constexpr (kBackward) {
    store<T>(job.gate_up_gradient, row, 2 * column, pairs[0]);
    store<T>(job.gate_up_gradient, row, 2 * column + kPack, pairs[1]);
  }
}

}  // namespace

void clamped_swiglu(const GateBackward& job, Stream stream) {
  const bool backward = job.output_gradient.data != nullptr;
  const Matrix& output = backward ? job.output_gradient : job.forward.output;
  const int64_t blocks = divide_up(output.rows * output.columns, int64_t{kPack} * kThreads);
  launch("clamped_swiglu", output.type, [&]<typename T> {
    const auto kernel = backward ? clamped_swiglu_kernel<T, true> : clamped_swiglu_kernel<T, false>;
    kernel<<<blocks, kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
