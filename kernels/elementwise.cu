// GELU: y = x·Φ(x), exactly or through tanh. Clamp: y = min(max(x, least), most).
// Standardize: y = (factor·x − bias)·scale. Each backward pass is dx = dy·y′.
//
// A row of thread blocks takes a few rows, and a thread one pack of each, all of which it fetches
// before it works on the first. Memory bandwidth is the bound.
#include "kernels/activation.cuh"
#include "kernels/elementwise.hpp"
#include "kernels/store_whole.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsEach = 4;

struct TanhGelu {};
struct ExactGelu {};

__device__ Curve curve_of(TanhGelu /*gelu*/, float x, int /*column*/) {
  return activate<true>(Activation::gelu_tanh, x);
}

__device__ Curve curve_of(ExactGelu /*gelu*/, float x, int /*column*/) {
  constexpr float kInverseRootOfTwo = 1 / std::numbers::sqrt2_v<float>;
  constexpr float kDensityAtZero = kInverseRootOfTwo * std::numbers::inv_sqrtpi_v<float>;
  const float below = (1 + erff(x * kInverseRootOfTwo)) / 2;
  return {x * below, below + x * kDensityAtZero * __expf(-x * x / 2)};
}

__device__ Curve curve_of(const Clamp& clamp, float x, int /*column*/) {
  const float least = __ldg(clamp.least);
  const float most = __ldg(clamp.most);
  if (x < least) return {least, 0};
  return x > most ? Curve{most, 0} : Curve{x, 1};
}

__device__ Curve curve_of(const Standardize& by, float x, int column) {
  const float scale = __ldg(by.scale + column);
  return {(by.factor * x - __ldg(by.bias + column)) * scale, by.factor * scale};
}

template <typename T, bool kBackward, typename Function>
__global__ void __launch_bounds__(kThreads)
    elementwise_kernel(const Function function, const Elementwise job) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPack;
  if (column >= job.input.columns) return;
  const auto for_own_rows = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kRowsEach; ++slot) {
      const int64_t row = int64_t{blockIdx.x} * kRowsEach + slot;
      if (row < job.input.rows) visit(slot, row);
    }
  };

  Fetched<T> inputs[kRowsEach];
  Fetched<T> gradients[kRowsEach];
  for_own_rows([&](int slot, int64_t row) {
    inputs[slot] = {job.input, row, column};
    if (kBackward) gradients[slot] = {job.output_gradient, row, column};
  });
  for_own_rows([&](int slot, int64_t row) {
    const Pack x = inputs[slot].values();
    const Pack dy = gradients[slot].values();
    store_whole<T>(job.result, row, column, make_pack([&](int i) {
                     const Curve curve = curve_of(function, x[i], column + i);
                     return kBackward ? dy[i] * curve.derivative : curve.value;
                   }));
  });
}

template <typename Function>
void start(const char* name, const Function& function, const Elementwise& job, Stream stream) {
  const dim3 blocks(divide_up(job.input.rows, kRowsEach),
                    divide_up(job.input.columns, int64_t{kPack} * kThreads));
  launch(name, job.input.type, [&]<typename T> {
    const auto kernel = job.output_gradient.data != nullptr
                            ? elementwise_kernel<T, true, Function>
                            : elementwise_kernel<T, false, Function>;
    kernel<<<blocks, kThreads, 0, stream>>>(function, job);
  });
}

}  // namespace

void elementwise(const Gelu& function, const Elementwise& job, Stream stream) {
  if (function.tanh) return start("gelu", TanhGelu{}, job, stream);
  start("gelu", ExactGelu{}, job, stream);
}

void elementwise(const Clamp& function, const Elementwise& job, Stream stream) {
  start("clamp", function, job, stream);
}

void elementwise(const Standardize& function, const Elementwise& job, Stream stream) {
  start("standardize", function, job, stream);
}

}  // namespace ftune::kernels
