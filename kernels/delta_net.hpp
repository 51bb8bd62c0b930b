// Gated DeltaNet between its projections, as lib/ops/delta_net.hpp states it, in 16 bits.
// kernels/delta_net/ has the kernels.
#pragma once

#include "kernels/recurrent.hpp"

namespace ftune::kernels {

inline constexpr int kDeltaHead = 128;  // The size of every head, of keys and of values.
inline constexpr int kDeltaGates = 6;   // Numbers for each value head and key.
inline constexpr int kDeltaNormRowsAtOnce = 8;

struct DeltaSizes {
  int key_heads;
  int value_heads;
  int taps;

  constexpr int group() const { return value_heads / key_heads; }
  constexpr int outputs() const { return value_heads * kDeltaHead; }
  constexpr int unit_channels() const { return 2 * key_heads * kDeltaHead; }
  constexpr int channels() const { return unit_channels() + outputs(); }

  // The convolution's output has no padding.
  constexpr int padded_channels() const { return channels(); }
  static constexpr int channel_in(int column) { return column; }
};

// All are contiguous.
template <typename Number>
struct DeltaWeights {
  Number* filter;   // [channels, taps]
  Number* dt_bias;  // [value_heads], as is the next.
  Number* a_log;
  Number* norm;  // [kDeltaHead]
  Number* filter_bias = nullptr;
};

// `input` has outputs + channels + 2 · value_heads columns, and `convolved` has channels. The
// letters are those of delta_net/delta_net.cu.
struct DeltaNet : Recurrent {
  DeltaSizes sizes;
  float epsilon;
  bool sigmoid_gate;
  DeltaWeights<const void> weights;  // Of the input's type.

  // All the rest is scratch. A decoding step needs only the first.
  Matrix scanned;          // O: [keys, outputs]
  Matrix inverses;         // T: [keys, value_heads · kScanChunk]
  Matrix scores;           // P: likewise.
  float* gates = nullptr;  // [kDeltaGates, value_heads, keys]

  // Optional, and only for the backward pass.
  Matrix updates;  // U: [keys, outputs]
  Matrix states;   // Sᵀ: [(keys / kScanChunk + 1) · outputs, kDeltaHead]
};

// `capability` picks the kernels, as for attention.
void delta_net(const DeltaNet& job, int capability, Stream stream);

// Each row is the next token of the sequence in its slot.
void delta_net_step(const DeltaNet& job, Stream stream);

// It computes the forward pass again unless that has left all its scratch, and writes `output`
// unless that is left out.
struct DeltaNetBackward : DeltaNet {
  bool has_forward = false;
  Matrix output_gradient;
  Matrix gate_gradient;    // [tokens, outputs]: of z.
  Matrix key_gradient;     // [keys, channels + 2 · value_heads]: of the rest of the input.
  Matrix state_gradients;  // Scratch, like `states`.
  // For each weight that is trained, rows that add up to its gradient: `partial_rows` for the
  // filter, `norm_rows` for the norm, and one for each key for the others.
  DeltaWeights<float> partials{};
  int partial_rows = 0;
  int norm_rows = 0;  // A multiple of kDeltaNormRowsAtOnce.
};
void delta_net_backward(const DeltaNetBackward& job, int capability, Stream stream);

}  // namespace ftune::kernels
