#include "data/pictures/column.hpp"

#include <algorithm>

#include "data/json_text.hpp"
#include "data/layout.hpp"
#include "data/pictures/values.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

bool is_read_as_text(const std::string& key, const DatasetRecipe& recipe) {
  if (recipe.columns.contains("images")) return false;
  const std::string name = lower_case(trim(key));
  return (recipe.prompt_pattern && fields_of(*recipe.prompt_pattern).contains(name)) ||
         std::ranges::any_of(recipe.columns,
                             [&](const auto& column) { return lower_case(column.second) == name; });
}

bool looks_like_picture(const Json& value) {
  if (!value.is_string()) return value.is_structured();
  return seeming_picture(value) ||
         has_picture_ending(trim(value.get_ref<const std::string&>(), " \"']"));
}

}  // namespace

std::vector<std::string> picture_column_names(const ColumnNames& columns) {
  if (columns.contains("images")) return {columns.at("images")};
  std::vector<std::string> names{"images", "image"};
  std::erase_if(names, [&](const std::string& name) { return is_unused(name, columns); });
  return names;
}

std::optional<std::string> find_picture_column(Json& row, const DatasetRecipe& recipe) {
  std::optional<std::string> found;
  for (const std::string& name : picture_column_names(recipe.columns)) {
    const Json* value = find_loosely(row, name);
    if (value == nullptr || (is_read_as_text(name, recipe) && !looks_like_picture(*value)))
      continue;
    if (found && !is_blank(row[*found])) {
      if (is_blank(*value)) continue;
      throw InputError(
          "the row has both image and images. Keep one, or set `columns: {{unused: image}}`");
    }
    for (const auto& item : row.items()) {
      if (&item.value() == value) found = item.key();
    }
  }
  return found;
}

std::vector<std::string> columns_with_pictures(const ColumnNames& columns) {
  std::vector<std::string> names = picture_column_names(columns);
  for (const char* column :
       {"messages", "conversations", "prompt", "completion", "chosen", "rejected"})
    names.push_back(columns.contains(column) ? columns.at(column) : column);
  return names;
}

}  // namespace ftune
