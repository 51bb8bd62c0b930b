#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/passes.hpp"
#include "plan/search.hpp"
#include "planner/memory_plan.hpp"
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

// Counts what one way to run the recipe takes: as it stands, or with a change that might make it
// fit. The setup must outlive it.
class Planner {
 public:
  Planner(const Setup& setup, const Arrangement& arrangement)
      : Planner(setup, setup.source, setup.meta_model, setup.teacher, arrangement) {}
  Planner(const Setup& setup, const ModelSource& source, const Model& meta_model,
          const std::optional<ModelSource>& teacher, const Arrangement& arrangement);

  std::int64_t longest() const { return workload_.longest_example; }
  // Of an example, or with rollouts of a completion.
  std::int64_t length_limit() const { return length_limit_; }
  void limit_length(std::int64_t tokens);

  bool allows(const Chunking& chunking) const;

  // Within these bytes on each partition, or without any within the budgets.
  std::optional<MemoryPlan> fastest(const std::optional<Chunking>& chunking = {},
                                    std::vector<std::int64_t> memory = {}) const;
  MemoryPlan leanest() const;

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
  void count_runtime();
  void split(const std::vector<std::int64_t>& layers,
             const std::vector<std::int64_t>& teacher_layers);
  void split_by_memory();
  MemoryPlan completed(Plan plan, std::int64_t pages) const;

  const Setup* setup_;
  Model meta_model_;                             // Split as `fixed_` says.
  std::optional<passes::Teacher> meta_teacher_;  // Likewise.
  MemoryPlan fixed_;
  std::vector<Held> units_;
  std::vector<Held> teacher_units_;
  Workload workload_;
  std::int64_t host_tables_ = 0;  // Weights that a GPU reads from its host.
  std::int64_t host_room_ = 0;
  std::int64_t exchange_references_ = 0;  // For experts that work for other ranks.
  std::int64_t longest_row_;
  std::int64_t length_limit_ = 0;
  std::optional<Footprint> rollouts_;
};

}  // namespace ftune
