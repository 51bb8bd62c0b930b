// Early stopping. It follows from a run's record and metrics, so a resumed run decides the same.
#pragma once

#include <string_view>

#include "checkpoint/record.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// Whether evaluation.patience validations have come since the best. `metrics` is the lines so far.
bool is_out_of_patience(const Recipe& recipe, const RunRecord& record, std::string_view metrics);

}  // namespace ftune
