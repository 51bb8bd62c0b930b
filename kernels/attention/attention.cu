#include "kernels/attention/paths.hpp"

namespace ftune::kernels {

void attention(const Attention& job, int capability, Stream stream) {
  portable_attention(job, capability, stream);
}

void attention_backward(const AttentionBackward& job, int capability, Stream stream) {
  portable_attention(job, capability, stream);
}

}  // namespace ftune::kernels
