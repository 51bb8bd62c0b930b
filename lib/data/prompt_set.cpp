#include "data/prompt_set.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <variant>

#include "data/encoder.hpp"
#include "data/files/row_batches.hpp"
#include "data/formats.hpp"
#include "data/messages.hpp"
#include "data/settings.hpp"
#include "data/split.hpp"
#include "data/summary.hpp"
#include "data/tally.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

struct PromptSet {
  Dataset prompts;
  std::vector<std::string> rows;
  std::string origin;  // "chat rows"
};

// What became of one row, or of one that is nested in a row.
struct Outcome {
  Example prompt;
  DatasetFormat format = DatasetFormat::automatic;
  Json row;
  std::string problem;
};

std::string to_text(const Json& row) {
  return row.dump(-1, ' ', false, Json::error_handler_t::replace);
}

DatasetRecipe for_prompts(DatasetRecipe recipe) {
  recipe.train_on = TrainOn::assistant;
  recipe.response_marker.reset();
  return recipe;
}

// The rows that `row` holds, as a SQuAD article holds questions; for most, only itself.
std::vector<Json> parts_of(Json row, const DatasetRecipe& recipe) {
  if (!has_layout(row, recipe)) return {std::move(row)};
  const Layout layout = detect_layout(row, recipe);
  return unnest(std::move(row), layout);
}

Layout layout_of(Json& row, DatasetRecipe recipe) {
  // As in TRL, a "prompt" comes before the conversation that some data sets keep beside it.
  if (recipe.format == DatasetFormat::automatic && recipe.columns.empty()) {
    recipe.format = DatasetFormat::prompt;
  }
  // Throws for a row that lacks one of the pattern's columns, whatever else it could be read as.
  if (recipe.prompt_pattern) Columns(row, recipe.columns).fill(*recipe.prompt_pattern);
  if (!has_prompt_layout(row, recipe) && !recipe.columns.contains("prompt")) {
    throw InputError(
        "the row has {}; expected a prompt or messages. Say which is the prompt, as in `columns: "
        "{{prompt: question}}`",
        Columns(row, recipe.columns).list_keys());
  }
  return detect_prompt_layout(row, recipe);
}

Json as_trl_passes_it(const Content& prompt, Json& row, const Layout& layout,
                      const DatasetRecipe& recipe) {
  if (const auto* plain = std::get_if<PlainText>(&prompt)) return plain->text;
  Json messages = std::get<Chat>(prompt).conversation.messages;
  if (recipe.system_prompt && messages.front()["role"] != "system") {
    messages.insert(messages.begin(), make_message("system", *recipe.system_prompt));
  }
  const Columns columns(row, layout.columns);
  const bool was_list =
      !is_single_turn(layout.format) ||
      (!layout.prompt_pattern && columns.has("prompt") && columns["prompt"].is_array());
  return was_list || messages.size() > 1 ? messages : messages.front()["content"];
}

// Takes one data set's rows in file order, and accounts for those that give no prompt.
class PromptReader {
 public:
  PromptReader(const DatasetRecipe& recipe, std::string section, const ModelText& model,
               const Tokenizer& tokenizer, std::int64_t max_length)
      : recipe_(for_prompts(recipe)),
        section_(std::move(section)),
        encoder_(recipe_, tokenizer, choose_template(recipe_, model.folder, tokenizer, model.now)),
        vocabulary_(model.vocabulary),
        max_length_(max_length),
        room_(recipe.limit.value_or(std::numeric_limits<std::int64_t>::max())) {
    if (recipe.prompt_pattern) keys_in_pattern(*recipe.prompt_pattern);
  }

  const std::optional<ChatTemplate>& chat_template() const { return encoder_.chat_template(); }

