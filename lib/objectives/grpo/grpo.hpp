#pragma once

#include <optional>

#include "objectives/grpo/rollout_collector.hpp"
#include "objectives/grpo/round.hpp"
#include "objectives/objective.hpp"
#include "objectives/reference_policy.hpp"

namespace ftune {

// GRPO: samples a group of completions for each prompt, and moves towards those that are rewarded
// above the rest of their group. docs/grpo.md has the details.
class Grpo final : public Objective {
 public:
  Grpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved);

  void look_ahead(const Engine& engine, std::int64_t step) const override;
  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override;
  double validate(const Engine& engine, const Step& step) override;
  std::vector<NamedValue> validation_metrics() const override {
    return collector_.validation_metrics();
  }
  OutputFolder state_files(std::int64_t step) const override;

 private:
  void warn_of_flat_groups(std::int64_t step, bool all_masked);

  const Setup* setup_;
  const GrpoRecipe* recipe_;
  RolloutCollector collector_;
  std::optional<ReferencePolicy> reference_;
  Round round_;  // The latest.
  std::int64_t flat_steps_ = 0;
};

}  // namespace ftune
