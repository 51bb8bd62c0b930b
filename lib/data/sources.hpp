// From a recipe's `path` to files. Functions throw InputError if it gives none.
#pragma once

#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// Fetches those that are on the Hub. With a `section`, the recipe's key for the data set, it logs
// which files a folder or a repository gave.
std::vector<Path> find_files(const DatasetRecipe& recipe, std::string_view section = {});

// The first of those, for a look at its rows.
Path first_file(const DatasetRecipe& data);

}  // namespace ftune
