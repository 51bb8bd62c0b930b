// The implementations that attention.cu chooses from.
#pragma once

#include "kernels/attention.hpp"

namespace ftune::kernels {

inline constexpr int kWidestPortableHead = 256;
void portable_attention(const Attention& job, int capability, Stream stream);
void portable_attention(const AttentionBackward& job, int capability, Stream stream);

// For wider heads, on the same cards.
void wide_attention(const Attention& job, int capability, Stream stream);
void wide_attention(const AttentionBackward& job, int capability, Stream stream);

// Only on compute capability 9.0, for heads of 64, 128 or 256. If the job looks ahead, also for
// narrower ones, which are filled up with zeros.
void hopper_attention(const Attention& job, Stream stream);
void hopper_attention(const AttentionBackward& job, Stream stream);

}  // namespace ftune::kernels
