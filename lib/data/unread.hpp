// Columns that a row's format passes over, and without which the row would mean something else.
// Functions throw InputError for a row that has one, unless the recipe's `columns` call it unused.
#pragma once

#include <string_view>

#include "data/layout.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

// Whether a key or a part's type stands for a picture, a sound or a film, as "image_url" does.
bool names_media(std::string_view name);

// Whether a key stands for a note on the row, as "id" does; or for what is to be learnt of a text,
// as "sentiment" does.
bool names_metadata(std::string_view key);
bool names_label(std::string_view key);

// For a prompt: pictures and the like.
void check_unread_in_prompt(Json& row, const RowLayout& layout);

// For a row to train on: those, masks, a preference, a verdict of bad, and a text's label.
void check_unread(Json& row, const RowLayout& layout, const DatasetRecipe& recipe, bool is_table);

}  // namespace ftune
