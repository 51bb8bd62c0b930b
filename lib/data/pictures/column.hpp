// The column that lists a row's pictures.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/columns.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

// The names that it may have: the recipe's, or `images` and `image`, less those that are unused.
std::vector<std::string> picture_column_names(const ColumnNames& columns);

// The row's own key for it, even if it is empty. One that the recipe reads as text, and that
// doesn't look like a picture, is none. Throws InputError if there are two.
std::optional<std::string> find_picture_column(Json& row, const DatasetRecipe& recipe);

// Those of a Parquet file whose bytes may be pictures: that column, and those that hold messages.
std::vector<std::string> columns_with_pictures(const ColumnNames& columns);

}  // namespace ftune
