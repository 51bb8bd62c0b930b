#include "data/pairs.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/pictures/marks.hpp"
#include "data/replies.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Replies = std::array<Json, 2>;

bool is_message(const Json& value) { return value.contains("role") || value.contains("from"); }

// Text, or a list of messages, which a table's cell holds as JSON.
Json take_turns(const Columns& row, const std::string& column) {
  Json& value = row[column];
  if (value.is_string()) {
    const Json parsed = Json::parse(value.get_ref<const std::string&>(), nullptr, false);
    if (is_message(parsed.is_array() && !parsed.empty() ? parsed.front() : parsed))
      unquote(value, row.key(column));
  }
  Json turns = std::exchange(value, nullptr);
  return is_message(turns) ? Json::array({std::move(turns)}) : turns;
}

// OpenAI's rows have `input: {messages, tools}`, `preferred_output` and `non_preferred_output`.
void respell_openai(Json& row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe.columns);
  if (columns.has("chosen") || !columns.has("preferred_output") ||
      !columns.has("non_preferred_output"))
    return;
  const auto move = [&](Json value, const std::string& to) {
    row[columns.key(to)] = std::move(value);
  };
  move(std::exchange(columns["preferred_output"], nullptr), "chosen");
  move(std::exchange(columns["non_preferred_output"], nullptr), "rejected");
  if (!columns.has("input") || columns.has("prompt")) return;
  unquote(columns["input"], "input");
  Json input = std::exchange(columns["input"], nullptr);
  move(field(input, "messages", "input"), "prompt");
  if (input.contains("tools")) move(input["tools"], "tools");
}

bool is_pair(Json& row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe.columns);
  return (columns.has("chosen") && columns.has("rejected")) ||
         (columns.has("preferred_output") && columns.has("non_preferred_output"));
}

// The first of these columns that the row has, or else an empty name.
std::string first_of(const Columns& row, std::initializer_list<const char*> columns) {
  for (const char* column : columns) {
    if (row.has(column)) return column;
  }
  return "";
}

std::string label_column(const Columns& row) {
  return row.is_renamed("label") ? first_of(row, {"label"}) : first_of(row, {"label", "kto_tag"});
}

// ShareGPT's rows keep their turns there. Empty if the row has none, or a prompt besides.
Json take_conversation(const Columns& row, const DatasetRecipe& recipe) {
  const std::string column = first_of(row, {"messages", "conversations"});
  if (column.empty() || row.has("prompt") || recipe.prompt_pattern) return Json::array();
  Json turns = read_messages(std::exchange(row.list(column), nullptr), row.key(column));
  // Only the formats of whole conversations would do this themselves.
  if (row.has("tools")) {
    row["tools"] = read_tools(std::move(row["tools"]), row.key("tools"));
    if (column == "conversations") wrap_functions(row["tools"]);
  }
  return turns;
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
  const auto has_it = [&](const Json& object) { return std::ranges::any_of(object, says_it); };
  return std::ranges::any_of(messages, [&](const Json& message) {
    const bool has_parts = message.contains("content") && holds_picture_part(message["content"]);
    return has_it(message) || (has_parts && std::ranges::any_of(message["content"], has_it));
  });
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
  if (Json turns = take_conversation(columns, recipe); !turns.empty()) {
    if (!is_reply(turns.back())) return turns;
    throw InputError(
        "the conversation ends with a reply, so it is no prompt for the chosen and the rejected "
        "one. Remove its last turn");
  }
  if (columns.has("instruction")) return {};

  for (const char* key : {"question", "input", "query"}) {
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

RowLayout layout_for(Json& row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe.columns);
  const bool is_alpaca =
      columns.has("instruction") && !columns.has("prompt") && !recipe.prompt_pattern;
  return {is_alpaca ? DatasetFormat::alpaca : DatasetFormat::completion, recipe.columns,
          recipe.prompt_pattern};
}

std::vector<JudgedReply> split_pair(Json row, const DatasetRecipe& recipe, bool has_template,
                                    const std::array<std::string_view, 2>& verdicts) {
  respell_openai(row, recipe);
  const Columns columns(row, recipe.columns);
  Replies replies{take_turns(columns, "chosen"), take_turns(columns, "rejected")};
  if (columns.has("prompt")) {
    Json own = take_turns(columns, "prompt");
    columns["prompt"] = std::move(own);
  }
  if (Json prompt = take_shared_prompt(replies, row, recipe, has_template); !prompt.is_null())
    (columns.has("prompt") ? columns["prompt"] : row[columns.key("prompt")]) = std::move(prompt);

  Json common = Json::object();
  for (const auto& item : row.items()) {
    if (!is_note_on_a_reply(item.key(), item.value())) common[item.key()] = item.value();
  }
  const RowLayout layout = layout_for(common, recipe);
  const std::string key =
      columns.key(layout.format == DatasetFormat::alpaca ? "output" : "completion");
  std::vector<JudgedReply> sides;
  for (std::size_t i = 0; i < replies.size(); ++i) {
    sides.push_back({common, layout, verdicts.at(i)});
    sides.back().row[key] = std::move(replies.at(i));
  }
  return sides;
}

bool is_good(const Json& label, const std::string& place) {
  if (const std::optional<bool> flag = as_flag(label)) return *flag;
  const std::string word =
      label.is_string() ? lower_case(trim(label.get_ref<const std::string&>())) : label.dump();
  constexpr auto kWords =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"good", "bad"},
                                                                    {"yes", "no"},
                                                                    {"desirable", "undesirable"},
                                                                    {"chosen", "rejected"},
                                                                    {"+1", "-1"}});
  for (const auto& [good, bad] : kWords) {
    if (word == good || word == bad) return word == good;
  }
  refuse(place, label, "true for a good reply, or false for a bad one");
}

