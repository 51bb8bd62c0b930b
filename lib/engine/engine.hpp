#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "engine/passes.hpp"
#include "model/model.hpp"
#include "plan/layout.hpp"
#include "plan/search.hpp"
#include "tensor/arena.hpp"

namespace ftune {

// What the largest micro-batch takes, from shapes alone: `meta_model` is on the meta device.
MemoryUse measure_training(const Model& meta_model, const Plan& plan,
                           const std::optional<passes::Teacher>& meta_teacher = {});
MemoryUse measure_scoring(const Model& meta_model, const Chunking& chunking,
                          const std::optional<passes::Teacher>& meta_teacher = {});

// Runs the passes of engine/passes.hpp in memory that it takes once, at the start.
class Engine {
 public:
  // `meta_model` is `model` on the meta device. So is `meta_teacher` for any teacher, and it has
  // that one's partitions. All passes but `logits` use the teacher.
  Engine(const Model& model, const Model& meta_model, const Plan& plan,
         std::optional<passes::Teacher> teacher = {},
         const std::optional<passes::Teacher>& meta_teacher = {});

  const Model& model() const { return *model_; }
  const World& world() const { return model_->world(); }
  const Chunking& chunking() const { return plan_.chunking; }

  // In fp16, blocks that scale their own gradients do so in proportion to the loss scale.
  void follow(std::function<Tensor()> loss_scale) { loss_scale_ = std::move(loss_scale); }

  // The plan's bytes for rollouts on each partition, which take turns with the passes in one arena.
  std::vector<Tensor> memory() const;

  // Batches come from `pack_shared` if the plan has `most_keys`, and else from `pack`, as those for
  // `logits` always do.
  Tensor logits(const Batch& batch) const;
  Tensor score(const Batch& batch) const;
  Tensor accumulate(const Batch& batch, const ops::TokenGradients& gradients,
                    const Observer& observer = {}, BalanceLoss* balance = nullptr,
                    const Tensor& mtp_sum = {}) const;
  Tensor accumulate_jointly(const Batch& batch, const passes::JointGradients& gradients) const;

  // With several ranks, either all make the same passes, or each makes its own within one of these.
  // The first is `World::together`, and is not for passes through a teacher. The others call their
  // function for each of this rank's `count` micro-batches, which may be none, and the last leaves
  // the gradients of the whole step.
  void together(const std::function<void()>& passes) const;
  void score_step(std::int64_t count, const std::function<void(std::int64_t)>& score_one) const;
  void accumulate_step(std::int64_t count,
                       const std::function<void(std::int64_t)>& accumulate_one) const;

  // Runs the largest micro-batch that the plan allows, and leaves no trace of it.
  void try_worst_case() const;

  void zero_gradients() const;

  // For how many shapes of batch `accumulate` replays graphs by now; see engine/replay.hpp.
  std::int64_t replayed_shapes() const { return replays_.size(); }

 private:
  Engine(const Model& model, const Model& meta_model, const Plan& plan, MemoryUse training,
         std::optional<passes::Teacher> teacher,
         const std::optional<passes::Teacher>& meta_teacher);
  std::vector<Tensor> allocate() const;
  Tensor train_on(const Batch& batch, passes::Training training) const;
  std::int64_t passes_for(std::int64_t count) const;

  const Model* model_;
  std::optional<passes::Teacher> teacher_;
  Plan plan_;
  Layout training_;
  Layout scoring_;
  Layout probing_;
  Arena arena_;
  Tensor host_;
  mutable Replays replays_;
  std::function<Tensor()> loss_scale_;
};

}  // namespace ftune
