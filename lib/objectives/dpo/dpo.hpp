#pragma once

#include <optional>

#include "objectives/dpo/pairs.hpp"
#include "objectives/objective.hpp"
#include "objectives/reference_scores.hpp"

namespace ftune {

// Direct preference optimization and its kin: the mean, over a step's pairs, of a loss on the two
// replies' log-probabilities. docs/dpo.md has the details.
class Dpo final : public Objective {
 public:
  Dpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved);

  void look_ahead(const Engine& engine, std::int64_t step) const override;
  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override;
  double validate(const Engine& engine, const Step& step) override;
  std::vector<NamedValue> validation_metrics() const override { return validated_.of_validation(); }
  OutputFolder state_files(std::int64_t step) const override;

 private:
  Pairs with_reference(const Dataset& dataset, std::span<const std::int64_t> indices,
                       const Engine& engine);

  const Setup* setup_;
  const DpoRecipe* recipe_;
  std::optional<ReferenceScores> reference_;
  RewardMetrics validated_;
};

}  // namespace ftune
