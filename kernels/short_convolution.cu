// The gated short convolution, each channel by itself.
//
//   forward:   uₜ = Bₜ·xₜ,  pₜ = bias + Σₖ wₖ·u(t − 3 + k),  yₜ = Cₜ·pₜ
//   backward:  gₜ = dyₜ·Cₜ,  dCₜ = dyₜ·pₜ,  duₜ = Σₖ wₖ·g(t + 3 − k),  dwₖ = Σₜ gₜ·u(t − 3 + k)
//
// As in recurrent/convolution.cuh, a thread takes a few channels through a run of keys. Memory
// bandwidth is the bound.
#include "kernels/recurrent/convolution.cuh"
#include "kernels/short_convolution.hpp"

namespace ftune::kernels {
namespace {

using namespace scan;
using namespace scan::convolution;

constexpr int kEach = kChannelsEach;
constexpr int kShortRun = 16;  // Keys, all in registers at once.
constexpr int kEnoughToFillAGpu = 256;

enum Third { kB, kC, kX };

template <typename T, int kWidth = kEach>
__device__ Few<T, kWidth> load_third(const ShortConvolution& job, int64_t row, Third third,
                                     int channel) {
  return Few<T, kWidth>::load(job.input, row, third * job.sizes.width + channel);
}

template <typename T>
__device__ float product_at(const ShortConvolution& job, int64_t row, int channel) {
  return load_third<T, 1>(job, row, kB, channel)[0] * load_third<T, 1>(job, row, kX, channel)[0];
}

// u, for a run of keys and for those that the filter reaches back to.
template <typename T>
struct Products {
  float values[kReach + kShortRun][kEach] = {};

  __device__ Products(const ShortConvolution& job, const Chunk& chunk, int first, int channel) {
#pragma unroll
    for (int t = 0; t < kReach + kShortRun; ++t) {
      const int key = first - kReach + t;
      if (key < chunk.start || key >= chunk.end) continue;
      const auto b = load_third<T>(job, row_of(job, key), kB, channel);
      const auto x = load_third<T>(job, row_of(job, key), kX, channel);
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[t][i] = b[i] * x[i];
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) mix_kernel(const ShortConvolution job) {
  const int channel = kEach * (blockIdx.x * kThreads + threadIdx.x);
  if (channel >= job.sizes.width) return;
  Filter<T, kEach> filter;
  filter.load(job, channel);
  for_own_runs<kShortRun>(job, [&](const Chunk& chunk, int first, int /*end*/) {
    const Products<T> u(job, chunk, first, channel);
#pragma unroll
    for (int t = 0; t < kShortRun; ++t) {
      if (first + t < chunk.own || first + t >= chunk.end) continue;
      const int row = first + t + chunk.to_row;
      const auto c = load_third<T>(job, row, kC, channel);
      Few<T, kEach>::store(job.output, row, channel,
                           [&](int i) { return c[i] * filter.apply(u.values + t, i); });
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    mix_backward_kernel(const ShortConvolutionBackward job) {
  const int channel = kEach * (blockIdx.x * kThreads + threadIdx.x);
  if (channel >= job.sizes.width) return;
  Filter<T, kEach> filter;
  filter.load(job, channel);
  Filter<T, kEach> sums;
  const auto store_third = [&](int key, Third third, auto function) {
    Few<T, kEach>::store(job.key_gradient, key, third * job.sizes.width + channel, function);
  };

  for_own_runs<kShortRun>(job, [&](const Chunk& chunk, int first, int /*end*/) {
    const Products<T> u(job, chunk, first, channel);
    float g[kShortRun + kReach][kEach];
#pragma unroll
    for (int t = 0; t < kShortRun + kReach; ++t) {
      const int key = first + t;
      Few<T, kEach> dy;  // A parent's outputs are not this segment's.
      Few<T, kEach> c;
      if (key >= chunk.own && key < chunk.end) {
        dy = Few<T, kEach>::load(job.output_gradient, key + chunk.to_row, channel);
        c = load_third<T>(job, key + chunk.to_row, kC, channel);
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) g[t][i] = dy[i] * c[i];
      if (t >= kShortRun || key >= chunk.end) continue;
      store_third(key, kC, [&](int i) { return dy[i] * filter.apply(u.values + t, i); });
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        sums.bias[i] += g[t][i];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sums.taps[tap][i] += g[t][i] * u.values[t + tap][i];
      }
    }
#pragma unroll
    for (int t = 0; t < kShortRun; ++t) {
      const int key = first + t;
      if (key >= chunk.end) break;
      float du[kEach] = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) du[i] += filter.taps[tap][i] * g[t + kReach - tap][i];
      }
      const auto b = load_third<T>(job, row_of(job, key), kB, channel);
      const auto x = load_third<T>(job, row_of(job, key), kX, channel);
      store_third(key, kB, [&](int i) { return du[i] * x[i]; });
      store_third(key, kX, [&](int i) { return du[i] * b[i]; });
    }
  });
  sums.store_partials(job, blockIdx.y, channel);
}

// Each segment's last products.
template <typename T>
__global__ void __launch_bounds__(kThreads) keep_products_kernel(const ShortConvolution job) {
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel >= job.sizes.width) return;
  const Chunk chunk = first_chunk(job, blockIdx.y);
  for (int t = 0; t < job.sizes.taps - 1; ++t) {
    const int key = chunk.end - (job.sizes.taps - 1) + t;
    *element<float>(job.recurrent_states, job.slots[blockIdx.y], t * job.sizes.width + channel) =
        key < chunk.start ? 0 : product_at<T>(job, row_of(job, key), channel);
  }
}

// One more token for each sequence. A thread takes one channel.
template <typename T>
__global__ void __launch_bounds__(kThreads) mix_step_kernel(const ShortConvolution job) {
  const auto [width, taps] = job.sizes;
  const int row = blockIdx.y;
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel >= width) return;
  auto* const past = element<float>(job.recurrent_states, job.slots[row], channel);
  float sum =
      job.weights.filter_bias != nullptr ? weight_at<T>(job.weights.filter_bias, channel) : 0;
  for (int tap = 0; tap < taps; ++tap) {
    const float u = tap + 1 < taps ? past[tap * width] : product_at<T>(job, row, channel);
    if (tap > 0) past[(tap - 1) * width] = u;
    sum += weight_at<T>(job.weights.filter, channel * taps + tap) * u;
  }
  *element<T>(job.output, row, channel) =
      static_cast<T>(load_third<T, 1>(job, row, kC, channel)[0] * sum);
}

}  // namespace

void short_convolution(const ShortConvolution& job, Stream stream) {
  const int runs = std::min(chunk_numbers(job) * (kChunk / kShortRun), kEnoughToFillAGpu);
  launch("short_convolution", job.input.type, [&]<typename T> {
    mix_kernel<T><<<blocks_for(job, kEach, runs), kThreads, 0, stream>>>(job);
    if (job.recurrent_states.data != nullptr)
      keep_products_kernel<T><<<blocks_for(job, 1, job.segments), kThreads, 0, stream>>>(job);
  });
}

void short_convolution_backward(const ShortConvolutionBackward& job, Stream stream) {
  if (job.output.data != nullptr) short_convolution(job, stream);
  launch("short_convolution", job.input.type, [&]<typename T> {
    mix_backward_kernel<T><<<blocks_for(job, kEach, job.partial_rows), kThreads, 0, stream>>>(job);
  });
}

void short_convolution_step(const ShortConvolution& job, Stream stream) {
  launch("short_convolution", job.input.type, [&]<typename T> {
    mix_step_kernel<T><<<blocks_for(job, 1, job.input.rows), kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
