// What the recurrent mixers, such as Mamba-2 and Gated DeltaNet, have in common. Each maps rows of
// [tokens, inputs] to rows of [tokens, outputs]. A segment starts afresh, or from its parent's end.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/recurrent.hpp"
#include "tensor/batch.hpp"

namespace ftune::ops {

// Where sequences stand between calls.
struct RecurrentStates {
  Tensor all;    // fp32 [slots, state_elements]
  Tensor slots;  // int64: one for each sequence.
};

struct MixerGradients {
  Tensor of_output;
  Tensor of_input;  // Is written.
};

// A mixer in plain ATen.
struct RecurrentReference {
  std::int64_t state_elements;
  std::vector<Tensor> weights;  // Any can be undefined.
  // Takes sequences of one length further, all in fp32: from `input`, [sequences, tokens, inputs],
  // it gives their outputs, and replaces `states`, [sequences, state_elements].
  std::function<Tensor(const std::vector<Tensor>& weights, const Tensor& input, Tensor& states)>
      advance;

  // If `states` are defined, they are set to where each segment ends.
  Tensor forward(const Tensor& input, const Batch& batch, const RecurrentStates& states) const;
  // Adds to each defined one of `weight_gradients`, and writes `output` if that is defined.
  void backward(const Tensor& input, const Batch& batch, const MixerGradients& gradients,
                const std::vector<Tensor>& weight_gradients, const Tensor& output) const;
  // Each row is the next token of a sequence of its own.
  Tensor step(const Tensor& input, const RecurrentStates& states) const;
};

// The causal convolution of `input`, [sequences, tokens, channels]. It replaces `past`,
// the taps − 1 inputs before those. `filter` is [channels, 1, taps], and `bias` may be undefined.
Tensor convolve_reference(const Tensor& input, const Tensor& filter, const Tensor& bias,
                          Tensor& past);

// Tells the kernels of `states`, if they are defined, and of the segments of `batch`, if any.
void add_sequences(kernels::Recurrent& job, const Batch* batch, const RecurrentStates& states);

// Some columns of the input's gradient, with a row for each key. As a child goes through its
// parent's rows again, there may be more keys than rows.
class KeyGradient {
 public:
  KeyGradient(const Tensor& by_row, const Tensor& sources);

  const Tensor& by_key() const { return by_key_; }
  void sum_by_source() const;

 private:
  Tensor by_row_;
  Tensor sources_;
  Tensor by_key_;
  Tensor sums_;
};

// How many partial sums the convolution's backward pass makes of its weights' gradients.
std::int64_t convolution_partial_rows(std::int64_t keys);

}  // namespace ftune::ops
