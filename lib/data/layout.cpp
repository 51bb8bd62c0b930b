#include "data/layout.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "data/json_text.hpp"
#include "data/pictures/column.hpp"
#include "support/error.hpp"
#include "support/split.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Names = std::vector<std::string>;

struct Format {
  DatasetFormat id;
  std::string_view name;
  Names prompt;  // The columns that it needs for a prompt,
  Names reply;   // and those that it needs besides to be trained on.
  Names optional;
  std::string nest;  // A column that holds rows, and so stands for those that are needed.
};

// The richest first: data sets often keep a `text` or a `prompt` beside what was made from it.
const std::array<Format, 9>& formats() {
  using enum DatasetFormat;
  static const std::array<Format, 9> all{{
      {tokens,
       "tokens",
       {},
       {"input_ids"},
       {"labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths",
        "position_ids"}},
      {chat, "chat", {"messages"}, {}, {"tools", "functions", "system"}},
      {sharegpt, "sharegpt", {"messages"}, {}, {"tools", "functions", "system"}},
      {completion, "completion", {"prompt"}, {"completion"}, {"tools", "system"}},
      {squad, "squad", {"context", "question"}, {"answers"}, {}, "paragraphs"},
      {hellaswag, "hellaswag", {"ctx"}, {"endings", "label"}},
      {alpaca, "alpaca", {"instruction"}, {"output"}, {"input", "system", "history"}, "instances"},
      {xlam, "xlam", {"query", "answers", "tools"}, {}},
      {text, "text", {}, {"text"}},
  }};
  return all;
}

const Format& find_format(DatasetFormat id) {
  return *std::ranges::find(formats(), id, &Format::id);
}

RowLayout layout_of(const Format& format, const DatasetRecipe& recipe) {
  RowLayout layout{.format = format.id, .columns = recipe.columns};
  if (format.id == DatasetFormat::sharegpt) layout.columns.try_emplace("messages", "conversations");
  if (is_single_turn(format.id)) layout.prompt_pattern = recipe.prompt_pattern;
  return layout;
}

bool has_all(Json& row, const RowLayout& layout, const Names& columns) {
  const Columns values(row, layout.columns);
  return std::ranges::all_of(columns, [&](const std::string& name) { return values.has(name); });
}

bool has_prompt(Json& row, const RowLayout& layout) {
  if (!layout.prompt_pattern) return has_all(row, layout, find_format(layout.format).prompt);
  return std::ranges::all_of(keys_in_pattern(*layout.prompt_pattern), [&](const std::string& key) {
    return find_loosely(row, key) != nullptr;
  });
}

bool is_whole(Json& row, const RowLayout& layout) {
  if (layout.generated) return has_prompt(row, layout) && row.contains(layout.generated->reply);
  const Format& format = find_format(layout.format);
  if (!format.nest.empty() && has_all(row, layout, {format.nest})) return true;
  return has_prompt(row, layout) && has_all(row, layout, format.reply);
}

// The format that the recipe names, or whose columns it renames.
const Format* stated_format(const DatasetRecipe& recipe) {
  if (recipe.format == DatasetFormat::prompt) return &find_format(DatasetFormat::completion);
  if (recipe.format != DatasetFormat::automatic) return &find_format(recipe.format);
  const auto is_renamed = [&](const std::string& column) {
    return column != "tools" && recipe.columns.contains(column);  // Many formats have those.
  };
  for (const Format& format : formats()) {
    if (std::ranges::any_of(format.prompt, is_renamed) ||
        std::ranges::any_of(format.reply, is_renamed)) {
      return &format;
    }
  }
  return nullptr;
}

// Other names for a prompt and its completion. They count only in a row that has nothing else to
// read, because a passage or choices beside them would belong in the prompt.
std::optional<RowLayout> guess_pair(Json& row, const DatasetRecipe& recipe) {
  constexpr auto pairs = std::to_array<std::pair<const char*, const char*>>({
      {"question", "answer"},
      {"question", "response"},
      {"prompt", "response"},
      {"prompt", "answer"},
      {"instruction", "response"},
      {"query", "response"},
      {"input", "output"},
  });
  for (const auto& [prompt, completion] : pairs) {
    RowLayout layout = layout_of(find_format(DatasetFormat::completion), recipe);
    layout.columns.try_emplace("prompt", prompt);
    layout.columns.try_emplace("completion", completion);
    const auto is_added = [&](const std::string& key) { return is_reply_column(key, row); };
    if (has_prompt(row, layout) && std::ranges::all_of(unread_keys(row, layout), is_added))
      return layout;
  }
  return std::nullopt;
}

