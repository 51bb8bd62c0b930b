#pragma once

#include "data/load.hpp"
#include "data/step_schedule.hpp"
#include "plan/plan.hpp"
#include "stages/objective.hpp"
#include "support/random.hpp"

namespace ftune {

// Cross-entropy: the sum over all of a step's targets, divided once by their count, so that the
// loss doesn't depend on how the step is cut.
class Supervised final : public Objective {
 public:
  Supervised(const Datasets& data, const StepSchedule& schedule, Plan plan, std::int64_t seed)
      : data_(&data),
        schedule_(&schedule),
        plan_(plan),
        dropout_key_(RandomKey(seed).with("dropout")) {}

  StepLoss accumulate(const Model& model, std::int64_t step) const override;
  std::optional<double> validate(const Model& model) const override;

 private:
  const Datasets* data_;
  const StepSchedule* schedule_;
  Plan plan_;
  RandomKey dropout_key_;
};

// The mean cross-entropy over all of a data set's targets.
double mean_loss(const Model& model, const Dataset& dataset, const Plan& plan);

// The plan for running these data sets through the model that `outline` stands for.
Plan plan_for(const Model& outline, at::Device device, const Recipe& recipe, const Datasets& data);

}  // namespace ftune