  PromptSet read(const std::vector<Path>& files) {
    for (const Path& path : files) {
      if (room_ == 0) break;
      const bool is_unique = std::ranges::count(files, path.filename(), &Path::filename) == 1;
      RowFile file(path, is_unique ? path.filename() : path,
                   [&](const Json& row) { return has_prompt_layout(row, recipe_); });
      if (!file.next())
        throw InputError("{}: the file has no rows. Add some, or leave it out", path.string());
      file.rewind();
      map_rows(
          file, room_, [this](const Row& row) { return outcomes_of(row); },
          [this](const Outcome& outcome) { add(outcome); });
    }
    std::string origin;
    Notes notes;
    for (const DatasetFormat format : formats_) {
      check_settings(recipe_, section_, format, chat_template().has_value(), notes);
      origin += fmt::format("{}{} rows", origin.empty() ? "" : " and ",
                            format == DatasetFormat::completion ? "prompt" : format_name(format));
    }
    account_for_losses();
    fill_missing_columns();
    return {.prompts = std::move(prompts_).finish(), .rows = std::move(rows_), .origin = origin};
  }

 private:
  std::vector<Outcome> outcomes_of(const Row& row) const {
    std::vector<Json> parts;
    try {
      parts = parts_of(row.parse(), recipe_);
    } catch (const InputError& error) {
      return {{.prompt = {.source = row.source}, .problem = error.what()}};
    }
    std::vector<Outcome> outcomes(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      try {
        outcomes[i] = outcome_of(std::move(parts[i]));
      } catch (const InputError& error) {
        outcomes[i].problem = error.what();
      }
      outcomes[i].prompt.source =
          parts.size() > 1 ? fmt::format("{}#{}", row.source, i + 1) : row.source;
    }
    return outcomes;
  }

  Outcome outcome_of(Json row) const {
    const Layout layout = layout_of(row, recipe_);
    Content content = read_prompt(row, layout, chat_template().has_value());
    row["prompt"] = as_trl_passes_it(content, row, layout, recipe_);
    Example prompt{.ids = encode(std::move(content))};
    prompt.is_target.resize(prompt.ids.size());
    return {.prompt = std::move(prompt), .format = layout.format, .row = std::move(row)};
  }

  void add(const Outcome& outcome) {
    const auto& [prompt, format, row, problem] = outcome;
    if (!problem.empty()) return bad_.add(prompt.source, problem);
    formats_.insert(format);
    if (std::ssize(prompt.ids) > max_length_) {
      return too_long_.add(prompt.source, count_of(std::ssize(prompt.ids), "token"));
    }
    prompts_.add(prompt);
    rows_.push_back(to_text(row));
    for (const auto& item : row.items()) ++rows_by_column_[item.key()];
  }

  std::vector<TokenId> encode(Content prompt) const {
    auto* chat = std::get_if<Chat>(&prompt);
    std::vector<TokenId> ids = chat != nullptr
                                   ? encoder_.encode_prompt(std::move(*chat))
                                   : encoder_.encode_prompt(std::get<PlainText>(prompt));
    if (ids.empty())
      throw InputError("the prompt is empty; give the model some text to go on from");
    if (const TokenId highest = std::ranges::max(ids); highest >= vocabulary_) {
      throw InputError("token id {} is outside the model's vocabulary of {}; use its tokenizer",
                       highest, human_count(vocabulary_));
    }
    return ids;
  }

  void account_for_losses() const {
    if (!bad_.empty() && (recipe_.bad_rows == BadRows::error || bad_.count() == rows_seen())) {
      throw InputError("{}\nMend {}{}", bad_.list(), bad_.count() == 1 ? "the row" : "the rows",
                       rows_.empty() ? "" : fmt::format(", or set {}.bad_rows to skip", section_));
    }
    if (!too_long_.empty() && (recipe_.too_long == TooLong::error || rows_.empty())) {
      throw InputError("{}\nThat is more than grpo.max_prompt_length, {}. Raise it{}",
                       too_long_.list(), max_length_,
                       rows_.empty() ? "" : fmt::format(", or set {}.too_long to drop", section_));
    }
    if (rows_.empty()) throw InputError("{}: no row holds a prompt. Add some", section_);
    if (!bad_.empty()) log::warn("{}: skipped {}", section_, bad_.summary("as bad"));
    if (too_long_.empty()) return;
    log::warn(
        "{}: dropped {}", section_,
        too_long_.summary(fmt::format("longer than grpo.max_prompt_length, {}", max_length_)));
  }

