// What a row means. Every format comes down to plain text, a chat or ids. Functions throw
// InputError for a row that doesn't fit, and leave it to the caller to say which row.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/layout.hpp"
#include "support/example.hpp"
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

// The rows that `row` holds, as a SQuAD article holds questions; for most, only itself.
std::vector<Json> unnest(Json row, const RowLayout& layout);

// The prompt pattern that words one question as `format` does; empty if that adds no words.
std::string_view own_pattern(DatasetFormat format, bool is_plain);

// With `has_template`, a prompt and a completion that are strings become a chat.
Content read_content(Json row, const RowLayout& layout, bool has_template);

// What comes before the reply: plain text or a chat. The row need not have the reply. A chat
// that still ends with one has begun it.
Content read_prompt(Json row, const RowLayout& layout, bool has_template);

}  // namespace ftune
