// Mamba-2 between its two projections, as lib/ops/mamba.hpp states it. kernels/mamba/ has the
// kernels.
#pragma once

#include "kernels/recurrent.hpp"

namespace ftune::kernels {

inline constexpr int kMambaSlice = 16;  // Elements of a head that the scan takes at once.
// A group of padded heads has at most this many elements, or packs if the job is `packed`.
inline constexpr int kWidestMambaGroup = 1024;
inline constexpr int kMambaTerms = 6;

constexpr int widest_mamba_state(Type type) { return type == Type::fp32 ? 32 : 128; }

// Between the convolution and the norm, zeros fill up each head to whole slices, and each B and C
// to the widest state. So the scan has one shape for each type.
struct MambaSizes {
  int heads;
  int head_size;
  int groups;
  int state_size;
  int taps;
  int padded_state;  // widest_mamba_state()

  constexpr int outputs() const { return heads * head_size; }
  constexpr int channels() const { return outputs() + 2 * groups * state_size; }
  constexpr int head_slices() const { return (head_size + kMambaSlice - 1) / kMambaSlice; }
  constexpr int group_slices() const { return heads / groups * head_slices(); }
  constexpr int padded_outputs() const { return heads * head_slices() * kMambaSlice; }
  constexpr int padded_channels() const { return padded_outputs() + 2 * groups * padded_state; }

  // These give −1 for padding.
  static constexpr int unpadded(int column, int size, int padded_size) {
    const int within = column % padded_size;
    return within < size ? column / padded_size * size + within : -1;
  }
  constexpr int channel_in(int column) const {
    if (column < padded_outputs()) return unpadded(column, head_size, head_slices() * kMambaSlice);
    const int shared = unpadded(column - padded_outputs(), state_size, padded_state);
    return shared < 0 ? -1 : outputs() + shared;
  }
};

// All are contiguous.
template <typename Number>
struct MambaWeights {
  Number* filter;       // [channels, taps]
  Number* filter_bias;  // [channels], or null.
  Number* dt_bias;      // [heads], as are the next two.
  Number* a_log;
  Number* skip;
  Number* norm;  // [outputs]
};

// `input` has outputs + channels + heads columns, and `convolved` padded_channels.
struct Mamba : Recurrent {
  MambaSizes sizes;
  float dt_min;
  float dt_max;
  float epsilon;
  MambaWeights<const void> weights;  // Of the input's type.
  bool packed;  // Whether the type has 16 bits, and all sizes and matrices are in whole packs.

  Matrix scanned;  // [tokens, padded_outputs]: y, before the gate.

  // A decoding step needs neither of these.
  float* steps = nullptr;  // Scratch: [2, heads, keys].
  // Scratch of the input's type: [directions, keys / kScanChunk + 1, padded_outputs,
  // padded_state]. The backward pass has two directions.
  void* states = nullptr;
};

// `capability` picks the kernels, as for attention.
void mamba(const Mamba& job, int capability, Stream stream);

// Each row is the next token of the sequence in its slot.
void mamba_step(const Mamba& job, Stream stream);

// It writes `output` again, unless that is left out, and leaves gradients in `convolved` and
// `scanned`.
struct MambaBackward : Mamba {
  bool has_scanned = false;  // Whether `scanned` is as the forward pass left it.
  Matrix output_gradient;
  Matrix gate_gradient;    // [tokens, outputs]: of z.
  Matrix key_gradient;     // [keys, channels + heads]: of the rest of the input.
  float* terms = nullptr;  // Scratch: [kMambaTerms, heads, keys].
  // For each weight that is trained, `partial_rows` sums that add up to its gradient.
  MambaWeights<float> partials{};
  int partial_rows = 0;
};
void mamba_backward(const MambaBackward& job, int capability, Stream stream);

}  // namespace ftune::kernels
