// The causal convolution, each channel by itself, and SiLU.
//
//   forward:   pₜ = bias + Σₖ wₖ·u(t − 3 + k),  vₜ = SiLU(pₜ),  with u = 0 before the segment
//   backward:  gₜ = dvₜ·SiLU′(pₜ),  duₜ = Σₖ wₖ·g(t + 3 − k),  dwₖ = Σₜ gₜ·u(t − 3 + k)
//
// A thread takes a few channels through a run of keys, all of which it asks for before it uses any:
// memory bandwidth is the bound. A thread block takes every n-th run, with its own partial sums.
//
// A job's `sizes.channel_in(column)` is the channel behind a column of `convolved`, or −1 for
// padding. Below any `sizes.unit_channels()`, each head of 128 channels, which one warp holds, is
// then scaled to unit length.
#pragma once

#include <algorithm>

#include "kernels/recurrent/chunks.cuh"
#include "kernels/recurrent/elements.cuh"

namespace ftune::kernels::scan::convolution {

inline constexpr int kThreads = 128;
inline constexpr int kChannelsEach = 4;
inline constexpr int kRun = 16;
inline constexpr int kRunsInChunk = kChunk / kRun;
inline constexpr int kTaps = kMostTaps;
inline constexpr int kReach = kTaps - 1;
inline constexpr int kEnoughToFillAGpu = 256;

template <typename Job>
concept HasUnitHeads = requires(Job job) { job.sizes.unit_channels(); };

__device__ inline float inverse_length(float sum_of_squares) {
  return rsqrtf(sum_of_squares + 1e-6F);
}

// Over the head that the warp holds.
template <int kWidth>
__device__ float head_dot(const float (&left)[kWidth], const float (&right)[kWidth]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sum += left[i] * right[i];
  return lane_sum(sum);
}

// A shorter filter starts with zeros, and padding has nothing else.
template <typename T, int kWidth>
struct Filter {
  float taps[kTaps][kWidth] = {};
  float bias[kWidth] = {};

  template <typename Job>
  __device__ void load(const Job& job, int channel) {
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

  template <typename Job>
  __device__ void store_partials(const Job& job, int64_t row, int channel) const {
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

  template <typename Input>
  __device__ float apply(const Input* inputs, int i) const {
    float sum = bias[i];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += taps[tap][i] * inputs[tap][i];
    return sum;
  }

  __device__ void activate(const Few<T, kWidth>* inputs, float (&values)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = silu(apply(inputs, i));
  }

  // From the gradient of a head at unit length to that of the head.
  __device__ void through_length(const Few<T, kWidth>* inputs, float (&gradient)[kWidth]) const {
    float values[kWidth];
    activate(inputs, values);
    const float scale = inverse_length(head_dot(values, values));
    const float along = head_dot(values, gradient) * scale * scale;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) gradient[i] = scale * (gradient[i] - values[i] * along);
  }
};

// Calls `visit(chunk, first key)` for each of this thread block's runs.
template <typename Visit>
__device__ void for_own_runs(const Recurrent& job, Visit visit) {
  for (int run = blockIdx.y; run < chunk_numbers(job) * kRunsInChunk; run += gridDim.y) {
    const Chunk chunk = find_chunk(job, run / kRunsInChunk);
    const int first = chunk.first + run % kRunsInChunk * kRun;
    if (first < chunk.end) visit(chunk, first);
  }
}

// Calls `visit<kUnit>()` with whether the channel's head is scaled to unit length. A branch for
// each key would keep their sums from overlapping.
template <typename Job, typename Visit>
__device__ void by_kind_of_head(const Job& job, int channel, Visit visit) {
  if constexpr (HasUnitHeads<Job>) {
    if (channel < job.sizes.unit_channels()) return visit.template operator()<true>();
  }
  visit.template operator()<false>();
}

template <typename T, int kWidth, int kCount, typename Job>
__device__ void load_inputs(Few<T, kWidth> (&inputs)[kCount], const Job& job, const Chunk& chunk,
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

template <typename T, int kWidth, typename Job>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Job job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  if (column >= job.sizes.padded_channels()) return;
  const int channel = job.sizes.channel_in(column);
  Filter<T, kWidth> filter;
  if (channel >= 0) filter.load(job, channel);

  for_own_runs(job, [&](const Chunk& chunk, int first) {
    Few<T, kWidth> inputs[kReach + kRun];
    if (channel >= 0) load_inputs(inputs, job, chunk, first, channel);
    by_kind_of_head(job, channel, [&]<bool kUnit> {
      constexpr int kAtOnce = 4;
#pragma unroll
      for (int skipped = 0; skipped < kRun; skipped += kAtOnce) {
        float values[kAtOnce][kWidth];
        float scales[kAtOnce];
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          filter.activate(inputs + skipped + t, values[t]);
          scales[t] = kUnit ? inverse_length(head_dot(values[t], values[t])) : 1;
        }
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          if (first + skipped + t >= chunk.end) continue;
          Few<T, kWidth>::store(job.convolved, first + skipped + t, column,
                                [&](int i) { return values[t][i] * scales[t]; });
        }
      }
    });
  });
}

