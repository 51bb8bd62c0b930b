// The implementations that attention.cu chooses from.
#pragma once

#include "kernels/attention.hpp"

namespace ftune::kernels {

void portable_attention(const Attention& job, int capability, Stream stream);
void portable_attention(const AttentionBackward& job, int capability, Stream stream);

// Only on compute capability 9.0, for heads of 64 or 128.
void hopper_attention(const Attention& job, Stream stream);
void hopper_attention(const AttentionBackward& job, Stream stream);

}  // namespace ftune::kernels
