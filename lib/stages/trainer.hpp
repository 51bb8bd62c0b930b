#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "checkpoint/record.hpp"
#include "engine/engine.hpp"
#include "engine/optimizer.hpp"
#include "report/metrics.hpp"
#include "stages/memory_plan.hpp"
#include "stages/objective.hpp"
#include "stages/setup.hpp"
#include "stages/text_files.hpp"
#include "weights/folder.hpp"

namespace ftune {

// The recipe's. The setup and the engine must outlive it.
std::unique_ptr<Objective> make_objective(const Setup& setup, const Engine& engine,
                                          const std::optional<Path>& checkpoint = {});

// A run's state in memory, and the steps that change it. All ranks make the same calls.
class Trainer {
 public:
  // From the setup's model, or from `checkpoint`. The setup must outlive it.
  Trainer(const Setup& setup, at::TensorOptions options, const Team& team, const MemoryPlan& memory,
          const std::optional<Path>& checkpoint);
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
  const Setup* setup_;
  Model model_;
  Optimizer optimizer_;
  Engine engine_;
  std::unique_ptr<Objective> objective_;
  std::shared_future<Example>
      probe_;                        // Made at the first save, so that step 1 doesn't wait for it.
  std::shared_future<Usage> usage_;  // Likewise.
};

}  // namespace ftune
