#include "data/step_schedule.hpp"

#include <algorithm>

namespace ftune {
namespace {

// Where a random permutation of [0, count) takes `index`. This is the swap-or-not shuffle (Hoang,
// Morris and Rogaway, 2012), which needs no table: each round pairs the indices up and swaps each
// pair on the toss of a coin.
std::int64_t shuffled(RandomKey key, std::int64_t index, std::int64_t count) {
  constexpr int rounds = 96;
  for (int round = 0; round < rounds; ++round) {
    const RandomKey coins = key.with(round);
    const auto pivot = static_cast<std::int64_t>(coins.value() % count);
    const std::int64_t partner = (pivot + count - index) % count;
    if (coins.bits(std::max(index, partner)) % 2 == 1) index = partner;
  }
  return index;
}

}  // namespace

StepSchedule::StepSchedule(const Recipe& recipe, std::int64_t example_count)
    : key_(RandomKey(recipe.seed).with("shuffle")),
      shuffle_(recipe.dataset.shuffle),
      example_count_(example_count),
      batch_size_(recipe.step_scheduler.global_batch_size /
                  (recipe.grpo ? recipe.grpo->num_generations : 1)),
      iterations_(recipe.grpo ? recipe.grpo->num_iterations : 1),
      steps_per_epoch_(((example_count - 1) / batch_size_ + 1) * iterations_),
      total_steps_(recipe.step_scheduler.max_steps.value_or(recipe.step_scheduler.num_epochs *
                                                            steps_per_epoch_)) {}

std::vector<std::int64_t> StepSchedule::examples_of(std::int64_t step) const {
  const RandomKey key = key_.with((step - 1) / steps_per_epoch_);
  const std::int64_t begin = (step - 1) % steps_per_epoch_ / iterations_ * batch_size_;
  const std::int64_t end = std::min(begin + batch_size_, example_count_);
  std::vector<std::int64_t> examples;
  examples.reserve(end - begin);
  for (std::int64_t place = begin; place < end; ++place) {
    examples.push_back(shuffle_ ? shuffled(key, place, example_count_) : place);
  }
  return examples;
}

bool StepSchedule::is_due(Interval interval, std::int64_t step) const {
  const std::int64_t period = interval.each_epoch ? steps_per_epoch_ : interval.steps;
  return step == total_steps_ || step % period == 0;
}

}  // namespace ftune