std::optional<RowLayout> find_prompt_layout(Json& row, const DatasetRecipe& recipe) {
  std::vector<RowLayout> candidates;
  if (const Format* stated = stated_format(recipe))
    candidates.push_back(layout_of(*stated, recipe));
  for (const Format& format : formats()) candidates.push_back(layout_of(format, recipe));
  candidates.push_back({.format = DatasetFormat::completion, .columns = recipe.columns});
  for (RowLayout& layout : candidates) {
    if (!find_format(layout.format).prompt.empty() && has_prompt(row, layout)) return layout;
  }
  return guess_pair(row, recipe);
}

Names unused_keys(const ColumnNames& columns) {
  Names keys;
  if (const auto unused = columns.find("unused"); unused != columns.end()) {
    for (const std::string_view name : split_at(unused->second, ",")) keys.emplace_back(trim(name));
  }
  return keys;
}

// What `generate` added is the row's reply, unless the recipe says that something else is.
std::optional<RowLayout> find_generated_layout(Json& row, const DatasetRecipe& recipe) {
  const std::optional<ReplyColumns> generated = find_reply_columns(row);
  if (!generated) return std::nullopt;
  const Format* stated = stated_format(recipe);
  const Columns columns(row, recipe.columns);
  const auto is_named = [&](const char* column) {
    return columns.is_renamed(column) && columns.has(column) &&
           columns.key(column) != generated->reply;
  };
  if ((stated != nullptr && stated->prompt.empty()) || is_named("completion") ||
      is_named("output") || std::ranges::count(unused_keys(recipe.columns), generated->reply) > 0)
    return std::nullopt;
  std::optional<RowLayout> layout = find_prompt_layout(row, recipe);
  if (layout) layout->generated = generated;
  return layout;
}

std::optional<RowLayout> find_layout(Json& row, const DatasetRecipe& recipe) {
  if (auto layout = find_generated_layout(row, recipe)) return layout;
  const Format* stated = stated_format(recipe);
  for (const Format& format : formats()) {
    if (stated != nullptr && stated != &format) continue;
    if (stated == nullptr && recipe.prompt_pattern && !is_single_turn(format.id)) continue;
    if (RowLayout layout = layout_of(format, recipe); is_whole(row, layout)) return layout;
  }
  if (stated != nullptr && stated->id != DatasetFormat::completion) return std::nullopt;
  std::optional<RowLayout> guessed = guess_pair(row, recipe);
  return guessed && is_whole(row, *guessed) ? guessed : std::nullopt;
}

}  // namespace

std::string_view format_name(DatasetFormat format) { return find_format(format).name; }

bool format_reads(DatasetFormat format, std::string_view column) {
  const Format& found = find_format(format);
  return std::ranges::count(found.prompt, column) + std::ranges::count(found.reply, column) +
             std::ranges::count(found.optional, column) >
         0;
}

bool is_single_turn(DatasetFormat format) {
  return !find_format(format).prompt.empty() && !find_format(format).reply.empty();
}

std::string advice_on_preference(Json& row) {
  std::string advice =
      "so it states a preference, which SFT doesn't learn and `ftune dpo` does (other commands "
      "take --dpo)";
  if (find_loosely(row, "chosen") == nullptr) return advice;
  advice += ". To train on the chosen replies, set `columns: {";
  const Json& chosen = *find_loosely(row, "chosen");
  if (chosen.is_array() && chosen.size() > 1) return advice + "messages: chosen}`";
  if (find_loosely(row, "prompt") != nullptr) return advice + "completion: chosen}`";
  for (const char* key : {"question", "instruction", "input", "conversations", "messages"}) {
    if (find_loosely(row, key) != nullptr)
      return fmt::format("{}prompt: {}, completion: chosen}}`", advice, key);
  }
  return advice + "text: chosen}`";
}

