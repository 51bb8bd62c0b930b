// The causal convolution of x, B and C, each channel by itself, and SiLU.
//
//   forward:   pₜ = bias + Σₖ wₖ·u(t − 3 + k),  vₜ = SiLU(pₜ),  with u = 0 before the segment
//   backward:  gₜ = dvₜ·SiLU′(pₜ),  duₜ = Σₖ wₖ·g(t + 3 − k),  dwₖ = Σₜ gₜ·u(t − 3 + k)
//
// A thread takes a few channels through a run of keys, all of which it asks for before it uses any:
// memory bandwidth is the bound. A thread block takes every n-th run, with its own partial sums.
#include <algorithm>

#include "kernels/mamba/elements.cuh"

namespace ftune::kernels::scan {
namespace {

constexpr int kThreads = 128;
constexpr int kChannelsEach = 4;
constexpr int kRun = 16;
constexpr int kRunsInChunk = kChunk / kRun;
constexpr int kTaps = kMostMambaTaps;
constexpr int kReach = kTaps - 1;
constexpr int kEnoughToFillAGpu = 256;

// A shorter filter starts with zeros, and padding has nothing else.
template <typename T, int kWidth>
struct Filter {
  float taps[kTaps][kWidth] = {};
  float bias[kWidth] = {};

  __device__ void load(const Mamba& job, int channel) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int own = tap - (kTaps - job.sizes.taps);
        if (own >= 0)
          taps[tap][i] = weight_at<T>(job.weights.filter, (channel + i) * job.sizes.taps + own);
      }
      if (job.weights.filter_bias != nullptr)
        bias[i] = weight_at<T>(job.weights.filter_bias, channel + i);
    }
  }

  __device__ void store_partials(const MambaBackward& job, int64_t row, int channel) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int64_t place = row * job.sizes.channels() + channel + i;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int own = tap - (kTaps - job.sizes.taps);
        if (own >= 0 && job.partials.filter != nullptr)
          job.partials.filter[place * job.sizes.taps + own] = taps[tap][i];
      }
      if (job.partials.filter_bias != nullptr) job.partials.filter_bias[place] = bias[i];
    }
  }

  __device__ float apply(const Few<T, kWidth>* inputs, int i) const {
    float sum = bias[i];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += taps[tap][i] * inputs[tap][i];
    return sum;
  }
};

// Calls `visit(chunk, first key)` for each of this thread block's runs.
template <typename Visit>
__device__ void for_own_runs(const Mamba& job, Visit visit) {
  for (int run = blockIdx.y; run < chunk_numbers(job) * kRunsInChunk; run += gridDim.y) {
    const Chunk chunk = find_chunk(job, run / kRunsInChunk);
    const int first = chunk.first + run % kRunsInChunk * kRun;
    if (first < chunk.end) visit(chunk, first);
  }
}

template <typename T, int kWidth, int kCount>
__device__ void load_inputs(Few<T, kWidth> (&inputs)[kCount], const Mamba& job, const Chunk& chunk,
                            int first, int channel) {
  const auto load_from = [&](auto row_of_key) {
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      const int key = first - kReach + t;
      if (key >= chunk.start && key < chunk.end)
        inputs[t] = Few<T, kWidth>::load(job.input, row_of_key(key), job.sizes.outputs() + channel);
    }
  };
  if (job.sources != nullptr) {
    load_from([&](int key) { return job.sources[key]; });
  } else {
    load_from([](int key) { return key; });
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) convolve_kernel(const Mamba job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  if (column >= job.sizes.padded_channels()) return;
  const int channel = channel_in(job.sizes, column);
  Filter<T, kWidth> filter;
  if (channel >= 0) filter.load(job, channel);

  for_own_runs(job, [&](const Chunk& chunk, int first) {
    Few<T, kWidth> inputs[kReach + kRun];
    if (channel >= 0) load_inputs(inputs, job, chunk, first, channel);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (first + t >= chunk.end) break;
      Few<T, kWidth>::store(job.convolved, first + t, column,
                            [&](int i) { return silu(filter.apply(inputs + t, i)); });
    }
  });
}

// Each segment's last inputs.
template <typename T>
__global__ void __launch_bounds__(kThreads) store_state_kernel(const Mamba job) {
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= job.sizes.channels()) return;
  const Chunk chunk = first_chunk(job, blockIdx.x);
  for (int t = 0; t < job.sizes.taps - 1; ++t) {
    const int key = chunk.end - (job.sizes.taps - 1) + t;
    *element<float>(job.recurrent_states, job.slots[blockIdx.x],
                    t * job.sizes.channels() + channel) =
        key < chunk.start
            ? 0
            : Few<T, 1>::load(job.input, row_of(job, key), job.sizes.outputs() + channel)[0];
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) convolve_backward_kernel(const MambaBackward job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  const int channel = column < job.sizes.padded_channels() ? channel_in(job.sizes, column) : -1;
  if (channel < 0) return;
  Filter<T, kWidth> filter;
  filter.load(job, channel);
  Filter<T, kWidth> sums;

  for_own_runs(job, [&](const Chunk& chunk, int first) {
    Few<T, kWidth> inputs[kReach + kRun + kReach];
    Few<T, kWidth> gradients[kRun + kReach];
    load_inputs(inputs, job, chunk, first, channel);
#pragma unroll
    for (int t = 0; t < kRun + kReach; ++t) {
      if (first + t < chunk.end)
        gradients[t] = Few<T, kWidth>::load(job.convolved, first + t, column);
    }

    float g[kRun + kReach][kWidth];
#pragma unroll
    for (int t = 0; t < kRun + kReach; ++t) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        g[t][i] = gradients[t][i] * silu_derivative(filter.apply(inputs + t, i));
        if (t >= kRun) continue;
        sums.bias[i] += g[t][i];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sums.taps[tap][i] += g[t][i] * inputs[t + tap][i];
      }
      if (t < kReach || first + t - kReach >= chunk.end) continue;
      Few<T, kWidth>::store(job.key_gradient, first + t - kReach, channel, [&](int i) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sum += filter.taps[tap][i] * g[t - tap][i];
        return sum;
      });
    }
  });
  sums.store_partials(job, blockIdx.y, channel);
}

dim3 blocks_for(const Mamba& job, int width, int rows) {
  return dim3(divide_up(job.sizes.padded_channels(), int64_t{width} * kThreads), rows);
}

}  // namespace

void convolve(const Mamba& job, Stream stream) {
  const int rows = std::min(chunk_numbers(job) * kRunsInChunk, kEnoughToFillAGpu);
  launch_by_width<kChannelsEach>("mamba's convolution", job, [&]<typename T, int kWidth> {
    convolve_kernel<T, kWidth><<<blocks_for(job, kWidth, rows), kThreads, 0, stream>>>(job);
    if (job.recurrent_states.data == nullptr) return;
    const dim3 blocks(job.segments, divide_up(job.sizes.channels(), kThreads));
    store_state_kernel<T><<<blocks, kThreads, 0, stream>>>(job);
  });
}

void convolve_backward(const MambaBackward& job, Stream stream) {
  launch_by_width<kChannelsEach>("mamba's convolution", job, [&]<typename T, int kWidth> {
    convolve_backward_kernel<T, kWidth>
        <<<blocks_for(job, kWidth, job.partial_rows), kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels::scan
