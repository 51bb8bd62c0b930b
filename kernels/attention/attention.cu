// Chooses between Hopper's kernels and the portable ones.
#include "kernels/attention/paths.hpp"
#include "kernels/attention/schedule.cuh"

namespace ftune::kernels {
namespace {

template <typename Job>
void start_fastest(const Job& job, int capability, Stream stream) {
  // Later cards don't have wgmma, even when they are asked to act as Hopper.
  const bool hopper = capability == 90 && card_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  if (hopper && (job.head_size == 64 || job.head_size == 128)) {
    hopper_attention(job, stream);
  } else {
    portable_attention(job, capability, stream);
  }
}

}  // namespace

void attention(const Attention& job, int capability, Stream stream) {
  start_fastest(job, capability, stream);
}

void attention_backward(const AttentionBackward& job, int capability, Stream stream) {
  start_fastest(job, capability, stream);
}

}  // namespace ftune::kernels
