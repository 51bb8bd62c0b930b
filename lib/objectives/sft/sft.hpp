#pragma once

#include "data/load.hpp"
#include "data/step_schedule.hpp"
#include "objectives/examples.hpp"
#include "objectives/objective.hpp"
#include "support/random.hpp"

namespace ftune {

// The mean loss of the rows' own targets; see objectives/token_loss.hpp.
class Sft final : public Objective {
 public:
  Sft(const Datasets& data, const StepSchedule& schedule, std::int64_t seed,
      const std::optional<NeftuneRecipe>& neftune = {})
      : data_(&data),
        schedule_(&schedule),
        dropout_key_(RandomKey(seed).with("dropout")),
        noise_alpha_(neftune ? neftune->noise_alpha : 0) {}

  void look_ahead(const Engine& engine, std::int64_t step) const override;
  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override;
  double validate(const Engine& engine, const Step& step) override;

 private:
  Examples examples_of(std::int64_t step) const;

  const Datasets* data_;
  const StepSchedule* schedule_;
  RandomKey dropout_key_;
  double noise_alpha_;
};

}  // namespace ftune
