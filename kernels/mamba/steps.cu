// The time steps Δ, and the sums of their decays from each chunk's start.
//
// Backward, a token's decay a = −Δ · e^a_log acts on each pair of tokens that it lies between.
// The sum over those is put together within the chunk, from the terms that layout.cuh lists. A
// running sum over the whole segment would need no S · dS, but would pile up rounding errors.
//
// A warp takes a chunk of one head, two neighbouring keys a lane. There is one number for each head
// and key, so this is small beside the other stages, and can afford to sum in fp64.
#include <numbers>

#include "kernels/mamba/elements.cuh"

namespace ftune::kernels::scan {
namespace {

constexpr int kWarps = 8;
constexpr int kEach = kChunk / kWarp;

__device__ int own_head() { return blockIdx.y * kWarps + threadIdx.y; }

// The sum of `value` over the lanes before this one.
__device__ double sum_before(double value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const double earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x >= distance) value += earlier;
  }
  const double before = __shfl_up_sync(kAllLanes, value, 1);
  return threadIdx.x > 0 ? before : 0;
}

__device__ double sum_after(double value) {
  const auto mirrored = [](double own) { return __shfl_xor_sync(kAllLanes, own, kWarp - 1); };
  return mirrored(sum_before(mirrored(value)));
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp) steps_kernel(const Mamba job) {
  const int head = own_head();
  if (head >= job.sizes.heads) return;
  const Chunk chunk = find_chunk(job, blockIdx.x);
  const int first = chunk.first + kEach * threadIdx.x;

  float steps[kEach];
  double sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    steps[i] = first + i < chunk.end ? step_of<T>(job, row_of(job, first + i), head).size : 0;
    sum += steps[i];
  }
  const double rate = rate_of<T>(job, head) * std::numbers::log2e;
  sum = sum_before(sum);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i >= chunk.end) break;
    sum += steps[i];
    *step_at(job, kStep, head, first + i) = steps[i];
    *step_at(job, kDecay, head, first + i) = static_cast<float>(sum * rate);
  }
}

__device__ float straddling(const MambaBackward& job, const Chunk& chunk, int head) {
  if (chunk.is_first() || chunk.is_last()) return 0;
  const float part = threadIdx.x < kStraddlingParts
                         ? *term_at(job, kStraddling, head, chunk.first + threadIdx.x)
                         : 0;
  return lane_sum(part) * exp2f(*step_at(job, kDecay, head, chunk.first + kChunk - 1));
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp) steps_backward_kernel(const MambaBackward job) {
  const int head = own_head();
  if (head >= job.sizes.heads) return;
  const float rate = rate_of<T>(job, head);
  float dt_bias = 0;
  float a_log = 0;
  float skip = 0;

  for (int number = blockIdx.x; number < chunk_numbers(job); number += gridDim.x) {
    const Chunk chunk = find_chunk(job, number);
    if (chunk.count() <= 0) continue;
    const int first = chunk.first + kEach * threadIdx.x;
    Step steps[kEach] = {};
    float direct[kEach] = {};
    double ending[kEach] = {};  // The pairs that end at a key, less those within that start at it.
    double onward[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i >= chunk.end) break;
      const auto term = [&](Term which) { return *term_at(job, which, head, first + i); };
      steps[i] = step_of<T>(job, row_of(job, first + i), head);
      direct[i] = term(kWithin) + term(kOnward) + term(kOwn);
      ending[i] = term(kAsLater) - double{steps[i].size} * term(kWithin);
      onward[i] = steps[i].size * term(kOnward);
      skip += term(kSkipped);
    }

    static_assert(kEach == 2);
    const double around = straddling(job, chunk, head) + sum_before(onward[0] + onward[1]) +
                          sum_after(ending[0] + ending[1]) + ending[1];
    const double by_decay[kEach] = {around + ending[0], around + onward[0]};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i >= chunk.end) break;
      // Nothing lies before a segment's first key, though rounding may say otherwise.
      const float through_decay =
          first + i > chunk.start ? rate * static_cast<float>(by_decay[i]) : 0;
      const float gradient = (direct[i] + through_decay) * steps[i].derivative;
      *element<T>(job.key_gradient, first + i, job.sizes.channels() + head) =
          static_cast<T>(gradient);
      dt_bias += gradient;
      a_log += through_decay * steps[i].size;
    }
  }

  const auto store_partial = [&](float* partials, float own) {
    const float sum = lane_sum(own);
    if (partials != nullptr && threadIdx.x == 0)
      partials[blockIdx.x * job.sizes.heads + head] = sum;
  };
  store_partial(job.partials.dt_bias, dt_bias);
  store_partial(job.partials.a_log, a_log);
  store_partial(job.partials.skip, skip);
}

}  // namespace

void find_steps(const Mamba& job, Stream stream) {
  const dim3 blocks(chunk_numbers(job), divide_up(job.sizes.heads, kWarps));
  launch("mamba's steps", job.input.type,
         [&]<typename T> { steps_kernel<T><<<blocks, dim3(kWarp, kWarps), 0, stream>>>(job); });
}

void steps_backward(const MambaBackward& job, Stream stream) {
  const dim3 blocks(job.partial_rows, divide_up(job.sizes.heads, kWarps));
  launch("mamba's steps", job.input.type, [&]<typename T> {
    steps_backward_kernel<T><<<blocks, dim3(kWarp, kWarps), 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels::scan
