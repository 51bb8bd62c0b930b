#include "data/pairs.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Replies = std::array<Json, 2>;

// A table's cell holds messages as JSON.
Json take_reply(const Columns& row, const std::string& column) {
  Json& reply = row[column];
  if (!reply.is_string()) return std::move(reply);
  const Json parsed = Json::parse(reply.get_ref<const std::string&>(), nullptr, false);
  const bool holds_messages = parsed.is_array() && !parsed.empty() &&
                              (parsed.front().contains("role") || parsed.front().contains("from"));
  return std::move(holds_messages ? row.list(column) : reply);
}

// Each keeps at least its last message.
Json shared_messages(const Replies& replies) {
  const auto& [chosen, rejected] = replies;
  Json shared = Json::array();
  for (std::size_t i = 0; i + 1 < std::min(chosen.size(), rejected.size()); ++i) {
    if (chosen[i] != rejected[i]) break;
    shared.push_back(chosen[i]);
  }
  return shared;
}

// Many data sets keep a `prompt` beside two whole conversations that hold it.
bool is_part_of(const Json& prompt, const Json& messages) {
  if (prompt.is_array()) return std::ranges::mismatch(prompt, messages).in1 == prompt.end();
  const auto says_it = [&](const Json& value) {
    return value.is_string() && prompt.is_string() &&
           trim(value.get_ref<const std::string&>()) == trim(prompt.get_ref<const std::string&>());
  };
  return std::ranges::any_of(
      messages, [&](const Json& message) { return std::ranges::any_of(message, says_it); });
}

// It ends before the word in which the two part, and before any space that leads that word.
std::string take_shared_text(Replies& replies) {
  auto& chosen = replies[0].get_ref<std::string&>();
  auto& rejected = replies[1].get_ref<std::string&>();
  const auto equal = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
  const std::size_t blank = chosen.substr(0, equal).find_last_of(" \n");
  if (blank == std::string::npos) return "";
  std::string shared = chosen.substr(0, chosen[blank] == ' ' ? blank : blank + 1);
  chosen.erase(0, shared.size());
  rejected.erase(0, shared.size());
  return shared;
}

// Null if the row's own prompt, or its pattern, is to be read.
Json take_shared_prompt(Replies& replies, Json& row, const DatasetRecipe& recipe,
                        bool has_template) {
  const Columns columns(row, recipe.columns);
  const bool has_prompt = columns.has("prompt");
  if (replies[0].is_array() && replies[1].is_array()) {
    Json shared = shared_messages(replies);
    if (!shared.empty() && (!has_prompt || is_part_of(columns["prompt"], shared))) {
      for (Json& reply : replies) reply.erase(reply.begin(), reply.begin() + std::ssize(shared));
      return shared;
    }
  }
  if (has_prompt || recipe.prompt_pattern) return {};

  for (const char* key :
       {"question", "instruction", "input", "query", "conversations", "messages"}) {
    if (find_loosely(row, key) == nullptr) continue;
    throw InputError(R"(the row has no "{0}". If "{1}" is that, set `columns: {{prompt: {1}}}`)",
                     columns.key("prompt"), key);
  }
  const bool is_text = replies[0].is_string() && replies[1].is_string();
  if (is_text && !has_template) {
    if (std::string shared = take_shared_text(replies); !shared.empty()) return shared;
  }
  throw InputError(
      "the row has no \"{}\"{}", columns.key("prompt"),
      is_text && has_template
          ? ". If both texts begin with one, set `chat_template: none` to take them as they are"
          : ", and its two replies don't begin alike");
}

// Such as "score_chosen" or "rejected_model".
bool is_note_on_a_reply(const std::string& key, const Json& value) {
  return !value.is_structured() && std::ranges::any_of(words_of(key), [](const std::string& word) {
    return word == "chosen" || word == "rejected";
  });
}

}  // namespace

bool is_pair(Json row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe.columns);
  return columns.has("chosen") && columns.has("rejected");
}

RowLayout side_layout(const DatasetRecipe& recipe) {
  return {DatasetFormat::completion, recipe.columns, recipe.prompt_pattern};
}

DatasetRecipe without_pair_columns(DatasetRecipe recipe) {
  recipe.columns.erase("chosen");
  recipe.columns.erase("rejected");
  return recipe;
}

std::array<Json, 2> split_pair(Json row, const DatasetRecipe& recipe, bool has_template) {
  const Columns columns(row, recipe.columns);
  if (!is_pair(row, recipe)) {
    throw InputError(
        "the row has {}; expected chosen and rejected. Say which is which, as in `columns: "
        "{{chosen: better, rejected: worse}}`",
        columns.list_keys());
  }
  Replies replies{take_reply(columns, "chosen"), take_reply(columns, "rejected")};
  columns["chosen"] = columns["rejected"] = nullptr;
  const Json prompt = take_shared_prompt(replies, row, recipe, has_template);

  std::array<Json, 2> sides;
  for (std::size_t i = 0; i < sides.size(); ++i) {
    Json& side = sides.at(i) = Json::object();
    for (const auto& item : row.items()) {
      const bool is_prompt = columns.has("prompt") && &item.value() == &columns["prompt"];
      if (is_prompt ? prompt.is_null() : !is_note_on_a_reply(item.key(), item.value()))
        side[item.key()] = item.value();
    }
    if (!prompt.is_null()) side[columns.key("prompt")] = prompt;
    side[columns.key("completion")] = std::move(replies.at(i));
  }
  return sides;
}

}  // namespace ftune
