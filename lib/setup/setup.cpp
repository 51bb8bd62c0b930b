#include "setup/setup.hpp"

#include <algorithm>
#include <utility>

#include "data/replies.hpp"
#include "setup/teacher.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

ModelSource with_dropout_for(const ObjectiveDeclaration& objective, ModelSource source) {
  if (!objective.why_no_dropout.empty() && source.lora &&
      std::exchange(source.lora->dropout, 0) > 0)
    log::info("The adapter's dropout is off in {}, which {}", objective.title,
              objective.why_no_dropout);
  return source;
}

std::unique_ptr<Rewards> try_rewards(const Setup& setup, Purpose purpose) {
  auto rewards = std::make_unique<Rewards>(setup.objective, setup.schedule.total_steps());
  const auto try_on = [&](const Dataset& prompts) {
    rewards->try_on({.count = prompts.size(),
                     .at = [&](std::int64_t index) { return prompts.row(index); },
                     .source = [&](std::int64_t index) { return prompts[index].source; }});
  };
  if (purpose == Purpose::training) try_on(setup.data.train);
  if (setup.data.validation) try_on(*setup.data.validation);
  return rewards;
}

}  // namespace

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date, const World& world, const DataPosition& from)
    : Setup(std::move(given), type, std::move(model), purpose, date, world, from,
            /*fetches=*/true) {}

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date)
    : Setup(std::move(given), type, std::move(model), purpose, date, World(), {},
            /*fetches=*/false) {}

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date, const World& world, const DataPosition& from, bool fetches)
    : recipe(std::move(given)),
      objective(objective_of(recipe)),
      source(with_dropout_for(objective, std::move(model))),
      teacher(find_teacher(objective, source)),
      meta_model(make_meta_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)})),
      started(date),
      data(load_inheriting(recipe, {source.text_folder, vocabulary(), source.stop_ids, started},
                           source.inheritance)),
      schedule(recipe, data.train, from) {
  objective = objective_of(recipe);  // The rows may have settled a key.
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::fp32}) {
    if (scalar_type(precision) == type) recipe.model.precision = precision;
  }
  if (source.mxfp4 && !source.lora && purpose == Purpose::training &&
      recipe.model.quantization == Quantization::nf4)
    throw InputError(
        "4-bit weights can't be trained. Add a lora section to the recipe, or leave out "
        "model.quantization");
  source.description.check_length(longest_example(), "Lower model.max_seq_length");
  if (teacher) teacher->description.check_length(longest_example(), "Lower model.max_seq_length");
  if (objective.rollouts &&
      data.train.target_count() + data.train.size() == data.train.token_count() &&
      data.train.target_count() > 0) {
    throw InputError(
        "dataset: every token of these rows is a target, so they have no prompts to sample from. "
        "Use rows of prompts and replies, or have {} take no samples",
        objective.title);
  }
  recipe.step_scheduler.gradient_accumulation_steps.reset();
  if (source.inheritance.settings && recipe.model.quantization == Quantization::automatic &&
      !source.stored_in_four_bits)
    recipe.model.quantization = source.inheritance.settings->quantization;
  if (!objective.rewards.empty() && world.leads()) rewards = try_rewards(*this, purpose);

  // Last, as it may take a download. The plan must have room for a head of its own.
  if (teacher) teacher->settle_tie(fetches);
  source.settle_tie(fetches);
  if (source.description.tied != meta_model.description.tied)
    meta_model = make_meta_model(source, type, purpose, {.expert_ranks = expert_ranks(recipe)});
}

bool Setup::holds_reference() const {
  return objective.reference == ReferenceUse::always ||
         (objective.reference == ReferenceUse::in_training && meta_model.tuning.training);
}

std::int64_t Setup::vocabulary() const {
  const std::int64_t own = source.description.vocabulary;
  return teacher ? std::min(own, teacher->description.vocabulary) : own;
}

std::int64_t Setup::longest_row() const {
  const auto in_either_set = [&](std::int64_t (*longest)(const Dataset&)) {
    return std::max(longest(data.train), data.validation ? longest(*data.validation) : 0);
  };
  if (objective.rows == RowKind::pairs) return in_either_set(longest_pair);
  if (!objective.swaps_replies) return longest_example();
  return std::min(in_either_set(longest_swap), recipe.model.max_seq_length);
}

std::int64_t Setup::longest_example() const {
  return std::max(data.train.longest(), data.validation ? data.validation->longest() : 0);
}

}  // namespace ftune
