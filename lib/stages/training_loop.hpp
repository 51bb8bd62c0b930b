#pragma once

#include "data/step_schedule.hpp"
#include "model/model.hpp"
#include "recipe/recipe.hpp"
#include "stages/objective.hpp"
#include "stages/run_folder.hpp"

namespace ftune {

// Runs every step of `schedule`, with its metrics, validation and progress.
void train(const Model& model, const Objective& objective, const StepSchedule& schedule,
           const Recipe& recipe, const RunFolder& folder);

}  // namespace ftune
