#include "objectives/dpo/dpo.hpp"

#include "objectives/examples.hpp"

namespace ftune {

Dpo::Dpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved)
    : setup_(&setup), recipe_(&setup.recipe.dpo.value()) {
  if (setup.holds_reference()) reference_.emplace(setup, engine.model(), saved);
}

// In the micro-batches of training, so that equal weights give a margin of exactly 0.
Pairs Dpo::with_reference(const Dataset& dataset, std::span<const std::int64_t> indices,
                          const Engine& engine) {
  Pairs pairs(dataset, indices, PairLoss::reads_whole(*recipe_), engine);
  if (reference_)
    pairs.set_reference(reference_->of(dataset, indices, [&] { return pairs.score(); }));
  return pairs;
}

void Dpo::look_ahead(const Engine& engine, std::int64_t step) const {
  Pairs(setup_->data.train, setup_->schedule.examples_of(step), PairLoss::reads_whole(*recipe_),
        engine)
      .prefetch(Needed::next_step);
}

StepLoss Dpo::accumulate(const Engine& engine, const Step& step) {
  Pairs pairs =
      with_reference(setup_->data.train, setup_->schedule.examples_of(step.number), engine);
  const PairLoss loss(*recipe_, pairs.scored());
  pairs.accumulate(loss, step.loss_scale);
  return {
      .loss = step.loss_scale.new_full({}, loss.total(pairs.scored()), at::kDouble),
      .tokens = pairs.tokens(),
      .target_tokens = pairs.targets(),
      .metrics = measure_rewards(pairs.scored(), recipe_->beta, reference_.has_value()).of_step()};
}

std::vector<Fault> Dpo::find_faults(const Engine& engine, const Step& step) {
  const Pairs pairs(setup_->data.train, setup_->schedule.examples_of(step.number),
                    PairLoss::reads_whole(*recipe_), engine);
  return pairs.find_faults(step.loss_scale);
}

std::vector<std::string> Dpo::sources(std::int64_t step) const {
  return sources_of(setup_->data.train, setup_->schedule.examples_of(step));
}

bool Dpo::holds_up(const Engine& engine, const Step& earlier) {
  return find_faults(engine, earlier).empty();
}

double Dpo::validate(const Engine& engine, const Step& /*step*/) {
  const Dataset& dataset = setup_->data.validation.value();
  std::vector<ScoredPair> all;
  for (const Examples::Numbers& run : runs_of(dataset)) {
    Pairs pairs = with_reference(dataset, run, engine);
    pairs.score();
    all.insert(all.end(), pairs.scored().begin(), pairs.scored().end());
  }
  validated_ = measure_rewards(all, recipe_->beta, reference_.has_value());
  return PairLoss(*recipe_, all).total(all);
}

OutputFolder Dpo::state_files(std::int64_t /*step*/) const {
  return reference_ ? OutputFolder{reference_->file()} : OutputFolder();
}

}  // namespace ftune
