// Preference rows: a prompt, a chosen reply and a rejected one. Each is read as two completion
// rows.
#pragma once

#include <array>

#include "data/layout.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

bool is_pair(Json row, const DatasetRecipe& recipe);

// That of the two rows which `split_pair` gives.
RowLayout side_layout(const DatasetRecipe& recipe);
// The recipe as it applies to those.
DatasetRecipe without_pair_columns(DatasetRecipe recipe);

// The chosen reply's row, and the rejected one's. As in TRL, a row without a prompt takes what its
// two replies begin with. Throws InputError for a row that doesn't fit.
std::array<Json, 2> split_pair(Json row, const DatasetRecipe& recipe, bool has_template);

}  // namespace ftune
