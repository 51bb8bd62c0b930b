// The implementations that attention.cu chooses from.
#pragma once

#include "kernels/attention.hpp"

namespace ftune::kernels {

void portable_attention(const Attention& job, int capability, Stream stream);
void portable_attention(const AttentionBackward& job, int capability, Stream stream);

}  // namespace ftune::kernels
