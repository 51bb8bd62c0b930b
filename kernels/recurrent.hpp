// What the recurrent mixers, Mamba-2 and Gated DeltaNet, have in common. A row of the input starts
// with an output gate, and the channels after it go through a short causal convolution. A scan then
// takes each segment a chunk at a time. kernels/recurrent/ has the shared device code.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kScanChunk = 64;  // Tokens that a scan takes at once.
inline constexpr int kMostTaps = 4;    // Of the convolution.

// As in attention, a segment's keys are its parent's rows, if it has a parent, and then its own.
// Each of the two is a run of neighbouring rows.
struct Recurrent {
  Matrix input;      // A row for each token,
  Matrix convolved;  // scratch with a row for each key,
  Matrix output;     // and a row for each token.

  // Optional: fp32 [slots, state_elements]. Each starts with the convolution's last inputs.
  Matrix recurrent_states;
  const std::int64_t* slots = nullptr;  // [segments], or for a decoding step [tokens].

  // A decoding step needs none of these.
  int segments = 0;
  const std::int32_t* row_starts = nullptr;  // [segments + 1], as is the next.
  const std::int32_t* key_starts = nullptr;
  const std::int64_t* sources = nullptr;  // [keys]: each key's row. Null if they are the same.
};

}  // namespace ftune::kernels
