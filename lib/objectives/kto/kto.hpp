#pragma once

#include <optional>

#include "objectives/objective.hpp"
#include "objectives/reference_scores.hpp"
#include "objectives/reply_scores.hpp"
#include "objectives/sft/sft.hpp"

namespace ftune {

// Kahneman-Tversky optimization. With x a reply's log-ratio to the reference policy, the loss is
// the mean over a step's examples of
//
//     desirable_weight · σ(β·(z − x))   or   undesirable_weight · σ(β·(x − z))
//
// The baseline z is the mean log-ratio of the step's prompts with each other's replies, or 0 if
// that is less. It has no gradient, and is found first, so no loss depends on how a step is cut.
class Kto final : public Objective {
 public:
  Kto(const Setup& setup, const Engine& engine, const std::optional<Path>& saved);

  void look_ahead(const Engine& engine, std::int64_t step) const override {
    replies_.look_ahead(engine, step);
  }
  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override {
    return replies_.find_faults(engine, step);
  }
  std::vector<std::string> sources(std::int64_t step) const override {
    return replies_.sources(step);
  }
  bool holds_up(const Engine& engine, const Step& earlier) override {
    return replies_.holds_up(engine, earlier);
  }
  double validate(const Engine& engine, const Step& step) override;
  std::vector<NamedValue> validation_metrics() const override { return validated_.of_validation(); }
  OutputFolder state_files(std::int64_t /*step*/) const override { return {reference_.file()}; }

 private:
  struct Reply;

  double baseline(const Examples& examples, const Engine& engine) const;
  // All but their own log-probabilities.
  std::vector<Reply> replies_of(const Dataset& dataset, std::span<const std::int64_t> indices,
                                const Examples& examples, const Engine& engine);
  double mean_loss(std::span<const Reply> replies) const;
  RewardMetrics measure_rewards(std::span<const Reply> replies) const;

  const Setup* setup_;
  const KtoRecipe* recipe_;
  ReferenceScores reference_;
  Sft replies_;  // A reply that isn't finite here isn't so under cross-entropy either.
  RewardMetrics validated_;
};

}  // namespace ftune
