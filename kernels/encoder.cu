// LayerNorm: y = (x − mean) / √(variance + ε) · w + b. GELU: y = x·Φ(x), exactly or through tanh.
// Axial RoPE: each pair of a head rotates by its frequency times the position on its own axis.
//
// A thread block takes one row. In the first two a thread takes packs, and LayerNorm's second and
// third trips find the row in the cache. In RoPE a thread takes one pair of one head, since
// towers' heads aren't whole packs. Memory bandwidth is the bound.
#include "kernels/activation.cuh"
#include "kernels/device.cuh"
#include "kernels/encoder.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads) layer_norm_kernel(const LayerNorm job) {
  const int64_t row = blockIdx.x;
  const auto for_each_pack = [&](auto visit) {
    for (int column = threadIdx.x * kPack; column < job.input.columns; column += kThreads * kPack)
      visit(column, load<T>(job.input, row, column));
  };
  const auto width = static_cast<float>(job.input.columns);
  float sum = 0;
  for_each_pack([&](int /*column*/, const Pack& x) {
    for (int i = 0; i < kPack; ++i) sum += x[i];
  });
  const float mean = block_sum(sum) / width;
  float squares = 0;
  for_each_pack([&](int /*column*/, const Pack& x) {
    for (int i = 0; i < kPack; ++i) squares += (x[i] - mean) * (x[i] - mean);
  });
  const float inverse = rsqrtf(block_sum(squares) / width + job.epsilon);
  for_each_pack([&](int column, const Pack& x) {
    const Pack weight = load<T>(job.weight, 0, column);
    const Pack bias = load<T>(job.bias, 0, column);
    store<T>(job.output, row, column,
             make_pack([&](int i) { return (x[i] - mean) * inverse * weight[i] + bias[i]; }));
  });
}

__device__ Curve gelu_at(float x, bool through_tanh) {
  if (through_tanh) return activate<true>(Activation::gelu_tanh, x);
  constexpr float kDensityAtZero = 0.3989422804014327F;
  const float below = normcdff(x);
  return {x * below, below + x * kDensityAtZero * __expf(-x * x / 2)};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) gelu_kernel(const Gelu job) {
  const int64_t row = blockIdx.x;
  for (int column = threadIdx.x * kPack; column < job.input.columns; column += kThreads * kPack) {
    const Pack x = load<T>(job.input, row, column);
    if (job.output_gradient.data == nullptr) {
      store<T>(job.output, row, column,
               make_pack([&](int i) { return gelu_at(x[i], job.tanh).value; }));
    } else {
      const Pack dy = load<T>(job.output_gradient, row, column);
      store<T>(job.output, row, column,
               make_pack([&](int i) { return dy[i] * gelu_at(x[i], job.tanh).derivative; }));
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) axial_rope_kernel(const AxialRope job) {
  const int64_t row = blockIdx.x;
  const int heads = static_cast<int>(job.input.columns / job.head_size);
  for (int item = threadIdx.x; item < heads * job.pairs; item += kThreads) {
    const int pair = item % job.pairs;
    const auto position = static_cast<float>(job.positions[job.axes[pair] * job.input.rows + row]);
    float sine;
    float cosine;
    sincosf(position * job.frequencies[pair], &sine, &cosine);
    sine *= job.sine_factor;
    cosine *= job.cosine_factor;
    const int column = item / job.pairs * job.head_size + pair / job.run * job.run + pair;
    const auto first = static_cast<float>(*element<T>(job.input, row, column));
    const auto second = static_cast<float>(*element<T>(job.input, row, column + job.run));
    *element<T>(job.output, row, column) = static_cast<T>(first * cosine - second * sine);
    *element<T>(job.output, row, column + job.run) = static_cast<T>(second * cosine + first * sine);
  }
}

}  // namespace

void layer_norm(const LayerNorm& job, Stream stream) {
  launch("layer_norm", job.input.type,
         [&]<typename T> { layer_norm_kernel<T><<<job.input.rows, kThreads, 0, stream>>>(job); });
}

void gelu(const Gelu& job, Stream stream) {
  launch("gelu", job.input.type,
         [&]<typename T> { gelu_kernel<T><<<job.input.rows, kThreads, 0, stream>>>(job); });
}

void axial_rope(const AxialRope& job, Stream stream) {
  launch("axial_rope", job.input.type,
         [&]<typename T> { axial_rope_kernel<T><<<job.input.rows, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
