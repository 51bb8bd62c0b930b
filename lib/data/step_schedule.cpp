#include "data/step_schedule.hpp"

#include <algorithm>

#include "data/dataset.hpp"
#include "data/token_steps.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

std::vector<std::int64_t> row_lengths(const Dataset& examples, std::int64_t examples_per_row) {
  std::vector<std::int64_t> lengths(examples.size() / examples_per_row);
  for (std::int64_t index = 0; index < examples.size(); ++index)
    lengths[index / examples_per_row] += std::ssize(examples[index].ids);
  return lengths;
}

void require_known_lengths(const ObjectiveDeclaration& objective) {
  if (!objective.rollouts && !objective.swaps_replies) return;
  throw InputError(
      "step_scheduler.global_batch_tokens can't size a step of {}, which {}. Set "
      "step_scheduler.global_batch_size instead",
      objective.title,
      objective.rollouts ? "has yet to sample its completions" : "needs several rows in each");
}

}  // namespace

StepSchedule::StepSchedule(const Recipe& recipe, std::int64_t example_count,
                           const DataPosition& from)
    : StepSchedule(recipe, objective_of(recipe), Mixture(recipe, {&example_count, 1}), from) {}

StepSchedule::StepSchedule(const Recipe& recipe, const Dataset& examples, const DataPosition& from)
    : StepSchedule(recipe, objective_of(recipe), Mixture(recipe, examples.source_sizes()), from) {
  const StepSchedulerRecipe& steps = recipe.step_scheduler;
  if (!steps.global_batch_tokens) return;
  require_known_lengths(objective_of(recipe));
  token_steps_ = std::make_shared<const TokenSteps>(rows_, row_lengths(examples, examples_per_row_),
                                                    *steps.global_batch_tokens, origin_);
  largest_batch_ = token_steps_->most_rows_in(0);
  if (!steps.max_steps) total_steps_ = token_steps_->last_step_of(steps.num_epochs - 1);
}

StepSchedule::StepSchedule(const Recipe& recipe, const ObjectiveDeclaration& objective,
                           const Mixture& rows, const DataPosition& from)
    : rows_(rows),
      examples_per_row_(objective.examples_per_row),
      row_count_(rows.size()),
      batch_size_(recipe.step_scheduler.global_batch_size /
                  objective.rollouts.value_or(RolloutNeeds()).group_size),
      iterations_(objective.steps_per_batch),
      origin_(origin_for(from)),
      total_steps_(recipe.step_scheduler.max_steps.value_or(
          origin_.step + steps_for(row_count_ - origin_.seen) +
          (recipe.step_scheduler.num_epochs - origin_.epoch - 1) * steps_for(row_count_))),
      largest_batch_(recipe.step_scheduler.global_batch_size) {}

std::int64_t StepSchedule::steps_per_epoch() const {
  return token_steps_ ? token_steps_->steps_in(0) : steps_for(row_count_);
}

std::int64_t StepSchedule::steps_for(std::int64_t examples) const {
  return (examples + batch_size_ - 1) / batch_size_ * iterations_;
}

DataPosition StepSchedule::origin_for(const DataPosition& from) const {
  const std::int64_t round_start = from.seen - from.round_size;
  const bool round_goes_on = from.round_steps < iterations_ && from.round_size > 0 &&
                             from.round_size == std::min(batch_size_, row_count_ - round_start);
  if (round_goes_on) return {from.step - from.round_steps, from.epoch, round_start};
  if (from.seen >= row_count_) return {from.step, from.epoch + 1, 0};
  return {from.step, from.epoch, from.seen};
}

DataPosition StepSchedule::locate(std::int64_t step) const {
  if (token_steps_) return token_steps_->locate(step);
  std::int64_t epoch = origin_.epoch;
  std::int64_t first = origin_.seen;
  std::int64_t earlier = step - 1 - origin_.step;  // Steps of this epoch, from `first` on.
  if (const std::int64_t rest = steps_for(row_count_ - first); earlier < 0 || earlier >= rest) {
    // All other epochs are whole, so they are counted from the end of the origin's.
    const std::int64_t whole = steps_per_epoch();
    const std::int64_t past = earlier - rest;
    earlier = (past % whole + whole) % whole;
    epoch += 1 + (past - earlier) / whole;
    first = 0;
  }
  first += earlier / iterations_ * batch_size_;
  const std::int64_t size = std::min(batch_size_, row_count_ - first);
  return {step, epoch, first + size, size, earlier % iterations_ + 1};
}

DataPosition StepSchedule::position_after(std::int64_t step) const {
  const DataPosition after = locate(step);
  return after.round_steps < iterations_ ? after : DataPosition{step, after.epoch, after.seen};
}

std::vector<std::int64_t> StepSchedule::examples_of(std::int64_t step) const {
  const DataPosition after = locate(step);
  std::vector<std::int64_t> examples;
  examples.reserve(after.round_size * examples_per_row_);
  for (std::int64_t place = after.seen - after.round_size; place < after.seen; ++place) {
    const std::int64_t row = rows_.row_at(after.epoch, place);
    for (std::int64_t i = 0; i < examples_per_row_; ++i)
      examples.push_back(row * examples_per_row_ + i);
  }
  return examples;
}

bool StepSchedule::is_due(Interval interval, std::int64_t step) const {
  if (step == total_steps_) return true;
  return interval.each_epoch ? ends_epoch(step) : step % interval.steps == 0;
}

bool StepSchedule::ends_epoch(std::int64_t step) const {
  const DataPosition after = locate(step);
  return after.seen == row_count_ && after.round_steps == iterations_;
}

}  // namespace ftune
