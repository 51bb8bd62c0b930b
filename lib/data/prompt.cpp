#include "data/prompt.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "data/encoder.hpp"
#include "data/formats.hpp"
#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/pictures/column.hpp"
#include "data/reward_rows.hpp"
#include "data/settings.hpp"
#include "data/sources.hpp"
#include "data/tally.hpp"
#include "data/unread.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {

// Never moved, because the encoder points at the members before it.
struct Prompter::Parts {
  Parts(const Path& model_folder, DatasetRecipe settings, std::time_t now, PictureTokens pictures)
      : recipe(without_empty_wording(std::move(settings))),
        tokenizer(Tokenizer::load(model_folder)),
        picture_tokens(std::move(pictures)),
        encoder(recipe, tokenizer, choose_template(recipe, model_folder, tokenizer, now), {},
                picture_tokens) {}

  // The pattern's field for pictures, if it has one.
  std::optional<std::string> picture_field() const {
    if (!recipe.prompt_pattern) return std::nullopt;
    const std::set<std::string> fields = fields_of(*recipe.prompt_pattern);
    for (const std::string& name : picture_column_names(recipe.columns)) {
      if (fields.contains(lower_case(name))) return lower_case(name);
    }
    return std::nullopt;
  }

  // The pattern with `text` as its field. Given `pictures`, its field for those gets them, and
  // `text` follows them if it has no other.
  std::string worded(std::string_view text, const std::optional<std::string>& pictures = {}) const {
    if (!recipe.prompt_pattern) return std::string(text);
    std::set<std::string> fields = fields_of(*recipe.prompt_pattern);
    Json row = Json::object();
    if (const std::optional<std::string> own = picture_field(); own && pictures) {
      fields.erase(*own);
      row[*own] = *pictures + std::string(fields.empty() ? text : "");
    }
    if (fields.size() > 1) {
      throw InputError(
          "the prompt pattern has the fields {}, which one text can't fill. Give --input a file of "
          "rows that have them",
          fmt::join(fields, ", "));
    }
    if (!fields.empty()) row[*fields.begin()] = text;
    const ColumnNames as_written;
    return Columns(row, as_written).fill(*recipe.prompt_pattern);
  }

  RowLayout layout_of(const Json& row) const {
    DatasetRecipe bare = recipe;
    if (const auto pattern = std::exchange(bare.prompt_pattern, {});
        pattern && has_prompt_layout(row, bare)) {
      RowLayout own = detect_prompt_layout(row, bare);
      if (is_own_pattern(own.format, *pattern)) return own;
    }
    return detect_prompt_layout(row, recipe);
  }

  // If only the recipe tells what the prompt of `given` is, it gets that as a column.
  EncodedPrompt encode_row(Json& given, Json& passed, const Path& file) const {
    Json row = given;
    RowPictures pictures(row, recipe, file, picture_tokens);
    const RowLayout layout = layout_of(row);
    pictures.check_other_columns(row, layout);
    check_unread_in_prompt(row, layout);
    const Columns columns(row, layout.columns);
    if (recipe.prompt_pattern && !layout.prompt_pattern &&
        layout.format == DatasetFormat::completion && !columns["prompt"].is_array()) {
      columns["prompt"] = worded(columns.take_text("prompt"));
    }
    Content prompt = read_prompt(row, layout, encoder.writer() != nullptr);
    pictures.place(prompt);
    if (find_loosely(given, "prompt") == nullptr && !has_prompt_layout(given, {}))
      given["prompt"] = as_trl_passes_it(prompt, row, layout, {});
    passed = as_trl_passes_it(prompt, row, layout, recipe);
    return encoder.encode_prompt(std::move(prompt), pictures);
  }

  DatasetRecipe recipe;
  Tokenizer tokenizer;
  PictureTokens picture_tokens;
  Encoder encoder;
};

Prompter::Prompter(const Path& model_folder, const DatasetRecipe& recipe, std::time_t now,
                   PictureTokens pictures)
    : parts_(std::make_unique<Parts>(model_folder, recipe, now, std::move(pictures))) {
  if (parts_->recipe.system_prompt && !has_template()) {
    throw InputError("a system prompt needs a chat template, and there is none. Leave it out");
  }
}

