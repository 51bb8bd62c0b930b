#include "data/formats.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// A table's cell holds a list as JSON in a string.
Json& list_in(const Columns& row, const std::string& column) {
  Json& value = row[column];
  if (value.is_string() && trim(value.get_ref<const std::string&>()).starts_with('[')) {
    unquote(value, row.key(column));
  }
  return value;
}

Json& items_of(Json& object, const std::string& key) {
  const ColumnNames as_written;
  Json& list = Columns(object, as_written)[key];
  if (!list.is_array()) refuse(key, list, "a list");
  for (const Json& item : list) {
    if (!item.is_object()) refuse("an item of " + key, item, "an object");
  }
  return list;
}

Json take_messages(const Columns& row, const std::string& column) {
  return read_messages(std::move(list_in(row, column)), row.key(column));
}

Chat make_chat(const Columns& row, Json messages, DatasetFormat format) {
  Chat chat{.conversation = {.messages = std::move(messages)}};
  Json& turns = chat.conversation.messages;
  const std::string system = format_reads(format, "system") ? row.take_text_if_any("system") : "";
  if (!system.empty() && turns.front()["role"] != "system") {
    turns.insert(turns.begin(), make_message("system", system));
  }
  for (const std::string column : {"functions", "tools"}) {
    if (!format_reads(format, column) || !row.has(column)) continue;
    Json tools = read_tools(std::move(row[column]), row.key(column));
    if (column == "functions" || format == DatasetFormat::sharegpt) wrap_functions(tools);
    if (!tools.is_null()) chat.conversation.tools = std::move(tools);
  }
  return chat;
}

// Alpaca's earlier turns: [["question", "answer"], ...].
Json take_history(const Columns& row) {
  Json messages = Json::array();
  if (!row.has("history")) return messages;
  Json& history = list_in(row, "history");
  if (!history.is_array()) refuse("history", history, "a list");
  for (Json& pair : history) {
    const std::string place = fmt::format("history[{}]", messages.size() / 2);
    if (!pair.is_array() || pair.size() != 2) refuse(place, pair, "a prompt and its reply");
    messages.push_back(make_message("user", take_text(pair[0], place + "[0]")));
    messages.push_back(make_message("assistant", take_text(pair[1], place + "[1]")));
  }
  return messages;
}

std::string alpaca_prompt(const Columns& row, bool is_plain) {
  const std::string instruction = row.take_text("instruction");
  const std::string input = row.take_text_if_any("input");
  if (!is_plain) return input.empty() ? instruction : instruction + "\n\n" + input;
  return fmt::format("### Instruction:\n{}{}{}\n\n### Response:\n", instruction,
                     input.empty() ? "" : "\n\n### Input:\n", input);
}

std::string word_prompt(const Columns& row, const Layout& layout, bool is_plain) {
  if (layout.prompt_pattern) return row.fill(*layout.prompt_pattern);
  if (layout.format == DatasetFormat::alpaca) return alpaca_prompt(row, is_plain);
  if (layout.format == DatasetFormat::hellaswag) return row.take_text("ctx");
  if (layout.format != DatasetFormat::squad) return row.take_text("prompt");
  // NeMo Automodel's wording. In plain text, its last blank goes with the answer's first token.
  return fmt::format("Context: {} Question: {} Answer:{}", row.take_text("context"),
                     row.take_text("question"), is_plain ? "" : " ");
}

// The first of {"text": ["a", ...]} or [{"text": "a"}, ...]; empty if the question has none.
std::string squad_answer(const Columns& row) {
  Json* answer = &row["answers"];
  unquote(*answer, "answers");
  while (answer->is_structured()) {
    if (answer->is_array() && answer->empty()) return "";
    answer = answer->is_array() ? &answer->front() : find_loosely(*answer, "text");
    if (answer == nullptr) throw InputError("answers has no \"text\"; add it");
  }
  return std::string(trim(take_text(*answer, "answers.text")));
}

std::string hellaswag_ending(const Columns& row) {
  Json& endings = list_in(row, "endings");
  if (!endings.is_array()) refuse("endings", endings, "a list");
  const std::string label = row.take_text("label");
  for (std::size_t i = 0; i < endings.size(); ++i) {
    if (label == std::to_string(i)) return take_text(endings[i], fmt::format("endings[{}]", i));
  }
  refuse("label", label, fmt::format("the index of one of the {} endings", endings.size()));
}

std::string word_reply(const Columns& row, const Layout& layout, bool is_plain) {
  if (layout.format == DatasetFormat::alpaca) return row.take_text("output");
  if (layout.format == DatasetFormat::completion) return row.take_text("completion");
  const std::string reply =
      layout.format == DatasetFormat::squad ? squad_answer(row) : hellaswag_ending(row);
  return is_plain && !reply.empty() && !layout.prompt_pattern ? " " + reply : reply;
}

