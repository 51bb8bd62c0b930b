#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>

#include "checkpoint/record.hpp"
#include "planner/memory_plan.hpp"
#include "report/reporter.hpp"
#include "run/run_folder.hpp"
#include "run/trainer.hpp"
#include "support/stopwatch.hpp"

namespace ftune {

// Where the loop takes over from.
struct Start {
  RunRecord record;
  std::optional<Path> checkpoint;  // That it comes from.
  // For the record, on rank 0. A new run needs them only at its first save.
  std::shared_future<Facts> inputs;
  std::string metrics;          // The lines so far.
  std::int64_t saved_step = 0;  // The newest that the run folder has.
  Stopwatch since_launch;
  Reporter* reporter = nullptr;  // On rank 0.
  bool profile = false;
};

struct Stop {
  enum class Cause : std::uint8_t { finished, signal, max_minutes, metric_limit };

  Cause cause = Cause::finished;
  std::optional<int> signal;
  std::optional<BestStep> best;  // On rank 0.
  std::int64_t step = 0;         // A run that is out of patience finishes before its last.
};

// Runs the remaining steps, with their metrics, validation, checkpoints and best/. However it ends,
// and that includes the guard giving up and a reward failing, it saves first. A run that has
// learnt nothing by its last step fails.
Stop run_steps(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
               RunFolder& folder, Start start);

}  // namespace ftune
