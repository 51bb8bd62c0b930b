#pragma once

#include <optional>

#include "objectives/distill/sampler.hpp"
#include "objectives/examples.hpp"
#include "objectives/objective.hpp"
#include "objectives/sft/sft.hpp"

namespace ftune {

// Distillation: the mean divergence from a teacher's distribution, at each token of the rows' own
// replies or of the student's. The engine has the teacher, so what is left is to choose the tokens.
class Distill final : public Objective {
 public:
  Distill(const Setup& setup, const Engine& engine);

  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override { return rows_.sources(step); }
  bool holds_up(const Engine& engine, const Step& earlier) override;
  double validate(const Engine& engine, const Step& step) override;

 private:
  bool is_on_policy(std::int64_t step) const;
  bool has_replies() const { return setup_->objective.rows == RowKind::examples; }

  const Setup* setup_;
  Sft rows_;  // For steps on the rows' own replies.
  std::optional<ReplySampler> sampler_;
  std::optional<Examples> sampled_;  // Those of the latest step, if it was on samples.
};

}  // namespace ftune
