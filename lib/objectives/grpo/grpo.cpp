#include "objectives/grpo/grpo.hpp"

#include <utility>

#include "checkpoint/record.hpp"
#include "objectives/grpo/policy_loss.hpp"
#include "recipe/load.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

// What a saved round holds depends on these, and on the loss's not starting or ceasing to use it.
bool samples_alike(const GrpoRecipe& before, const GrpoRecipe& now) {
  return before.max_completion_length == now.max_completion_length &&
         before.temperature == now.temperature && (before.beta > 0) == (now.beta > 0) &&
         before.mask_truncated_completions == now.mask_truncated_completions;
}

}  // namespace

Grpo::Grpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved)
    : setup_(&setup), recipe_(&setup.recipe.grpo.value()), collector_(setup, engine) {
  if (setup.holds_reference()) reference_.emplace(engine.model(), saved);
  if (saved && exists(*saved / kRolloutsFile) &&
      samples_alike(read_recorded_recipe(*saved / kRecipeFile).grpo.value(), *recipe_))
    round_ = read_round(*saved / kRolloutsFile);
  find_pictures(round_, setup_->data.train);
}

void Grpo::look_ahead(const Engine& /*engine*/, std::int64_t step) const {
  collector_.look_ahead(step);
}

StepLoss Grpo::accumulate(const Engine& engine, const Step& step) {
  RolloutCollector::Found found = setup_->schedule.repeats(step.number) && !round_.groups.empty()
                                      ? RolloutCollector::Found{round_}
                                      : collector_.collect(step);
  PolicyLoss loss(*recipe_, engine, found.round);
  if (reference_) loss.consult(*reference_);
  StepLoss result = loss.accumulate(step.loss_scale);
  result.completions = std::move(found.lines);
  round_ = std::move(found.round);
  warn_of_flat_groups(step.number, /*all_masked=*/result.target_tokens == 0);
  return result;
}

void Grpo::warn_of_flat_groups(std::int64_t step, bool all_masked) {
  constexpr double kMostlyFlat = 0.9;
  constexpr std::int64_t kFirstWarning = 10;
  constexpr std::int64_t kBetweenWarnings = 100;
  flat_steps_ = all_masked || round_.metrics.flat_group_share >= kMostlyFlat ? flat_steps_ + 1 : 0;
  if (flat_steps_ % kBetweenWarnings != kFirstWarning) return;
  log::warn(
      "step {}: for {} steps, nearly every group's completions got equal rewards or were "
      "masked, which teaches nothing. Look at completions.jsonl: the prompts may be too easy "
      "or too hard, the completions cut off, or the reward too coarse",
      step, flat_steps_);
}

std::vector<Fault> Grpo::find_faults(const Engine& engine, const Step& step) {
  return PolicyLoss(*recipe_, engine, round_).find_faults(step.loss_scale);
}

std::vector<std::string> Grpo::sources(std::int64_t /*step*/) const {
  std::vector<std::string> sources;
  sources.reserve(round_.groups.size());
  for (const Group& group : round_.groups) {
    if (sources.empty() || sources.back() != group.source) sources.push_back(group.source);
  }
  return sources;
}

// That step's completions are gone, so one of its prompts stands in for them.
bool Grpo::holds_up(const Engine& engine, const Step& earlier) {
  Example prompt = setup_->data.train[setup_->schedule.examples_of(earlier.number).front()];
  prompt.is_target.assign(prompt.ids.size(), 0);
  prompt.ids.push_back(0);
  prompt.is_target.push_back(1);
  const Tensor logits = engine.logits(pack({&prompt, 1}, engine.model().device()));
  return !engine.world().any(!logits.isfinite().all().item<bool>());
}

double Grpo::validate(const Engine& /*engine*/, const Step& step) {
  return collector_.validate(step);
}

OutputFolder Grpo::state_files(std::int64_t step) const {
  OutputFolder files;
  if (reference_) files.push_back(reference_->file());
  if (setup_->schedule.repeats(step + 1))
    files.push_back({std::string(kRolloutsFile), round_bytes(round_)});
  return files;
}

}  // namespace ftune
