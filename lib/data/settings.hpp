#pragma once

#include <string_view>

#include "recipe/recipe.hpp"

namespace ftune {

// Throws InputError for a setting that rows of `format` can't honour, and logs a notice for one
// that has no effect on them. `section` is the recipe's key for the data set.
void check_settings(const DatasetRecipe& recipe, std::string_view section, DatasetFormat format,
                    bool has_template);

}  // namespace ftune