bool holds_messages(const Columns& row, const Layout& layout, const std::string& column) {
  return layout.format == DatasetFormat::completion && row.has(column) && row[column].is_array();
}

// The prompt of a format that has a single turn.
Content read_single_prompt(const Columns& row, const Layout& layout, bool has_template) {
  Json messages = layout.format == DatasetFormat::alpaca ? take_history(row) : Json::array();
  if (!layout.prompt_pattern && holds_messages(row, layout, "prompt")) {
    messages = take_messages(row, "prompt");
  } else if (has_template || !messages.empty() || holds_messages(row, layout, "completion")) {
    messages.push_back(make_message("user", word_prompt(row, layout, false)));
  } else {
    std::string text = word_prompt(row, layout, true);
    const std::string system =
        format_reads(layout.format, "system") ? row.take_text_if_any("system") : "";
    return PlainText{.text = system.empty() ? std::move(text) : system + "\n\n" + text};
  }
  return make_chat(row, std::move(messages), layout.format);
}

Content read_single_turn(const Columns& row, const Layout& layout, bool has_template) {
  Content content = read_single_prompt(row, layout, has_template);
  if (auto* plain = std::get_if<PlainText>(&content)) {
    plain->prompt_size = plain->text.size();
    plain->text += word_reply(row, layout, true);
    return content;
  }
  Chat& chat = std::get<Chat>(content);
  Json& messages = chat.conversation.messages;
  if (layout.format == DatasetFormat::completion) chat.prompt_size = messages.size();
  if (holds_messages(row, layout, "completion")) {
    for (Json& message : take_messages(row, "completion")) messages.push_back(std::move(message));
  } else {
    messages.push_back(make_message("assistant", word_reply(row, layout, false)));
  }
  return content;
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

Example read_tokens(const Columns& row) {
  Example example;
  example.ids = read_ids(list_in(row, "input_ids"), row.key("input_ids"));
  example.is_target.assign(example.ids.size(), 1);
  if (row.has("attention_mask") &&
      std::ranges::count(list_in(row, "attention_mask"), Json(0)) > 0) {
    throw InputError("attention_mask has zeros; remove the padding from the row");
  }
  if (!row.has("labels") && !row.is_renamed("labels")) return example;

  const Json& labels = list_in(row, "labels");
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

std::vector<Json> unnest(Json row, const Layout& layout) {
  std::vector<Json> rows;
  const Columns columns(row, layout.columns);
  if (layout.format == DatasetFormat::squad && columns.has("paragraphs")) {
    for (Json& paragraph : items_of(row, "paragraphs")) {
      for (Json& question : items_of(paragraph, "qas")) {
        question["context"] = Columns(paragraph, layout.columns)["context"];
        rows.push_back(std::move(question));
      }
    }
  } else if (layout.format == DatasetFormat::alpaca && columns.has("instances")) {
    for (Json& instance : items_of(row, "instances")) {
      instance[columns.key("instruction")] = columns["instruction"];
      rows.push_back(std::move(instance));
    }
  } else {
    rows.push_back(std::move(row));
  }
  return rows;
}

Content read_content(Json row, const Layout& layout, bool has_template) {
  const Columns columns(row, layout.columns);
  if (layout.format == DatasetFormat::tokens) return read_tokens(columns);
  if (layout.format == DatasetFormat::text) return PlainText{.text = columns.take_text("text")};
  if (is_single_turn(layout.format)) return read_single_turn(columns, layout, has_template);
  return make_chat(columns, take_messages(columns, "messages"), layout.format);
}

Content read_prompt(Json row, const Layout& layout, bool has_template) {
  const Columns columns(row, layout.columns);
  Content prompt = is_single_turn(layout.format)
                       ? read_single_prompt(columns, layout, has_template)
                       : make_chat(columns, take_messages(columns, "messages"), layout.format);
  if (auto* chat = std::get_if<Chat>(&prompt)) {
    Json& messages = chat->conversation.messages;
    if (is_reply(messages.back())) messages.erase(messages.size() - 1);
    if (messages.empty()) throw InputError("there is nothing before the reply; add a user's turn");
  }
  return prompt;
}

std::vector<Chat> split_by_turn(const Chat& chat) {
  const Json& messages = chat.conversation.messages;
  std::vector<Chat> chats;
  Json so_far = Json::array();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    so_far.push_back(messages[i]);
    if (i < chat.prompt_size || !is_trained_on(messages[i])) continue;
    chats.push_back(
        {.conversation = {.messages = so_far, .tools = chat.conversation.tools}, .prompt_size = i});
  }
  return chats;
}

}  // namespace ftune
