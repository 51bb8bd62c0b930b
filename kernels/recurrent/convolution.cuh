// The causal convolution, each channel by itself, and SiLU.
//
//   forward:   pₜ = bias + Σₖ wₖ·u(t − 3 + k),  vₜ = SiLU(pₜ),  with u = 0 before the segment
//   backward:  gₜ = dvₜ·SiLU′(pₜ),  duₜ = Σₖ wₖ·g(t + 3 − k),  dwₖ = Σₜ gₜ·u(t − 3 + k)
//
// A thread takes a few channels through a run of keys, a few keys at a time, and asks for later
// ones while it works: memory bandwidth is the bound. A thread block takes every n-th run, with its
// own partial sums.
//
// A job's `sizes.channel_in(column)` is the channel behind a column of `convolved`, or −1 for
// padding. Below any `sizes.unit_channels()`, each head of 128 channels, which one warp holds, is
// then scaled to unit length.
#pragma once

#include <algorithm>
#include <functional>

#include "kernels/recurrent/chunks.cuh"
#include "kernels/recurrent/elements.cuh"

namespace ftune::kernels::scan::convolution {

inline constexpr int kThreads = 128;
inline constexpr int kChannelsEach = 4;
inline constexpr int kRun = 32;          // Keys, as are the next three.
inline constexpr int kBackwardRun = 64;  // Longer, since each does a few of the next one's keys.
inline constexpr int kAtOnce = 4;
inline constexpr int kCachedAhead = 8;
inline constexpr int kTaps = kMostTaps;
inline constexpr int kReach = kTaps - 1;
inline constexpr int kMostBlockRows = 65'535;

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

  __device__ float apply(const float (*inputs)[kWidth], int i) const {
    float sum = bias[i];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += taps[tap][i] * inputs[tap][i];
    return sum;
  }

  __device__ void activate(const float (*inputs)[kWidth], float (&values)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = silu(apply(inputs, i));
  }

  // From the gradient of a head at unit length to that of the head.
  __device__ void through_length(const float (*inputs)[kWidth], float (&gradient)[kWidth]) const {
    float values[kWidth];
    activate(inputs, values);
    const float scale = inverse_length(head_dot(values, values));
    const float along = head_dot(values, gradient) * scale * scale;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) gradient[i] = scale * (gradient[i] - values[i] * along);
  }
};

// A thread's channels of kAtOnce keys, on their way from memory.
template <typename T, int kWidth>
struct Keys {
  Few<T, kWidth> few[kAtOnce];
};

// A thread's channels in a matrix. A row's address takes one instruction.
template <typename T, int kWidth>
class Columns {
 public:
  __device__ Columns(const Matrix& matrix, int column)
      : first_(reinterpret_cast<char*>(element<T>(matrix, 0, column))),
        row_bytes_(static_cast<int>(matrix.stride * sizeof(T))) {}

  __device__ T* in_row(int row) const {
    int64_t offset;
    asm("mul.wide.s32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(row_bytes_));
    return reinterpret_cast<T*>(first_ + offset);
  }

  // Keys outside `window` are zeros.
  template <typename RowOf = std::identity>
  __device__ Keys<T, kWidth> load(Window window, RowOf row_of_key = {}) const {
    Keys<T, kWidth> keys;
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      const T* const from = in_row(row_of_key(window.first + t));
      if (window.has(t)) keys.few[t] = Few<T, kWidth>::load(from);
    }
    // Later keys go to the L2 cache. Lanes that share a sector each name another key.
    if (const int t = kCachedAhead + threadIdx.x % kAtOnce; window.has(t))
      asm volatile("prefetch.global.L2 [%0];" ::"l"(in_row(row_of_key(window.first + t))));
    return keys;
  }

 private:
  char* first_;
  int row_bytes_;
};

// A segment's rows of the input, by key. Its parent's rows are neighbours, as are its own.
class RowOfKey {
 public:
  __device__ RowOfKey(const Recurrent& job, const Chunk& chunk)
      : own_(chunk.own),
        to_own_row_(chunk.to_row),
        to_parents_row_(static_cast<int>(row_of(job, chunk.start)) - chunk.start) {}

  __device__ int operator()(int key) const {
    return key + (key < own_ ? to_parents_row_ : to_own_row_);
  }

 private:
  int own_;
  int to_own_row_;
  int to_parents_row_;
};

// The latest keys, after the kReach before them.
template <int kWidth>
struct Recent {
  float values[kReach + kAtOnce][kWidth] = {};

  template <typename T>
  __device__ void append(const Keys<T, kWidth>& keys) {
#pragma unroll
    for (int t = 0; t < kReach + kAtOnce; ++t) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        values[t][i] = t < kReach ? values[t + kAtOnce][i] : keys.few[t - kReach][i];
    }
  }
};

