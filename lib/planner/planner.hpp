#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/passes.hpp"
#include "plan/search.hpp"
#include "planner/memory_plan.hpp"
#include "planner/reliefs.hpp"
#include "rollout/footprint.hpp"

namespace ftune {

inline constexpr std::int64_t kMebibyte = 1 << 20;
// On a GPU, as measured on an H100, whose context is the largest: the context with the kernels and
// cuBLAS.
inline constexpr std::int64_t kContext = 792 * kMebibyte;

// For all of a run's channels between GPUs. It is an allowance, not a measurement.
std::int64_t nccl_bytes(const Recipe& recipe);

// For a run that generates. Task metrics make do with the shape of any objective's rollouts.
RolloutShape rollout_shape(const Setup& setup);

// With several targets, the layers are split over them.
struct Arrangement {
  std::vector<Target> targets;
  bool sharded = false;
};
Arrangement arrangement_of(const MemoryPlan& memory);

// What advice may change of a recipe.
struct Variant {
  ModelSource source;
  std::optional<ModelSource> teacher;
  OptimizerRecipe optimizer;
  std::int64_t longest_example = 0;  // As `Setup`'s.
};
inline Variant variant_of(const Setup& setup) {
  return {setup.source, setup.teacher, setup.recipe.optimizer, setup.longest_example()};
}

// What a plan must keep to, besides the budgets.
struct Limits {
  std::optional<Chunking> chunking;
  std::vector<std::int64_t> memory;    // For each partition, if it has less than its budget.
  std::optional<std::int64_t> pinned;  // Of the host, for all that is placed or offloaded there.
  bool resident = false;               // Whether weights and state must stay on the devices.
};

// Counts what one way to run the recipe takes: as it stands, or with a change that might make it
// fit. The setup must outlive it.
class Planner {
 public:
  Planner(const Setup& setup, const Arrangement& arrangement)
      : Planner(setup, variant_of(setup), setup.meta_model, arrangement) {}
  Planner(const Setup& setup, const Variant& variant, const Model& meta_model,
          const Arrangement& arrangement);

  Arrangement arrangement() const { return arrangement_of(fixed_); }
  std::int64_t longest() const { return workload_.longest_example; }
  // Of an example, or with rollouts of a completion.
  std::int64_t length_limit() const { return length_limit_; }
  void limit_length(std::int64_t tokens);

  bool allows(const Chunking& chunking) const;

  std::optional<MemoryPlan> fastest(Limits limits = {}) const;
  // With this much host memory, or else with the target's.
  MemoryPlan leanest(std::optional<std::int64_t> host = {}) const;

 private:
  // What a unit of the model keeps on its partition.
  struct Held {
    std::int64_t weights = 0;
    std::int64_t training_state = 0;

    std::int64_t bytes() const { return weights + training_state; }
  };

  void count_whole_model();
  std::vector<Held> count_held(const Model& held);
  void count_teacher(const ModelSource& teacher);
  void count_pictures();
  void count_reliefs(const Variant& variant, const Model& held);
  void count_runtime();
  std::int64_t host_room(std::int64_t host) const;
  void split(const std::vector<std::int64_t>& layers,
             const std::vector<std::int64_t>& teacher_layers);
  void split_by_memory();
  MemoryPlan completed(Plan plan, std::int64_t pages) const;
  void grow_save_buffer(MemoryPlan& memory) const;

  const Setup* setup_;
  OptimizerRecipe optimizer_;
  Model meta_model_;                             // Split as `fixed_` says.
  std::optional<passes::Teacher> meta_teacher_;  // Likewise.
  MemoryPlan fixed_;
  std::vector<Held> units_;
  std::vector<Held> teacher_units_;
  Workload workload_;
  std::shared_ptr<const Reliefs> reliefs_;
  std::int64_t host_ = 0;                 // A rank's memory there.
  std::int64_t ample_save_buffer_ = 0;    // It takes a whole save at once.
  std::int64_t exchange_references_ = 0;  // For experts that work for other ranks.
  std::int64_t picture_weights_ = 0;      // The tower's work for the mean example.
  std::int64_t longest_example_;
  std::int64_t longest_row_;
  std::int64_t length_limit_ = 0;
  std::optional<Footprint> rollouts_;
};

}  // namespace ftune