// Each segment's last inputs.
template <typename T, typename Job>
__global__ void __launch_bounds__(kThreads) store_state_kernel(const Job job) {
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

template <typename T, int kWidth, bool kTrained, typename Job>
__global__ void __launch_bounds__(kThreads, kTrained ? 2 : 3) backward_kernel(const Job job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  const int channel = column < job.sizes.padded_channels() ? job.sizes.channel_in(column) : -1;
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
    by_kind_of_head(job, channel, [&]<bool kUnit> {
#pragma unroll
      for (int t = 0; t < kRun + kReach; ++t) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) g[t][i] = gradients[t][i];
        if constexpr (kUnit) filter.through_length(inputs + t, g[t]);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          g[t][i] *= silu_derivative(filter.apply(inputs + t, i));
          if (!kTrained || t >= kRun) continue;
          sums.bias[i] += g[t][i];
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) sums.taps[tap][i] += g[t][i] * inputs[t + tap][i];
        }
      }
    });
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (first + t >= chunk.end) continue;
      Few<T, kWidth>::store(job.key_gradient, first + t, channel, [&](int i) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sum += filter.taps[tap][i] * g[t + kReach - tap][i];
        return sum;
      });
    }
  });
  if constexpr (kTrained) sums.store_partials(job, blockIdx.y, channel);
}

// One more token for each sequence. A thread takes one channel, and so a thread block one head.
template <typename T, typename Job>
__global__ void __launch_bounds__(kThreads) step_kernel(const Job job) {
  const auto& sizes = job.sizes;
  const int row = blockIdx.y;
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= sizes.padded_channels()) return;
  const int channel = sizes.channel_in(column);
  float sum = 0;
  if (channel >= 0) {
    if (job.weights.filter_bias != nullptr) sum = weight_at<T>(job.weights.filter_bias, channel);
    auto* const past = element<float>(job.recurrent_states, job.slots[row], channel);
    for (int tap = 0; tap < sizes.taps; ++tap) {
      const float input = tap + 1 < sizes.taps
                              ? past[tap * sizes.channels()]
                              : Few<T, 1>::load(job.input, row, sizes.outputs() + channel)[0];
      if (tap > 0) past[(tap - 1) * sizes.channels()] = input;
      sum += weight_at<T>(job.weights.filter, channel * sizes.taps + tap) * input;
    }
  }
  float value = silu(sum);
  if constexpr (HasUnitHeads<Job>) {
    if (channel < sizes.unit_channels()) value *= inverse_length(block_sum(value * value));
  }
  *element<T>(job.convolved, row, column) = static_cast<T>(value);
}

template <typename Job>
dim3 blocks_for(const Job& job, int width, int64_t rows) {
  return dim3(divide_up(job.sizes.padded_channels(), int64_t{width} * kThreads), rows);
}

template <typename T, int kWidth, typename Job>
void start(const Job& job, Stream stream) {
  const int rows = std::min(chunk_numbers(job) * kRunsInChunk, kEnoughToFillAGpu);
  forward_kernel<T, kWidth><<<blocks_for(job, kWidth, rows), kThreads, 0, stream>>>(job);
  if (job.recurrent_states.data == nullptr) return;
  const dim3 blocks(job.segments, divide_up(job.sizes.channels(), kThreads));
  store_state_kernel<T><<<blocks, kThreads, 0, stream>>>(job);
}

template <typename T, int kWidth, typename Job>
void start_backward(const Job& job, Stream stream) {
  const bool trained = job.partials.filter != nullptr || job.partials.filter_bias != nullptr;
  const auto kernel =
      trained ? backward_kernel<T, kWidth, true, Job> : backward_kernel<T, kWidth, false, Job>;
  kernel<<<blocks_for(job, kWidth, job.partial_rows), kThreads, 0, stream>>>(job);
}

template <typename T, typename Job>
void start_step(const Job& job, Stream stream) {
  step_kernel<T><<<blocks_for(job, 1, job.input.rows), kThreads, 0, stream>>>(job);
}

}  // namespace ftune::kernels::scan::convolution