// Of a conversation, only the last reply is what the label judges.
JudgedReply read_labelled(Json row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe.columns);
  const std::string label = label_column(columns);
  const bool good = is_good(columns[label], columns.key(label));
  auto entry = row.begin();
  while (&*entry != &columns[label]) ++entry;
  row.erase(entry);
  if (Json turns = take_conversation(columns, recipe); !turns.empty()) {
    if (find_reply_columns(row)) {
      if (turns.size() > 1 && is_reply(turns.back())) turns.erase(turns.size() - 1);
    } else if (!columns.has("completion")) {
      if (turns.size() == 1 || !is_reply(turns.back()))
        throw InputError("the conversation must end with the reply that its label judges");
      row[columns.key("completion")] = Json::array({turns.back()});
      turns.erase(turns.size() - 1);
    }
    row[columns.key("prompt")] = std::move(turns);
  }
  for (const char* column : {"prompt", "completion"}) {
    if (!columns.has(column)) continue;
    Json turns = take_turns(columns, column);
    columns[column] = std::move(turns);
  }
  RowLayout layout = layout_for(row, recipe);
  if (has_layout(row, recipe) && is_single_turn(detect_layout(row, recipe).format))
    layout = detect_layout(row, recipe);
  return {std::move(row), std::move(layout), good ? kDesirable : kUndesirable};
}

}  // namespace

bool has_verdict(Json row, const DatasetRecipe& recipe, RowKind kind) {
  return is_pair(row, recipe) ||
         (kind == RowKind::labelled && !label_column(Columns(row, recipe.columns)).empty());
}

DatasetRecipe without_verdict_columns(DatasetRecipe recipe) {
  for (const char* column :
       {"chosen", "rejected", "label", "messages", "instruction", "input", "output"})
    recipe.columns.erase(column);
  return recipe;
}

std::vector<JudgedReply> judged_replies(Json row, const DatasetRecipe& recipe, RowKind kind,
                                        bool has_template) {
  const Columns columns(row, recipe.columns);
  const bool has_label = !label_column(columns).empty();
  if (is_pair(row, recipe)) {
    return split_pair(std::move(row), recipe, has_template,
                      kind == RowKind::pairs ? std::array{kChosen, kRejected}
                                             : std::array{kDesirable, kUndesirable});
  }
  if (kind == RowKind::pairs) {
    throw InputError(
        "the row has {}; expected chosen and rejected. {}", columns.list_keys(),
        has_label ? "For single replies with a label, run `ftune kto`"
                  : "Say which is which, as in `columns: {chosen: better, rejected: worse}`");
  }
  if (!has_label) {
    throw InputError(
        "the row has {}; expected a label that is true or false, or chosen and rejected. Say which "
        "is the label, as in `columns: {{label: thumbs_up}}`",
        columns.list_keys());
  }
  return {read_labelled(std::move(row), recipe)};
}

}  // namespace ftune
