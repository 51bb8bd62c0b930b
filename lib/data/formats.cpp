#include "data/formats.hpp"

#include <algorithm>
#include <utility>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/token_rows.hpp"
#include "data/turns.hpp"
#include "data/xlam.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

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
  Json messages = std::move(row.list(column));
  if (column == "completion" && messages.is_object()) messages = Json::array({std::move(messages)});
  return read_messages(std::move(messages), row.key(column));
}

Chat make_chat(const Columns& row, Json messages, DatasetFormat format) {
  Chat chat{.conversation = {.messages = std::move(messages)}};
  Json& turns = chat.conversation.messages;
  const std::string system = format_reads(format, "system") ? row.take_text_if_any("system") : "";
  if (!system.empty() && turns.front()["role"] != "system") {
    turns.insert(turns.begin(), make_message("system", system));
  } else if (!system.empty() && trim(system) != trim(content_of(turns.front()))) {
    throw InputError("the row has {}, and another system message among its turns; keep one",
                     show(row.key("system")));
  }
  if (const std::string column = "chat_template_kwargs"; row.has(column)) {
    chat.conversation.arguments = read_template_arguments(std::move(row[column]), column);
  }
  for (const std::string column : {"functions", "tools"}) {
    if (!format_reads(format, column) || !row.has(column)) continue;
    Json tools = read_tools(std::move(row[column]), row.key(column));
    if (column == "functions" || format == DatasetFormat::sharegpt) wrap_functions(tools);
    Json& all = chat.conversation.tools;
    const Json earlier = all;
    for (Json& tool : tools) {
      if (std::ranges::find(earlier, tool) == earlier.end()) all.push_back(std::move(tool));
    }
  }
  return chat;
}

// Of a format whose rows are whole conversations.
Chat read_chat(const Columns& row, DatasetFormat format) {
  return make_chat(
      row, format == DatasetFormat::xlam ? read_xlam(row) : take_messages(row, "messages"), format);
}

// Alpaca's earlier turns: [["question", "answer"], ...].
Json take_history(const Columns& row) {
  Json messages = Json::array();
  if (!row.has("history")) return messages;
  Json& history = row.list("history");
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
  return fmt::format(
      fmt::runtime(own_pattern(DatasetFormat::alpaca, is_plain)),
      fmt::arg("instruction",
               input.empty() ? instruction : instruction + "\n\n### Input:\n" + input));
}

std::string word_prompt(const Columns& row, const RowLayout& layout, bool is_plain) {
  if (layout.prompt_pattern) return row.fill(*layout.prompt_pattern);
  if (layout.format == DatasetFormat::alpaca) return alpaca_prompt(row, is_plain);
  if (layout.format == DatasetFormat::hellaswag) return row.take_text("ctx");
  if (layout.format != DatasetFormat::squad) return row.take_text("prompt");
  return fmt::format(fmt::runtime(own_pattern(layout.format, is_plain)),
                     fmt::arg("context", row.take_text("context")),
                     fmt::arg("question", row.take_text("question")));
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
  Json& endings = row.list("endings");
  if (!endings.is_array()) refuse("endings", endings, "a list");
  const std::string label = row.take_text("label");
  for (std::size_t i = 0; i < endings.size(); ++i) {
    if (label == std::to_string(i)) return take_text(endings[i], fmt::format("endings[{}]", i));
  }
  refuse("label", label, fmt::format("the index of one of the {} endings", endings.size()));
}

std::string word_reply(const Columns& row, const RowLayout& layout, bool is_plain) {
  if (layout.format == DatasetFormat::alpaca) return row.take_text("output");
  if (layout.format == DatasetFormat::completion) return row.take_text("completion");
  const std::string reply =
      layout.format == DatasetFormat::squad ? squad_answer(row) : hellaswag_ending(row);
  return is_plain && !reply.empty() && !layout.prompt_pattern ? " " + reply : reply;
}

bool holds_messages(const Columns& row, const RowLayout& layout, const std::string& column) {
  if (layout.format != DatasetFormat::completion || !row.has(column)) return false;
  const Json& value = row[column];
  return value.is_array() ||
         (column == "completion" && (value.contains("role") || value.contains("from")));
}