RowLayout detect_layout(Json row, const DatasetRecipe& recipe) {
  if (std::optional<RowLayout> layout = find_layout(row, recipe)) return *std::move(layout);
  // Then a column that is empty in this row counts too, and the row is reported for that.
  for (Json& value : row) {
    if (value.is_null()) value = "";
  }
  if (std::optional<RowLayout> layout = find_layout(row, recipe)) return *std::move(layout);
  if (const Format* stated = stated_format(recipe)) return layout_of(*stated, recipe);
  const std::string keys = Columns(row, recipe.columns).list_keys();
  if ((find_loosely(row, "chosen") != nullptr && find_loosely(row, "rejected") != nullptr) ||
      find_loosely(row, "non_preferred_output") != nullptr) {
    throw InputError("the row has {}, {}", keys, advice_on_preference(row));
  }
  if (recipe.prompt_pattern) {
    throw InputError(
        "the row has {}; expected those in prompt_pattern, and a completion. Say which that is, as "
        "in `columns: {{completion: label}}`",
        keys);
  }
  throw InputError(
      "the row has {}; expected messages, conversations, prompt and completion, instruction and "
      "output, text, or input_ids. Say which is which, as in `columns: {{prompt: question, "
      "completion: answer}}`",
      keys);
}

void check_layout(Json& row, const RowLayout& layout, const DatasetRecipe& recipe) {
  if (!is_whole(row, layout)) return;  // Reading it will say what it lacks.
  const std::optional<RowLayout> own = find_layout(row, recipe);
  if (own && own->format == layout.format && own->columns == layout.columns &&
      own->generated == layout.generated)
    return;
  if (const auto& generated = layout.generated; generated && !find_reply_columns(row)) {
    refuse(generated->finish_reason, row.value(generated->finish_reason, Json()),
           "stop or length, as `ftune generate` writes it");
  }
  throw InputError(
      "the row also has {}, which the {} format of the file's first row would pass over. Mend that "
      "row, or set `format` or `columns`",
      fmt::join(unread_keys(row, layout), ", "), format_name(layout.format));
}

RowLayout detect_prompt_layout(Json row, const DatasetRecipe& recipe) {
  if (std::optional<RowLayout> layout = find_prompt_layout(row, recipe)) return *std::move(layout);
  const Columns columns(row, recipe.columns);
  throw InputError("the row has no \"{}\"; it has {}", columns.key("prompt"), columns.list_keys());
}

bool has_layout(Json row, const DatasetRecipe& recipe) {
  return find_layout(row, recipe).has_value();
}

bool has_prompt_layout(Json row, const DatasetRecipe& recipe) {
  return find_prompt_layout(row, recipe).has_value();
}

std::vector<std::string> unread_keys(Json& row, const RowLayout& layout) {
  const Format& format = find_format(layout.format);
  Names keys{format.nest, "id", "idx", "index", ""};
  if (layout.prompt_pattern) {
    std::ranges::copy(keys_in_pattern(*layout.prompt_pattern), std::back_inserter(keys));
  }
  if (!format.prompt.empty()) keys.emplace_back("chat_template_kwargs");
  std::ranges::copy(unused_keys(layout.columns), std::back_inserter(keys));
  std::ranges::copy(picture_column_names(layout.columns), std::back_inserter(keys));
  if (const auto& generated = layout.generated)
    keys.insert(keys.end(), {generated->reply, generated->finish_reason});
  const Columns columns(row, layout.columns);
  for (const Names* names : {&format.prompt, &format.reply, &format.optional}) {
    if (names == &format.reply && layout.generated) continue;
    for (const std::string& column : *names) keys.push_back(columns.key(column));
  }
  std::set<const Json*> read;
  for (const std::string& key : keys) read.insert(find_loosely(row, key));
  Names unread;
  for (const auto& item : row.items()) {
    if (!read.contains(&item.value())) unread.push_back(item.key());
  }
  return unread;
}

bool is_unused(std::string_view key, const ColumnNames& columns) {
  return std::ranges::any_of(unused_keys(columns), [&](const auto& unused) {
    return lower_case(unused) == lower_case(trim(key));
  });
}

}  // namespace ftune
