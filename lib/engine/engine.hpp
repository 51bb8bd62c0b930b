#pragma once

#include <functional>
#include <vector>

#include "engine/passes.hpp"
#include "model/model.hpp"
#include "plan/layout.hpp"
#include "plan/search.hpp"
#include "tensor/arena.hpp"

namespace ftune {

// What the largest micro-batch takes, from shapes alone: `meta_model` is on the meta device.
MemoryUse measure_training(const Model& meta_model, const Plan& plan);
MemoryUse measure_scoring(const Model& meta_model, const Chunking& chunking);

// Runs the passes of engine/passes.hpp in memory that it takes once, at the start.
class Engine {
 public:
  // `meta_model` is `model` on the meta device.
  Engine(const Model& model, const Model& meta_model, const Plan& plan);

  const Model& model() const { return *model_; }
  const World& world() const { return model_->world(); }
  const Chunking& chunking() const { return plan_.chunking; }

  // The plan's bytes for rollouts on each partition, which take turns with the passes in one arena.
  std::vector<Tensor> memory() const;

  // Batches come from `pack_shared` if the plan has `most_keys`, and else from `pack`, as those for
  // `logits` always do.
  Tensor logits(const Batch& batch) const;
  Tensor score(const Batch& batch) const;
  Tensor accumulate(const Batch& batch, const ops::TokenGradients& gradients,
                    const Observer& observer = {}, BalanceLoss* balance = nullptr) const;

  // With several ranks, either all make the same passes, or each makes its own within one of these
  // two. The first is `World::together`. The second calls `accumulate_one` for each of this rank's
  // `count` micro-batches, which may be none, and leaves the gradients of the whole step.
  void together(const std::function<void()>& passes) const;
  void accumulate_step(std::int64_t count,
                       const std::function<void(std::int64_t)>& accumulate_one) const;

  // Runs the largest micro-batch that the plan allows, and leaves no trace of it.
  void try_worst_case() const;

  void zero_gradients() const;

  // For how many shapes of batch `accumulate` replays graphs by now; see engine/replay.hpp.
  std::int64_t replayed_shapes() const { return replays_.size(); }

 private:
  Engine(const Model& model, const Model& meta_model, const Plan& plan, MemoryUse training);
  std::vector<Tensor> allocate() const;

  const Model* model_;
  Plan plan_;
  Layout training_;
  Layout scoring_;
  Layout probing_;
  Arena arena_;
  Tensor host_;
  mutable Replays replays_;
};

}  // namespace ftune
