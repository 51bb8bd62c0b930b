// Reading from several residual streams and writing to them, as lib/ops/hyper_connection.hpp states
// it. Matrices of all streams have `streams` times the columns of the others.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

struct MixStreams {
  Matrix normed;  // Of all streams, as is the next.
  Matrix gates;
  Matrix mixed;
};
void mix_streams(const MixStreams& job, Stream stream);

// `mixed` is its gradient here.
struct MixStreamsBackward : MixStreams {
  Matrix normed_gradient;
  Matrix gate_gradient;
};
void mix_streams_backward(const MixStreamsBackward& job, Stream stream);

struct Inject {
  Matrix streams;
  Matrix branch;
  Matrix logits;  // fp32 [tokens, streams]
  Matrix output;  // Of all streams.
};
void inject(const Inject& job, Stream stream);

struct InjectBackward {
  Matrix gradient;  // Of all streams.
  Matrix branch;
  Matrix logits;
  Matrix branch_gradient;
  Matrix logit_gradient;
};
void inject_backward(const InjectBackward& job, Stream stream);

}  // namespace ftune::kernels
