// Chooses between Hopper's kernels and the portable ones, and how finely the keys' gradients are
// cut. With few keys each head gets pieces of its own, and a last kernel adds up each group's.
#include "kernels/attention/paths.hpp"
#include "kernels/attention/softmax.cuh"
#include "kernels/code_path.hpp"

namespace ftune::kernels {
namespace {

template <typename Job>
void start_fastest(const Job& job, int capability, Stream stream) {
  // Later cards don't have wgmma, even when they are asked to act as Hopper.
  const bool hopper = capability == 90 && card_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  const bool whole = job.head_size == 64 || job.head_size == 128 || job.head_size == 256;
  // Runs have no say, or one example's picture would change its neighbours' bits.
  if (hopper && (whole || (!job.causal && job.head_size < 256))) {
    hopper_attention(job, stream);
    path_taken = CodePath::hopper;
  } else if (job.head_size > kWidestPortableHead) {
    wide_attention(job, capability, stream);
  } else {
    portable_attention(job, capability, stream);
  }
}

constexpr int kThreads = 128;

// A thread takes a pack of dK or, if blockIdx.z is 1, of dV.
template <typename T>
__global__ void __launch_bounds__(kThreads) sum_groups_kernel(const AttentionBackward job) {
  const Matrix sums = blockIdx.z == 0 ? job.key_gradient : job.value_gradient;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPack;
  if (column >= sums.columns) return;
  const int head = blockIdx.z * job.heads + column / job.head_size * job.group;
  Pack sum{};
#pragma unroll 4
  for (int member = 0; member < job.group; ++member) {
    const Pack one =
        load<T>(job.by_head, blockIdx.x, (head + member) * job.head_size + column % job.head_size);
    sum = make_pack([&](int i) { return sum[i] + one[i]; });
  }
  store<T>(sums, blockIdx.x, column, sum);
}

// A thread block takes a head.
template <typename T>
__global__ void __launch_bounds__(kThreads) sink_gradient_kernel(const AttentionBackward job) {
  const int head = blockIdx.x;
  const float sink = sink_exponent<T>(job, head);
  float sum = 0;
  for (int row = threadIdx.x; row < job.queries.rows; row += kThreads) {
    sum += power_of_two(sink - *statistic_at(job, head, kLogNormalizer, row)) *
           *statistic_at(job, head, kDelta, row);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) *element<float>(job.sink_gradient, 0, head) -= sum;
}

void start_backward(const AttentionBackward& job, int capability, Stream stream) {
  if (job.group == 1 || job.keys.rows > kFewKeys) return start_fastest(job, capability, stream);
  AttentionBackward apart = job;
  apart.summed = 1;
  apart.key_gradient = side_of(job.by_head, 0);
  apart.value_gradient = side_of(job.by_head, 1);
  start_fastest(apart, capability, stream);
  launch("attention", job.keys.type, [&]<typename T> {
    const dim3 blocks(job.keys.rows, divide_up(job.keys.columns, int64_t{kPack} * kThreads), 2);
    sum_groups_kernel<T><<<blocks, kThreads, 0, stream>>>(job);
  });
}

}  // namespace

void attention(const Attention& job, int capability, Stream stream) {
  start_fastest(job, capability, stream);
}

void attention_backward(const AttentionBackward& job, int capability, Stream stream) {
  start_backward(job, capability, stream);
  if (job.sink_gradient.data == nullptr) return;
  launch("attention", job.keys.type,
         [&]<typename T> { sink_gradient_kernel<T><<<job.heads, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
