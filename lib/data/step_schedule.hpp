#pragma once

#include <cstdint>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/random.hpp"

namespace ftune {

// Which examples each step trains on. It holds no state: a step's examples follow from the seed and
// the step's number, so a run can start at any step. Steps count from 1. In GRPO the examples are
// prompts, and grpo.num_iterations steps in a row have the same ones.
class StepSchedule {
 public:
  StepSchedule(const Recipe& recipe, std::int64_t example_count);

  std::int64_t total_steps() const { return total_steps_; }
  // An epoch holds every example once, so its last step may be short.
  std::int64_t steps_per_epoch() const { return steps_per_epoch_; }

  // Indices into the data set.
  std::vector<std::int64_t> examples_of(std::int64_t step) const;

  // Whether `step` has the examples of the one before it.
  bool repeats(std::int64_t step) const { return (step - 1) % iterations_ != 0; }

  // Whether `interval` ends with `step`. Every interval ends with the last step.
  bool is_due(Interval interval, std::int64_t step) const;

 private:
  RandomKey key_;
  bool shuffle_;
  std::int64_t example_count_;
  std::int64_t batch_size_;
  std::int64_t iterations_;
  std::int64_t steps_per_epoch_;
  std::int64_t total_steps_;
};

}  // namespace ftune
