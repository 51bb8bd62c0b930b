#include "data/inheritance.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

#include <fmt/ranges.h>

#include "data/bare_prompts.hpp"
#include "data/dialect.hpp"
#include "data/files/row_file.hpp"
#include "data/formats.hpp"
#include "data/json_text.hpp"
#include "data/layout.hpp"
#include "data/pairs.hpp"
#include "data/sources.hpp"
#include "data/wording.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/sources.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

// What a data set's rows are, going by the first that can be read.
struct SampledRows {
  DatasetFormat format = DatasetFormat::text;
  // The result's pattern as these rows fill it. Empty if they need none, and nothing if they can't.
  std::optional<std::string> pattern;

  bool has_turns() const {
    return format != DatasetFormat::text && format != DatasetFormat::tokens;
  }
};

class RowSampler {
 public:
  RowSampler(const DatasetRecipe& data, const std::string& pattern, RowKind kind)
      : plain_(data), patterned_(data), prompts_(kind == RowKind::prompts), kind_(kind) {
    if (data.prompt_pattern == "") plain_.prompt_pattern.reset();
    patterned_.prompt_pattern.reset();
    if (!data.prompt_pattern && !pattern.empty()) patterned_.prompt_pattern = pattern;
  }

  SampledRows sample() const {
    constexpr int kMostTries = 1000;
    RowFile file = open_rows(first_file(plain_), plain_, [&](const Json& row) {
      return is_judged(kind_) ? has_verdict(row, plain_, kind_) : kind_of(row).has_value();
    });
    for (int tries = 0; tries < kMostTries; ++tries) {
      const std::optional<Row> row = file.next();
      if (!row) break;
      try {
        Json values = row->parse();
        if (is_judged(kind_))
          values =
              judged_replies(std::move(values), plain_, kind_, /*has_template=*/false).front().row;
        if (const auto kind = kind_of(std::move(values))) return *kind;
      } catch (const InputError&) {
        continue;  // Loading reports it, with the other bad rows.
      }
    }
    // Then loading says what the rows lack.
    return {DatasetFormat::completion, patterned_.prompt_pattern};
  }

 private:
  std::optional<RowLayout> layout_of(const Json& row, const DatasetRecipe& data) const {
    if (!(prompts_ ? has_prompt_layout(row, data) : has_layout(row, data))) return std::nullopt;
    return prompts_ ? detect_prompt_layout(row, data) : detect_layout(row, data);
  }

  bool fills_pattern(const Json& row, const RowLayout& layout) const {
    if (!layout.prompt_pattern) return false;
    std::vector<Json> parts = unnest(row, layout);
    return !parts.empty() &&
           std::ranges::all_of(keys_in_pattern(*layout.prompt_pattern),
                               [&](const std::string& key) {
                                 const Json* value = find_loosely(parts.front(), key);
                                 // A list of messages is worded already.
                                 return value != nullptr && !(key == "prompt" && value->is_array());
                               });
  }

  std::optional<SampledRows> kind_of(Json row) const {
    const std::optional<RowLayout> own = layout_of(row, plain_);
    const std::optional<std::string>& pattern = patterned_.prompt_pattern;
    if (!pattern) return own ? std::optional(SampledRows{own->format}) : std::nullopt;
    if (own && is_own_pattern(own->format, *pattern)) return SampledRows{own->format, ""};
    if (const auto layout = layout_of(row, patterned_); layout && fills_pattern(row, *layout))
      return SampledRows{layout->format, pattern};
    if (!own) return std::nullopt;
    // As in `generate`, a prompt fills a pattern's one field, whatever that is called.
    const Columns columns(row, own->columns);
    if (own->format != DatasetFormat::completion || columns["prompt"].is_array() ||
        fields_of(*pattern).size() > 1)
      return SampledRows{own->format};
    return SampledRows{own->format, with_field(*pattern, columns.key("prompt"))};
  }

  DatasetRecipe plain_;
  DatasetRecipe patterned_;
  bool prompts_;
  RowKind kind_;
};

void inherit(DatasetRecipe& data, std::string_view section, const ResultSettings& settings,
             const SampledRows& rows) {
  std::vector<std::string_view> taken;
  const auto take = [&](std::string_view key, auto& field, const std::string& value) {
    if (value.empty() || field == value) return;
    field = value;
    taken.push_back(key);
  };
  if (settings.plain_text && data.chat_template == "auto" && is_single_turn(rows.format) &&
      data.system_prompt.value_or("").empty())
    take("chat_template", data.chat_template, "none");
  if (data.chat_template != "none") {
    if (!data.system_prompt) take("system_prompt", data.system_prompt, settings.system_prompt);
    take("template_args", data.template_args,
         merge_template_args(settings.template_args, data.template_args));
  }
  if (rows.pattern) take("prompt_pattern", data.prompt_pattern, *rows.pattern);
  if (!taken.empty())
    log::info("{}: taking the {} that the model was trained with", section, fmt::join(taken, ", "));
  if (!data.prompt_pattern && !rows.pattern && !settings.prompt_pattern.empty()) {
    log::warn(
        "{0}: the model was trained with the prompt_pattern \"{1}\", which these rows don't fit, "
        "so they are taken as they are. Set {0}.prompt_pattern to one that fits, or to \"\"",
        section, settings.prompt_pattern);
    data.prompt_pattern = "";
  }
}

