#include "objectives/distill/distill.hpp"

#include <cmath>
#include <utility>

#include "objectives/token_loss.hpp"
#include "support/log.hpp"

namespace ftune {

Distill::Distill(const Setup& setup, const Engine& engine)
    : setup_(&setup), rows_(setup.data, setup.schedule, setup.recipe.seed) {
  if (setup.objective.rollouts) sampler_.emplace(setup, engine);
  if (!setup.recipe.distill.value().on_policy && engine.model().tuning.training &&
      engine.world().leads())
    log::info(
        "Training on the rows' own replies; distill.on_policy would add the student's samples");
}

// Evenly spread rather than drawn, so that a short run has the share that it asks for.
bool Distill::is_on_policy(std::int64_t step) const {
  const double share = setup_->recipe.distill.value().on_policy.value_or(0);
  const auto among_first = [&](std::int64_t steps) {
    return std::llround(share * static_cast<double>(steps));
  };
  return among_first(step) > among_first(step - 1);
}

StepLoss Distill::accumulate(const Engine& engine, const Step& step) {
  sampled_.reset();
  if (!is_on_policy(step.number)) return rows_.accumulate(engine, step);
  const RandomKey key(setup_->recipe.seed);
  auto [examples, metrics, lines] =
      sampler_.value().sample(setup_->data.train, setup_->schedule.examples_of(step.number),
                              key.with("rollouts").with(step.number), step);
  StepLoss result = accumulate_token_loss(
      sampled_.emplace(std::move(examples), key.with("dropout").with(step.number)), engine, step);
  result.metrics = std::move(metrics);
  result.completions = std::move(lines);
  return result;
}

std::vector<Fault> Distill::find_faults(const Engine& engine, const Step& step) {
  return sampled_ ? find_token_faults(*sampled_, engine, step) : rows_.find_faults(engine, step);
}

// That step's samples are gone, so a reply of one token stands in for each.
bool Distill::holds_up(const Engine& engine, const Step& earlier) {
  if (has_replies()) return rows_.holds_up(engine, earlier);
  std::vector<Example> examples;
  for (const std::int64_t index : setup_->schedule.examples_of(earlier.number)) {
    Example& example = examples.emplace_back(setup_->data.train[index]);
    example.ids.push_back(0);
    example.is_target.push_back(1);
  }
  return std::isfinite(summed_token_loss(Examples(std::move(examples)), engine));
}

// Samples take the same random numbers every time, so only the model makes a difference.
double Distill::validate(const Engine& engine, const Step& step) {
  if (has_replies()) return rows_.validate(engine, step);
  const Dataset& prompts = setup_->data.validation.value();
  const RandomKey key = RandomKey(setup_->recipe.seed).with("validation");
  double total = 0;
  std::int64_t targets = 0;
  for (const Examples::Numbers& run : runs_of(prompts)) {
    const Examples examples(sampler_.value().sample(prompts, run, key, step).examples);
    total += summed_token_loss(examples, engine);
    targets += examples.targets();
  }
  return total / static_cast<double>(targets);
}

}  // namespace ftune
