#include "data/prompt_set.hpp"

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <utility>
#include <variant>

#include "data/encoder.hpp"
#include "data/files/row_batches.hpp"
#include "data/formats.hpp"
#include "data/json_text.hpp"
#include "data/pictures/marks.hpp"
#include "data/reward_rows.hpp"
#include "data/settings.hpp"
#include "data/slicing.hpp"
#include "data/tally.hpp"
#include "data/unread.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// What became of one row, or of one that is nested in a row.
struct Outcome {
  Example prompt;
  DatasetFormat format = DatasetFormat::automatic;
  Json row;
  Remarks remarks;
  Wording wording;
  std::string problem;
  RowKey key = 0;
};

DatasetRecipe for_prompts(DatasetRecipe recipe) {
  recipe.train_on = TrainOn::assistant;
  recipe.response_marker.reset();
  return recipe;
}

// The rows that `row` holds, as a SQuAD article holds questions; for most, only itself.
std::vector<Json> parts_of(Json row, const DatasetRecipe& recipe) {
  if (!has_layout(row, recipe)) return {std::move(row)};
  const RowLayout layout = detect_layout(row, recipe);
  return unnest(std::move(row), layout);
}

bool only_messages_have_pictures(Json& row) {
  const Json* prompt = find_loosely(row, "prompt");
  const Json* messages = find_loosely(row, "messages");
  return prompt != nullptr && messages != nullptr && holds_picture_part(*messages) &&
         !holds_picture_part(*prompt);
}