Prompter::Prompter(Prompter&& other) noexcept = default;
Prompter& Prompter::operator=(Prompter&& other) noexcept = default;
Prompter::~Prompter() = default;

const Tokenizer& Prompter::tokenizer() const { return parts_->tokenizer; }

bool Prompter::has_template() const { return parts_->encoder.writer() != nullptr; }

std::vector<std::int32_t> Prompter::encode(std::string_view prompt) const {
  if (!has_template()) {
    return parts_->encoder.encode_prompt(PlainText{.text = parts_->worded(prompt)}).ids;
  }
  return encode(std::vector{Turn{.role = "user", .content = std::string(prompt)}});
}

std::vector<std::int32_t> Prompter::encode(std::span<const Turn> turns) const {
  return encode(turns, {}).ids;
}

PromptRow Prompter::encode(std::span<const Turn> turns, std::span<const Path> images) const {
  Json row = Json::object();
  for (const Path& image : images) row["images"].push_back(image.string());
  const Path in_working_folder = "prompt";
  RowPictures pictures(row, {}, in_working_folder, parts_->picture_tokens);
  std::optional<std::string> marks;  // For the pattern, in the first question.
  if (!images.empty()) marks = row["images"].get<std::string>();
  Json messages = Json::array();
  for (const auto& [role, content] : turns) {
    if (marks && content.find(kImageTag) != std::string::npos) marks->clear();
    messages.push_back(
        make_message(role, role == "user" ? parts_->worded(content, marks) : content));
    if (marks && role == "user") marks->clear();
  }
  Content chat = Chat{.conversation = {.messages = read_messages(std::move(messages), "messages")}};
  pictures.place(chat);
  EncodedPrompt prompt = parts_->encoder.encode_prompt(std::move(chat), pictures);
  return {.ids = std::move(prompt.ids), .pictures = std::move(prompt.pictures)};
}

Json Prompter::messages_for(std::string_view prompt) const {
  Json messages = Json::array();
  if (const auto& system = parts_->recipe.system_prompt)
    messages.push_back(make_message("system", *system));
  messages.push_back(make_message("user", parts_->worded(prompt)));
  return read_messages(std::move(messages), "messages");
}

std::vector<PromptRow> Prompter::read(const Path& file) const {
  const DatasetRecipe& recipe = parts_->recipe;
  RowFile rows = open_rows({file, file.filename()}, recipe,
                           [&](const Json& row) { return has_prompt_layout(row, recipe); });
  std::vector<PromptRow> prompts;
  Tally bad;
  RemarkTally remarks;
  while (const std::optional<Row> row = rows.next()) {
    try {
      Json values = row->parse();
      const std::size_t columns = values.size();
      Json passed;
      EncodedPrompt prompt = parts_->encode_row(values, passed, file);
      const bool is_json_line = row->value.is_null() && values.size() == columns &&
                                row->text.find_first_of("\r\n") == std::string_view::npos;
      remarks.add(row->source, prompt.remarks);
      prompts.push_back({.source = row->source,
                         .json = is_json_line ? std::string(row->text) : to_spaced_text(values),
                         .ids = std::move(prompt.ids),
                         .prompt = row_text(passed),
                         .pictures = std::move(prompt.pictures)});
    } catch (const InputError& error) {
      bad.add(row->source, error.what());
    }
  }
  parts_->picture_tokens.check();
  if (!bad.empty()) throw InputError("{}\nEach row needs a prompt or messages", bad.list());
  if (prompts.empty()) {
    throw InputError("{}: the file has no rows. Write one JSON object a line", file.string());
  }
  Notes notes;
  remarks.report(file.filename().string(), notes);
  return prompts;
}

DatasetRecipe source_for(const Path& file, const DatasetRecipe& data) {
  const auto fits = [&](const DatasetRecipe& given) {
    const DatasetRecipe source = without_empty_wording(given);
    try {
      const auto is_whole = [&](const Json& row) { return has_prompt_layout(row, source); };
      RowFile rows = open_rows({file, file.filename()}, source, is_whole);
      const std::optional<Row> first = rows.next();
      return first && is_whole(first->parse());
    } catch (const InputError&) {
      return false;
    }
  };
  const auto found = std::ranges::find_if(data.sources, fits);
  return found == data.sources.end() ? data : *found;
}

}  // namespace ftune
