#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "recipe/objectives/declaration.hpp"
#include "report/metrics.hpp"

namespace ftune {

// Each figure after two blanks: "  val loss 0.1234  val exact_match 0.9800".
std::string describe_validation(const ObjectiveDeclaration& objective,
                                const std::vector<NamedValue>& values);

// A line that is redrawn on a terminal; without one, a plain line every few steps.
class Progress {
 public:
  Progress(ObjectiveDeclaration objective, std::int64_t total_steps, std::int64_t log_every_steps)
      : objective_(std::move(objective)),
        total_steps_(total_steps),
        log_every_steps_(log_every_steps) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Returns the line, shown or not.
  std::string show(const StepMetrics& metrics);

 private:
  ObjectiveDeclaration objective_;
  std::int64_t total_steps_;
  std::int64_t log_every_steps_;
  std::int64_t steps_seen_ = 0;
  double seconds_each_ = 0;  // A moving average.
};

}  // namespace ftune
