#pragma once

#include <optional>

#include "stages/grpo/explorer.hpp"
#include "stages/grpo/reference.hpp"
#include "stages/grpo/round.hpp"
#include "stages/objective.hpp"

namespace ftune {

// GRPO: draws a group of completions for each prompt, and moves towards those that are rewarded
// above the rest of their group. docs/grpo.md has the details.
class Reinforcement final : public Objective {
 public:
  // The first two must outlive it. With a `checkpoint`, it goes on from there.
  Reinforcement(const Setup& setup, const Engine& engine, const std::optional<Path>& checkpoint);

  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override;
  Validation validate(const Engine& engine, const Step& step) override;
  OutputFolder state_files(std::int64_t step) const override;

 private:
  const Setup* setup_;
  const GrpoRecipe* recipe_;
  Explorer explorer_;
  std::optional<ReferencePolicy> reference_;
  Round round_;  // The latest.
};

}  // namespace ftune
