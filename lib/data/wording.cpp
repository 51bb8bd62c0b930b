#include "data/wording.hpp"

#include <utility>
#include <variant>

#include "data/messages.hpp"

namespace ftune {

Wording wording_of(const Content& row, const RowLayout& layout, const DatasetRecipe& recipe) {
  const auto* chat = std::get_if<Chat>(&row);
  Wording wording;
  if (!layout.prompt_pattern) wording.prompt_pattern = own_pattern(layout.format, chat == nullptr);
  if (chat == nullptr) return wording;
  const Json& first = chat->conversation.messages.front();
  wording.system_prompt = first["role"] == "system" ? std::string(content_of(first))
                                                    : recipe.system_prompt.value_or("");
  wording.arguments = chat->conversation.arguments;
  return wording;
}

void keep_shared(std::optional<Wording>& shared, const Wording& row) {
  if (!shared) shared = row;
  if (shared->system_prompt != row.system_prompt) shared->system_prompt.clear();
  if (shared->prompt_pattern != row.prompt_pattern) shared->prompt_pattern.clear();
  Json arguments;
  for (const auto& item : shared->arguments.items()) {
    if (row.arguments.contains(item.key()) && row.arguments[item.key()] == item.value())
      arguments[item.key()] = item.value();
  }
  shared->arguments = std::move(arguments);
}

bool is_own_pattern(DatasetFormat format, const std::string& pattern) {
  return !pattern.empty() && (pattern == own_pattern(format, /*is_plain=*/true) ||
                              pattern == own_pattern(format, /*is_plain=*/false));
}

}  // namespace ftune
