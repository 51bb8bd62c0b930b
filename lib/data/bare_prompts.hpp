#pragma once

#include "recipe/recipe.hpp"

namespace ftune {

// Whether the data set's first rows have prompts, and none of them a reply.
bool has_only_prompts(const DatasetRecipe& given);

}  // namespace ftune
