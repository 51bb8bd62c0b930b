// What a row means. Every format comes down to plain text, a chat or ids. Functions throw
// InputError for a row that doesn't fit, and leave it to the caller to say which row.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "data/example.hpp"
#include "recipe/recipe.hpp"
#include "support/json.hpp"
#include "text/chat_template.hpp"

namespace ftune {

struct PlainText {
  std::string text;
  std::size_t prompt_size = 0;  // The bytes before the completion.
};

struct Chat {
  Conversation conversation;
  std::size_t prompt_size = 0;  // The messages before the completion; no reply in them is a target.
};

using Content = std::variant<PlainText, Chat, Example>;

std::string_view format_name(DatasetFormat format);

// Whether rows of `format` have the column that ftune calls `column`.
bool format_reads(DatasetFormat format, std::string_view column);

// The format whose columns `row` has. One that the recipe's `columns` speak of comes first.
DatasetFormat detect_format(const Json& row, const DatasetRecipe& recipe);

// With `has_template`, a prompt and a completion that are strings become a chat.
Content read_content(Json row, DatasetFormat format, const DatasetRecipe& recipe,
                     bool has_template);

// What comes before the reply in a row with a prompt or messages: plain text or a chat.
Content read_prompt(Json row, const DatasetRecipe& recipe, bool has_template);

}  // namespace ftune
