// AdamW over all trained tensors at once, with clipping and the verdict on whether to apply it.
//
//   g ← g·min(1, max_norm / (‖g‖ + 1e-6)),   m ← m + (1−β₁)(g − m),   v ← β₂v + (1−β₂)g²
//   p ← p·(1 − rate·decay) − rate·m̂ / (√v̂ + ε)
//
// A block takes a chunk. The norm is a sum of the chunks' sums, in the order of the table. The
// verdict stays in device memory, where the update reads it, so the host never has to wait.
// Memory bandwidth is the bound: 38 bytes a weight.
#include "kernels/adamw.hpp"
#include "kernels/device.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kMostThreads = 1024;

// Calls `visit(index)` for this thread's share of its block's chunk.
template <typename Visit>
__device__ void for_own_elements(const Chunk& chunk, const TrainedTensor& tensor, Visit visit) {
  const int64_t end = min(chunk.first + kChunk, tensor.value.rows * tensor.value.columns);
#pragma unroll 4
  for (int64_t index = chunk.first + threadIdx.x; index < end; index += kThreads) visit(index);
}

__global__ void __launch_bounds__(kThreads) sum_squares_kernel(const AdamW job) {
  const Chunk chunk = job.chunks[blockIdx.x];
  const TrainedTensor tensor = job.tensors[chunk.tensor];
  double sum = 0;  // The square of a large finite gradient would overflow a float.
  for_own_elements(chunk, tensor, [&](int64_t index) {
    const double g = tensor.gradient[index];
    sum += g * g;
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) job.partials[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kMostThreads) judge_kernel(const AdamW job) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < job.chunk_count; i += kMostThreads) sum += job.partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    *job.gradient_norm = sqrt(sum);
    *job.applied = isfinite(sum) && isfinite(*job.loss) ? 1 : 0;
  }
}

__global__ void count_kernel(const AdamW job) { *job.updates += *job.applied != 0 ? 1 : 0; }

struct Updated {
  float master;
  float mean;
  float square;
};

struct Rule {
  __device__ static Rule of(const AdamW& job, bool decays) {
    const AdamWSettings& s = job.settings;
    const auto step = static_cast<double>(*job.updates + 1);
    return {.clip = static_cast<float>(min(1.0, s.max_gradient_norm / (*job.gradient_norm + 1e-6))),
            .keep = static_cast<float>(decays ? 1 - s.rate * s.weight_decay : 1),
            .mean_share = static_cast<float>(1 - s.beta1),
            .square_keep = static_cast<float>(s.beta2),
            .square_share = static_cast<float>(1 - s.beta2),
            .step_size = static_cast<float>(s.rate / (1 - pow(s.beta1, step))),
            .root_correction = static_cast<float>(rsqrt(1 - pow(s.beta2, step))),
            .epsilon = static_cast<float>(s.epsilon)};
  }

  __device__ Updated operator()(const TrainedTensor& tensor, int64_t index) const {
    const float g = tensor.gradient[index] * clip;
    const float m = tensor.mean[index] + mean_share * (g - tensor.mean[index]);
    const float v = square_keep * tensor.square[index] + square_share * g * g;
    const float direction = m / (sqrtf(v) * root_correction + epsilon);
    return {tensor.master[index] * keep - step_size * direction, m, v};
  }

  float clip, keep, mean_share, square_keep, square_share, step_size, root_correction, epsilon;
};

// One thread works the rule out, since that takes two powers in double precision.
__device__ Rule block_rule(const AdamW& job, bool decays) {
  __shared__ Rule rule;
  if (threadIdx.x == 0) rule = Rule::of(job, decays);
  __syncthreads();
  return rule;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rehearse_kernel(const AdamW job) {
  const Chunk chunk = job.chunks[blockIdx.x];
  const TrainedTensor tensor = job.tensors[chunk.tensor];
  const Rule rule = block_rule(job, tensor.decays);
  for_own_elements(chunk, tensor, [&](int64_t index) {
    const Updated next = rule(tensor, index);
    if (!isfinite(float{static_cast<T>(next.master)}) || !isfinite(next.square)) *job.applied = 0;
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) update_kernel(const AdamW job) {
  const Chunk chunk = job.chunks[blockIdx.x];
  const TrainedTensor tensor = job.tensors[chunk.tensor];
  if (*job.applied == 0) {
    for_own_elements(chunk, tensor, [&](int64_t index) { tensor.gradient[index] = 0; });
    return;
  }
  const Rule rule = block_rule(job, tensor.decays);
  const int64_t gap = tensor.value.stride - tensor.value.columns;
  for_own_elements(chunk, tensor, [&](int64_t index) {
    const Updated next = rule(tensor, index);
    tensor.gradient[index] = 0;
    tensor.mean[index] = next.mean;
    tensor.square[index] = next.square;
    tensor.master[index] = next.master;
    const int64_t skipped = gap == 0 ? 0 : index / tensor.value.columns * gap;
    *element<T>(tensor.value, 0, index + skipped) = static_cast<T>(next.master);
  });
}

}  // namespace

void adamw(const AdamW& job, Stream stream) {
  launch("adamw", job.value_type, [&]<typename T> {
    sum_squares_kernel<<<job.chunk_count, kThreads, 0, stream>>>(job);
    judge_kernel<<<1, kMostThreads, 0, stream>>>(job);
    if (job.rehearse) rehearse_kernel<T><<<job.chunk_count, kThreads, 0, stream>>>(job);
    update_kernel<T><<<job.chunk_count, kThreads, 0, stream>>>(job);
    count_kernel<<<1, 1, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