  std::int64_t rows_seen() const { return std::ssize(rows_) + bad_.count() + too_long_.count(); }

  // A reward function takes columns as arguments, so every row needs the same ones.
  void fill_missing_columns() {
    std::erase_if(rows_by_column_,
                  [&](const auto& column) { return column.second == rows_.size(); });
    if (rows_by_column_.empty()) return;
    for (std::string& text : rows_) {
      Json row = Json::parse(text);
      for (const auto& [column, count] : rows_by_column_) row.emplace(column, nullptr);
      text = to_text(row);
    }
  }

  DatasetRecipe recipe_;
  std::string section_;
  Encoder encoder_;
  std::int64_t vocabulary_;
  std::int64_t max_length_;
  std::int64_t room_;
  DatasetWriter prompts_;
  std::vector<std::string> rows_;
  std::map<std::string, std::size_t> rows_by_column_;
  std::set<DatasetFormat> formats_;
  Tally bad_;
  Tally too_long_;
};

// Moves about `fraction` of the training prompts, with their rows, to validation.
void hold_out_prompts(Datasets& sets, double fraction, std::int64_t seed) {
  Split split = hold_out(sets.train, fraction, seed);
  std::vector<std::string> kept;
  // Both sides are in file order, and equal prompts are on one side.
  for (std::int64_t i = 0; i < sets.train.size(); ++i) {
    const std::int64_t next = std::ssize(kept);
    const bool is_kept = next < split.kept.size() && split.kept[next].ids == sets.train[i].ids;
    (is_kept ? kept : sets.validation_rows).push_back(std::move(sets.train_rows[i]));
  }
  sets.train = std::move(split.kept);
  sets.train_rows = std::move(kept);
  sets.validation = std::move(split.held_out);
}

std::vector<TokenId> added_tokens_in(const Dataset& prompts, const Tokenizer& tokenizer) {
  std::set<TokenId> added;
  for (std::int64_t i = 0; i < prompts.size(); ++i) {
    const Example example = prompts[i];
    for (const TokenId id : example.ids) {
      if (tokenizer.is_added(id)) added.insert(id);
    }
  }
  return {added.begin(), added.end()};
}

}  // namespace

Datasets load_prompt_sets(const Recipe& recipe, const ModelText& model,
                          const std::vector<Path>& train_files,
                          const std::vector<Path>& validation_files) {
  const Tokenizer tokenizer = Tokenizer::load(model.folder);
  const std::int64_t max_length = recipe.grpo.value().max_prompt_length;
  PromptReader reader(recipe.dataset, "dataset", model, tokenizer, max_length);
  PromptSet train = reader.read(train_files);
  Datasets sets{.train = std::move(train.prompts), .train_rows = std::move(train.rows)};
  if (reader.chat_template()) sets.chat_template = reader.chat_template()->source();

  Notes notes;
  std::string validation_origin = "the training rows";
  if (const auto& validation = recipe.validation_dataset; validation && validation->fraction) {
    hold_out_prompts(sets, *validation->fraction, recipe.seed);
  } else if (validation) {
    PromptSet own =
        PromptReader(validation->dataset, "validation_dataset", model, tokenizer, max_length)
            .read(validation_files);
    check_overlap(sets.train, own.prompts, notes);
    validation_origin = own.origin;
    sets.validation = std::move(own.prompts);
    sets.validation_rows = std::move(own.rows);
  }
  summarize("dataset", sets.train, train.origin, notes);
  if (sets.validation) summarize("validation_dataset", *sets.validation, validation_origin, notes);
  sets.special_ids = added_tokens_in(sets.train, tokenizer);
  return sets;
}

}  // namespace ftune
