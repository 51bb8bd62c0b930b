// The loss that keeps a router from favouring a few experts. It is transformers' formula,
//
//     weight · experts · Σₑ (share of tokens that chose e) · (mean score of e),
//
// with both factors taken over all layers of one sequence, so that it doesn't depend on which
// sequences share a batch.
#pragma once

#include <span>

#include "model/description.hpp"
#include "ops/route.hpp"
#include "tensor/batch.hpp"

namespace ftune {

class BalanceLoss {
 public:
  // `shares` say what each of the batch's sequences counts for. `loss_scale` is an fp32 scalar.
  BalanceLoss(const ModelDescription& model, const Batch& batch, std::span<const double> shares,
              Tensor loss_scale);

  // It goes wherever the stream does.
  void move_to(at::Device device);

  // For each block's forward pass over some rows.
  void count(const ops::Route& route, Tile rows) const;

  // After all of those: the loss, as an fp64 scalar, and its scaled derivative by any block's
  // scores.
  Tensor loss() const;
  Tensor gradients(Tile rows) const;

 private:
  Tensor sequence_of_row_;
  Tensor factors_;  // [sequences, 1]
  Tensor loss_scale_;
  Tensor choices_;  // Sums, both fp32 [sequences, experts].
  Tensor scores_;
};

}  // namespace ftune
