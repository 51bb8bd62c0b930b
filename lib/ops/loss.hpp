// The output layer and cross-entropy as one op, a chunk of targets at a time, so that the logits
// of a whole batch never exist.
#pragma once

#include <functional>

#include "tensor/tensor.hpp"

namespace ftune::ops {

// logits = cap · tanh(scale · hidden · weightᵀ / cap), or without the tanh if `cap` is 0.
struct OutputLayer {
  Tensor weight;           // [vocabulary, width]
  Tensor weight_gradient;  // fp32, added to; undefined for a frozen weight.
  double scale = 1;
  double cap = 0;
};

// An objective's part in the backward pass: from the log-probabilities of a chunk of targets, of
// which `first` is the first, to the loss's derivative by each. Both are fp32 [chunk].
using Slopes = std::function<Tensor(const Tensor& log_probabilities, std::int64_t first)>;

// The log-probabilities of `targets`, which is int64 [targets], in fp32. `hidden` is
// [targets, width]. With `slopes`, each chunk's backward pass follows its forward pass at once, and
// replaces `hidden` with its gradient.
Tensor score(const Tensor& hidden, const OutputLayer& layer, const Tensor& targets,
             std::int64_t chunk, const Slopes& slopes = {});

// fp32 [rows, vocabulary]. For a few rows: sampling, and probes.
Tensor logits(const Tensor& hidden, const OutputLayer& layer);

}  // namespace ftune::ops
