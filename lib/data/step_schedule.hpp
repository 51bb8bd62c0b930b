#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "data/mixture.hpp"
#include "data/position.hpp"
#include "recipe/objectives/declaration.hpp"
#include "support/random.hpp"

namespace ftune {

class Dataset;
class TokenSteps;

// Which examples each step trains on. It holds no state: a step's examples follow from the seed,
// the step's number and the position that the run went on from. Steps count from 1. It counts
// in the objective's rows, and the steps of a round, of which most objectives have one, share them.
class StepSchedule {
 public:
  // The steps after `from` begin at the first example not yet seen, whatever the batch size was.
  StepSchedule(const Recipe& recipe, std::int64_t example_count, const DataPosition& from = {});
  // Only this one can count a batch in tokens.
  StepSchedule(const Recipe& recipe, const Dataset& examples, const DataPosition& from = {});

  std::int64_t total_steps() const { return total_steps_; }
  // Of the first epoch, which holds every example once, so that its last step may be short.
  std::int64_t steps_per_epoch() const;
  // What global_batch_size counts, in the largest step of the first epoch.
  std::int64_t largest_batch() const { return largest_batch_; }

  // Indices into the data set.
  std::vector<std::int64_t> examples_of(std::int64_t step) const;

  DataPosition position_after(std::int64_t step) const;

  bool ends_epoch(std::int64_t step) const;

  // Whether `step` has the examples of the one before it.
  bool repeats(std::int64_t step) const { return locate(step).round_steps != 1; }

  // Whether `interval` ends with `step`. Every interval ends with the last step.
  bool is_due(Interval interval, std::int64_t step) const;

 private:
  StepSchedule(const Recipe& recipe, const ObjectiveDeclaration& objective, const Mixture& rows,
               const DataPosition& from);

  std::int64_t steps_for(std::int64_t examples) const;
  DataPosition locate(std::int64_t step) const;
  DataPosition origin_for(const DataPosition& from) const;

  Mixture rows_;
  std::int64_t examples_per_row_;
  std::int64_t row_count_;
  std::int64_t batch_size_;
  std::int64_t iterations_;
  DataPosition origin_;  // Between two rounds, and before the end of its epoch.
  std::int64_t total_steps_;
  std::int64_t largest_batch_;
  std::shared_ptr<const TokenSteps> token_steps_;  // If a batch is counted in tokens.
};

}  // namespace ftune