auto wording_keys(auto& data) {
  return std::tie(data.system_prompt, data.prompt_pattern, data.chat_template, data.template_args);
}

// As `take_shared_wording`, but text and ids word no prompt, so they have no say. Returns whether
// that changed a key.
bool take_wording_of_prompts(DatasetRecipe& data, RowKind kind) {
  take_shared_wording(data);
  const auto differs = [&](const DatasetRecipe& source) {
    return wording_keys(source) != wording_keys(data);
  };
  if (std::ranges::none_of(data.sources, differs)) return false;
  DatasetRecipe prompts = data;
  std::erase_if(prompts.sources, [&](const DatasetRecipe& source) {
    return !RowSampler(source, "", kind).sample().has_turns();
  });
  take_shared_wording(prompts);
  if (!differs(prompts)) return false;
  wording_keys(data) = wording_keys(prompts);
  return true;
}

// Only the rows show which sources have prompts, so reading the recipe couldn't pass this on.
void word_like(DatasetRecipe& validation, const DatasetRecipe& train, RowKind kind) {
  ResultSettings settings;
  settings.overrule_by(train);
  for (std::size_t i = 0; DatasetRecipe& source : sources_in(validation)) {
    const std::string key = source_key(validation, "validation_dataset", i++);
    const SampledRows rows = RowSampler(source, settings.prompt_pattern, kind).sample();
    if (!rows.has_turns()) continue;
    inherit(source, key, settings, rows);
    if (source.chat_template == "auto" && !settings.plain_text)
      source.chat_template = train.chat_template;
  }
}

std::string without_thinking_switch(const std::string& template_args) {
  Json arguments = Json::parse(template_args);
  for (const char* name : thinking_switches) arguments.erase(name);
  return arguments.dump();
}

}  // namespace

Datasets load_inheriting(Recipe& recipe, const ModelText& model, const Inheritance& inheritance) {
  if (const auto adapt = objective_of(recipe).on_bare_prompts;
      adapt != nullptr && has_only_prompts(recipe.dataset))
    adapt(recipe);
  ResultSettings settings = inheritance.settings.value_or(ResultSettings());
  recipe.model.processor_args =
      merge_template_args(settings.processor_args, recipe.model.processor_args);
  const RowKind kind = objective_of(recipe).rows;
  auto& validation = recipe.validation_dataset;
  const bool validates_on_files = validation && !validation->fraction;
  if (take_wording_of_prompts(recipe.dataset, kind) && validates_on_files)
    word_like(validation->dataset, recipe.dataset, kind);
  // Rows that have replies show for themselves whether the model is to think.
  if (kind != RowKind::prompts)
    settings.template_args = without_thinking_switch(settings.template_args);
  if (!inheritance.chat_template && !settings.plain_text && settings.system_prompt.empty() &&
      settings.template_args == "{}" && settings.prompt_pattern.empty())
    return load_datasets(recipe, model);

  // `recipe` goes on saying auto, so that it holds wherever the model's folder moves.
  const auto settle = [&](DatasetRecipe& data, std::string_view section) {
    DatasetRecipe spelled_out = data;
    for (std::size_t i = 0; DatasetRecipe& source : sources_in(data)) {
      const SampledRows rows = RowSampler(source, settings.prompt_pattern, kind).sample();
      if (rows.has_turns()) inherit(source, source_key(data, section, i), settings, rows);
      DatasetRecipe& own = sources_in(spelled_out)[i++] = source;
      if (rows.has_turns() && own.chat_template == "auto")
        own.chat_template = inheritance.chat_template.value_or("auto");
    }
    take_wording_of_prompts(data, kind);
    take_wording_of_prompts(spelled_out, kind);
    return spelled_out;
  };
  Recipe spelled_out = recipe;
  spelled_out.dataset = settle(recipe.dataset, "dataset");
  if (validates_on_files)
    spelled_out.validation_dataset->dataset = settle(validation->dataset, "validation_dataset");
  return load_datasets(spelled_out, model);
}

}  // namespace ftune
