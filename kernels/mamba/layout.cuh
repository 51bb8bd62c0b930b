// Where Mamba's stages find things: channels among the padded columns, and the numbers that they
// leave for each other.
#pragma once

#include "kernels/mamba/stages.hpp"
#include "kernels/recurrent/chunks.cuh"
#include "kernels/recurrent/elements.cuh"

namespace ftune::kernels::scan {

inline constexpr int kSlice = kMambaSlice;

__device__ inline int column_of_b(const MambaSizes& sizes, int group) {
  return sizes.padded_outputs() + group * sizes.padded_state;
}

__device__ inline int column_of_c(const MambaSizes& sizes, int group) {
  return column_of_b(sizes, sizes.groups + group);
}

// A decay is cᵢ of mamba.cu, as an exponent of 2.
enum StepNumber { kStep, kDecay };

__device__ inline float* step_at(const Mamba& job, int which, int head, int key) {
  return job.steps + (which * job.sizes.heads + head) * job.convolved.rows + key;
}

// What gradients.cu leaves for steps.cu. Each pair of tokens j ≤ i has a share in the gradient of
// log Δⱼ, and the same share in the gradient of the decay of each token after j up to i.
enum Term {
  kAsLater,    // For i: the shares of all j < i.
  kWithin,     // For j, without the factor Δⱼ: those of all i > j in its chunk,
  kOnward,     // of all i in later chunks,
  kOwn,        // and of i = j.
  kSkipped,    // dyᵢ · xᵢ
  kStraddling  // S · dS, for the pairs on both sides of the chunk, in parts at its first keys.
};
static_assert(kStraddling + 1 == kMambaTerms);
inline constexpr int kStraddlingParts = 4;

__device__ inline float* term_at(const MambaBackward& job, Term term, int head, int key) {
  return job.terms + (term * job.sizes.heads + head) * job.convolved.rows + key;
}

}  // namespace ftune::kernels::scan
