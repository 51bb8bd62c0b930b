#include "stages/setup.hpp"

#include <algorithm>
#include <utility>

#include "support/log.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// The policy that is trained must be the one that drew the completions.
ModelSource without_dropout_in_grpo(ModelSource source, const Recipe& recipe) {
  if (recipe.grpo && source.lora && std::exchange(source.lora->dropout, 0) > 0)
    log::info("The adapter's dropout is off in GRPO, which trains the very policy that it samples");
  return source;
}

}  // namespace

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date, const Team& team)
    : recipe(std::move(given)),
      source(without_dropout_in_grpo(std::move(model), recipe)),
      outline(outline_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)})),
      started(date),
      data(load_datasets(recipe, source.text(started))),
      schedule(recipe, data.train.size()) {
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::fp32}) {
    if (scalar_type(precision) == type) recipe.model.precision = precision;
  }
  recipe.step_scheduler.gradient_accumulation_steps.reset();
  if (!recipe.grpo || !team.leads()) return;
  rewards = std::make_unique<Rewards>(*recipe.grpo, schedule.total_steps());
  const auto try_on = [&](const Dataset& prompts) {
    rewards->try_on(prompts.size(), [&](std::int64_t index) { return prompts.row(index); });
  };
  if (purpose == Purpose::training) try_on(data.train);
  if (data.validation) try_on(*data.validation);
}

std::int64_t Setup::longest_example() const {
  return std::max(data.train.longest(), data.validation ? data.validation->longest() : 0);
}

}  // namespace ftune
