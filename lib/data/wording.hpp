// How a row asks its question. What all of a data set's rows share is what the trained model
// expects, so it goes into the result's settings.
#pragma once

#include <optional>
#include <string>

#include "data/formats.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

struct Wording {
  std::string system_prompt;
  Json arguments;              // The row's own, for the template; null if it has none.
  std::string prompt_pattern;  // Its format's own, if the recipe has none.
};

Wording wording_of(const Content& row, const RowLayout& layout, const DatasetRecipe& recipe);

// Leaves in `shared` only what `row` has too. It is empty before the first row.
void keep_shared(std::optional<Wording>& shared, const Wording& row);

// Whether `pattern` only restates how rows of `format` are worded without one.
bool is_own_pattern(DatasetFormat format, const std::string& pattern);

}  // namespace ftune
