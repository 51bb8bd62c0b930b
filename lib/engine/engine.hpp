#pragma once

#include "engine/passes.hpp"
#include "model/model.hpp"
#include "plan/layout.hpp"
#include "plan/search.hpp"
#include "tensor/arena.hpp"

namespace ftune {

// What the largest micro-batch takes, from shapes alone: `outline` is on the meta device.
Demand measure_training(const Model& outline, const Plan& plan);
Demand measure_scoring(const Model& outline, const Cuts& cuts);

// Runs the passes of engine/passes.hpp in memory that it takes once, at the start.
class Engine {
 public:
  // `outline` is `model` on the meta device.
  Engine(const Model& model, const Model& outline, const Plan& plan);

  const Model& model() const { return *model_; }
  const Cuts& cuts() const { return plan_.cuts; }

  // The plan's bytes for rollouts, which take turns with the passes in one arena.
  Tensor memory() const { return arena_.memory().narrow(0, 0, cuts().rollout_bytes); }

  // Batches come from `pack_shared` if the plan has `most_keys`, and else from `pack`, as those for
  // `logits` always do.
  Tensor logits(const Batch& batch) const;
  Tensor score(const Batch& batch) const;
  Tensor accumulate(const Batch& batch, const ops::Slopes& slopes,
                    const Observer& observer = {}) const;

  // Runs the largest micro-batch that the plan allows, and leaves no trace of it.
  void try_worst_case() const;

  void zero_gradients() const;

 private:
  Engine(const Model& model, const Model& outline, const Plan& plan, Demand training);

  const Model* model_;
  Plan plan_;
  Layout training_;
  Layout scoring_;
  Layout probing_;
  Arena arena_;
  Tensor host_;
};

}  // namespace ftune
