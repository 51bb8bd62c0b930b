#pragma once

#include <ctime>

#include "data/load.hpp"
#include "data/step_schedule.hpp"
#include "model/model.hpp"
#include "recipe/recipe.hpp"
#include "stages/model_source.hpp"

namespace ftune {

// All that a run is known by before any weight is loaded. Making one checks the recipe against the
// model, and reads the data.
struct Setup {
  Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose, std::time_t date);

  Recipe recipe;  // With its precision resolved.
  ModelSource source;
  Model outline;
  std::time_t started;
  Datasets data;
  StepSchedule schedule;
};

}  // namespace ftune
