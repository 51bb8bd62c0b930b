// A data set's sources: the sets of rows that are each read with settings of their own.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

// A data set that lists none is its own only source.
std::span<const DatasetRecipe> sources_in(const DatasetRecipe& data);
std::span<DatasetRecipe> sources_in(DatasetRecipe& data);

// Those of the training set, and of any validation set that has its own rows.
std::vector<DatasetRecipe> all_sources(const Recipe& recipe);

// Those of all its sources.
std::vector<Path> paths_in(const DatasetRecipe& data);

// What messages call one of them: "dataset.sources[1]", or else "dataset".
std::string source_key(const DatasetRecipe& data, std::string_view section, std::size_t index);

// Gives `data` each key that words a prompt on which all its sources agree. Validation rows and
// the trained result go by that.
void take_shared_wording(DatasetRecipe& data);

}  // namespace ftune
