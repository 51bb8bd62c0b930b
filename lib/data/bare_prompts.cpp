#include "data/bare_prompts.hpp"

#include <algorithm>
#include <variant>

#include "data/files/row_file.hpp"
#include "data/formats.hpp"
#include "data/layout.hpp"
#include "data/messages.hpp"
#include "data/settings.hpp"
#include "data/sources.hpp"
#include "recipe/sources.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

bool has_reply(const Json& row, const DatasetRecipe& data) {
  if (!has_layout(row, data)) return false;
  const RowLayout layout = detect_layout(row, data);
  if (!format_reads(layout.format, "messages")) return true;
  const Content chat = read_content(row, layout, /*has_template=*/true);
  return std::ranges::any_of(std::get<Chat>(chat).conversation.messages, is_reply);
}

bool is_bare(const DatasetRecipe& given) {
  constexpr int kMostRows = 1000;
  const DatasetRecipe data = without_empty_wording(given);
  RowFile file = open_rows(first_file(data), data, [&](const Json& row) {
    return has_layout(row, data) || has_prompt_layout(row, data);
  });
  bool has_prompt = false;
  for (int count = 0; count < kMostRows; ++count) {
    const std::optional<Row> row = file.next();
    if (!row) break;
    try {
      const Json values = row->parse();
      if (has_reply(values, data)) return false;
      has_prompt = has_prompt || has_prompt_layout(values, data);
    } catch (const InputError&) {
      continue;  // Loading reports it, with the other bad rows.
    }
  }
  return has_prompt;
}

}  // namespace

bool has_only_prompts(const DatasetRecipe& given) {
  return std::ranges::any_of(sources_in(given), is_bare);
}

}  // namespace ftune