RowLayout layout_of(Json& row, DatasetRecipe recipe) {
  // As in TRL, a "prompt" comes before the conversation that some data sets keep beside it.
  const bool needs_messages =
      !is_unused("messages", recipe.columns) && only_messages_have_pictures(row);
  if (recipe.format == DatasetFormat::automatic && !needs_messages &&
      recipe.columns.size() == recipe.columns.count("unused") + recipe.columns.count("images")) {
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

// Takes one data set's rows in file order, and accounts for those that give no prompt.
class PromptReader {
 public:
  PromptReader(const DatasetRecipe& recipe, std::string section, const ModelText& model,
               const Tokenizer& tokenizer, const PictureTokens& pictures,
               const ObjectiveDeclaration& objective)
      : recipe_(for_prompts(recipe)),
        section_(std::move(section)),
        encoder_(recipe_, tokenizer, choose_template(recipe_, model.folder, tokenizer, model.now),
                 model.stop_ids, pictures),
        picture_tokens_(pictures),
        vocabulary_(model.vocabulary),
        max_length_(objective.rollouts.value().max_prompt_length),
        limit_(fmt::format("{}.max_prompt_length, {}", objective.name, max_length_)),
        room_(recipe.limit.value_or(std::numeric_limits<std::int64_t>::max())) {
    if (recipe.prompt_pattern) keys_in_pattern(*recipe.prompt_pattern);
  }

  bool has_template() const { return encoder_.writer() != nullptr; }

  PreparedSet read(const DataSource& source, Notes& notes) {
    const HeaderTest is_header = [&](const Json& row) { return has_prompt_layout(row, recipe_); };
    for (const SlicedFile& sliced : slice_files(source, is_header)) {
      if (room_ == 0) break;
      RowFile file = open_slice(sliced, recipe_, is_header);
      if (!file.next()) {
        throw InputError("{}: the file has no rows. Add some, or leave it out",
                         sliced.file.path.string());
      }
      file.rewind();
      map_rows(
          file, room_, [&](const Row& row) { return outcomes_of(row, sliced.file.path); },
          [this](const Outcome& outcome) { add(outcome); });
    }
    std::string origin;
    for (const DatasetFormat format : formats_) {
      check_settings(recipe_, section_, format, has_template(), notes);
      origin += fmt::format("{}{} rows", origin.empty() ? "" : " and ",
                            format == DatasetFormat::completion ? "prompt" : format_name(format));
    }
    picture_tokens_.check();
    account_for_losses(notes);
    return {.dataset = with_all_columns(std::move(prompts_).finish()),
            .origin = origin,
            .chat_template = has_template()
                                 ? std::optional(encoder_.writer()->chat_template().source())
                                 : std::nullopt,
            .shared_wording = wording_.value_or(Wording()),
            .row_keys = std::move(row_keys_)};
  }

 private:
  std::vector<Outcome> outcomes_of(const Row& row, const Path& file) const {
    std::vector<Json> parts;
    RowPictures pictures;
    try {
      Json values = row.parse();
      pictures = RowPictures(values, recipe_, file, picture_tokens_);
      parts = parts_of(std::move(values), recipe_);
    } catch (const InputError& error) {
      return {{.prompt = {.source = row.source}, .problem = error.what()}};
    }
    std::vector<Outcome> outcomes(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      try {
        const RowKey key = key_of_row(parts[i]);
        outcomes[i] = outcome_of(std::move(parts[i]), pictures);
        outcomes[i].key = key;
      } catch (const InputError& error) {
        outcomes[i].problem = error.what();
      }
      outcomes[i].prompt.source =
          parts.size() > 1 ? fmt::format("{}#{}", row.source, i + 1) : row.source;
    }
    return outcomes;
  }

  Outcome outcome_of(Json row, RowPictures& pictures) const {
    const RowLayout layout = layout_of(row, recipe_);
    pictures.check_other_columns(row, layout);
    check_unread_in_prompt(row, layout);
    Content content = read_prompt(row, layout, has_template());
    pictures.place(content);
    row["prompt"] = as_trl_passes_it(content, row, layout, recipe_);
    pictures.name_in(row);
    Wording wording = wording_of(content, layout, recipe_);
    auto [ids, remarks, shown] = encoder_.encode_prompt(std::move(content), pictures);
    if (const TokenId highest = std::ranges::max(ids); highest >= vocabulary_) {
      throw InputError("token id {} is outside the model's vocabulary of {}; use its tokenizer",
                       highest, human_count(vocabulary_));
    }
    Example prompt{.ids = std::move(ids), .pictures = std::move(shown)};
    prompt.is_target.resize(prompt.ids.size());
    return {std::move(prompt), layout.format, std::move(row), std::move(remarks),
            std::move(wording)};
  }

  void add(const Outcome& outcome) {
    const auto& [prompt, format, row, remarks, wording, problem, key] = outcome;
    if (!problem.empty()) return bad_.add(prompt.source, problem);
    formats_.insert(format);
    if (std::ssize(prompt.ids) > max_length_) {
      return too_long_.add(prompt.source, count_of(std::ssize(prompt.ids), "token"));
    }
    remarks_.add(prompt.source, remarks);
    keep_shared(wording_, wording);
    prompts_.add(prompt, row_text(row));
    row_keys_.push_back(key);
    ++kept_;
  }

  void account_for_losses(Notes& notes) const {
    if (!bad_.empty() && (recipe_.bad_rows == BadRows::error || bad_.count() == rows_seen())) {
      throw InputError("{}\nMend {}{}", bad_.list(), bad_.count() == 1 ? "the row" : "the rows",
                       kept_ == 0 ? "" : fmt::format(", or set {}.bad_rows to skip", section_));
    }
    if (!too_long_.empty() && (recipe_.too_long == TooLong::error || kept_ == 0)) {
      throw InputError("{}\nThat is more than {}. Raise it{}", too_long_.list(), limit_,
                       kept_ == 0 ? "" : fmt::format(", or set {}.too_long to drop", section_));
    }
    if (kept_ == 0) throw InputError("{}: no row holds a prompt. Add some", section_);
    if (!bad_.empty()) notes.warn("{}: skipped {}", section_, bad_.summary("as bad"));
    remarks_.report(section_, notes);
    if (too_long_.empty()) return;
    notes.warn("{}: dropped {}", section_, too_long_.summary("longer than " + limit_));
  }

  std::int64_t rows_seen() const { return kept_ + bad_.count() + too_long_.count(); }

  DatasetRecipe recipe_;
  std::string section_;
  Encoder encoder_;
  PictureTokens picture_tokens_;
  std::int64_t vocabulary_;
  std::int64_t max_length_;
  std::string limit_;  // The same, for messages.
  std::int64_t room_;
  DatasetWriter prompts_;
  std::vector<RowKey> row_keys_;
  std::int64_t kept_ = 0;
  std::set<DatasetFormat> formats_;
  Tally bad_;
  Tally too_long_;
  RemarkTally remarks_;
  std::optional<Wording> wording_;
};

}  // namespace

PreparedSet prepare_prompts(const DataSource& source, const ModelText& model,
                            const Tokenizer& tokenizer, const PictureTokens& pictures,
                            const ObjectiveDeclaration& objective, Notes& notes) {
  return PromptReader(source.recipe, source.key, model, tokenizer, pictures, objective)
      .read(source, notes);
}

}  // namespace ftune
