#pragma once

#include "data/load.hpp"
#include "data/step_schedule.hpp"
#include "objectives/objective.hpp"
#include "support/random.hpp"

namespace ftune {

// Cross-entropy: the sum over all of a step's targets, divided once by their count, so that the
// loss doesn't depend on how the step is cut.
class Sft final : public Objective {
 public:
  Sft(const Datasets& data, const StepSchedule& schedule, std::int64_t seed)
      : data_(&data), schedule_(&schedule), dropout_key_(RandomKey(seed).with("dropout")) {}

  StepLoss accumulate(const Engine& engine, const Step& step) override;
  std::vector<Fault> find_faults(const Engine& engine, const Step& step) override;
  std::vector<std::string> sources(std::int64_t step) const override;
  bool holds_up(const Engine& engine, const Step& earlier) override;
  double validate(const Engine& engine, const Step& step) override;

 private:
  const Datasets* data_;
  const StepSchedule* schedule_;
  RandomKey dropout_key_;
};

}  // namespace ftune