// The prompt of a format that has a single turn.
Content read_single_prompt(const Columns& row, const RowLayout& layout, bool has_template) {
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

Content read_single_turn(const Columns& row, const RowLayout& layout, bool has_template) {
  Content content = read_single_prompt(row, layout, has_template);
  if (auto* plain = std::get_if<PlainText>(&content)) {
    plain->prompt_size = plain->text.size();
    plain->text += word_reply(row, layout, true);
    return content;
  }
  Chat& chat = std::get<Chat>(content);
  Json completion = holds_messages(row, layout, "completion")
                        ? take_messages(row, "completion")
                        : Json::array({make_message("assistant", word_reply(row, layout, false))});
  const std::size_t prompt_size =
      append_completion(chat.conversation.messages, std::move(completion));
  if (layout.format == DatasetFormat::completion) chat.prompt_size = prompt_size;
  return content;
}

// Gives the prompt the tools and the text that it had in the episode, and returns what came after.
Json take_episode(Json episode, const std::string& place, Conversation& prompt) {
  if (!episode.is_object()) refuse(place, episode, "an object, as `ftune generate` writes it");
  if (Json tools = read_tools(std::move(episode["tools"]), place + ".tools"); !tools.is_null())
    prompt.tools = std::move(tools);
  if (Json& text = episode["reset_text"]; !text.is_null())
    prompt.messages.back()["content"].get_ref<std::string&>() +=
        take_text(text, place + ".reset_text");
  return read_messages(std::move(episode["messages"]), place + ".messages");
}

Content read_generated(Json row, const RowLayout& layout, bool has_template) {
  const std::string reply = Columns(row, layout.columns).take_text(layout.generated->reply);
  const std::string& place = layout.generated->episode;
  Json episode = row.value(place, Json());
  unquote(episode, place);
  const bool has_episode = !episode.is_null();
  Content content = read_prompt(std::move(row), layout, has_template);
  if (auto* plain = std::get_if<PlainText>(&content)) {
    if (has_episode)
      throw InputError("{} has tools, which need a chat template; set dataset.chat_template",
                       place);
    plain->prompt_size = plain->text.size();
    plain->text += reply;
    return content;
  }
  Chat& chat = std::get<Chat>(content);
  Json completion = has_episode ? take_episode(std::move(episode), place, chat.conversation)
                                : Json::array({make_message("assistant", "")});
  if (is_reply(completion.back()))
    completion.back()["content"] = reply;  // It may have been edited.
  chat.prompt_size = append_completion(chat.conversation.messages, std::move(completion));
  return content;
}

}  // namespace

std::string_view own_pattern(DatasetFormat format, bool is_plain) {
  if (format == DatasetFormat::alpaca && is_plain)
    return "### Instruction:\n{instruction}\n\n### Response:\n";
  if (format != DatasetFormat::squad) return "";
  // NeMo Automodel's wording. In plain text, its last blank goes with the answer's first token.
  return is_plain ? "Context: {context} Question: {question} Answer:"
                  : "Context: {context} Question: {question} Answer: ";
}

std::vector<Json> unnest(Json row, const RowLayout& layout) {
  if (layout.format == DatasetFormat::tokens) return unpack_tokens(std::move(row), layout.columns);
  std::vector<Json> rows;
  const Columns columns(row, layout.columns);
  if (layout.format == DatasetFormat::squad && columns.has("paragraphs") && !layout.generated) {
    for (Json& paragraph : items_of(row, "paragraphs")) {
      for (Json& question : items_of(paragraph, "qas")) {
        question["context"] = Columns(paragraph, layout.columns)["context"];
        rows.push_back(std::move(question));
      }
    }
  } else if (layout.format == DatasetFormat::alpaca && columns.has("instances") &&
             !layout.generated) {
    for (Json& instance : items_of(row, "instances")) {
      instance[columns.key("instruction")] = columns["instruction"];
      rows.push_back(std::move(instance));
    }
  } else {
    rows.push_back(std::move(row));
  }
  return rows;
}

Content read_content(Json row, const RowLayout& layout, bool has_template) {
  if (layout.generated) return read_generated(std::move(row), layout, has_template);
  const Columns columns(row, layout.columns);
  if (layout.format == DatasetFormat::tokens) return read_tokens(columns);
  if (layout.format == DatasetFormat::text) return PlainText{.text = columns.take_text("text")};
  if (is_single_turn(layout.format)) return read_single_turn(columns, layout, has_template);
  return read_chat(columns, layout.format);
}

Content read_prompt(Json row, const RowLayout& layout, bool has_template) {
  const Columns columns(row, layout.columns);
  Content prompt = is_single_turn(layout.format) ? read_single_prompt(columns, layout, has_template)
                                                 : read_chat(columns, layout.format);
  if (auto* chat = std::get_if<Chat>(&prompt)) {
    Json& messages = chat->conversation.messages;
    if (!is_reply(messages.back())) return prompt;
    if (messages.size() == 1) {
      throw InputError("there is nothing before the reply; add a user's turn");
    }
    // A conversation's last reply is the answer to find, where a prompt's is the answer's start.
    const bool is_answer = !is_single_turn(layout.format);
    if (!is_answer && !is_begun_reply(messages.back())) {
      throw InputError("the prompt ends with a call; add its result");
    }
    const bool is_empty =
        content_of(messages.back()).empty() && !messages.back().contains("reasoning_content");
    if (is_answer || is_empty) messages.erase(messages.size() - 1);
  }
  return prompt;
}

}  // namespace ftune
