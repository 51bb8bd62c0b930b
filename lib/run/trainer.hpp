#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "checkpoint/record.hpp"
#include "engine/engine.hpp"
#include "objectives/objective.hpp"
#include "optim/optimizer.hpp"
#include "planner/memory_plan.hpp"
#include "report/metrics.hpp"
#include "run/text_files.hpp"
#include "setup/setup.hpp"
#include "weights/folder.hpp"

namespace ftune {

// A run's state in memory, and the steps that change it. All ranks make the same calls.
class Trainer {
 public:
  // From the setup's model, or from `checkpoint`. The setup must outlive it.
  Trainer(const Setup& setup, at::TensorOptions options, const World& world,
          const MemoryPlan& memory, const std::optional<Path>& checkpoint);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  const Engine& engine() const { return engine_; }
  Objective& objective() const { return *objective_; }
  const Optimizer& optimizer() const { return optimizer_; }

  struct Outcome {
    StepMetrics metrics;         // All but its speed, memory and validation loss.
    bool lowered_scale = false;  // Why it was skipped, if that is no fault.
    std::string completions;
  };
  // One guarded update. If it throws, the state is as before.
  Outcome step(std::int64_t number, const std::function<bool()>& abandon = Step().abandon) const;

  OutputFolder export_files() const;
  // An export of the masters, and everything else that a resume needs.
  OutputFolder checkpoint_files(const RunRecord& record, const std::string& metrics) const;

 private:
  void look_ahead(std::int64_t step) const;

  const Setup* setup_;
  Model model_;
  Optimizer optimizer_;
  Engine engine_;
  std::unique_ptr<Objective> objective_;
  mutable std::int64_t looked_ahead_ = 0;
  // Both are made at the first save, so that step 1 doesn't wait for them.
  std::shared_future<Example> probe_;
  std::shared_future<Usage> usage_;
};

}  // namespace ftune
