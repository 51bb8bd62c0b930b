// The output layer and cross-entropy as one fused op, a chunk of targets at a time, so that the
// logits of a whole batch never exist.
#pragma once

#include <functional>
#include <optional>

#include "tensor/tensor.hpp"

namespace ftune::ops {

// LoRA on the output layer: scale · b · a counts as part of its weight.
struct OutputAdapter {
  Tensor a;           // [rank, width]
  Tensor b;           // [vocabulary, rank]
  Tensor a_gradient;  // fp32, added to, as is the next; undefined unless it is being trained.
  Tensor b_gradient;
  double scale = 1;
};

// Some tokens' rows of a frozen table, which are trained apart from it and take their place in it.
struct TokenRows {
  Tensor ids;       // int64 [rows], all different.
  Tensor value;     // [rows, width]
  Tensor gradient;  // fp32, added to; undefined unless they are being trained.
};

// logits = cap · tanh(scale · hidden · weightᵀ / cap), or without the tanh if `cap` is 0.
struct OutputLayer {
  Tensor weight;           // [vocabulary, width]
  Tensor weight_gradient;  // Added to; undefined for a frozen weight.
  double scale = 1;
  double cap = 0;
  std::optional<OutputAdapter> adapter;
  std::optional<TokenRows> rows;  // `weight` holds their values already.
  Tensor weight_additions;        // With `weight_gradient`, a `GradientSum`.
};

// Scratch memory for the products of these rows.
Tensor new_products(const Tensor& hidden, const OutputLayer& layer);

// Writes hidden · weightᵀ to `products`, which is [rows, vocabulary]. Returns the adapter's
// low-rank product, if there is one.
Tensor output_products(const Tensor& products, const Tensor& hidden, const OutputLayer& layer);

// From the products' `gradient`, adds to the layer's gradients and replaces `hidden` with its own.
void products_backward(const Tensor& gradient, const Tensor& hidden, const Tensor& low_rank,
                       const OutputLayer& layer);

// In fp32, and in plain ATen.
Tensor to_logits(const Tensor& products, const OutputLayer& layer);

// Its backward pass: turns the `gradient` of `logits`, in place, into that of the products.
Tensor to_logits_backward(Tensor gradient, const Tensor& logits, const OutputLayer& layer);

// References take this many rows of logits at a time, so that their temporaries stay in the cache.
inline constexpr std::int64_t kReferenceRows = 16;

// An objective's part in the backward pass: from the log-probabilities of a chunk of targets, of
// which `first` is the first, to the loss's gradient for each. Both are fp32 [chunk].
using TokenGradients = std::function<Tensor(const Tensor& log_probabilities, std::int64_t first)>;

// The log-probabilities of `targets`, which is int64 [targets], in fp32. `hidden` is
// [targets, width]. With `gradients`, each chunk's backward pass follows its forward pass at once,
// and replaces `hidden` with its gradient.
Tensor score(const Tensor& hidden, const OutputLayer& layer, const Tensor& targets,
             std::int64_t chunk, const TokenGradients& gradients = {});

// fp32 [rows, vocabulary]. For a few rows: sampling, and probes.
Tensor logits(const Tensor& hidden, const OutputLayer& layer);

}  // namespace ftune::ops
