#include "stages/grpo/reinforcement.hpp"

#include <utility>

#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "recipe/load.hpp"
#include "stages/grpo/policy_loss.hpp"

namespace ftune {
namespace {

// What a saved round holds depends on these, and on the loss's not starting or ceasing to use it.
bool draws_alike(const GrpoRecipe& before, const GrpoRecipe& now) {
  return before.max_completion_length == now.max_completion_length &&
         before.temperature == now.temperature && (before.beta > 0) == (now.beta > 0) &&
         before.mask_truncated_completions == now.mask_truncated_completions;
}

}  // namespace

Reinforcement::Reinforcement(const Setup& setup, const Engine& engine,
                             const std::optional<Path>& checkpoint)
    : setup_(&setup), recipe_(&setup.recipe.grpo.value()), explorer_(setup, engine) {
  if (needs_reference(setup.recipe) && engine.model().tuning.training)
    reference_.emplace(engine.model());
  if (!checkpoint) return;
  if (reference_) restore_state(*checkpoint / kReferenceFile, reference_->state());
  if (exists(*checkpoint / kRolloutsFile) &&
      draws_alike(read_recorded_recipe(*checkpoint / kRecipeFile).grpo.value(), *recipe_))
    round_ = read_round(*checkpoint / kRolloutsFile);
}

StepLoss Reinforcement::accumulate(const Engine& engine, const Step& step) {
  Explorer::Found found = setup_->schedule.repeats(step.number) && !round_.groups.empty()
                              ? Explorer::Found{round_}
                              : explorer_.explore(step);
  PolicyLoss loss(*recipe_, engine, found.round);
  if (reference_) loss.consult(*reference_);
  StepLoss result = loss.accumulate(step.loss_scale);
  result.completions = std::move(found.lines);
  round_ = std::move(found.round);
  return result;
}

std::vector<Fault> Reinforcement::find_faults(const Engine& engine, const Step& step) {
  return PolicyLoss(*recipe_, engine, round_).find_faults(step.loss_scale);
}

std::vector<std::string> Reinforcement::sources(std::int64_t /*step*/) const {
  std::vector<std::string> sources;
  sources.reserve(round_.groups.size());
  for (const Group& group : round_.groups) sources.push_back(group.source);
  return sources;
}

// That step's completions are gone, so one of its prompts stands in for them.
bool Reinforcement::holds_up(const Engine& engine, const Step& earlier) {
  Example prompt = setup_->data.train[setup_->schedule.examples_of(earlier.number).front()];
  prompt.is_target.assign(prompt.ids.size(), 0);
  prompt.ids.push_back(0);
  prompt.is_target.push_back(1);
  const Tensor logits = engine.logits(pack({&prompt, 1}, engine.model().device()));
  return !engine.team().any(!logits.isfinite().all().item<bool>());
}

Validation Reinforcement::validate(const Engine& /*engine*/, const Step& step) {
  if (!setup_->data.validation) return {};
  return {.reward = explorer_.validate(step)};
}

OutputFolder Reinforcement::state_files(std::int64_t step) const {
  OutputFolder files;
  if (reference_) files.push_back(state_file(kReferenceFile, reference_->state()));
  if (setup_->schedule.repeats(step + 1))
    files.push_back({std::string(kRolloutsFile), round_bytes(round_)});
  return files;
}

}  // namespace ftune
