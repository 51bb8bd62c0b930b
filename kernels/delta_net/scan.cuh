// From chunk to chunk: U, O and the next S of delta_net.cu, and backwards, with dS the gradient of
// the state after the chunk:
//
//   Y = Tᵀ·(Pᵀ·dO + exp(γ − γᵢ)·K·dS)                  which is U's whole gradient
//   the dS before = exp(γ)·dS + Qᵀ·exp(γᵢ)·dO − Kᵀ·exp(γᵢ)·β·Y
//
// No value column depends on another. So all is transposed: a warp keeps 16 rows of Sᵀ in
// registers, in fp32, and every product has the warp's own strip on the left and a shared tile on
// the right. Each direction has two phases, which read different tiles.
#pragma once

#include "kernels/delta_net/tiles.cuh"

namespace ftune::kernels::scan::delta {

using ScanGates = Gates<kGamma>;

// What all value columns read of a chunk. `before` and `after` are the state as a step found it.
template <typename S>
struct ScanTiles {
  using T = typename S::T;
  using Square = typename S::Square;

  typename S::Wide queries;
  Square scores;
  typename S::Wide keys;
  Square inverse;

  // Returns Uᵀ, and takes `state` past the chunk.
  __device__ Operand<kChunk> find_updates(Strip<kHead>& state, const Operand<kHead>& before,
                                          const Square& values, const ScanGates& gates,
                                          const Chunk& chunk) const {
    Strip<kChunk> error = product<S, As::transposed>(before, keys);
    const Strip<kChunk> wanted = widen<T>(own_columns(values));
    error.update([&](float recalled, int i) {
      return gates.by_column(kBeta)(i) *
             (wanted.values[i] - gates.by_column(kFromStart)(i) * recalled);
    });
    const auto updates = product<S, As::lower_transposed>(round_to<T>(error), inverse);
    const float kept = gates.whole_decay(chunk);
    multiply(state, {kept, kept});
    add_product<S, As::plain>(state, round_to<T>(scaled(updates, gates.by_column(kToEnd))), keys);
    return round_to<T>(updates);
  }

  // Oᵀ
  __device__ Operand<kChunk> find_output(const Operand<kHead>& before,
                                         const Operand<kChunk>& updates,
                                         const ScanGates& gates) const {
    Strip<kChunk> output =
        scaled(product<S, As::transposed>(before, queries), gates.by_column(kFromStart));
    add_product<S, As::lower_transposed>(output, updates, scores);
    return round_to<T>(output);
  }

  // Returns dOᵀ·P, and takes `state` as far as the first two terms of the dS before.
  __device__ Strip<kChunk> back_through_output(Strip<kHead>& state, const Square& output_gradient,
                                               const ScanGates& gates, const Chunk& chunk) const {
    const Operand<kChunk> of_output = own_columns(output_gradient);
    const float kept = gates.whole_decay(chunk);
    multiply(state, {kept, kept});
    add_product<S, As::plain>(
        state, round_to<T>(scaled(widen<T>(of_output), gates.by_column(kFromStart))), queries);
    return product<S, As::lower>(of_output, scores);
  }

  // Returns Yᵀ, and adds the last term.
  __device__ Operand<kChunk> back_through_updates(Strip<kHead>& state, const Operand<kHead>& after,
                                                  Strip<kChunk> direct,
                                                  const ScanGates& gates) const {
    const Strip<kChunk> onward = product<S, As::transposed>(after, keys);
    direct.update(
        [&](float value, int i) { return value + gates.by_column(kToEnd)(i) * onward.values[i]; });
    Strip<kChunk> whole = product<S, As::lower>(round_to<T>(direct), inverse);
    const Operand<kChunk> rounded = round_to<T>(whole);
    whole.update([&](float value, int i) {
      return -value * gates.by_column(kBeta)(i) * gates.by_column(kFromStart)(i);
    });
    add_product<S, As::plain>(state, round_to<T>(whole), keys);
    return rounded;
  }
};

__device__ inline Chunk last_chunk(const DeltaNet& job, int segment) {
  const Chunk first = first_chunk(job, segment);
  return first.after((first.end - first.start - 1) / kChunk);
}

// For decoding to go on from, if the job asks for that.
__device__ inline void keep_last_state(const DeltaNet& job, int segment, int head, int half,
                                       const Strip<kHead>& state) {
  if (job.recurrent_states.data == nullptr) return;
  float* const rows = recurrent_state(job, segment, head) + (half * kChunk + own_strip()) * kHead;
#pragma unroll
  for (int i = 0; i < state.kCount; ++i)
    rows[strip_row(half_of(i)) * kHead + first_column() + column_of(i)] = state.values[i];
}

}  // namespace ftune::kernels::scan::delta
