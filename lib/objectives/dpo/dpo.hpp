#pragma once

#include "objectives/examples.hpp"
#include "objectives/objective.hpp"
#include "objectives/reference_policy.hpp"
#include "objectives/sft/sft.hpp"

namespace ftune {

// Direct preference optimization. With c and r the summed log-probabilities of a pair's chosen and
// rejected reply, each less the reference policy's, the loss is the mean over pairs of
//
//     −log σ(margin),   where margin = β·(c − r)
//
// Each token's gradient needs its pair's margin, so a step scores all its replies first, and the
// two of a pair need not share a micro-batch or a rank.
class Dpo final : public Objective {
 public:
  Dpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved);

  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override {
    return replies_.holds_up(engine, earlier);
  }
  double validate(const Engine& engine, const Step& step) override;
  OutputFolder state_files(std::int64_t /*step*/) const override { return {reference_.file()}; }

 private:
  // fp64 [pairs], on the host of every rank.
  Tensor margins(const Examples& pairs, const Engine& engine) const;

  const Setup* setup_;
  double beta_;
  ReferencePolicy reference_;
  Sft replies_;  // A reply that isn't finite here isn't so under cross-entropy either.
};

}  // namespace ftune
