// Whole passes of a batch through a model: the blocks, the last norm and the head.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "engine/layer_loop.hpp"
#include "engine/replay.hpp"
#include "model/model.hpp"
#include "ops/loss.hpp"
#include "plan/plan.hpp"

namespace ftune::passes {

// With one, a pass first goes through it. The negated divergence from its distribution then takes
// the place of each target's log-probability; see ops/divergence.hpp.
struct Teacher {
  Model model;
  double beta = 0;
  double temperature = 1;  // For both models.
};

// `head` is the model's. If that lives on the host, this has a copy in scratch memory, which takes
// turns with the layers' temporaries.
ops::OutputLayer on_device(ops::OutputLayer head, const Model& model);

// The log-probabilities of the batch's targets: fp32 [targets].
Tensor score(const Model& model, const Batch& batch, const Chunking& chunking,
             const std::optional<Teacher>& teacher = {});

// The logits at the batch's targets, of which there are at most `chunking.loss_chunk`: fp32
// [targets, vocabulary]. It takes the same scratch memory as `score`.
Tensor logits(const Model& model, const Batch& batch, const Chunking& chunking);

// For a loss in which a target's gradient depends on other targets: it is shown the
// log-probabilities of all the batch's.
using JointGradients = std::function<ops::TokenGradients(const Tensor& log_probabilities)>;

struct Training {
  Plan plan;
  Tensor host;  // Bytes to offload to.
  ops::TokenGradients gradients;
  Observer observer;
  BalanceLoss* balance = nullptr;
  Replay* replay = nullptr;
  JointGradients joint;  // In place of `gradients`.
  Tensor mtp_sum;     // Undefined, or an fp64 scalar that gets the MTP module's log-probabilities.
  Tensor loss_scale;  // What `gradients` include: see `ops::gradient_level`.
};
struct Trained {
  Tensor log_probabilities;
  std::int64_t offloaded_bytes = 0;
};

// As `score`, and then the backward pass, which adds to the parameters' gradients.
Trained accumulate(const Model& model, const Batch& batch, const Training& training,
                   const std::optional<Teacher>& teacher = {});

// A decoding step. Writes the head's products, which its scale and cap would make logits, to
// `products`: [rows, vocabulary].
void next_products(const Model& model, const Batch& batch, const Cache& cache,
                   const Tensor& products);

}  // namespace ftune::passes
