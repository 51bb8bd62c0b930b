#include "data/reward_rows.hpp"

#include <map>
#include <utility>
#include <variant>

#include "data/messages.hpp"
#include "data/pictures/marks.hpp"

namespace ftune {

Json as_trl_passes_it(const Content& prompt, Json& row, const RowLayout& layout,
                      const DatasetRecipe& recipe) {
  if (const auto* plain = std::get_if<PlainText>(&prompt)) return plain->text;
  Json messages = std::get<Chat>(prompt).conversation.messages;
  if (recipe.system_prompt && messages.front()["role"] != "system") {
    messages.insert(messages.begin(), make_message("system", *recipe.system_prompt));
  }
  if (!marked_pictures(messages).empty()) {
    for (Json& message : messages) message["content"] = as_content_parts(content_of(message));
    return messages;
  }
  const Columns columns(row, layout.columns);
  const bool was_list =
      !is_single_turn(layout.format) ||
      (!layout.prompt_pattern && columns.has("prompt") && columns["prompt"].is_array());
  return was_list || messages.size() > 1 ? messages : messages.front()["content"];
}

std::string row_text(const Json& row) {
  return row.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Dataset with_all_columns(Dataset prompts) {
  std::map<std::string, std::int64_t> rows_by_column;
  for (std::int64_t i = 0; i < prompts.size(); ++i) {
    const Json row = Json::parse(prompts.row(i));
    for (const auto& item : row.items()) ++rows_by_column[item.key()];
  }
  std::erase_if(rows_by_column,
                [&](const auto& column) { return column.second == prompts.size(); });
  if (rows_by_column.empty()) return prompts;
  DatasetWriter writer;
  for (std::int64_t i = 0; i < prompts.size(); ++i) {
    Json row = Json::parse(prompts.row(i));
    for (const auto& [column, count] : rows_by_column) row.emplace(column, nullptr);
    writer.add(prompts[i], row_text(row));
  }
  Dataset filled = std::move(writer).finish();
  filled.set_source_sizes(prompts.source_sizes());
  return filled;
}

}  // namespace ftune
