#include "data/formats.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "data/jsonl.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

struct Format {
  DatasetFormat id;
  std::string_view name;
  std::vector<std::string> required_columns;
  std::string_view optional_column;
};

// The richest first: data sets often keep a `text` or a `prompt` beside what was made from it.
const std::array<Format, 4>& formats() {
  static const std::array<Format, 4> all{{
      {DatasetFormat::tokens, "tokens", {"input_ids"}, "labels"},
      {DatasetFormat::chat, "chat", {"messages"}, "tools"},
      {DatasetFormat::completion, "completion", {"prompt", "completion"}, "tools"},
      {DatasetFormat::text, "text", {"text"}, ""},
  }};
  return all;
}

const Format& find_format(DatasetFormat id) {
  return *std::ranges::find(formats(), id, &Format::id);
}

// A row's values, under the names that ftune has for its columns.
class Columns {
 public:
  Columns(Json row, const DatasetRecipe& recipe) : row_(std::move(row)), recipe_(&recipe) {}

  std::string key(const std::string& column) const {
    return is_renamed(column) ? recipe_->columns.at(column) : column;
  }
  bool is_renamed(const std::string& column) const { return recipe_->columns.contains(column); }
  bool has(const std::string& column) const {
    const auto found = row_.find(key(column));
    return found != row_.end() && !found->is_null();
  }

  Json& operator[](const std::string& column) {
    const auto found = row_.find(key(column));
    if (found == row_.end()) {
      throw InputError("the row has no \"{}\"; it has {}", key(column), list_keys());
    }
    return *found;
  }

  std::string list_keys() const {
    constexpr std::size_t most = 12;
    std::vector<std::string> keys;
    for (const auto& item : row_.items()) {
      if (keys.size() < most) keys.push_back(show(item.key()));
    }
    if (keys.empty()) return "no columns";
    return fmt::format("{}{}", fmt::join(keys, ", "), row_.size() > most ? " and more" : "");
  }

 private:
  Json row_;
  const DatasetRecipe* recipe_;
};

std::string take_string(Columns& row, const std::string& column) {
  Json& value = row[column];
  if (!value.is_string()) refuse(row.key(column), value, "a string");
  return std::move(value.get_ref<std::string&>());
}

Json take_messages(Columns& row, const std::string& column) {
  return read_messages(std::move(row[column]), row.key(column));
}

// A list of messages, or a string that stands for one message of `role`.
Json take_turns(Columns& row, const std::string& column, std::string_view role) {
  if (row[column].is_array()) return take_messages(row, column);
  return Json::array({make_message(role, take_string(row, column))});
}

Chat make_chat(Columns& row, Json messages, std::size_t prompt_size = 0) {
  Json tools = row.has("tools") ? read_tools(std::move(row["tools"]), row.key("tools")) : Json();
  return {.conversation = {.messages = std::move(messages), .tools = std::move(tools)},
          .prompt_size = prompt_size};
}

Content read_completion(Columns& row, bool has_template) {
  if (!has_template && !row["prompt"].is_array() && !row["completion"].is_array()) {
    const std::string prompt = take_string(row, "prompt");
    return PlainText{.text = prompt + take_string(row, "completion"), .prompt_size = prompt.size()};
  }
  Json messages = take_turns(row, "prompt", "user");
  const std::size_t prompt_size = messages.size();
  for (Json& message : take_turns(row, "completion", "assistant")) {
    messages.push_back(std::move(message));
  }
  return make_chat(row, std::move(messages), prompt_size);
}

std::vector<std::int32_t> read_ids(const Json& list, const std::string& place) {
  if (!list.is_array()) refuse(place, list, "a list of token ids");
  std::vector<std::int32_t> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() ||
        id.get<std::uint64_t>() > std::numeric_limits<std::int32_t>::max()) {
      refuse(fmt::format("{}[{}]", place, ids.size()), id, "a token id");
    }
    ids.push_back(id.get<std::int32_t>());
  }
  return ids;
}

Example read_tokens(Columns& row) {
  Example example;
  example.ids = read_ids(row["input_ids"], row.key("input_ids"));
  example.is_target.assign(example.ids.size(), 1);
  if (row.has("attention_mask") && std::ranges::count(row["attention_mask"], Json(0)) > 0) {
    throw InputError("attention_mask has zeros; remove the padding from the row");
  }
  if (!row.has("labels") && !row.is_renamed("labels")) return example;

  const Json& labels = row["labels"];
  if (!labels.is_array()) refuse(row.key("labels"), labels, "a list");
  if (labels.size() != example.ids.size()) {
    throw InputError("{} has length {}; expected {}, as {} has", row.key("labels"), labels.size(),
                     example.ids.size(), row.key("input_ids"));
  }
  for (std::size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] == no_label) {
      example.is_target[i] = 0;
    } else if (labels[i] != example.ids[i]) {
      refuse(fmt::format("{}[{}]", row.key("labels"), i), labels[i],
             fmt::format("{} or {}, the id at that place: labels are not shifted", no_label,
                         example.ids[i]));
    }
  }
  return example;
}

}  // namespace

std::string_view format_name(DatasetFormat format) { return find_format(format).name; }

bool format_reads(DatasetFormat format, std::string_view column) {
  const Format& found = find_format(format);
  return column == found.optional_column || std::ranges::count(found.required_columns, column) > 0;
}

DatasetFormat detect_format(const Json& row, const DatasetRecipe& recipe) {
  const Columns columns(row, recipe);
  const auto is_renamed = [&](const std::string& column) { return columns.is_renamed(column); };
  const auto is_present = [&](const std::string& column) { return columns.has(column); };
  for (const Format& format : formats()) {
    if (std::ranges::any_of(format.required_columns, is_renamed)) return format.id;
  }
  for (const Format& format : formats()) {
    if (std::ranges::all_of(format.required_columns, is_present)) return format.id;
  }
  throw InputError(
      "the row has {}; expected messages, prompt and completion, text, or input_ids. Say which is "
      "which, as in `columns: {{prompt: question, completion: answer}}`",
      columns.list_keys());
}

Content read_content(Json row, DatasetFormat format, const DatasetRecipe& recipe,
                     bool has_template) {
  Columns columns(std::move(row), recipe);
  if (format == DatasetFormat::tokens) return read_tokens(columns);
  if (format == DatasetFormat::chat) return make_chat(columns, take_messages(columns, "messages"));
  if (format == DatasetFormat::completion) return read_completion(columns, has_template);
  return PlainText{.text = take_string(columns, "text")};
}

Content read_prompt(Json row, const DatasetRecipe& recipe, bool has_template) {
  Columns columns(std::move(row), recipe);
  const bool prefers_prompt =
      recipe.format == DatasetFormat::completion || columns.is_renamed("prompt");
  if (columns.has("messages") && !(prefers_prompt && columns.has("prompt"))) {
    Json messages = take_messages(columns, "messages");
    if (is_reply(messages.back())) messages.erase(messages.size() - 1);
    if (messages.empty()) throw InputError("there is nothing before the reply; add a user's turn");
    return make_chat(columns, std::move(messages));
  }
  if (has_template || columns["prompt"].is_array()) {
    return make_chat(columns, take_turns(columns, "prompt", "user"));
  }
  return PlainText{.text = take_string(columns, "prompt")};
}

}  // namespace ftune
