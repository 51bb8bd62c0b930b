// Which format a row has, and under which names. Functions throw InputError for a row that has
// none, and leave it to the caller to say which row.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/columns.hpp"
#include "data/generated.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

struct RowLayout {
  DatasetFormat format;
  ColumnNames columns;
  std::optional<std::string> prompt_pattern;  // Takes the place of the format's own prompt.
  std::optional<ReplyColumns> generated;      // Take the place of its own reply.
};

std::string_view format_name(DatasetFormat format);

// Whether rows of `format` have the column that ftune calls `column`.
bool format_reads(DatasetFormat format, std::string_view column);

// Whether a row of `format` is one prompt and one reply, which can go without a chat template.
bool is_single_turn(DatasetFormat format);

// For a row that has a rejected reply: the rest of a sentence that names its columns.
std::string advice_on_preference(Json& row);

// The recipe's format; else the one that its `columns` speak of; else the one whose columns `row`
// has.
RowLayout detect_layout(Json row, const DatasetRecipe& recipe);

// Throws if `row` has what `layout` needs, but would by itself be read another way. A gap in the
// file's first row would otherwise make every later one lose a column.
void check_layout(Json& row, const RowLayout& layout, const DatasetRecipe& recipe);

// As `detect_layout`, for a row that need not have a reply. The recipe's format only comes first.
RowLayout detect_prompt_layout(Json row, const DatasetRecipe& recipe);

// Whether a layout can be detected, and `row` has all that it needs.
bool has_layout(Json row, const DatasetRecipe& recipe);
bool has_prompt_layout(Json row, const DatasetRecipe& recipe);

// The keys of `row` that `layout` passes over, but for those that its columns call unused.
std::vector<std::string> unread_keys(Json& row, const RowLayout& layout);

// Whether `columns` lists the key as unused.
bool is_unused(std::string_view key, const ColumnNames& columns);

}  // namespace ftune
