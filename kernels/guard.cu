// The gradient's norm, the verdict on a step, gradient clipping and dynamic loss scaling.
//
//   ‖g‖ = √(Σ g²) / loss_scale,   factor = min(1, max_norm / (‖g‖ + 1e-6)) / loss_scale
//
// A thread block takes a chunk, and the norm is a sum of the chunks' sums, in the order of the
// table. The verdict stays in device memory, where the optimizer reads it, so the host never has to
// wait. Memory bandwidth is the bound: each gradient is read once.
#include "kernels/guard.hpp"
#include "kernels/trained_tensors.cuh"

namespace ftune::kernels {
namespace {

constexpr int kMostThreads = 1024;

__global__ void __launch_bounds__(kChunkThreads)
    guard_squares_kernel(const TrainedTensors all, double* squares) {
  const Chunk chunk = all.chunks[blockIdx.x];
  const TrainedTensor tensor = all.tensors[chunk.tensor];
  double sum = 0;  // The square of a large finite gradient would overflow a float.
  for_own_packs(chunk, tensor, [&](const OwnPack& own) {
    const Pack g = tensor.additions != nullptr ? widened(own.read<std::uint16_t>(tensor.gradient))
                                               : widened(own.read<float>(tensor.gradient));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += double{g[i]} * g[i];
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kMostThreads) judge_kernel(const GuardJudge job) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < job.count; i += kMostThreads) sum += job.squares[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    const double norm = sqrt(sum) / *job.loss_scale;
    *job.gradient_norm = norm;
    *job.gradient_factor = clipping_factor(norm, job.max_gradient_norm) / *job.loss_scale;
    *job.applied = isfinite(sum) && isfinite(*job.loss) ? 1 : 0;
  }
}

__global__ void rescale_kernel(const GuardRescale job) {
  const bool overflowed = isfinite(*job.loss) && !isfinite(*job.gradient_norm);
  *job.lowered_scale =
      adapt_loss_scale(*job.loss_scale, *job.good_steps, *job.applied != 0, overflowed);
}

}  // namespace

void sum_gradient_squares(const TrainedTensors& tensors, double* squares, Stream stream) {
  guard_squares_kernel<<<tensors.chunk_count, kChunkThreads, 0, stream>>>(tensors, squares);
  check_launch("guard");
}

void judge_step(const GuardJudge& job, Stream stream) {
  judge_kernel<<<1, kMostThreads, 0, stream>>>(job);
  check_launch("guard");
}

void rescale_loss(const GuardRescale& job, Stream stream) {
  rescale_kernel<<<1, 1, 0, stream>>>(job);
  check_launch("guard");
}

}  // namespace ftune::kernels
