// Whole passes of a batch through a model: the blocks, the last norm and the head.
#pragma once

#include <cstdint>

#include "engine/layer_loop.hpp"
#include "engine/replay.hpp"
#include "model/model.hpp"
#include "ops/loss.hpp"
#include "plan/plan.hpp"

namespace ftune::passes {

// The log-probabilities of the batch's targets: fp32 [targets].
Tensor score(const Model& model, const Batch& batch, const Chunking& chunking);

// The logits at the batch's targets, of which there are at most `chunking.loss_chunk`: fp32
// [targets, vocabulary]. It takes the same scratch memory as `score`.
Tensor logits(const Model& model, const Batch& batch, const Chunking& chunking);

struct Training {
  Plan plan;
  Tensor host;  // Bytes to offload to.
  ops::TokenGradients gradients;
  Observer observer;
  BalanceLoss* balance = nullptr;
  Replay* replay = nullptr;
};
struct Trained {
  Tensor log_probabilities;
  std::int64_t offloaded_bytes = 0;
};

// As `score`, and then the backward pass, which adds to the parameters' gradients.
Trained accumulate(const Model& model, const Batch& batch, const Training& training);

// A decoding step. Writes the head's products, which its scale and cap would make logits, to
// `products`: [rows, vocabulary].
void next_products(const Model& model, const Batch& batch, const Cache& cache,
                   const Tensor& products);

}  // namespace ftune::passes