// Calls `visit(chunk, first key, end)` for each of this thread block's runs of kKeys.
template <int kKeys, typename Visit>
__device__ void for_own_runs(const Recurrent& job, Visit visit) {
  constexpr int kRunsInChunk = kChunk / kKeys;
  for (int run = blockIdx.y; run < chunk_numbers(job) * kRunsInChunk; run += gridDim.y) {
    const Chunk chunk = find_chunk(job, run / kRunsInChunk);
    const int first = chunk.first + run % kRunsInChunk * kKeys;
    if (first < chunk.end) visit(chunk, first, min(first + kKeys, chunk.end));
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

template <typename T, int kWidth, typename Job>
__global__ void __launch_bounds__(kThreads, 5) forward_kernel(const Job job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  if (column >= job.sizes.padded_channels()) return;
  const int channel = job.sizes.channel_in(column);
  Filter<T, kWidth> filter;
  if (channel >= 0) filter.load(job, channel);
  const Columns<T, kWidth> input(job.input, job.sizes.outputs() + channel);
  const Columns<T, kWidth> output(job.convolved, column);

  for_own_runs<kRun>(job, [&](const Chunk& chunk, int first, int end) {
    const RowOfKey rows(job, chunk);
    const int read_end = channel >= 0 ? end : 0;
    const auto load = [&](int key) { return input.load({key, 0, read_end - key}, rows); };
    auto next = load(first);
    Recent<kWidth> inputs;
    if (channel >= 0 && first > chunk.start)
      inputs.append(input.load({first - kAtOnce, 0, kAtOnce}, rows));
    by_kind_of_head(job, channel, [&]<bool kUnit> {
#pragma unroll 1
      for (int key = first; key < end; key += kAtOnce) {
        inputs.append(next);
        next = load(key + kAtOnce);
        float values[kAtOnce][kWidth];
        float scales[kAtOnce];
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          filter.activate(inputs.values + t, values[t]);
          scales[t] = kUnit ? inverse_length(head_dot(values[t], values[t])) : 1;
        }
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          const Few<T, kWidth> result([&](int i) { return values[t][i] * scales[t]; });
          result.store_if(key + t < end, output.in_row(key + t));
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
__global__ void __launch_bounds__(kThreads, kTrained ? 3 : 4) backward_kernel(const Job job) {
  const int column = kWidth * (blockIdx.x * kThreads + threadIdx.x);
  const int channel = column < job.sizes.padded_channels() ? job.sizes.channel_in(column) : -1;
  if (channel < 0) return;
  Filter<T, kWidth> filter;
  filter.load(job, channel);
  Filter<T, kWidth> sums;
  const Columns<T, kWidth> input(job.input, job.sizes.outputs() + channel);
  const Columns<T, kWidth> of_output(job.convolved, column);
  const Columns<T, kWidth> of_input(job.key_gradient, channel);

  struct Loaded {
    Keys<T, kWidth> inputs;
    Keys<T, kWidth> gradients;
  };
  // A key's du is complete kReach keys after it.
  for_own_runs<kBackwardRun>(job, [&](const Chunk& chunk, int first, int end) {
    const RowOfKey rows(job, chunk);
    const int read_end = min(end + kReach, chunk.end);
    const auto load = [&](int key) {
      const Window window{key, 0, read_end - key};
      return Loaded{input.load(window, rows), of_output.load(window)};
    };
    Loaded next = load(first);
    Recent<kWidth> inputs;
    Recent<kWidth> gradients;
    if (first > chunk.start) inputs.append(input.load({first - kAtOnce, 0, kAtOnce}, rows));
    by_kind_of_head(job, channel, [&]<bool kUnit> {
#pragma unroll 1
      for (int key = first; key < end + kReach; key += kAtOnce) {
        inputs.append(next.inputs);
        gradients.append(next.gradients);
        next = load(key + kAtOnce);
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          auto& g = gradients.values[kReach + t];
          if constexpr (kUnit) filter.through_length(inputs.values + t, g);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            g[i] *= silu_derivative(filter.apply(inputs.values + t, i));
            if (!kTrained || key >= end) continue;
            sums.bias[i] += g[i];
#pragma unroll
            for (int tap = 0; tap < kTaps; ++tap)
              sums.taps[tap][i] += g[i] * inputs.values[t + tap][i];
          }
        }
        const Window done{key - kReach, first - key + kReach, end - key + kReach};
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          const Few<T, kWidth> result([&](int i) {
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < kTaps; ++tap)
              sum += filter.taps[tap][i] * gradients.values[t + kReach - tap][i];
            return sum;
          });
          result.store_if(done.has(t), of_input.in_row(done.first + t));
        }
      }
    });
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

// A row of thread blocks for each run, if a grid has room.
inline int block_rows(const Recurrent& job, int run) {
  return std::min(chunk_numbers(job) * (kChunk / run), int{kMostBlockRows});
}

template <typename T, int kWidth, typename Job>
void start(const Job& job, Stream stream) {
  const int rows = block_rows(job, kRun);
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
  const int rows = trained ? job.partial_rows : block_rows(job, kBackwardRun);
  kernel<<<blocks_for(job, kWidth, rows), kThreads, 0, stream>>>(job);
}

template <typename T, typename Job>
void start_step(const Job& job, Stream stream) {
  step_kernel<T><<<blocks_for(job, 1, job.input.rows), kThreads, 0, stream>>>(job);
}

}  // namespace ftune::kernels::scan::convolution
