// Two output layers and the divergence between their distributions as one fused op, a chunk of
// targets at a time, so that neither model's logits exist for a whole batch.
#pragma once

#include "ops/loss.hpp"

namespace ftune::ops {

// What a teacher makes of a batch's targets.
struct Teaching {
  Tensor hidden;  // [targets, its width]
  OutputLayer layer;
  // With p its distribution and q the student's, 0 is KL(p ‖ q) and 1 is KL(q ‖ p). Between them it
  // is β·KL(p ‖ m) + (1 − β)·KL(q ‖ m), with m = β·p + (1 − β)·q.
  double beta = 0;
};

// As `score`, with the negated divergence in place of the log-probability, which is that from a
// teacher who is sure of the target. Both distributions are over the ids that both layers have.
Tensor score_against(const Tensor& hidden, const OutputLayer& layer, const Teaching& teaching,
                     std::int64_t chunk, const TokenGradients& gradients = {});

}  // namespace ftune::ops
