#pragma once

#include <string_view>

#include "data/notes.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// `recipe` without a system prompt or a pattern that is empty, which is how one is declined.
DatasetRecipe without_empty_wording(DatasetRecipe recipe);

// Throws InputError for a setting that rows of `format` can't honour, and warns of one
// that has no effect on them. `section` is the recipe's key for the data set.
void check_settings(const DatasetRecipe& recipe, std::string_view section, DatasetFormat format,
                    bool has_template, Notes& notes);

}  // namespace ftune
