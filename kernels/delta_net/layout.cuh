// Where the stages of Gated DeltaNet find things, and the numbers that they leave for each other.
#pragma once

#include "kernels/delta_net/stages.hpp"
#include "kernels/recurrent/chunks.cuh"
#include "kernels/recurrent/elements.cuh"

namespace ftune::kernels::scan::delta {

inline constexpr int kHead = kDeltaHead;

// Which heads of `convolved` a value head reads.
struct Heads {
  __device__ Heads(const DeltaSizes& sizes, int value_head)
      : query(value_head / sizes.group()),
        key(sizes.key_heads + query),
        value(2 * sizes.key_heads + value_head) {}

  int query;
  int key;
  int value;
};

// The columns of b and of a, among those after z.
__device__ inline int column_of_b(const DeltaSizes& sizes, int head) {
  return sizes.channels() + head;
}

__device__ inline int column_of_a(const DeltaSizes& sizes, int head) {
  return column_of_b(sizes, sizes.value_heads + head);
}

// One token's, for one head.
struct TokenGates {
  float beta = 0;
  float log_alpha = 0;
  float log_alpha_by_a = 0;  // Its derivative.
};

template <typename T>
__device__ TokenGates gates_of(const DeltaNet& job, int64_t row, int head) {
  const auto input = [&](int column) {
    return static_cast<float>(*element<T>(job.input, row, job.sizes.outputs() + column));
  };
  const float rate = -expf(weight_at<T>(job.weights.a_log, head));
  const float a = input(column_of_a(job.sizes, head)) + weight_at<T>(job.weights.dt_bias, head);
  return {sigmoid(input(column_of_b(job.sizes, head))), rate * softplus(a), rate * sigmoid(a)};
}

// What chunks.cu leaves for each key. The scans read only the first three.
enum Gate {
  kBeta,
  kFromStart,  // exp(γᵢ)
  kToEnd,      // exp(γ − γᵢ)
  kGamma,
  kLogAlpha,
  kLogAlphaByA
};
static_assert(kLogAlphaByA + 1 == kDeltaGates);

__device__ inline float* gate_at(const DeltaNet& job, int gate, int head, int key) {
  return job.gates + (gate * job.sizes.value_heads + head) * job.convolved.rows + key;
}

// The first row of a head's Sᵀ before `key`, which starts a chunk but no segment. Two such keys
// are at least a chunk apart.
__device__ inline int state_row(const DeltaSizes& sizes, int key, int head) {
  return key / kChunk * sizes.outputs() + head * kHead;
}

// A head's Sᵀ among a sequence's recurrent state.
__device__ inline float* recurrent_state(const DeltaNet& job, int sequence, int head) {
  return element<float>(job.recurrent_states, job.slots[sequence],
                        (job.sizes.taps - 1) * job.sizes.channels() + head * kHead * kHead);
}

template <typename Start>
void launch_in_16_bits(const DeltaNet& job, Start start) {
  launch("delta_net", job.input.type, [&]<typename T> {
    if constexpr (sizeof(T) == 2) start.template operator()<T>();
  });
}

}  // namespace ftune::kernels::scan::delta
